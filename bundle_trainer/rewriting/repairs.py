"""Fit the data to the bundle as it is loaded, so that no file of the user's changes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.bundle import code
from bundle_trainer.bundle.transforms import Step, channel_axis, inserted, loader_steps, patch_of
from bundle_trainer.data.case import Case
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.scans import monai_misreads, read_grid
from bundle_trainer.data.formats.segments import match_segments, segment_key
from bundle_trainer.data.grid import Scan, mismatch
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import PICTURES, paths, scan_suffix
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change, Draft, warning
from bundle_trainer.wording import times

OUR_LOADER = "bundle_trainer.components.loading.LoadScansd"
MONAI_READS = (".nii", ".nii.gz", ".npy", ".png", ".jpg", ".jpeg", ".bmp")
_SIZED = "with the listed size of the pixels"
READER_OPTIONS = ("converter", "channel_dim", "as_closest_canonical")


def repair_loading(draft: Draft) -> Iterator[Change]:
    """Swap `LoadImaged` for our subclass where a format or an option needs it, and only there."""
    settings, split = draft.settings, draft.split
    cases, expected = split.cases, draft.spec.expected
    segments = match_segments(split.segments, expected.labels.by_value, settings.label_map)
    loads = {
        step.id: (step, steps)
        for steps in _pipelines(draft)
        for step in steps
        if step.kind == "LoadImage" and step.keys is not None
    }
    whole_images = draft.labels.are_columns or any(isinstance(case.fields.get("label"), int | float) for case in cases)
    loads_label = any("label" in (step.keys or ()) for step, _ in loads.values())
    if not loads_label and (settings.align_labels or (settings.label_map and not whole_images)):
        raise InputError(
            f"{'--align-labels' if settings.align_labels else '--label-map'} works only where the bundle loads the "
            "field `label` with LoadImaged, and this one does not. Drop it, and convert the masks beforehand."
        )

    if draft.unknown and not loads_label:
        raise InputError(
            f"{draft.unknown}: that works only where the bundle loads the field `label` with LoadImaged, and this one "
            "does not. Choose another bundle."
        )

    if (
        settings.align_images
        and _has_modalities(cases)
        and not any("image" in (step.keys or ()) for step, _ in loads.values())
    ):
        raise InputError(
            "--align-images works only where the bundle loads the field `image` with LoadImaged, and this one does "
            "not. Drop it, and resample the scans beforehand."
        )

    for step, steps in loads.values():
        keys = step.keys or ()
        reasons = {
            key: _why_read_mask(key, expected, draft) or why_read(key, step, steps, cases, expected) for key in keys
        }
        if "label" in keys and expected.label_is_mask:
            reasons["label"] = reasons["label"] or _why_follow_image(step, cases)
        reasons = {key: reason for key, reason in reasons.items() if reason}
        aligns = settings.align_images and "image" in keys and _has_modalities(cases)
        reasons |= {"image": "with its modalities on the grid of the first"} if aligns else {}
        for key in [key for key in keys if key not in reasons]:
            yield from _unmended(step, cases, key, key == "label" and expected.label_is_mask)
        options: dict[str, Any] = {}
        if reasons:
            axes = {key: channel_axis([one for one in steps if one.changes(key)]) for key in reasons}
            options = {"read": axes, "channels": expected.channels, "label_is_mask": expected.label_is_mask}
            options |= {"dimensions": 2} if expected.dimensions == 2 else {}
        options |= {"align_images": True} if aligns else {}
        options |= {"pixel_sizes": True} if reasons.get("image") == _SIZED else {}
        said = [f"read each {key} {reason}" for key, reason in reasons.items()]
        if "label" in reasons:
            image_key = "image" if "image" in (expected.loaded or ()) else (expected.loaded or keys)[0]
            # As keys, the names cannot be taken for config syntax.
            named = {segment_key(name): value for name, value in segments.items()}
            options |= {"image_key": image_key, "segments": named, "align": settings.align_labels}
        if "label" in keys and settings.label_map:
            options["label_map"] = [list(pair) for pair in settings.label_map.items()]
            said.append(f"map the labels {str(LabelMap(settings.label_map)).replace(',', ', ')}")
        if "label" in keys and draft.unknown:
            options |= _unknown_options(draft)
            ignored = "that are not known" if settings.ignore_label is None else f"of the label {settings.ignore_label}"
            said.append(f"set the voxels {ignored} aside")
        if options:
            own = dict(draft.config[step.id])
            if reasons.keys() == set(keys):
                own.pop("reader", None)
            yield Change(" and ".join(said), {step.id: own | options | {"_target_": OUR_LOADER}})


def _unknown_options(draft: Draft) -> dict[str, Any]:
    settings, labels = draft.settings, draft.labels
    options: dict[str, Any] = {} if settings.ignore_label is None else {"ignore": settings.ignore_label}
    if settings.ignore_label is None or draft.split.unlabelled:
        options["unlabelled"] = True
    if settings.undrawn:
        options["undrawn"] = list(settings.undrawn)
    if "slices" in settings.undrawn and draft.split.slice_step:
        options["slice_step"] = draft.split.slice_step
    if draft.has_undrawn_classes:
        classes = labels.by_value or {value: str(value) for value in sorted(draft.spec.expected.values or ())}
        options["classes"] = [[value, code.literal(name)] for value, name in classes.items()]
    return options


def pad_small_images(draft: Draft) -> Iterator[Change]:
    """Pad before a crop that an image may not fill. Padding leaves a large enough image as it is."""
    dimensions, done = draft.spec.expected.dimensions or 3, set()
    for steps in _pipelines(draft):
        crop, patch = next(((one, size) for one in steps if (size := patch_of(one, steps, dimensions))), (None, None))
        if not crop or not patch or patch.padded or not crop.keys or crop.id in done:
            continue
        if draft.split.fits_patch and not patch.trimmed_first:
            continue
        guides = [crop.argument(name) for name in ("label_key", "image_key", "w_key")]
        keys = list(dict.fromkeys([*crop.keys, *filter(None, guides)]))
        size = crop.argument("spatial_size", "roi_size")
        pad = {"_target_": "SpatialPadd", "keys": keys, "spatial_size": size, "allow_missing_keys": True}
        # Places to crop at may be listed ahead of the crop, and padding would move them.
        first = next(one for one in steps if one is crop or one.kind.endswith("ToIndices"))
        done.add(crop.id)
        reason = f"pad the images that are smaller than the patch of {times(patch.size)}"
        edits = inserted(draft.config, first.id, pad)
        if draft.settings.check:  # The check has named each such image.
            yield Change(reason, edits)
        else:
            yield warning(f"Any image smaller than the patch of {times(patch.size)} is padded.", edits)


def _pipelines(draft: Draft) -> Iterator[list[Step]]:
    """Yield the transforms of each side that gets the user's cases, or of both if the bundle keeps its own."""
    split, ids = draft.split, draft.ids
    relabels = draft.settings.label_map or draft.settings.ignore_label is not None or draft.unknown
    mends_own = not (split.train or split.val) and (relabels or draft.settings.align_labels)
    for cases, loader in ((split.train, ids.train_loader), (split.val, ids.val_loader)):
        if cases or mends_own or (draft.settings.val_split == "bundle" and relabels):
            yield loader_steps(draft.config, loader)


