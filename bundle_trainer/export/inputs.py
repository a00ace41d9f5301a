"""Decide in what form an export takes its images, and put a real or a synthetic case into that form."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import Step, steps_of
from bundle_trainer.data.case import Split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import Scan, in_plane
from bundle_trainer.data.modalities import read_modalities
from bundle_trainer.data.names import (
    PICTURES,
    WITHOUT_POSITION,
    file_format,
    new_case,
    paths,
    scan_suffix,
)
from bundle_trainer.data.spacing import with_pixel_sizes
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.rewriting.repairs import MONAI_READS, why_read

_USUAL_SIZE, _LARGEST_SIZE = 64, 128
# An axis that is no longer may hold an array's channels.
_SHORT_SIDE = 8


@dataclass(frozen=True)
class InputLayout:
    """The files of a case. `counts` has each field's number of files: one, or one for each of `channels`."""

    ending: str
    counts: Mapping[str, int]
    channels: int

    @property
    def is_numbered(self) -> bool:
        return dict(self.counts) != {"image": 1}

    @property
    def numbers(self) -> dict[str, list[str]]:
        """The number at the end of each file's name, where a case has several."""
        numbers = (f"{number:04}" for number in range(sum(self.counts.values())))
        return {field: [next(numbers) for _ in range(count)] for field, count in self.counts.items()}

    def names(self, case: str) -> dict[str, list[str]]:
        if not self.is_numbered:
            return {"image": [case + self.ending]}
        return {field: [f"{case}_{each}{self.ending}" for each in numbers] for field, numbers in self.numbers.items()}


def layout_of(model: Model, split: Split) -> InputLayout:
    """Return the form nearest to the training data's that MONAI's own readers give the transforms rightly."""
    expected, fields = model.spec.expected, model.inference.fields
    example = next((case.fields for case in (*split.train, *split.val)), {})
    files = paths(example.get(fields[0]))
    ending = _ending(model, files, expected)
    in_files = max(model.profile.channels, default=None) if model.profile else None
    channels = expected.channels or in_files or 1
    counts = {field: len(paths(example.get(field))) or 1 for field in fields}
    if "image" in counts and channels > 1 and ending.startswith(".nii"):
        # MONAI stacks several files along the first axis, and finds the channels of one file along its fourth.
        if expected.channel_axis == -1:
            counts["image"] = 1
        elif expected.channel_axis == 0 or expected.dimensions == 2:
            counts["image"] = channels
    return InputLayout(ending, counts, channels)


