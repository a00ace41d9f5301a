"""A label that is a mask for each structure, written `{name: path}`. It is read as one mask of classes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.annotators import outlined_twice
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.formats.nifti import nifti_channels
from bundle_trainer.data.formats.one_hot import background_channel, with_channels_first
from bundle_trainer.data.formats.scans import NeedsImage, read_image, read_mask
from bundle_trainer.data.formats.segments import merge_segments, segment_file, segment_key, segment_names, segments_in
from bundle_trainer.data.grid import Scan, mismatch
from bundle_trainer.data.names import file_format, paths, scan_suffix, structures
from bundle_trainer.data.undrawn import states_drawn
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few

_MASKS_SAMPLED, _MOST_ANNOTATORS = 12, 8
_WITHOUT_CHANNELS = ("", ".dcm", ".png", ".jpg", ".jpeg", ".bmp", ".gif")


def read_label(label: Any, image: Scan | None, segments: Mapping[str, int], align: bool) -> tuple[Scan, list[str]]:
    """Read a case's field `label` as `read_mask` does, whether it is one mask or one for each structure."""
    if not (files := structures(label)):
        return read_mask(paths(label) or label, image, segments=segments, align=align)
    if image is None:
        raise NeedsImage("its structures need the image on which they were drawn. Add the image.")
    values = segments or {name: value for value, name in enumerate(files, 1)}
    unused = {segment_key(name) for name, value in values.items() if not value}
    drawn = (
        (name, _voxels(file, image, align), False) for name, file in files.items() if segment_key(name) not in unused
    )
    return merge_segments(drawn, image, values, {})


def structures_drawn_twice(label: Any, image: Scan, segments: Mapping[str, int], align: bool) -> list[tuple[str, str]]:
    """Return the pairs of a case's few structure files or segments that outline the same thing."""
    files, spelled = structures(label), {segment_key(name): name for name, value in segments.items() if value}
    with suppress(InputError):  # A structure that is no class may be faulty.
        if 0 < len(files) <= _MOST_ANNOTATORS:
            return outlined_twice({name: _voxels(file, image, align) for name, file in files.items()})
        file = segment_file(Path(paths(label)[0])) if not files and len(spelled) <= _MOST_ANNOTATORS else None
        if file and segment_names(file):
            drawn = ((spelled.get(segment_key(name)), voxels) for name, voxels, _ in segments_in(file, image, {}))
            return outlined_twice({name: voxels for name, voxels in drawn if name})
    return []


def _voxels(file: str, image: Scan, align: bool) -> np.ndarray:
    mask, _ = read_mask(file, image, align=align)
    if difference := mismatch(mask, image, file):
        raise InputError(f"{difference}. Export that mask again on the image's grid.")
    voxels: np.ndarray = mask.array != 0
    marked = mask.array[voxels]
    if len(voxels) > 1 or (marked.size and not marked.min() == marked.max()):
        raise InputError(
            f"{file} holds several values, but the mask of one structure holds 0 and one other. "
            "If it is a map of classes, choose it alone with --labels."
        )
    return np.asarray(voxels[0])


def check_structures(cases: Sequence[Case], undrawn: Sequence[str] = ()) -> Iterator[Finding]:
    """A structure without a file may be absent, or just not drawn. As background, it would be learnt wrongly."""
    own = [structures(case.fields.get("label")) for case in cases]
    names = list(dict.fromkeys(name for files in own for name in files))
    for case, files in zip(cases, own, strict=True):
        is_told = states_drawn(case.fields) or {"classes", "none"}.intersection(undrawn)
        if files and not is_told and (missing := [name for name in names if name not in files]):
            message = (
                f"It has no mask for {first_few(missing)}, which other cases have. If that was left undrawn, pass "
                "--undrawn classes. If it is absent, pass --undrawn none. "
                "Or choose the structures by repeating --labels."
            )
            yield Finding("error", case.origin or case.name, message, "structures")


def number_channels(cases: Sequence[Case]) -> dict[str, int]:
    """Return the value for each channel of the masks, if the first has several. All others must be like it."""
    ordered = sorted(
        (case.fields for case in cases if "label" in case.fields), key=lambda fields: paths(fields.get("label"))
    )
    if not ordered or (first := _channels(ordered[0])) is None:
        return {}
    others = map(_channels, ordered[1 :: math.ceil(len(ordered) / _MASKS_SAMPLED)])
    masks = [first, *(each for each in others if each is not None and len(each) == len(first))]
    kept = sorted(set(range(len(first))) - {background_channel(masks)})
    return {f"channel_{place}": value for value, place in enumerate(kept, 1)}


def _channels(fields: Mapping[str, Any]) -> np.ndarray | None:
    """Return a case's mask if it has several channels, thinned out but with all its corners."""
    labels, images = paths(fields.get("label")), paths(fields.get("image"))
    if len(labels) != 1 or not images or file_format(labels[0]) in _WITHOUT_CHANNELS:
        return None
    try:
        if scan_suffix(labels[0]).startswith(".nii") and nifti_channels(labels[0]) == 1:
            return None
        mask = read_mask(labels)[0]
        image = read_image(images[0]) if len(mask.array) > 1 or mask.affine is None else None
    except (InputError, OSError):  # The check names a damaged file together with every other fault.
        return None
    channels = with_channels_first(mask, image).array
    if len(channels) == 1 or (image and len(image.array) == len(channels) > 4):  # Those are frames or slices.
        return None
    places = (np.linspace(0, side - 1, min(side, 48)).astype(int) for side in channels.shape[1:])
    return np.asarray(channels[np.ix_(np.arange(len(channels)), *places)])
