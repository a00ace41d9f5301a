"""Score a folder of masks that no model of `bt`'s need have made."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.alignment import misfit
from bundle_trainer.data.case import Split
from bundle_trainer.data.descriptions import described_by_region
from bundle_trainer.data.formats.scans import read_grid
from bundle_trainer.data.formats.segments import is_background, names_in_mask, segment_key
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.data.layouts.datalist import class_names, read_json
from bundle_trainer.data.legends import Legend, named_by_files
from bundle_trainer.data.names import DESCRIPTION, main_path, paths
from bundle_trainer.data.structures import read_label
from bundle_trainer.data.undrawn import undrawn_in_mask, unknown_voxels
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation.evaluator import CaseSet, Evaluator, ScoresAndPictures, voxels_of
from bundle_trainer.evaluation.swaps import ClassOverlaps
from bundle_trainer.events import emit
from bundle_trainer.inference.opening import holds_runs
from bundle_trainer.inference.results_folder import legend_of
from bundle_trainer.rewriting.classes import classes_of_masks
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks import task_of_masks
from bundle_trainer.tasks.values import Prediction, Scored
from bundle_trainer.wording import first_few

# The options that tell the classes, which a model knows by itself.
FOR_MASKS = ("classes", "regions")


def is_mask_folder(folder: Path) -> bool:
    return folder.is_dir() and not holds_runs(folder) and not (folder / "configs").exists()


def refuse_unfit_for_masks(folder: Path, settings: Settings) -> None:
    if not settings.data:
        raise InputError(f"{folder} is no run and no bundle. If it holds masks, name the true ones with --data PATH.")
    for name in ("weights", "set", "config", "task"):
        if getattr(settings, name) and not (name == "task" and task_of_masks(settings.task).labels.numbered):
            raise InputError(f"{flag(name)} is for a bundle, but {folder} is taken for a folder of masks. Drop it.")
    if not settings.task and _has_own_instances(folder):
        raise InputError(f"The masks in {folder} number their objects, as its volumes.csv shows. Add --task instances.")


def _has_own_instances(folder: Path) -> bool:
    table = folder / "volumes.csv"
    return table.is_file() and b"objects" in table.read_bytes().partition(b"\n")[0].split(b",")[:3]


def score_masks(
    folder: Path,
    files: Mapping[str, str],
    cases: CaseSet,
    settings: Settings,
    tolerance: float,
    by: str | None,
    force: bool,
) -> ScoresAndPictures:
    """The folder's masks hold the values of the true ones, unless it names them. `--label-map` applies to both."""
    split, legend = cases.split, legend_in(folder)
    if not (split.classes or settings.classes) and split.profile:
        split = replace(split, classes=named_by_files(split.val, split.profile.raw_values, legend))
    if split.segments and not (settings.classes or settings.regions or settings.label_map):
        # A structure that is empty in every case still counts against masks that have it.
        both = {segment_key(name) for name in legend.names.values()} >= set(map(segment_key, split.classes.values()))
        settings = settings.replace(classes=tuple(split.classes.values())) if both else settings
    labels = classes_of_masks(split, settings)
    if same := [case.name for case in split.val if files[case.name] in paths(case.fields["label"])]:
        emit("warning", f"The mask of {same[0]} in {folder} is the very file that it is scored against.")
    task = task_of_masks(settings.task, labels.overlap)
    scorer = partial(task.scorer, labels.names, tolerance=tolerance)
    evaluator = Evaluator(scorer, [cases], by, settings)
    regions = {name: [labels.restored.get(value, value) for value in own] for name, own in labels.by_region.items()}
    named = split.classes or {labels.restored[value]: name for value, name in labels.by_value.items()}
    moved, overlaps = _renumbered(folder, legend, Legend(named, regions)), ClassOverlaps()
    for case in evaluator.expect(cases):
        try:
            image = read_grid(file := str(main_path(case.fields))).with_rank(2)  # One slice has no volume.
            truth = _values(case.fields["label"], image, split.segments, settings.align_labels)
            ignored = unknown_voxels(truth, labels, image.spacing)
            undrawn = undrawn_in_mask(case, truth, labels)
            outputs = _given(files[case.name], image, split, labels, settings.align_labels, moved)
            prediction, truth = Prediction(outputs=outputs), labels.encode(truth)
            if not labels.numbered:
                drawn = outputs.any(0) | truth.any(0)
                given, true = (_as_values(each[:, drawn], labels) for each in (outputs, truth))
                overlaps.add(given, true, blank=int((~drawn).sum()))
            voxels = partial(voxels_of, file)
            evaluator.add(Scored(case, None, image, voxels, prediction, truth, ignored=ignored, undrawn=undrawn))
        except InputError as error:
            raise InputError(f"Cannot score {files[case.name]} as {case.name}: {error}") from None
    if not force and overlaps.inversion():
        raise InputError(
            f"The masks in {folder} are the inverse of the true ones: each has its background where the other has a "
            "class. Write them again, with 0 for the background. To score them as they are, pass --force."
        )
    if not force and (swaps := overlaps.swaps()):
        (one, other), dice = next(iter(swaps.items()))
        own, meant = (labels.restored.get(value, value) for value in (one, other))
        raise InputError(
            f"The value {own} in {folder} lies on the true masks' {meant}, with a Dice of {dice:.2f}. If it numbers "
            f'its classes otherwise, name them in its {DESCRIPTION}, like {{"labels": {{"liver": 1}}}}, and name the '
            "true ones alike in theirs or with --classes. To score it as it is, pass --force."
        )
    return evaluator.result()


