"""Score a folder of masks that no model of `bt`'s need have made."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bundle_trainer.api.checking import DataError, sound_split
from bundle_trainer.api.models import holds_runs
from bundle_trainer.bundle.expectations import Expectations
from bundle_trainer.data.alignment import misfit
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.formats.scans import read_grid, read_image
from bundle_trainer.data.formats.segments import match_segments, segment_names
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.label_map import LabelMap
from bundle_trainer.data.layouts.given_masks import masks_for
from bundle_trainer.data.names import main_path, paths
from bundle_trainer.data.structures import read_label
from bundle_trainer.errors import InputError
from bundle_trainer.plan.classes import classes_of_masks
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.settings import Settings, flag

if TYPE_CHECKING:
    import torch

    from bundle_trainer.tasks.values import Scorer


def is_mask_folder(folder: Path) -> bool:
    return folder.is_dir() and not holds_runs(folder) and not (folder / "configs").exists()


def labelled_cases(folder: Path, settings: Settings, section: str | None) -> Split:
    """Return the checked cases of `--data`, all as `val`."""
    if not settings.data:
        raise InputError(f"{folder} is no run and no bundle. If it holds masks, name the true ones with --data PATH.")
    for name in ("weights", "set", "config", "task"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} is for a bundle, but {folder} is taken for a folder of masks. Drop it.")
    expected = Expectations(fields=("image", "label"), loaded=("image", "label"))
    found = sound_split(settings, expected, validate=False, section=section)
    checked = check_split(replace(found, train=(), val=found.train), settings, expected)
    if checked.errors and settings.check:
        raise DataError(Check(replace(checked.split, findings=checked.errors)), "score")
    if not all(paths(case.fields.get("label")) for case in checked.split.val):
        raise InputError("Some cases of --data have no mask to compare with. Name the true masks with --labels.")
    return checked.split


def score_masks(
    folder: Path, split: Split, patients: Mapping[str, str], settings: Settings, tolerance: float
) -> "Scorer":
    """The folder's masks hold the same values as the true ones, and so `--label-map` applies to both."""
    import torch

    from bundle_trainer.tasks.masks.scoring import MaskScorer

    files, classes = masks_for(split.val, folder), classes_of_masks(split, settings)
    if same := [case.name for case in split.val if files[case.name] in paths(case.fields["label"])]:
        emit("warning", f"The mask of {same[0]} in {folder} is the very file that it is scored against.")
    total = len({*patients.values()} or split.val)
    scorer = MaskScorer(classes.names, classes.overlap, total, tolerance)
    for case in scorer.expect(split.val, patients):
        try:
            image = read_grid(str(main_path(case.fields)))
            truth = _values(case.fields["label"], image, split.segments, settings)
            given = _values(files[case.name], image, _segments(files[case.name], split, classes), settings)
            ignored = torch.from_numpy(
                np.isin(truth, [settings.ignore_label] if settings.ignore_label is not None else [])
            )
            _refuse_other_values(given, classes, settings)
            found, true = (_as_outputs(each, classes) for each in (given, truth))
            scorer.add_masks(case, image, partial(_voxels, case), found, true, ignored)
        except InputError as error:
            raise InputError(f"Cannot score {files[case.name]} as {case.name}: {error}") from None
        emit("progress", "Evaluating", done=len(scorer.table.rows), total=total)
    return scorer


def _segments(file: str, split: Split, classes: Adaptation) -> Mapping[str, int]:
    """Named segments get the values that the true masks have for those names."""
    known = {value: name for name, value in split.segments.items()} or dict(split.classes)
    return match_segments(segment_names(Path(file)) or {}, known)


def _values(label: Any, image: Scan, segments: Mapping[str, int], settings: Settings) -> np.ndarray:
    mask, _ = read_label(label, image, segments, settings.align_labels)
    if difference := misfit(mask, image):
        raise InputError(difference)
    if len(mask.array) > 1 or (mask.array.dtype.kind == "f" and (mask.array % 1).any()):
        raise InputError("a mask has several channels or fractions. Give one whole label value for each voxel.")
    values = np.ascontiguousarray(mask.array, np.int32)
    LabelMap(settings.label_map).apply(values)
    return values


def _refuse_other_values(mask: np.ndarray, classes: Adaptation, settings: Settings) -> None:
    known: Sequence[int | None] = [0, *classes.values, settings.ignore_label]
    if not classes.regions and (others := sorted(set(np.unique(mask).tolist()).difference(known))):
        raise InputError(
            f"it holds the value {others[0]}, but the true masks hold {', '.join(map(str, classes.values))}. "
            f"Say what it stands for, as in --label-map {others[0]}={classes.values[-1]}."
        )


def _as_outputs(mask: np.ndarray, classes: Adaptation) -> "torch.Tensor":
    import torch

    if classes.regions:
        return torch.from_numpy(np.concatenate([np.isin(mask, values) for values in classes.regions]).view(np.uint8))
    outputs = np.zeros(mask.shape, np.int16)
    for output, value in enumerate(classes.values):
        outputs[mask == value] = output
    return torch.from_numpy(outputs)


def _voxels(case: Case) -> "torch.Tensor":
    import torch

    return torch.from_numpy(read_image(str(main_path(case.fields))).array[:1].astype("float32"))
