"""Fit a bundle's own loss and metrics to findings and measurements."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.metrics import EpochMetric
from monai.engines import IterationEvents
from monai.transforms import MapTransform

from bundle_trainer.errors import InputError
from bundle_trainer.scores.curves import Ranking
from bundle_trainer.tensors import bare
from bundle_trainer.wording import plural

# A logit whose sigmoid rounds to nothing beside any other loss.
_SURELY_ABSENT = -30.0


class LabelRowd(MapTransform):
    """Make a number or a list a row of floats. A loader would stack lists across the cases, and numbers in float64."""

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        rows = {key: torch.as_tensor(data[key], dtype=torch.float32).flatten() for key in self.key_iterator(data)}
        return {**data, **rows}


class ColumnLoss(torch.nn.Module):
    """Give a loss labels of the outputs' shape, since torch would otherwise compare each output with every label.

    With `skips_unknown`, a label below 0 adds no loss and no gradient. `activated` outputs are probabilities.
    """

    def __init__(self, loss: Callable[..., torch.Tensor], skips_unknown: bool = False, activated: bool = False) -> None:
        super().__init__()
        self.loss, self.skips_unknown, self.activated = loss, skips_unknown, activated

    def forward(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if labels.numel() != outputs.numel():
            raise InputError(
                f"The labels have {plural(labels[0].numel(), 'column')}, but the network has "
                f"{plural(outputs[0].numel(), 'output')}. Give --labels once for each, or train without a bundle."
            )
        labels = bare(labels).reshape(outputs.shape).float()
        if self.skips_unknown:
            outputs = outputs.masked_fill(labels < 0, 0.0 if self.activated else _SURELY_ABSENT)
            labels = labels.clamp(min=0)
        return self.loss(outputs, labels)


class _OfOutputs(EpochMetric):
    """It sees nothing of the postprocessing."""

    def attach(self, engine: Engine, name: str, *args: Any, **kwargs: Any) -> None:
        super().attach(engine, name, *args, **kwargs)
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._add_batch)

    def _add_batch(self, engine: Engine) -> None:
        outputs, labels = (bare(engine.state.output[key]).float() for key in ("pred", "label"))
        self.update((outputs, labels.reshape(outputs.shape)))

    def iteration_completed(self, engine: Engine) -> None:
        """The batch has been added already."""


class KnownCellsAUC(_OfOutputs):
    """The mean AUC of the findings, each over the cases of which it is known."""

    def __init__(self) -> None:
        super().__init__(_mean_auc, check_compute_fn=False)


class ScaledError(_OfOutputs):
    """The mean absolute error of the measurements, each in units of its standard deviation."""

    def __init__(self) -> None:
        super().__init__(_scaled_error, check_compute_fn=False)


def _mean_auc(outputs: torch.Tensor, labels: torch.Tensor) -> float:
    columns = zip(*(each.cpu().numpy().reshape(len(each), -1).T for each in (outputs, labels)), strict=True)
    return float(np.nanmean([Ranking(own, true.round()).auc() for own, true in columns]))


def _scaled_error(outputs: torch.Tensor, labels: torch.Tensor) -> float:
    spread = labels.double().std(0, correction=0)
    return float(((outputs - labels).abs().mean(0) / spread)[spread > 0].mean())
