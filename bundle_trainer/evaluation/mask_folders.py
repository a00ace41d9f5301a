"""Score a folder of masks that no model of `bt`'s need have made."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bundle_trainer.data.alignment import misfit
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.scans import read_grid, read_image
from bundle_trainer.data.formats.segments import segment_key, segment_names
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.data.layouts.given_masks import masks_for
from bundle_trainer.data.names import main_path, paths
from bundle_trainer.data.structures import read_label
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.inference.opening import holds_runs
from bundle_trainer.rewriting.classes import classes_of_masks
from bundle_trainer.settings import Settings, flag

if TYPE_CHECKING:
    import torch

    from bundle_trainer.tasks.values import Scorer


# The options that tell the classes, which a model knows by itself.
FOR_MASKS = ("classes", "regions")


def is_mask_folder(folder: Path) -> bool:
    return folder.is_dir() and not holds_runs(folder) and not (folder / "configs").exists()


def refuse_unfit_for_masks(folder: Path, settings: Settings) -> None:
    if not settings.data:
        raise InputError(f"{folder} is no run and no bundle. If it holds masks, name the true ones with --data PATH.")
    for name in ("weights", "set", "config", "task"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} is for a bundle, but {folder} is taken for a folder of masks. Drop it.")


def score_masks(
    folder: Path, split: Split, patients: Mapping[str, str], settings: Settings, tolerance: float
) -> "Scorer":
    """The folder's masks hold the same values as the true ones, and so `--label-map` applies to both."""
    import torch

    from bundle_trainer.tasks.segmentation.scoring import MaskScorer

    files, classes = masks_for(split.val, folder), classes_of_masks(split, settings)
    if same := [case.name for case in split.val if files[case.name] in paths(case.fields["label"])]:
        emit("warning", f"The mask of {same[0]} in {folder} is the very file that it is scored against.")
    total = len({*patients.values()} or split.val)
    scorer = MaskScorer(classes.names, classes.overlap, total, tolerance)
    for case in scorer.expect(split.val, patients):
        try:
            image = read_grid(str(main_path(case.fields)))
            truth = _values(case.fields["label"], image, split.segments, settings)
            ignored = torch.from_numpy(np.isin(truth, [] if classes.ignored is None else [classes.ignored]))
            found, true = (
                _given(files[case.name], image, split, classes, settings),
                torch.from_numpy(classes.encode(truth)),
            )
            scorer.add_masks(case, image, partial(_voxels, case), found, true, ignored)
        except InputError as error:
            raise InputError(f"Cannot score {files[case.name]} as {case.name}: {error}") from None
        emit("progress", "Evaluating", done=len(scorer.table.rows), total=total)
    return scorer


def _given(file: str, image: Scan, split: Split, classes: LabelSchema, settings: Settings) -> "torch.Tensor":
    """A file that names its segments is read by those names alone, since each file may number them otherwise."""
    import torch

    if (names := segment_names(Path(file))) is None:
        values = _values(file, image, {}, settings)
        _refuse_other_values(values, split, classes)
        return torch.from_numpy(classes.encode(values))
    outputs, unmapped = _outputs_by_name(list(names), split, classes), settings.replace(label_map={})
    if not classes.regions:
        return torch.from_numpy(_values(file, image, {name: outputs.get(name, 0) for name in names}, unmapped))
    each_alone = ({name: int(outputs.get(name) == at) for name in names} for at in range(len(classes.names)))
    return torch.from_numpy(np.concatenate([_values(file, image, alone, unmapped) > 0 for alone in each_alone]))


def _outputs_by_name(names: Sequence[str], split: Split, classes: LabelSchema) -> dict[str, int]:
    """Segments that are left over once every class has one count as background."""
    known = {segment_key(name): output for output, name in enumerate(classes.names)}
    for value, name in () if classes.regions else split.classes.items():  # Also those that `--label-map` merges.
        known.setdefault(segment_key(name), classes.values.index(classes.label_map(value)))
    outputs = {name: known[key] for name in names if (key := segment_key(name)) in known}
    wanted = range(0 if classes.regions else 1, len(classes.names))
    if len(names) == len(wanted) == 1:
        return {names[0]: wanted[0]}
    strays = [name for name in names if name not in outputs]
    if strays and (lacking := [classes.names[at] for at in wanted if at not in outputs.values()]):
        raise InputError(
            f"it has the segment {strays[0]!r}, and none for the class {lacking[0]}. Rename its segments, or name the "
            f"true masks' classes alike with {'--regions' if classes.regions else '--classes'}."
        )
    return outputs


def _values(label: Any, image: Scan, segments: Mapping[str, int], settings: Settings) -> np.ndarray:
    mask, _ = read_label(label, image, segments, settings.align_labels)
    if difference := misfit(mask, image):
        raise InputError(difference)
    if len(mask.array) > 1 or (mask.array.dtype.kind == "f" and (mask.array % 1).any()):
        raise InputError("a mask has several channels or fractions. Give one whole label value for each voxel.")
    values = np.ascontiguousarray(mask.array, np.int32)
    LabelMap(settings.label_map).apply(values)
    return values


def _refuse_other_values(mask: np.ndarray, split: Split, classes: LabelSchema) -> None:
    true = {0, *classes.values, *(value for region in classes.regions or () for value in region)}
    true.update(share.value for share in (split.profile.classes if split.profile else ()))
    if others := sorted(set(np.unique(mask).tolist()) - true - {classes.ignored}):
        raise InputError(
            f"it holds the value {others[0]}, but the true masks hold {', '.join(map(str, sorted(true)))}. "
            f"Say which of those it stands for, with --label-map {others[0]}=VALUE."
        )


def _voxels(case: Case) -> "torch.Tensor":
    import torch

    return torch.from_numpy(read_image(str(main_path(case.fields))).array[:1].astype("float32"))
