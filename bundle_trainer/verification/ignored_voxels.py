"""Prove on a real case that a bundle's transforms keep the ignored voxels in step with the label."""

import copy
from collections.abc import Sequence
from typing import Any

from monai.transforms import RandomizableTransform, apply_transform

from bundle_trainer.bundle import code
from bundle_trainer.bundle.transforms import loader_transforms
from bundle_trainer.data.case import Split
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.model.building import built_steps
from bundle_trainer.model.ground_truth import reading_cases
from bundle_trainer.rewriting.draft import unknown_by
from bundle_trainer.rewriting.repairs import pad_small_images
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.segmentation.flip_detection import follows_from
from bundle_trainer.tensors import bare
from bundle_trainer.verification.harness import built, differs, step_name, trial

# A random step that is not given the ignored voxels gets this many chances to move the label.
_DRAWS = 6


def try_ignoring(model: Model, split: Split, settings: Settings) -> None:
    """Refuse transforms that move the label without the ignored voxels."""
    if not (refusal := unknown_by(settings, split)) or not model.labels.are_masks or not split.train:
        return
    empty = {finding.case for finding in split.findings if finding.kind == "empty"}
    case = min(split.train, key=lambda case: case.name in empty)
    draft = reading_cases(model, split, settings)
    draft.apply(pad_small_images)
    for loader in filter(None, (draft.ids.train_loader, draft.ids.val_loader if split.val else None)):
        draft.config["bt_steps"] = [code.reference(id) for id in loader_transforms(draft.config, loader)]
        fault = None
        with trial(model, "The ignored voxels"):
            fault = _first_fault(built_steps(built(draft.config, "bt_steps", model)), dict(case.fields))
        if fault:
            raise InputError(
                f"{refusal}: on {case.name}, {fault}. "
                "Write that step as a transform in the config, which treats all of its `keys` alike."
            )


def _first_fault(steps: Sequence[Any], case: dict[str, Any]) -> str | None:
    for step in steps:
        name = step_name(step)
        keys = getattr(step, "keys", None)
        is_carried = isinstance(keys, tuple) and (IGNORED in keys or "label" not in keys)
        is_stock = type(step).__module__.startswith("monai.transforms") and isinstance(keys, tuple)
        if IGNORED in case and not (is_carried and is_stock) and _parts_them(step, case):
            return f"{name} moves the label without the ignored voxels"
        had_them, case = IGNORED in case, _applied(step, case)
        if had_them and IGNORED not in case:
            return f"{name} drops the field `{IGNORED}`, which marks the ignored voxels"
    return None


def _parts_them(step: Any, case: dict[str, Any]) -> bool:
    """Put the label in the place of the ignored voxels, and see whether a step leaves that copy behind."""
    step = copy.copy(step)
    is_random = isinstance(step, RandomizableTransform) or not hasattr(step, "keys")
    if isinstance(step, RandomizableTransform):
        step.prob = 1.0
    for _ in range(_DRAWS if is_random else 1):
        after = _applied(step, copy.deepcopy(case) | {IGNORED: copy.deepcopy(case["label"])})
        if IGNORED not in after or not differs(after["label"], after[IGNORED]):
            continue
        if differs(after.get("image"), case.get("image")) and not _is_relabelled(after[IGNORED], after["label"]):
            return True
    return False


def _is_relabelled(before: Any, after: Any) -> bool:
    """Tell whether each voxel's new value follows from its old one, so that nothing has moved."""
    old, new = bare(before).cpu().float().squeeze(), bare(after).cpu().float().squeeze()
    if new.shape[-old.ndim :] != old.shape:
        return False
    places = old.flatten().unique(return_inverse=True)[1]
    return follows_from(places.numpy(), new.reshape(-1, len(places)).numpy())


def _applied(step: Any, case: dict[str, Any]) -> dict[str, Any]:
    result = apply_transform(step, case, map_items=False)
    return dict(result[0] if isinstance(result, list) else result)
