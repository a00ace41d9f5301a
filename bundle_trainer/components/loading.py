"""A `LoadImaged` that reads every format that `bt` checks, and repairs masks as it loads them."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import ImageReader, MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import LoadImaged

from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.pictures import is_grey
from bundle_trainer.data.formats.scans import read_grid
from bundle_trainer.data.grid import InMemory, Scan, in_plane
from bundle_trainer.data.labels import IGNORED, LabelMap, LabelSchema
from bundle_trainer.data.modalities import read_modalities
from bundle_trainer.data.names import (
    PICTURES,
    file_format,
    paths,
    structures,
)
from bundle_trainer.data.spacing import with_pixel_sizes
from bundle_trainer.data.structures import read_label
from bundle_trainer.data.undrawn import DRAWN, UNDRAWN, empty_slices, undrawn_outputs
from bundle_trainer.errors import InputError
from bundle_trainer.tensors import bare


class LoadScansd(LoadImaged):
    """Load `read` fields with `bt`'s readers, and the other keys as `LoadImaged` does.

    `read` gives each such field the axis for its channels. `channels` is the count that the network takes, so that
    a picture loses its transparency or its three equal colours. With 2 `dimensions`, X×Y×1 becomes X×Y. The field
    `label` is a mask: `segments` gives its named segments their values, `align` resamples it onto the field
    `image_key`, and `label_map` holds pairs of old and new values. `align_images` resamples the files of any other
    field onto the first. The voxels of the value `ignore` become background, and are marked in a field of their own,
    which `ignored_with_channel` gives an axis for channels. With `pixel_sizes`, an image without a header gets the
    `spacing` of its case.

    That field also marks the empty slices, if `undrawn` says so, and with `unlabelled` all of a case without a label.
    `slice_step` is the one at which the masks were drawn.
    With `classes`, the pairs of each output's value and name, another field tells which of them a case leaves undrawn.
    """

    def __init__(
        self,
        keys: Sequence[str] | str,
        *,
        read: Mapping[str, int | None] | None = None,
        channels: int | None = None,
        dimensions: int | None = None,
        image_key: str = "image",
        label_is_mask: bool = True,
        segments: Mapping[str, int] | None = None,
        align: bool = False,
        align_images: bool = False,
        label_map: Sequence[Sequence[int]] = (),
        ignore: int | None = None,
        ignored_with_channel: bool = False,
        pixel_sizes: bool = False,
        undrawn: Sequence[str] = (),
        slice_step: int = 0,
        unlabelled: bool = False,
        classes: Sequence[tuple[int, str]] = (),
        **options: Any,
    ) -> None:
        super().__init__(keys, **options)
        self.read = dict(read or {})
        self.channels = channels
        self.dimensions = dimensions
        self.image_key = image_key
        self.label_is_mask = label_is_mask
        self.segments = dict(segments or {})
        self.align = align
        self.align_images = align_images
        self.label_map = [(old, new) for old, new in label_map]
        self.ignore, self.ignored_with_channel = ignore, ignored_with_channel
        self.pixel_sizes, self.slice_step = pixel_sizes, slice_step
        self.undrawn, self.unlabelled, self.classes = tuple(undrawn), unlabelled, [tuple(pair) for pair in classes]
        self.rows_first = options.get("reverse_indexing") is False

    def __call__(self, data: Mapping[Hashable, Any], reader: ImageReader | None = None) -> dict[Hashable, Any]:
        case, grid = dict(data), None
        has_no_label = self.unlabelled and "label" in self.keys and "label" not in case
        fields = self.key_iterator(
            {"label": None} | case if has_no_label else case, self.meta_keys, self.meta_key_postfix
        )
        for key, meta_key, postfix in sorted(fields, key=lambda field: field[0] == "label"):
            if key == "label" and has_no_label:
                case[key] = _blank(case[self.image_key])
                continue
            if isinstance(given := case[key], InMemory):
                scan = self._as_network_takes(given.scan, [given.name])
                loaded = self._loader(given.name, self._reader(key, [given.name], scan, given.has_channel_axis))
            elif key in self.read:
                files = paths(case[key]) or case[key]
                scan = self._scan(key, files, case, grid)
                grid = scan.without_voxels() if key == self.image_key else grid
                loaded = self._loader(files if structures(case[key]) else case[key], self._reader(key, files, scan))
            else:
                loaded = self._loader(case[key], reader)
            if self._loader.image_only:
                case[key] = loaded
            else:
                case[key], case[meta_key or f"{key}_{postfix}"] = loaded
            if key == "label" and key not in self.read and self.label_is_mask and grid:
                _give_spacing(case[key], grid)
            if key == "label" and key in self.read and self.label_is_mask:
                _round_alike(case[key], case.get(self.image_key))
        if "label" in self.keys and "label" in case:
            self._read_values(case, data, has_no_label)
        return case

    def _read_values(self, case: dict[Hashable, Any], fields: Mapping[Hashable, Any], has_no_label: bool) -> None:
        label, mapped = case["label"], LabelMap(dict(self.label_map))
        skipped = _empty_slices(label, self.slice_step) if "slices" in self.undrawn else None
        if self.label_map and not has_no_label:
            mapped.apply(bare(label))
        if self.ignore is not None or skipped is not None or self.unlabelled:
            marks = _set_aside(label, self.ignore)
            bare(marks).add_(has_no_label if skipped is None else skipped)
            case[IGNORED] = marks[None] if self.ignored_with_channel else marks
        if self.classes:
            values, names = zip(*self.classes, strict=True)
            labels = LabelSchema("masks", names, values, label_map=mapped, undrawn=self.undrawn)
            present = [value for value in values if (bare(label) == value).any()]
            case[UNDRAWN] = torch.tensor(undrawn_outputs(fields, present, labels))
            case.pop(DRAWN, None)  # Lists of unequal lengths could not be stacked.

    def _scan(self, key: str, files: Any, case: Mapping[Hashable, Any], grid: Scan | None) -> Scan:
        if key == "label" and self.label_is_mask:
            image = grid or self._grid(case.get(self.image_key))
            return read_label(case[key], image, self.segments, self.align)[0]
        scan = self._as_network_takes(read_modalities(files, self.align_images), files)
        return with_pixel_sizes(scan, case) if self.pixel_sizes else scan

    def _as_network_takes(self, scan: Scan, files: Any) -> Scan:
        if not _is_picture(files) or scan.bands or self.channels not in (1, 3):
            return scan
        if self.channels == 1 and not is_grey(scan):
            raise InputError(f"{files[0]} is in colour but the bundle takes 1 channel. Save it in grey.")
        return replace(scan, array=scan.array[: self.channels])

    def _reader(self, key: str, files: Any, scan: Scan, keeps_axis: bool = False) -> "_Loaded":
        if self.dimensions == 2:
            scan = scan.with_rank(2)
        if _is_picture(files) and self.rows_first:
            scan = Scan(scan.array.swapaxes(1, 2))
        return _Loaded(scan, self.read[key], keeps_axis)

    def _grid(self, image: Any) -> Scan | None:
        """Return the grid of an image that something else loads, or has loaded."""
        if not hasattr(image, "meta"):
            return read_modalities(paths(image), self.align_images) if paths(image) else None
        file = str(image.meta.get("filename_or_obj"))
        suffix = file_format(file)
        if suffix not in ("", ".npy", *PICTURES) or Path(file).is_dir() or is_dicom(Path(file)):
            return read_grid(file)
        shape = [int(size) for size in image.meta["spatial_shape"]]
        shape = shape[::-1] if suffix in PICTURES and self.rows_first else shape
        affine = image.meta.get("original_affine")
        return Scan(np.broadcast_to(0, (1, *shape)), None if affine is None else to_affine_nd(3, np.asarray(affine)))


def _blank(image: Any) -> Any:
    """Return an empty mask on an image's grid, as a reader would give it."""
    axis = image.meta.get("original_channel_dim")
    grid = bare(image).select(int(axis), 0) if isinstance(axis, int | np.integer) else bare(image)
    return MetaTensor(torch.zeros(grid.shape), meta=copy.deepcopy(image.meta) | {"original_channel_dim": float("nan")})


