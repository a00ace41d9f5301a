"""Put the conversion of the user's label values in the place of the bundle's own."""

from collections.abc import Iterator, Sequence

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import Step, inserted, steps_of
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.rewriting.draft import Change

CONVERTERS = ("MapLabelValue", "ConvertToMultiChannelBasedOnBratsClasses", "LabelToMask")


def converters(steps: Sequence[Step], lambdas: bool) -> list[Step]:
    """Return the steps that turn a mask's values into the network's classes."""
    kinds = (*CONVERTERS, "Lambda") if lambdas else CONVERTERS
    on_label = [step for step in steps if step.kind in kinds and step.keys == ("label",)]
    return [step for step in on_label if step.node.get("func") not in code.LENT_BACKGROUND]


def encode(config: Config, labels: LabelSchema, pipeline: Sequence[str]) -> Iterator[Change]:
    """Replace the bundle's conversion of its own labels with one of the user's."""
    steps, new = steps_of(config, *pipeline), labels.encoder
    old = converters(steps, lambdas=labels.overlap or not labels.are_masks)
    if [config[step.id] for step in old] == [new] or not steps:
        return  # Training and validation share these steps.
    if stale := old[1:] if new else old:
        yield Change("skip the conversion of the old labels", {f"{step.id}#_disabled_": True for step in stale})
    if new:
        on_label = [
            step for step in steps if step.kind in ("LoadImage", "EnsureChannelFirst") and step.changes("label")
        ]
        edits = {old[0].id: new} if old else inserted(config, (on_label or steps[:1])[-1].id, new, after=True)
        unions = ["+".join(map(str, each)) for each in labels.regions] or map(str, labels.values)
        yield Change(f"the label values {', '.join(unions)} become the outputs, in that order", edits)


def repaint(config: Config, labels: LabelSchema) -> None:
    """Rewrite the lambdas that make one mask of the old overlapping outputs."""
    if labels.overlap and (painter := labels.decoder):
        lambdas = [id for id, _ in config.walk() if config.kind(id) == "Lambdad"]
        config.update({f"{id}#func": painter["func"] for id in lambdas if "pred" in str(config.value(f"{id}#keys"))})