def _has_modalities(cases: Sequence[Case]) -> bool:
    return any(len(paths(case.fields.get("image"))) > 1 for case in cases)


def _why_read_mask(key: str, expected: Expectations, draft: Draft) -> str | None:
    if key != "label" or not expected.label_is_mask:
        return None
    if draft.settings.align_labels:
        return "onto its image's grid"
    return "by the names of its segments" if draft.split.segments else None


def _why_follow_image(load: Step, cases: Sequence[Case]) -> str | None:
    """A mask may fit its image voxel for voxel although its header differs. Transforms must then treat both alike."""
    if _reads_its_own_way(load):
        return None
    for case in cases:
        images, labels = paths(case.fields.get("image")), paths(case.fields.get("label"))
        if images and labels and _may_lie_apart(images[0], labels[0]):
            return "with its image's position"
    return None


def _may_lie_apart(image: str, label: str) -> bool:
    suffixes = {_format(image), _format(label)}
    if suffixes & {"", ".npy"} or suffixes <= set(PICTURES):
        return False
    if not suffixes <= {".nii", ".nii.gz"}:
        return True
    with suppress(InputError):  # The check, or else loading, names a faulty file.
        mask, grid = read_grid(label), read_grid(image)
        is_alike = mask.shape == grid.shape and mismatch(mask, Scan(grid.array, grid.affine)) is None
        return (not is_alike or _round_apart(mask, grid)) and mismatch(mask, grid) is None
    return False


