"""Translate between the user's label values and the network's outputs, with MONAI's own transforms.

An exported bundle holds these steps, so none of them may name `bundle_trainer`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import Step, inserted, steps_of
from bundle_trainer.rewriting.draft import Change
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.segmentation.postprocessing import mapping, painting
from bundle_trainer.tasks.values import table_of

CONVERTERS = ("MapLabelValue", "ConvertToMultiChannelBasedOnBratsClasses", "LabelToMask")


def encoder(
    values: Sequence[int], overlap: bool, masks: bool = True, regions: Sequence[Sequence[int]] = ()
) -> dict[str, Any] | None:
    """Return the transform from label values to outputs, unless the values are the outputs' numbers already."""
    if regions:
        func = code.encode_regions(regions)
    elif overlap:
        func = code.encode_overlapping(values)
    elif list(values) == list(range(len(values))):
        return None
    elif masks:
        return mapping("label", {value: place for place, value in enumerate(values)})
    else:
        func = code.encode_class(values)
    return {"_target_": "Lambdad", "keys": "label", "func": func, "track_meta": False}


def converters(steps: Sequence[Step], lambdas: bool) -> list[Step]:
    """Return the steps that turn a mask's values into the network's classes."""
    kinds = (*CONVERTERS, "Lambda") if lambdas else CONVERTERS
    on_label = [step for step in steps if step.kind in kinds and step.keys == ("label",)]
    return [step for step in on_label if step.node.get("func") not in code.LENT_BACKGROUND]


def encode(config: Config, task: Task, adaptation: Adaptation, pipeline: Sequence[str]) -> Iterator[Change]:
    """Replace the bundle's conversion of its own labels with one of the user's."""
    steps, values = steps_of(config, *pipeline), adaptation.values
    new = encoder(values, task.overlap, task.label_is_mask, adaptation.regions)
    old = converters(steps, lambdas=task.overlap or not task.label_is_mask)
    if [config[step.id] for step in old] == [new] or not steps:
        return  # Training and validation share these steps.
    if stale := old[1:] if new else old:
        yield Change("skip the conversion of the old labels", {f"{step.id}#_disabled_": True for step in stale})
    if new:
        on_label = [
            step for step in steps if step.kind in ("LoadImage", "EnsureChannelFirst") and step.changes("label")
        ]
        edits = {old[0].id: new} if old else inserted(config, (on_label or steps[:1])[-1].id, new, after=True)
        unions = ["+".join(map(str, each)) for each in adaptation.regions] or map(str, values)
        yield Change(f"the label values {', '.join(unions)} become the outputs, in that order", edits)


def repaint(config: Config, task: Task, adaptation: Adaptation) -> bool:
    """Rewrite the lambdas that make one mask of the old overlapping outputs. Tell whether there were any."""
    lambdas = [
        id for id, _ in config.walk() if config.kind(id) == "Lambdad" and "pred" in str(config.value(f"{id}#keys"))
    ]
    painters = lambdas if task.overlap else []
    func = painting(table_of(adaptation.regions), adaptation.values, adaptation.painted_in_order)
    config.update({f"{id}#func": func for id in painters})
    return bool(painters)
