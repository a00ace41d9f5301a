"""Try the labels through the bundle's own transforms before a run is written, and advise only what has been tried."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Case, Profile, Split
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.labels import LabelMap, LabelTable
from bundle_trainer.data.names import paths
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.model import Model
from bundle_trainer.model.ground_truth import GroundTruth, value_steps
from bundle_trainer.model.making import completed, make_model
from bundle_trainer.settings import Settings
from bundle_trainer.verification.harness import trial

_MOST_CASES = 8


@dataclass(frozen=True)
class LabelConversion:
    """`targets` has what the loss gets for each label value, and `steps` names the transforms that decide it."""

    model: Model
    steps: tuple[str, ...]
    targets: Mapping[int, tuple[float, ...]]

    @property
    def table(self) -> LabelTable:
        return {value: self._classes(target) for value, target in sorted(self.targets.items())}

    @property
    def vanishes(self) -> bool:
        """Tell whether the labels hold several values, and the loss gets the same class for all."""
        return len(self.targets) > 1 and len(set(self.table.values())) == 1

    @property
    def strays(self) -> list[int]:
        """The label values that become a class that the network lacks."""
        count = len(self.model.classes)
        return [value for value, row in self.table.items() if count and not all(0 <= each < count for each in row)]

    def describe(self, values: Sequence[int]) -> str:
        shown = (f"{value} as {', '.join(f'{each:.4g}' for each in self.targets[value])}" for value in values[:6])
        return f"after {' and '.join(self.steps)}, the loss gets {'; '.join(shown)}"

    def _classes(self, target: tuple[float, ...]) -> tuple[int, ...]:
        if len(target) > 1 or (self.model.labels.overlap and self.model.labels.are_masks):
            return tuple(output for output, each in enumerate(target) if each > 0.5)
        return (round(target[0]),)


def try_labels(model: Model, split: Split, settings: Settings, training: bool) -> LabelConversion | None:
    """Return what one side's transforms make of each label value. None where they change none, or cannot be tried."""
    bundle = model.bundle
    if not bundle or not (model.labels.are_masks or model.labels.are_classes) or model.routes.truth != ("label",):
        return None
    steps = value_steps(bundle, bundle.ids.train_loader if training else bundle.ids.val_loader)
    if not steps or not (cases := _telling_cases(split)):
        return None
    targets: dict[int, tuple[float, ...]] = {}
    with trial(model, "The labels"):
        truth = GroundTruth(model, Split(val=cases, segments=split.segments), settings, training)
        given = ((case, truth.given(case, read_image(paths(case.fields)[0]))) for case in cases)
        found = [model.task.targets(label, truth.converted(case, label)) for case, label in given]
        targets = dict(ChainMap(*map(dict, found)))
    names = tuple(f"`{step.id}` ({step.name})" for step in steps)
    return LabelConversion(model, names, targets) if targets else None


def _telling_cases(split: Split) -> tuple[Case, ...]:
    """Return few cases that hold every label value between them. Without a check, nobody knows which those are."""
    cases = (*split.train, *split.val)
    examples = {share.example for share in split.profile.classes} if split.profile else set()
    return tuple(case for case in cases if case.name in examples) or cases[:: -(-len(cases) // _MOST_CASES) or 1]


def with_tried_labels(model: Model, split: Split, settings: Settings) -> Model:
    """Return a model that knows what becomes of each label value. This runs the bundle's transforms."""
    trained, validated = (try_labels(model, split, settings, training) for training in (True, False))
    trials = [tried for tried in (trained, validated) if tried]
    if lost := next((tried for tried in trials if tried.vanishes), None):
        message = f"The labels vanish: {lost.describe(sorted(lost.targets))}. {_remedy(model, split, settings)}"
        if settings.check:
            raise InputError(f"{message} To train regardless, pass --no-check.")
        emit("warning", message)
        return model  # Such a table would give the predictions values that no label has.
    if odd := next((tried for tried in trials if tried.strays), None):
        classes = f"The network has {len(model.classes)} classes"
        emit("warning", f"{classes}, but {odd.describe(odd.strays)}. {_remedy(model, split, settings)}")
    if not trials:
        return model
    before, model = model.values, completed(model, labels=trials[-1].table)
    if model.values != before:
        written = ", ".join(
            f"{model.labels.restored[value]} for {name}"
            for value, name in zip(model.values, model.classes, strict=True)
        )
        emit("notice", f"The bundle converts the labels itself. Predictions will hold {written}.")
    return model


def _remedy(model: Model, split: Split, given: Settings) -> str:
    for advice, settings in _alternatives(split.profile, given):
        adaptation = model.adaptation if settings.classes or settings.regions else None
        other = make_model(Bundle.read(model.root, settings), model.task, split, settings, adaptation)
        tried = try_labels(other, split, settings, training=True)
        if tried and not tried.vanishes and not tried.strays:
            return f"{advice}: then, {tried.describe(sorted(tried.targets))}."
    return "Give labels with the values that this step expects, or change it with --set."


def _alternatives(profile: Profile | None, settings: Settings) -> Iterator[tuple[str, Settings]]:
    """Yield other options to try. A class that a list gives was mapped as the list was read, so only masks have any."""
    if not (profile and profile.raw_values):
        return
    if settings.label_map:
        yield "Drop --label-map", settings.replace(label_map={})
    if settings.classes and not settings.regions:
        yield "Drop --classes", settings.replace(classes=None)
    marked = [value for value in profile.raw_values if value]
    for new in (255, 1) if len(marked) == 1 else ():
        yield f"Pass --label-map {LabelMap({marked[0]: new})}", settings.replace(label_map={marked[0]: new})