def misread_files(model: Model, cases: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the files that MONAI's own readers would give the model otherwise than `bt` does, each with how."""
    load, steps, expected = load_step(model), _steps(model), model.spec.expected
    if load is None:
        return {}
    one_channel, found = replace(expected, channels=1), dict[str, str | None]()
    for field in model.inference.fields:
        for fields in cases:
            files, sizes = paths(fields.get(field)), {"spacing": fields.get("spacing")}
            wanted = expected if len(files) == 1 else one_channel
            found |= {file: why_read(field, load, steps, [new_case({field: file} | sizes)], wanted) for file in files}
    return {file: reason for file, reason in found.items() if reason}


def load_step(model: Model) -> Step | None:
    return next((step for step in _steps(model) if step.kind == "LoadImage" and step.keys), None)


def place_case(model: Model, fields: Mapping[str, Any], layout: InputLayout, folder: Path, name: str) -> bool:
    """Put a case's files into `folder`. Tell whether any had to be converted."""
    converted, misread = False, misread_files(model, [fields])
    for field, names in layout.names(name).items():
        sources, targets = paths(fields[field]), [folder / each for each in names]
        fits = len(sources) == len(targets) and all(scan_suffix(file) == layout.ending for file in sources)
        if fits and misread.keys().isdisjoint(sources) and not (model.align_images and len(sources) > 1):
            for source, target in zip(sources, targets, strict=True):
                shutil.copyfile(source, target)
        elif layout.ending in (".jpg", ".jpeg"):
            raise InputError(f"JPEG would change the pixels of {sources[0]}.")
        else:
            scan = read_modalities(sources, model.align_images)
            scan = scan.with_rank(2) if model.spec.expected.dimensions == 2 else scan
            scan = with_pixel_sizes(scan, fields) if model.spec.expected.takes_pixel_sizes else scan
            # A picture loses its transparency and its repeated colours, as in training.
            _write(Scan(scan.array[: layout.channels if field == "image" else 1], scan.affine), targets)
            converted = True
    return converted


def odd_case(layout: InputLayout, folder: Path, source: str, name: str) -> dict[str, Any] | None:
    """Write the case `source` again with about an eighth cut off, so that its sides are odd, and return its fields."""
    if layout.ending not in (".nii", ".nii.gz", ".npy", *PICTURES):
        return None
    for originals, names in zip(layout.names(source).values(), layout.names(name).values(), strict=True):
        for original, file in zip(originals, names, strict=True):
            scan = read_image(folder / original)
            kept = (slice(side * 7 // 8 - 1 | 1 if side > _SHORT_SIDE else side) for side in scan.shape)
            _write(Scan(scan.array[:, *kept], scan.affine), [folder / file])
    return {field: _as_field([folder / each for each in names]) for field, names in layout.names(name).items()}


def _as_field(files: list[Path]) -> str | list[str]:
    return str(files[0]) if len(files) == 1 else list(map(str, files))


def synthetic_case(model: Model, layout: InputLayout, folder: Path, name: str, seed: int) -> dict[str, Any]:
    """Write smooth noise with the size, spacing and intensities of the training data, and return its fields."""
    expected, profile, random = model.spec.expected, model.profile, np.random.default_rng(seed)
    dimensions = expected.dimensions or (2 if layout.ending in PICTURES else 3)
    usual = expected.patch.size if expected.patch else (_USUAL_SIZE,) * dimensions
    shape = [min(int(size), _LARGEST_SIZE) for size in (profile.shape.median if profile and profile.shape else usual)]
    spacing = profile.spacing.median if profile and profile.spacing else expected.spacing or ()
    low, high = profile.intensity.median if profile and profile.intensity else expected.window or (0, 255)
    affine = np.diag([*spacing, 1, 1, 1, 1][:4]).astype(float)
    affine[:3, 3] = (5, -7, 9)  # A mask that lost its position would otherwise pass.
    fields: dict[str, Any] = {}
    for field, names in layout.names(name).items():
        channels = layout.channels if field == "image" else len(names)
        noise = gaussian_filter(random.normal(size=(channels, *shape)), [0, *[1 + seed % 3] * len(shape)])
        share = (noise - noise.min()) / np.ptp(noise)
        voxels = share > 0.5 if field == "label" else low + share * (high - low)
        depth = np.uint16 if high >= 2**8 and channels == len(names) else np.uint8
        kind = depth if layout.ending in PICTURES else np.float32
        files = [folder / each for each in names]
        _write(Scan(voxels.astype(kind), affine), files)
        fields[field] = _as_field(files)
    return fields


def _ending(model: Model, files: list[str], expected: Expectations) -> str:
    if not files:  # The bundle trained on its own data.
        assert model.training
        written = json.dumps([model.training.config, model.inference.config]).lower()
        return ".png" if expected.dimensions != 3 and any(each in written for each in PICTURES) else ".nii.gz"
    ending, load = file_format(files[0]), load_step(model)
    if model.spec.expected.takes_pixel_sizes and ending in WITHOUT_POSITION and model.needs_position:
        return ".nii.gz"
    has_own_reader = load is None or "reader" in load.node
    is_known = ending in MONAI_READS or (has_own_reader and ending in (".nrrd", ".mha", *PICTURES))
    if is_known and not misread_files(model, [{"image": files}]):
        return ending
    if ending in PICTURES:
        # JPEG would change the pixels of a picture that has to be converted.
        return ".png" if all(map(_converts_to_png, files)) else ".nii.gz"
    return ending if ending in MONAI_READS else ".nii.gz"


def _converts_to_png(file: str) -> bool:
    try:
        return _png_holds(read_image(file).array)
    except InputError:  # The file has gone since training.
        return not scan_suffix(file).startswith(".tif")


def _png_holds(channels: np.ndarray) -> bool:
    """Tell whether MONAI would get these numbers back from a PNG."""
    return len(channels) <= {"uint8": 4, "uint16": 1}.get(channels.dtype.name, 0)


def _write(scan: Scan, files: list[Path]) -> None:
    """Write all channels into one file, or each into its own."""
    for file, channels in zip(files, np.split(scan.array, len(files)), strict=True):
        if scan_suffix(file) in PICTURES:
            if not _png_holds(channels):
                raise InputError(f"{file.name} cannot hold {len(channels)} channels of {channels.dtype}.")
            Image.fromarray(channels[0].T if len(channels) == 1 else channels.T).save(file)
        elif file.suffix == ".npy":
            np.save(file, channels[0] if len(channels) == 1 else channels)
        else:
            voxels = channels[0] if len(channels) == 1 else np.moveaxis(channels, 0, -1)
            affine = np.eye(4) if scan.affine is None else scan.affine
            affine = in_plane(affine) if len(scan.shape) == 2 else affine
            nibabel.save(nibabel.Nifti1Image(voxels.astype(np.float32), affine), file)


def _steps(model: Model) -> list[Step]:
    return steps_of(Config(model.inference.config), model.inference.parts.preprocessing)
