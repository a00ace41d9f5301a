"""A quicker way to the result of MONAI's `AsDiscrete`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import monai.transforms as mt
import torch
from monai.data import MetaTensor, get_track_meta

from bundle_trainer.compat.patching import change_class
from bundle_trainer.tensors import bare


class AsDiscrete(mt.AsDiscrete):
    """On the CPU, `max` is ten times as fast as `argmax` along the first axis, and comparing beats scattering."""

    def __call__(
        self, img: Any, argmax: Any = None, to_onehot: Any = None, threshold: Any = None, rounding: Any = None
    ) -> Any:
        stock = partial(super().__call__, img, argmax, to_onehot, threshold, rounding)
        others = self.kwargs or any(each is not None for each in (threshold, rounding, self.threshold, self.rounding))
        if others or not isinstance(img, MetaTensor) or not get_track_meta() or not img.numel():
            return stock()
        values, classes = bare(img), self.to_onehot if to_onehot is None else to_onehot
        if self.argmax if argmax is None else argmax:
            values = values.detach().max(0, keepdim=True).indices
        if classes is not None:
            values = values.long()
            low, high = values.aminmax()
            if type(classes) is not int or values.shape[:1] != (1,) or low < 0 or high >= classes:
                return stock()  # For its error.
            values = values == torch.arange(classes, device=values.device).view(-1, *[1] * (values.ndim - 1))
        return values.to(torch.float, copy=True).as_subclass(MetaTensor).copy_meta_from(img)


def argmax_by_max(built: Iterable[Any]) -> bool:
    converters = [part.converter if type(part) is mt.AsDiscreted else part for part in built]
    stock = [each for each in converters if type(each) is mt.AsDiscrete]
    for converter in stock:
        change_class(converter, AsDiscrete)
    return bool(stock)