def legend_in(folder: Path) -> Legend:
    """nnU-Net leaves its `dataset.json` beside its masks, and `bt predict` keeps a legend among its records."""
    file = folder / DESCRIPTION
    return Legend(class_names(read_json(file)), described_by_region([file])) if file.is_file() else legend_of(folder)


def _renumbered(folder: Path, own: Legend, true: Legend) -> LabelMap:
    if moved := own.moves_to(true):
        value, new = next(iter(moved.items()))
        difference = f"{own.name_of(value)} is {value} in {folder} but {new} in the data"
        emit("notice", f"Classes are matched by their names: {difference}.")
    # Once every true class has its namesake, the folder's further ones are background.
    names, wanted = ({segment_key(name) for value, name in each.names.items() if value} for each in (own, true))
    further = [value for value, name in own.names.items() if segment_key(name) not in wanted] if names > wanted else []
    if left_out := [own.names[value] for value in further if value and wanted]:
        emit(
            "warning", f"The data has no {first_few(left_out)}, so what {folder} has of that is left out of all scores."
        )
    taken = [value for value in moved.values() if value in own.values]
    return LabelMap(dict.fromkeys([*further * bool(wanted), *taken], 0) | moved)


def _as_values(outputs: np.ndarray, labels: LabelSchema) -> np.ndarray:
    if not labels.regions:
        return np.take(labels.values, outputs[0])
    values = np.zeros(outputs.shape[1], np.int64)
    for value, row in labels.table.items():
        values[(np.isin(range(len(outputs)), row) == (outputs.T > 0)).all(1)] = value
    return values


def _given(file: str, image: Scan, split: Split, labels: LabelSchema, align: bool, moved: LabelMap) -> np.ndarray:
    """A file that names its segments is read by those names alone, since each file may number them otherwise."""
    if labels.numbered:
        return _values(file, image, {}, align)
    if (names := names_in_mask(Path(file))) is None:
        moved.apply(values := _values(file, image, {}, align))
        labels.as_read(values)
        _refuse_other_values(values, split, labels)
        return labels.encode(values)
    outputs = _outputs_by_name([name for name in names if not is_background(name)], split, labels)
    if not labels.regions:
        return _values(file, image, {name: outputs.get(name, 0) for name in names}, align)
    each_alone = ({name: int(outputs.get(name) == at) for name in names} for at in range(len(labels.names)))
    return np.concatenate([_values(file, image, alone, align) > 0 for alone in each_alone])


def _outputs_by_name(names: Sequence[str], split: Split, labels: LabelSchema) -> dict[str, int]:
    """Segments that are left over once every class has one count as background."""
    known = {segment_key(name): output for output, name in enumerate(labels.names)}
    for value, name in () if labels.regions else split.classes.items():  # Also those that `--label-map` merges.
        known.setdefault(segment_key(name), labels.values.index(labels.label_map(value)))
    outputs = {name: known[key] for name in names if (key := segment_key(name)) in known}
    wanted = range(0 if labels.regions else 1, len(labels.names))
    if len(names) == len(wanted) == 1:
        return {names[0]: wanted[0]}
    strays = [name for name in names if name not in outputs]
    if strays and (lacking := [labels.names[at] for at in wanted if at not in outputs.values()]):
        raise InputError(
            f"it has the segment {strays[0]!r}, and none for the class {lacking[0]}. Rename its segments, or name the "
            f"true masks' classes alike with {'--regions' if labels.regions else '--classes'}."
        )
    return outputs


def _values(label: Any, image: Scan, segments: Mapping[str, int], align: bool) -> np.ndarray:
    mask, _ = read_label(label, image, segments, align)
    if difference := misfit(mask, image):
        raise InputError(difference)
    if len(mask.array) > 1 or (mask.array.dtype.kind == "f" and (mask.array % 1).any()):
        raise InputError("a mask has several channels or fractions. Give one whole label value for each voxel.")
    return np.array(mask.array, np.int32, order="C")


def _refuse_other_values(mask: np.ndarray, split: Split, labels: LabelSchema) -> None:
    true = {0, *labels.values, *(value for region in labels.regions or () for value in region)}
    true.update(share.value for share in (split.profile.classes if split.profile else ()))
    if others := sorted(set(np.unique(mask).tolist()) - true):
        remedy = f"Say which of those it stands for, with --label-map {others[0]}=VALUE."
        if 0 not in mask:  # Its background has a class's value, and `--label-map` would change the true masks too.
            remedy = "Its background is not 0: write the masks again, with the values of the true ones."
        raise InputError(
            f"it holds the value {others[0]}, but the true masks hold {', '.join(map(str, sorted(true)))}. {remedy}"
        )
