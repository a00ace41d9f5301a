"""A model's way from a case's files to the network's input, and from its outputs to a prediction."""

import json
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import Compose, LoadImaged, MapTransform

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.statement import role_of
from bundle_trainer.bundle.transforms import Step, channel_axis, steps_of
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import InMemory, Scan
from bundle_trainer.data.names import (
    BARE_DICOM,
    PICTURES,
    STACKS,
    WITHOUT_POSITION,
    file_format,
    new_case,
    paths,
    scan_suffix,
)
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_part, built_steps, parser_for
from bundle_trainer.optimizations.transforms import argmax_by_max, quick_gzip, read_in_order, resample_by_axis
from bundle_trainer.rewriting.repairs import OUR_LOADER, READER_OPTIONS, why_read
from bundle_trainer.tasks.values import Loaded, Maps, Prediction, Slabs
from bundle_trainer.tensors import bare

Fields = Mapping[str, Any]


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
    if not isinstance(image, MetaTensor) or not files or file_format(files[0]) == ".npy":
        return None
    array, shape = bare(image).numpy(), tuple(int(size) for size in image.meta.get("spatial_shape", ()))
    affine = None if file_format(files[0]) in WITHOUT_POSITION else to_affine_nd(3, image.affine.numpy())
    layouts = (array[None], array, np.moveaxis(array, -1, 0))
    return next((Scan(layout, affine) for layout in layouts if layout.shape[1:] == shape), None)