def _empty_slices(label: Any, step: int) -> torch.Tensor:
    drawn = bare(label).numpy() != 0
    spacing = np.linalg.norm(np.asarray(label.affine)[:3, :3], axis=0).tolist() if hasattr(label, "affine") else None
    return torch.from_numpy(empty_slices(drawn.squeeze(), spacing, step).reshape(drawn.shape))


def _set_aside(label: Any, value: int | None) -> Any:
    """Make a value background, and return a mask of where it was, with the label's type and position."""
    places, marks = bare(label).float() == (np.nan if value is None else value), copy.deepcopy(label)
    bare(marks).copy_(places)
    bare(label)[places] = 0
    return marks


def _is_picture(files: Any) -> bool:
    return len(files) == 1 and file_format(files[0]) in PICTURES


def _round_alike(label: Any, image: Any) -> None:
    """Give a mask the very affine of its image, which another reader may have rounded otherwise."""
    own, other = (getattr(each, "affine", np.zeros(())) for each in (label, image))
    if own.ndim and own.shape == other.shape and np.allclose(own, other, atol=1e-3):
        label.affine = image.affine.clone()


def _give_spacing(label: Any, image: Scan) -> None:
    """Keep a mask that MONAI read in step with its radiograph, whose spacing it may not know."""
    fits = hasattr(label, "meta") and tuple(label.meta.get("spatial_shape", ()))[:2] == image.shape
    if fits and image.affine is not None:
        label.affine = in_plane(image.affine)


class _Loaded(ImageReader):
    """Hand a scan to MONAI's loader as a reader would, so that it gets the usual type and metadata."""

    def __init__(self, scan: Scan, channel_axis: int | None, keeps_axis: bool) -> None:
        self.scan, self.channel_axis = scan, channel_axis
        self.keeps_axis = channel_axis == -1 or (keeps_axis and channel_axis == 0)

    def verify_suffix(self, filename: Any) -> bool:
        return True

    def read(self, data: Any, **options: Any) -> Scan:
        return self.scan

    def get_data(self, img: Scan) -> tuple[np.ndarray, dict[str, Any]]:
        meta: dict[str, Any] = {"spatial_shape": np.array(img.shape), "space": "RAS"}
        if img.affine is not None:
            affine = in_plane(img.affine) if len(img.shape) == 2 else img.affine
            meta |= {"affine": affine.copy(), "original_affine": affine.copy()}
        if len(img.array) == 1 and not self.keeps_axis:
            array, meta["original_channel_dim"] = img.array[0], float("nan")
        else:
            array, meta["original_channel_dim"] = (
                np.moveaxis(img.array, 0, self.channel_axis or 0),
                self.channel_axis or 0,
            )
        return np.array(array, array.dtype.newbyteorder("="), order="C"), meta
