"""Try a run's labels through the bundle's own transforms, before it trains."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.names import paths
from bundle_trainer.model.building import inside
from bundle_trainer.model.labels import Labels, value_steps
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.values import LabelTable

_MOST_CASES = 8


@dataclass(frozen=True)
class LabelTrial:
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
        if len(target) > 1 or (self.model.task.overlap and self.model.task.label_is_mask):
            return tuple(output for output, each in enumerate(target) if each > 0.5)
        return (round(target[0]),)


def try_labels(model: Model, split: Split, settings: Settings, training: bool) -> LabelTrial | None:
    """Return what one side's transforms make of each label value. None where they change none, or cannot be tried."""
    bundle = model.bundle
    if not bundle or not (model.task.label_is_mask or model.task.label_is_class) or model.routes.truth != ("label",):
        return None
    steps = value_steps(bundle, bundle.ids.train_loader if training else bundle.ids.val_loader)
    if not steps or not (cases := _telling_cases(split)):
        return None
    targets: dict[int, tuple[float, ...]] = {}
    try:
        with inside(model):
            labels = Labels(model, Split(val=cases, segments=split.segments), settings, training)
            for case in cases:
                given = labels.given(case, read_image(paths(case.fields)[0]))
                targets = dict(model.task.targets(given, labels.converted(case, given))) | targets
    except Exception:  # Training will meet the same fault, and explains it with the case and the step.
        logging.getLogger("bundle_trainer").info("The labels could not be tried.", exc_info=True)
        return None
    names = tuple(f"`{step.id}` ({step.name})" for step in steps)
    return LabelTrial(model, names, targets) if targets else None


def _telling_cases(split: Split) -> tuple[Case, ...]:
    """Return few cases that hold every label value between them. Without a check, nobody knows which those are."""
    cases = (*split.train, *split.val)
    examples = {share.example for share in split.profile.classes} if split.profile else set()
    return tuple(case for case in cases if case.name in examples) or cases[:: -(-len(cases) // _MOST_CASES) or 1]