def _round_apart(mask: Scan, image: Scan) -> bool:
    """The last digits of an oblique affine decide whether `Spacingd` shifts its grid by half a voxel."""
    one, other = (np.eye(3) if scan.affine is None else scan.affine[:3, :3] for scan in (mask, image))
    return bool(max(map(np.count_nonzero, (one, other))) > 3) and not np.array_equal(one, other)


def why_read(key: str, load: Step, steps: Sequence[Step], cases: Sequence[Case], expected: Expectations) -> str | None:
    """Say why MONAI's own readers would not give the bundle what it takes from this field."""
    if _names_a_reader(load):
        return None  # The bundle chose its reader, and knows what that returns.
    if key == "image" and expected.takes_pixel_sizes and any(spacing_of(case.fields) for case in cases):
        return _SIZED
    fields = [paths(case.fields.get(key)) for case in cases]
    files = [file for field in fields for file in field]
    suffixes = set(map(_format, files))
    if "" in suffixes:
        return None
    if foreign := suffixes.difference(MONAI_READS):
        return f"from {', '.join(sorted(foreign))} files"
    if any(len(field) > 1 for field in fields) and ".npy" not in suffixes:
        return "from one file for each modality"
    if not _reads_its_own_way(load) and (reason := _first_misread(key, steps, files, expected)):
        return reason
    stacked = key == "image" and (expected.channels or 1) > 1 and expected.dimensions == 3
    if stacked and files and suffixes <= {".nii", ".nii.gz"} and expected.channel_axis == 0:
        return "with its channels first"
    return None


def _first_misread(key: str, steps: Sequence[Step], files: Sequence[str], expected: Expectations) -> str | None:
    is_mask = key == "label" and expected.label_is_mask
    axis = channel_axis([step for step in steps if step.changes(key)])
    channels = 1 if is_mask and axis != -1 else expected.channels if key == "image" else None
    reasons = (monai_misreads(file, is_mask, channels, expected.dimensions) for file in files)
    return next(filter(None, reasons), None)


def _unmended(load: Step, cases: Sequence[Case], key: str, is_mask: bool) -> Iterator[Change]:
    """Warn where the check has seen a file otherwise than the bundle's own way of reading may."""
    files = (file for case in cases for file in paths(case.fields.get(key)))
    for file in files if _reads_its_own_way(load) else ():
        if reason := monai_misreads(file, is_mask, None, None):
            yield warning(
                f"`bt` checks and scores {file} {reason}, but the bundle reads its {key} its own way, in `{load.id}`. "
                "Make sure that it does the same, or save such files anew.",
                {},
            )
            return


def _names_a_reader(load: Step) -> bool:
    reader = str(load.config.get(f"{load.id}#reader") or "").lower()
    return reader not in ("", "nibabelreader", "pilreader") and (reader != "itkreader" or bool(find_spec("itk")))


def _reads_its_own_way(load: Step) -> bool:
    return _names_a_reader(load) or any(load.node.get(name) not in (None, False) for name in READER_OPTIONS)


def _format(file: str) -> str:
    return scan_suffix(file) or ".dcm" * (Path(file).is_dir() or is_dicom(Path(file)))
