"""Score grouped slices by patient: a mean over slices would let a speck count as much as a whole organ."""

import re
from collections.abc import Iterator
from typing import Any

from bundle_trainer.bundle import Bundle, code, head
from bundle_trainer.bundle.transforms import loader_steps
from bundle_trainer.data.slices import patients_by_image
from bundle_trainer.plan.draft import RUN_FOLDER, Change, Draft, warning
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.expectations import expectations

_MODULE = "bundle_trainer.components.patients"
_KEPT = ("include_background", "num_classes", "output_transform", "_disabled_")
_PATCHES = re.compile("CropBy|CropSamples|WeightedCrop|GridPatch|GridSplit")
_USUAL = {"reduction": "mean", "return_with_label": False}


def case_dimensions(bundle: Bundle, task: Task) -> int | None:
    config = bundle.config
    if any(config.kind(id) == "SliceInferer" for id in config.components(*bundle.ids.engines)):
        return 3
    return expectations(bundle, task).dimensions or head.size(config, bundle.ids.network, ["spatial_dims"])


def score_patients(draft: Draft, patients: Any = None) -> Iterator[Change]:
    """Swap the evaluator's `MeanDice`. `patients` is a config value that stands in for those of the run folder."""
    config, evaluator = draft.config, draft.ids.evaluator
    grouped = patients_by_image(draft.split.val, case_dimensions(draft.bundle, draft.task))
    if draft.settings.per_slice or not (draft.validates and grouped):
        return
    in_patches = any(_PATCHES.search(step.kind) for step in loader_steps(config, draft.ids.val_loader))
    patients = patients or {"_target_": f"{_MODULE}.patients_of_run", "folder": code.reference(RUN_FOLDER)}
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
            metric = {"_target_": f"{_MODULE}.PatientDice", "group_by": patients, **kept}
            yield Change("the Dice is that of each patient's slices as one volume", {id: metric})
