"""Write the transforms that end in a mask of the user's label values, on the image's own grid.

An exported bundle holds these steps, so none of them may name `bundle_trainer`.
"""

import re
from collections.abc import Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.transforms import Step, as_transform
from bundle_trainer.data.labels import mapping
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import PostprocessingContext

Node = dict[str, Any]
# Transforms after which the image is still on its own grid.
_IN_PLACE = re.compile(r"LoadImage|Ensure.*|CastToType|Lambda|.*(Intensity|Smooth|Items|Contrast|Normalize).*")
SAVER = {
    "_target_": "SaveImaged",
    "keys": "pred",
    "output_dir": code.reference("output_dir"),
    "output_postfix": "seg",
    "output_dtype": "uint8",
    "separate_folder": False,
}


def mask_steps(task: Task, context: PostprocessingContext) -> list[Any]:
    """Keep the bundle's own steps, with their clean-up, if they decide as validation does. Always keep its saver."""
    own = list(context.own)
    end = next((place for place, step in enumerate(own) if step.name.startswith("Save")), len(own))
    keeps_own = _can_keep(task, own[:end], context)
    deciding = _own_steps(task, own[:end], context) if keeps_own else _new_steps(task, context)
    labels = context.labels
    ends_in_channels = task.overlap and not any(step.kind == "Lambda" or step.is_foreign for step in own[:end])
    labelling = [*filter(None, [labels.decoder])] if context.relabels or not keeps_own or ends_in_channels else []
    if restored := {value: written for value, written in labels.restored.items() if value != written}:
        labelling.append(mapping("pred", restored))
    savers = [step.node for step in own[end:] if keeps_own or (step.kind == "SaveImage" and step.keys == ("pred",))]
    if not savers and not keeps_own:
        savers = [SAVER]
    changes = wide_enough(list(labels.restored.values()))
    if not context.invert:
        changes |= {"resample": True, "mode": "nearest"}
    return [*deciding, *labelling, *(node | changes if "SaveImage" in str(node) else node for node in savers)]


def _decision(steps: Sequence[Step]) -> Step | None:
    return next((step for step in steps if step.kind == "AsDiscrete" and step.changes("pred")), None)


def _for_pred(step: Step | None, name: str) -> Any:
    """Return the value that a step has for the prediction, of an argument that may have one for each key."""
    value = step.argument(name) if step else None
    return value[(step.keys or ("pred",)).index("pred")] if step and isinstance(value, list) else value


def activates(steps: Sequence[Step]) -> bool:
    return any(step.kind == "Activations" and step.changes("pred") and _for_pred(step, "sigmoid") for step in steps)


def threshold_of(steps: Sequence[Step]) -> float | None:
    threshold = _for_pred(_decision(steps), "threshold")
    return threshold if isinstance(threshold, int | float) else None


def _threshold(task: Task, context: PostprocessingContext) -> tuple[bool, float]:
    """Return whether validation takes the sigmoid of the outputs, and the threshold that it then applies."""
    if (threshold := threshold_of(context.validated)) is not None:
        return activates(context.validated), threshold
    return not task.activated, 0.5


def _crops(context: PostprocessingContext) -> bool:
    """`Invertd` fills what a crop has cut away with zeros, which a sigmoid would make foreground."""
    return any("Crop" in step.kind for step in context.preprocessing)


def _can_keep(task: Task, own: Sequence[Step], context: PostprocessingContext) -> bool:
    decision = _decision(own)
    if not context.invert or not decision or decision.node.get("to_onehot"):
        return False
    threshold = _for_pred(decision, "threshold")
    if threshold is None:
        return not task.overlap
    may_merge = any(step.kind == "Lambda" or step.is_foreign for step in own[own.index(decision) :])
    if not task.overlap and not (may_merge and _for_pred(_decision(context.validated), "threshold") is not None):
        return False
    kinds = [step.kind for step in own[: own.index(decision)]]
    inverts_logits = "Invert" in kinds and "Activations" not in kinds[: kinds.index("Invert")]
    return (activates(own), threshold) == _threshold(task, context) and not (inverts_logits and _crops(context))


def _own_steps(task: Task, own: Sequence[Step], context: PostprocessingContext) -> list[Any]:
    nodes, decided = [], False
    for step in own:
        relabels = step.kind == "MapLabelValue" or (task.overlap and step.kind == "Lambda")
        if step.kind == "Invert":
            # Class numbers cannot be interpolated.
            nearest = {"nearest_interp": True} if decided else {}
            nodes.append(step.node | {"transform": code.reference(context.preprocessing_id)} | nearest)
        elif not (decided and relabels and context.relabels):
            nodes.append(as_transform(step))
        decided = decided or step == _decision(own)
    moves = not all(_IN_PLACE.fullmatch(step.kind) for step in context.preprocessing)
    if moves and not any(step.kind == "Invert" for step in own):
        nodes.append(_inversion(context, nearest=True))
    return nodes


def _new_steps(task: Task, context: PostprocessingContext) -> list[Node]:
    deciding: list[Node] = [{"_target_": "AsDiscreted", "keys": "pred", "argmax": True}]
    if task.overlap:
        sigmoid, threshold = _threshold(task, context)
        activation = [{"_target_": "Activationsd", "keys": "pred", "sigmoid": True}] if sigmoid else []
        deciding = [*activation, {"_target_": "AsDiscreted", "keys": "pred", "threshold": threshold}]
    if not context.invert:
        return deciding
    if task.overlap and _crops(context):
        return [*deciding, _inversion(context, nearest=True)]
    return [_inversion(context, nearest=False), *deciding]


def _inversion(context: PostprocessingContext, nearest: bool) -> Node:
    return {
        "_target_": "Invertd",
        "keys": "pred",
        "transform": code.reference(context.preprocessing_id),
        "orig_keys": context.image_key,
        "nearest_interp": nearest,
    }


def wide_enough(values: Sequence[int]) -> Node:
    """Return the saver's type, where a byte cannot hold the values."""
    if not values or (min(values) >= 0 and max(values) < 2**8):
        return {}
    return {"output_dtype": "uint16" if min(values) >= 0 and max(values) < 2**16 else "int32"}
