"""Write the transforms that end in a mask of the user's label values, on the image's own grid.

An exported bundle holds these steps, so none of them may name `bundle_trainer`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.transforms import Step, as_transform
from bundle_trainer.tasks.task import Task
from bundle_trainer.tasks.values import LabelTable, PostprocessingContext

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


def mask_steps(task: Task, ending: PostprocessingContext) -> list[Any]:
    """Keep the bundle's own steps, with their clean-up, if they decide as validation does. Always keep its saver."""
    own = list(ending.own)
    end = next((place for place, step in enumerate(own) if step.name.startswith("Save")), len(own))
    keeps_own = _can_keep(task, own[:end], ending)
    deciding = _own_steps(task, own[:end], ending) if keeps_own else _new_steps(task, ending)
    values = ending.values
    ends_in_channels = task.overlap and not any(step.kind == "Lambda" or step.is_foreign for step in own[:end])
    labelling = _labelling(task, ending) if ending.relabels or not keeps_own or ends_in_channels else []
    if restored := {value: written for value, written in ending.restored.items() if value != written}:
        labelling.append(mapping("pred", restored))
    savers = [step.node for step in own[end:] if keeps_own or (step.kind == "SaveImage" and step.keys == ("pred",))]
    if not savers and not keeps_own:
        savers = [SAVER]
    changes = wide_enough([ending.restored.get(value, value) for value in (*values, *ending.restored)])
    if not ending.invert:
        changes |= {"resample": True, "mode": "nearest"}
    return [*deciding, *labelling, *(node | changes if "SaveImage" in str(node) else node for node in savers)]


def mapping(key: str, values: Mapping[int, int]) -> dict[str, Any]:
    return {
        "_target_": "MapLabelValued",
        "keys": key,
        "orig_labels": list(values),
        "target_labels": list(values.values()),
        "dtype": code.FLOAT32,
    }


def painting(table: LabelTable, values: Sequence[int], in_order: bool = False) -> str:
    """Return the function that makes one mask of overlapping outputs. A value that stands for more of them wins.

    With `in_order`, each output paints its value over those before it instead, as in nnU-Net.
    """
    if in_order:
        return code.paint_layers(values, [[output] for output in range(len(values))])
    rows = {row: value for value, row in sorted(table.items(), reverse=True) if row}
    rows |= {(output,): value for output, value in enumerate(values) if not any(output in row for row in rows)}
    layers = sorted(rows, key=lambda row: (len(row), rows[row]))

    def lies_within(inner: int, outer: int) -> bool:
        holding = [{row for row in rows if output in row} for output in (inner, outer)]
        return holding[0] < holding[1]

    # Where regions are nested, the innermost is enough to tell the value.
    needed = [[output for output in row if not any(lies_within(other, output) for other in row)] for row in layers]
    return code.paint_layers([rows[row] for row in layers], needed)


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


def _threshold(task: Task, ending: PostprocessingContext) -> tuple[bool, float]:
    """Return whether validation takes the sigmoid of the outputs, and the threshold that it then applies."""
    if (threshold := threshold_of(ending.validated)) is not None:
        return activates(ending.validated), threshold
    return not task.activated, 0.5


def _crops(ending: PostprocessingContext) -> bool:
    """`Invertd` fills what a crop has cut away with zeros, which a sigmoid would make foreground."""
    return any("Crop" in step.kind for step in ending.preprocessing)


def _can_keep(task: Task, own: Sequence[Step], ending: PostprocessingContext) -> bool:
    decision = _decision(own)
    if not ending.invert or not decision or decision.node.get("to_onehot"):
        return False
    threshold = _for_pred(decision, "threshold")
    if threshold is None:
        return not task.overlap
    may_merge = any(step.kind == "Lambda" or step.is_foreign for step in own[own.index(decision) :])
    if not task.overlap and not (may_merge and _for_pred(_decision(ending.validated), "threshold") is not None):
        return False
    kinds = [step.kind for step in own[: own.index(decision)]]
    inverts_logits = "Invert" in kinds and "Activations" not in kinds[: kinds.index("Invert")]
    return (activates(own), threshold) == _threshold(task, ending) and not (inverts_logits and _crops(ending))


def _own_steps(task: Task, own: Sequence[Step], ending: PostprocessingContext) -> list[Any]:
    nodes, decided = [], False
    for step in own:
        relabels = step.kind == "MapLabelValue" or (task.overlap and step.kind == "Lambda")
        if step.kind == "Invert":
            # Class numbers cannot be interpolated.
            nearest = {"nearest_interp": True} if decided else {}
            nodes.append(step.node | {"transform": code.reference(ending.preprocessing_id)} | nearest)
        elif not (decided and relabels and ending.relabels):
            nodes.append(as_transform(step))
        decided = decided or step == _decision(own)
    moves = not all(_IN_PLACE.fullmatch(step.kind) for step in ending.preprocessing)
    if moves and not any(step.kind == "Invert" for step in own):
        nodes.append(_inversion(ending, nearest=True))
    return nodes


def _new_steps(task: Task, ending: PostprocessingContext) -> list[Node]:
    deciding: list[Node] = [{"_target_": "AsDiscreted", "keys": "pred", "argmax": True}]
    if task.overlap:
        sigmoid, threshold = _threshold(task, ending)
        activation = [{"_target_": "Activationsd", "keys": "pred", "sigmoid": True}] if sigmoid else []
        deciding = [*activation, {"_target_": "AsDiscreted", "keys": "pred", "threshold": threshold}]
    if not ending.invert:
        return deciding
    if task.overlap and _crops(ending):
        return [*deciding, _inversion(ending, nearest=True)]
    return [_inversion(ending, nearest=False), *deciding]


def _inversion(ending: PostprocessingContext, nearest: bool) -> Node:
    return {
        "_target_": "Invertd",
        "keys": "pred",
        "transform": code.reference(ending.preprocessing_id),
        "orig_keys": ending.image_key,
        "nearest_interp": nearest,
    }


def _labelling(task: Task, ending: PostprocessingContext) -> list[Node]:
    values = ending.values
    if task.overlap:
        return [{"_target_": "Lambdad", "keys": "pred", "func": painting(ending.table, values, ending.in_order)}]
    changed = {output: value for output, value in enumerate(values) if output != value}
    return [mapping("pred", changed)] if changed else []


def wide_enough(values: Sequence[int]) -> Node:
    """Return the saver's type, where a byte cannot hold the values."""
    if not values or (min(values) >= 0 and max(values) < 2**8):
        return {}
    return {"output_dtype": "uint16" if min(values) >= 0 and max(values) < 2**16 else "int32"}