class Pipeline:
    """All of prediction but the network. A `quick` one takes `bt`'s own ways to the same results.

    `Invertd` needs the very transforms that were applied, and changes their state while it runs. So each loaded case
    has transforms to itself, which serve another once it is gone. Several threads may therefore load at once.
    """

    def __init__(self, model: Model, device: torch.device, quick: bool = False) -> None:
        require_usable(model)
        self.model, self.device, self.quick = model, device, quick
        self._fields, self._expected = model.inference.fields, model.spec.expected
        self._config, self._parts = Config(model.inference.config), model.inference.parts
        self._steps = steps_of(self._config, self._parts.preprocessing)
        self._load = next((step for step in self._steps if step.kind == "LoadImage" and step.keys), None)
        if not model.training:  # Its own transforms may change the channels, but the network's count is all there is.
            self._expected = replace(
                self._expected,
                channels=head.size(self._config, self._parts.network, head.INPUTS),
                dimensions=head.size(self._config, self._parts.network, ["spatial_dims"]),
                channel_axis=channel_axis(self._steps),
            )
        # By the way of reading, the parsers whose built transforms no case holds.
        self._idle: defaultdict[str, deque[ConfigParser]] = defaultdict(deque)

    @property
    def loads_plainly(self) -> bool:
        """Tell whether only MONAI's and `bt`'s code takes part in loading, so that a second thread may do it."""
        unsure = (step.is_foreign or step.kind.startswith(("Rand", "Lambda", "Torch")) for step in self._steps)
        return bool(self._steps) and not any(unsure)

    @property
    def crops_to_positive(self) -> bool:
        """Tell whether an image is cropped to what is above 0 in its file, before any step can change its values."""
        kinds = ("LoadImage", "EnsureChannelFirst", "EnsureType", "Orientation", "Spacing")
        roles = self.model.spec.roles
        others = (step for step in self._steps if step.kind not in kinds and role_of(step.node, roles) != "orientation")
        first = next(others, None)
        return bool(first and first.kind == "CropForeground" and "select_fn" not in first.node)

    def steps(self, fields: Fields) -> list[Any]:
        """Return the preprocessing, with the readers that training would use for these files."""
        return built_steps(self._preprocessing(self._new_parser(self._reading(fields))))

    def build(self) -> None:
        """Build the transforms ahead of the first case, so that all their code is imported and their faults show."""
        self._preprocessing(parser := self._new_parser({}))
        self._postprocessing(parser)
        self._idle[json.dumps({})].append(parser)

    def given(self, fields: Fields) -> dict[str, Any]:
        """Return the fields that a prediction may see."""
        return {key: value for key, value in fields.items() if key != "label" or key in self._fields}

    def load(self, fields: Fields, on_read: Callable[[Scan], None] | None = None) -> Loaded:
        """`on_read` hears the image as it was read, where the transforms start with a plain `LoadImaged`."""
        files = [file for key in self._fields for file in _names(fields.get(key))]
        self._require_position(files, fields)
        self._require_known_axes(paths(files))
        reading = self._reading(fields)
        idle = self._idle[json.dumps(reading)]
        try:
            parser = idle.pop()
        except IndexError:
            parser = self._new_parser(reading)
        transforms = self._preprocessing(parser)
        try:
            with quick_gzip() if self.quick else nullcontext():
                data = self._apply(transforms, self.given(fields), on_read)
        except Exception:
            for file in filter(scan_suffix, paths(files)):
                read_image(file)  # If the file is at fault, this says how.
            raise
        image, first = data["image" if "image" in data else self._fields[0]], fields.get(self._fields[0])
        if not bare(image).isfinite().all():
            raise InputError("the image has NaN or infinite voxels. Replace them.")
        loaded = Loaded(
            data,
            image,
            data.get(self._fields[0], image),
            files,
            partial(self._postprocessing, parser),
            self._has_rows_first(files),
            first.scan if isinstance(first, InMemory) else None,
        )
        weakref.finalize(loaded, idle.append, parser)
        return loaded

    def decode(self, logits: torch.Tensor, loaded: Loaded, maps: Maps = None) -> Prediction:
        if logits.shape[1:] == loaded.image.shape[1:] and (found := self.decode_slabs(lambda: [logits], loaded, maps)):
            return found
        if not maps:
            return self.model.task.decode(logits, loaded)
        whole = self.model.task.probability_maps(logits, loaded)  # A step of the postprocessing may work in place.
        return replace(self.decode(logits, loaded), maps=whole)

    def decode_slabs(self, slabs: Slabs, loaded: Loaded, maps: Maps = None) -> Prediction | None:
        """Return the same from outputs that come in pieces, or None if it takes them whole."""
        return self.model.task.decode_slabs(slabs, loaded, maps) if self.quick else None

    def _require_position(self, files: list[str], fields: Fields) -> None:
        if files and (suffix := file_format(files[0])) in WITHOUT_POSITION and self.model.needs_position:
            if self._expected.takes_pixel_sizes and (
                self.model.image_format in WITHOUT_POSITION or suffix == BARE_DICOM
            ):
                if spacing_of(fields):
                    return
                raise InputError(
                    "the model needs the size of its pixels. List it in a spacing file or a table's column, "
                    "or give `spacing` in Python."
                )
            kind = f"{suffix} file" if suffix.startswith(".") else suffix
            raise InputError(
                f"the model needs an image's spacing and orientation, which a {kind} does not hold. "
                "Give the scan in a format that does, such as NIfTI or DICOM."
            )

    def _require_known_axes(self, files: list[str]) -> None:
        """MONAI gives a picture its columns first, and leaves an array as it is, which may have either first."""
        formats = {self.model.image_format, *map(file_format, files[:1])}
        rows_first = self._load and self._load.argument("reverse_indexing") is False
        if ".npy" in formats and not formats.isdisjoint((*STACKS, *(() if rows_first else PICTURES))):
            raise InputError(
                f"the model was trained on {self.model.image_format} files, and this one may have its axes swapped "
                "against those. Save it as they were."
            )

    def _preprocessing(self, parser: ConfigParser) -> Compose:
        built = build_part(parser, self._parts.preprocessing, self.model)
        if self.quick:
            read_in_order(built_steps(built))
            resample_by_axis(built_steps(built))
        return Compose(built)

    def _postprocessing(self, parser: ConfigParser) -> list[Any]:
        steps = built_steps(build_part(parser, self._parts.postprocessing, self.model))
        # A picture may need no step undone. `catch_warnings` would not do, since cases are decoded in threads.
        warnings.filterwarnings("ignore", "inverse has been called but no invertible", UserWarning, "monai")
        for step in steps:
            if isinstance(step, MapTransform) and "label" in step.keys:
                step.allow_missing_keys = True
        argmax_by_max(steps if self.quick else ())
        return steps

    def _apply(self, transforms: Compose, fields: dict[str, Any], on_read: Callable[[Scan], None] | None) -> Any:
        while len(transforms.transforms) == 1 and type(transforms.transforms[0]) is Compose:
            transforms = transforms.transforms[0]
        own_reader = self._load and any(self._load.node.get(name) for name in ("reader", "converter"))
        loads_first = len(transforms.transforms) > 1 and isinstance(transforms.transforms[0], LoadImaged)
        if on_read is None or own_reader or not loads_first:
            return transforms(fields)
        data, files = transforms(fields, end=1), paths(fields.get("image"))
        if scan := _as_scan(data.get("image"), files):
            on_read(scan)
        return transforms(data, start=1)

    def _has_rows_first(self, files: list[str]) -> bool:
        is_picture = bool(files) and file_format(files[0]) in PICTURES
        return bool(is_picture and self._load and self._load.argument("reverse_indexing") is False)

    def _reading(self, fields: Fields) -> dict[str, int | None]:
        """Return the fields that need `bt`'s readers, each with the axis for its channels."""
        in_memory = [key for key in self._fields if isinstance(fields.get(key), InMemory)]
        if in_memory and not (self._load and self._steps[0] is self._load and _reads_plainly(self._load)):
            raise InputError("the bundle reads files in its own way, so it takes no image in memory. Give a path.")
        if not self._load:
            return {}
        cases = [new_case(fields)]
        return {
            key: channel_axis([step for step in self._steps if step.changes(key)])
            for key in self._fields
            if key in in_memory
            or why_read(key, self._load, self._steps, cases, self._expected)
            # With the rows first, MONAI's reader of pictures reports the shape that they would have otherwise.
            or self._has_rows_first(paths(fields.get(key)))
            or (self.model.align_images and len(paths(fields.get(key))) > 1)
        }

    def _new_parser(self, reading: dict[str, int | None]) -> ConfigParser:
        config = Config(self._config.content)
        for id in [id for id, _ in config.walk() if str(config.kind(id)).startswith("Save")]:
            config[id] = {"_target_": config[id]["_target_"], "_disabled_": True}
        if reading and self._load:
            own = {name: value for name, value in self._load.node.items() if name != "reader"}
            own = own if reading.keys() == set(self._fields) else self._load.node
            options = {
                "read": reading,
                "channels": self._expected.channels,
                "dimensions": self._expected.dimensions,
                "align_images": self.model.align_images,
                "pixel_sizes": self._expected.takes_pixel_sizes,
            }
            config[self._load.id] = own | options | {"_target_": OUR_LOADER}
        return parser_for(config, self.model, self.device)


def _names(value: Any) -> list[str]:
    return [value.name] if isinstance(value, InMemory) else paths(value)


def _reads_plainly(load: Step) -> bool:
    """Tell whether a `LoadImaged` gives a file's voxels as they lie, as `bt`'s own readers do."""
    reader = str(load.node.get("reader") or "").lower()
    turns = load.node.get("reverse_indexing") and reader == "itkreader"
    changes = turns or any(load.node.get(name) not in (None, False) for name in (*READER_OPTIONS, "swap_ij"))
    return reader in ("", "nibabelreader", "pilreader", "itkreader") and not changes
