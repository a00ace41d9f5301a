"""A model's way from a case's files to the network's input, and from its outputs to a prediction."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.inferers import SimpleInferer
from monai.transforms import Compose, LoadImaged, MapTransform

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import channel_axis, steps_of
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.names import PICTURES, new_case, paths, scan_suffix
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_part, built_steps, parser_for
from bundle_trainer.optimizations.transforms import argmax_by_max, quick_gzip, read_in_order, resample_by_axis
from bundle_trainer.rewriting.repairs import OUR_LOADER, why_read
from bundle_trainer.tasks.values import Loaded, Prediction, Slabs
from bundle_trainer.tensors import bare


def require_usable(model: Model) -> None:
    """Refuse a model that `bt` cannot predict with."""
    if not model.task.known:
        raise InputError(
            f"`bt` does not know the task of {model.name}. If it segments, classifies or measures, pass --task."
        )
    if not model.inference.config:
        raise InputError("\n".join(model.inference.warnings))
    if model.routes.inputs != ("image",):
        raise InputError(
            f"The network was trained on the inputs {', '.join(map(str, model.routes.inputs))}, but `bt` predicts "
            "from `image` alone. Give its weights to bundle_trainer.Trainer, and call infer()."
        )


def _as_scan(image: Any, files: list[str]) -> Scan | None:
    """Return what `LoadImaged` gave as `bt`'s readers would have. An array's channels cannot be told that way."""
    if not isinstance(image, MetaTensor) or not files or scan_suffix(files[0]) == ".npy":
        return None
    array, shape = bare(image).numpy(), tuple(int(size) for size in image.meta.get("spatial_shape", ()))
    affine = None if scan_suffix(files[0]) in PICTURES else to_affine_nd(3, image.affine.numpy())
    layouts = (array[None], array, np.moveaxis(array, -1, 0))
    return next((Scan(layout, affine) for layout in layouts if layout.shape[1:] == shape), None)


class Pipeline:
    """All of prediction but the network. A `quick` one takes `bt`'s own ways to the same results."""

    def __init__(self, model: Model, device: torch.device, quick: bool = False) -> None:
        require_usable(model)
        self.quick = quick
        self.model, self.device, self.fields = model, device, model.inference.fields
        self._config, self._parts = Config(model.inference.config), model.inference.parts
        self._steps = steps_of(self._config, self._parts.preprocessing)
        self._load = next((step for step in self._steps if step.kind == "LoadImage" and step.keys), None)
        # The transforms are built anew for each way of reading, and `Invertd` needs the very ones that were applied.
        self._parsers: dict[str, ConfigParser] = {}
        self._parser = self._parser_for({})
        # Hears each image as it was read, with its files, where the transforms start with a plain `LoadImaged`.
        self.on_read: Callable[[Scan, list[str]], None] | None = None

    @cached_property
    def inferer(self) -> Any:
        has_inferer = self._config.get(self._parts.inferer)
        return build_part(self._parser, self._parts.inferer, self.model) if has_inferer else SimpleInferer()

    @property
    def loads_plainly(self) -> bool:
        """Tell whether only MONAI's and `bt`'s code takes part in loading, so that a second thread may do it."""
        unsure = (step.is_foreign or step.kind.startswith(("Rand", "Lambda", "Torch")) for step in self._steps)
        return bool(self._steps) and not any(unsure)

    def transforms(self, fields: Mapping[str, Any]) -> Compose:
        """Return the preprocessing, with the readers that training would use for these files."""
        self._parser = self._parser_for(self._reading(fields))
        built = build_part(self._parser, self._parts.preprocessing, self.model)
        if self.quick:
            read_in_order(built_steps(built))
            resample_by_axis(built_steps(built))
        return Compose(built)

    def given(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that a prediction may see."""
        return {key: value for key, value in fields.items() if key != "label" or key in self.fields}

    def load(self, fields: Mapping[str, Any]) -> Loaded:
        files = paths([fields.get(key) for key in self.fields])
        transforms = self.transforms(fields)
        try:
            with quick_gzip() if self.quick else nullcontext():
                data = self._apply(transforms, self.given(fields))
        except Exception:
            for file in filter(scan_suffix, files):
                read_image(file)  # If the file is at fault, this says how.
            raise
        image = data["image" if "image" in data else self.fields[0]]
        if not bare(image).isfinite().all():
            raise InputError("the image has NaN or infinite voxels. Replace them.")
        return Loaded(data, image, data.get(self.fields[0], image), files, self._has_rows_first(files))

    def _apply(self, transforms: Compose, fields: dict[str, Any]) -> Any:
        while len(transforms.transforms) == 1 and type(transforms.transforms[0]) is Compose:
            transforms = transforms.transforms[0]
        own_reader = self._load and any(self._load.node.get(name) for name in ("reader", "converter"))
        loads_first = len(transforms.transforms) > 1 and isinstance(transforms.transforms[0], LoadImaged)
        if self.on_read is None or own_reader or not loads_first:
            return transforms(fields)
        data, files = transforms(fields, end=1), paths(fields.get("image"))
        if scan := _as_scan(data.get("image"), files):
            self.on_read(scan, files)
        return transforms(data, start=1)

    def decode(self, logits: torch.Tensor, loaded: Loaded) -> Prediction:
        """Return the prediction for the case that was loaded last."""
        is_map = logits.shape[1:] == loaded.image.shape[1:]
        in_slabs = self.decode_slabs(lambda: [logits], loaded) if is_map else None
        return in_slabs or self.model.task.decode(logits, loaded, self._postprocessing)

    def decode_slabs(self, slabs: Slabs, loaded: Loaded) -> Prediction | None:
        """Return the same from outputs that come in pieces, or None if it takes them whole."""
        return self.model.task.decode_slabs(slabs, loaded, self._postprocessing) if self.quick else None

    def probability_maps(self, logits: torch.Tensor, loaded: Loaded) -> Scan | None:
        return self.model.task.probability_maps(logits, loaded, self._postprocessing)

    def _postprocessing(self) -> list[Any]:
        steps = built_steps(build_part(self._parser, self._parts.postprocessing, self.model))
        for step in steps:
            if isinstance(step, MapTransform) and "label" in step.keys:
                step.allow_missing_keys = True
        argmax_by_max(steps if self.quick else ())
        return steps

    def _has_rows_first(self, files: list[str]) -> bool:
        is_picture = bool(files) and scan_suffix(files[0]) in PICTURES
        return bool(is_picture and self._load and self._load.argument("reverse_indexing") is False)

    @cached_property
    def _expected(self) -> Expectations:
        if self.model.training:
            return self.model.spec.expected
        return Expectations(
            channels=head.size(self._config, self._parts.network, head.INPUTS),
            dimensions=head.size(self._config, self._parts.network, ["spatial_dims"]),
            channel_axis=channel_axis(self._steps),
        )

    def _reading(self, fields: Mapping[str, Any]) -> dict[str, int | None]:
        """Return the fields that need `bt`'s readers, each with the axis for its channels."""
        if not self._load:
            return {}
        cases = [new_case(fields)]
        return {
            key: channel_axis([step for step in self._steps if step.changes(key)])
            for key in self.fields
            # With the rows first, MONAI's reader of pictures reports the shape that they would have otherwise.
            if why_read(key, self._load, self._steps, cases, self._expected)
            or self._has_rows_first(paths(fields.get(key)))
            or (self.model.align_images and len(paths(fields.get(key))) > 1)
        }

    def _parser_for(self, reading: dict[str, int | None]) -> ConfigParser:
        if (key := json.dumps(reading)) not in self._parsers:
            config = Config(self._config.content)
            for id in [id for id, _ in config.walk() if str(config.kind(id)).startswith("Save")]:
                config[id] = {"_target_": config[id]["_target_"], "_disabled_": True}
            if reading and self._load:
                own = {name: value for name, value in self._load.node.items() if name != "reader"}
                own = own if reading.keys() == set(self.fields) else self._load.node
                options = {
                    "read": reading,
                    "channels": self._expected.channels,
                    "dimensions": self._expected.dimensions,
                    "align_images": self.model.align_images,
                }
                config[self._load.id] = own | options | {"_target_": OUR_LOADER}
            self._parsers[key] = parser_for(config, self.model, self.device)
        return self._parsers[key]
