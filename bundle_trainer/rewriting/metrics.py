"""Fit a bundle's loss and metrics to the data: to slices that are scored by patient, and to columns of labels."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bundle_trainer.bundle import Bundle, code, head
from bundle_trainer.bundle.transforms import inserted, loader_steps
from bundle_trainer.data.case import Case
from bundle_trainer.data.columns import UNKNOWN
from bundle_trainer.data.stacking import patients_by_image
from bundle_trainer.rewriting.draft import RUN_FOLDER, Change, Draft, warning
from bundle_trainer.tasks.spec import BundleSpec, changing_values

_COLUMNS = "bundle_trainer.components.columns"
_AS_TENSOR = {"_target_": f"{_COLUMNS}.LabelRowd", "keys": "label"}
_PATIENTS = "bundle_trainer.components.patients"
_KEPT = ("include_background", "num_classes", "output_transform", "_disabled_")
_PATCHES = re.compile("CropBy|CropSamples|WeightedCrop|GridPatch|GridSplit")
_USUAL = {"reduction": "mean", "return_with_label": False}


def fit_columns(draft: Draft) -> Iterator[Change]:
    config, ids, labels = draft.config, draft.ids, draft.labels
    if not labels.are_columns or draft.spec.fits_columns:
        return
    for step in changing_values(loader_steps(config, ids.train_loader))[:1]:
        yield warning(f"`{step.id}` ({step.name}) may change the labels. The predictions are of what it gives.")
    for loader in (ids.train_loader, ids.val_loader):
        steps = loader_steps(config, loader)
        if steps and not any(step.changes("label") for step in steps):
            yield Change("each label becomes a row of floats", inserted(config, steps[0].id, _AS_TENSOR, after=True))
    if loss := config.get(id := f"{ids.trainer}#loss_function"):
        options = {"skips_unknown": labels.may_be_unknown, "activated": draft.spec.task.activated}
        fitted = {"_target_": f"{_COLUMNS}.ColumnLoss", "loss": loss, **options}
        yield Change("the loss gets labels of the outputs' shape, and only those that are known", {id: fitted})
    if _has_unknown(draft, draft.split.train):
        metrics = [f"{ids.trainer}#{name}" for name in ("key_train_metric", "additional_metrics")]
        if edits := {id: None for id in metrics if config.get(id)}:
            yield warning("The bundle's training metrics would count blank cells, so they are left out.", edits)
    if ids.evaluator and _has_unknown(draft, draft.split.val):
        reason = "The bundle's metrics would count blank cells, so the AUC of the known ones takes their place."
        yield warning(reason, _scoring_by(draft, "val_auc", "KnownCellsAUC", lower_is_better=False))
    if (
        ids.evaluator
        and not labels.may_be_unknown
        and any(isinstance(case.fields.get("label"), list) for case in draft.split.val)
    ):
        reason = (
            "each measurement counts in units of its own spread, so that the largest numbers do not choose the epoch"
        )
        yield Change(reason, _scoring_by(draft, "val_scaled_mae", "ScaledError", lower_is_better=True))


def _has_unknown(draft: Draft, cases: Sequence[Case]) -> bool:
    labels = (case.fields.get("label") for case in cases if draft.labels.may_be_unknown)
    return any(isinstance(label, list) and UNKNOWN in label for label in labels)


def _scoring_by(draft: Draft, name: str, kind: str, lower_is_better: bool) -> dict[str, object]:
    evaluator = draft.ids.evaluator
    defaults: dict[str, object] = {f"{evaluator}#additional_metrics": None}
    for saver in draft.ids.savers:
        defaults |= {f"{saver}#key_metric_name": None, f"{saver}#key_metric_negative_sign": lower_is_better}
    metric = {f"{evaluator}#key_val_metric": {name: {"_target_": f"{_COLUMNS}.{kind}"}}}
    order = {f"{evaluator}#metric_cmp_fn": code.LOWER_IS_BETTER if lower_is_better else code.HIGHER_IS_BETTER}
    return {**{id: value for id, value in defaults.items() if id in draft.config}, **metric, **order}


def case_dimensions(bundle: Bundle, spec: BundleSpec) -> int | None:
    config = bundle.config
    if any(config.kind(id) == "SliceInferer" for id in config.components(*bundle.ids.engines)):
        return 3
    return spec.expected.dimensions or head.size(config, bundle.ids.network, ["spatial_dims"])


def score_patients(draft: Draft, patients: Any = None) -> Iterator[Change]:
    """Swap the evaluator's `MeanDice`. `patients` is a config value that stands in for those of the run folder."""
    config, evaluator = draft.config, draft.ids.evaluator
    grouped = patients_by_image(draft.split.val, case_dimensions(draft.bundle, draft.spec))
    if draft.settings.per_slice or not (draft.validates and grouped):
        return
    in_patches = any(_PATCHES.search(step.kind) for step in loader_steps(config, draft.ids.val_loader))
    patients = patients or {"_target_": f"{_PATIENTS}.patients_of_run", "folder": code.reference(RUN_FOLDER)}
    metrics = [f"{evaluator}#{name}" for name in ("key_val_metric", "additional_metrics")]
    in_training = config.components(
        *(f"{draft.ids.trainer}#{name}" for name in ("key_train_metric", "additional_metrics"))
    )
    for id in (id for id in config.components(*metrics) if config.kind(id) == "MeanDice"):
        unusual = any(config.value(f"{id}#{name}", usual) != usual for name, usual in _USUAL.items())
        if in_patches or unusual or id in in_training:
            yield warning(f"`{id}` stays a mean over slices. `bt evaluate` gives the 3D Dice of each patient.")
        else:
            kept = {name: config[id][name] for name in _KEPT if name in config[id]}
            metric = {"_target_": f"{_PATIENTS}.PatientDice", "group_by": patients, **kept}
            yield Change("the Dice is that of each patient's slices as one volume", {id: metric})
