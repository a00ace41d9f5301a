"""Try the labels through the bundle's own transforms before a run is written, and advise only what has been tried."""

from collections.abc import Iterator

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.case import Profile, Split
from bundle_trainer.data.label_map import LabelMap
from bundle_trainer.errors import InputError
from bundle_trainer.plan.model import completed, make_model
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.model import Model
from bundle_trainer.settings import Settings


def with_tried_labels(model: Model, split: Split, settings: Settings) -> Model:
    """Return a model that knows what becomes of each label value. This runs the bundle's transforms."""
    from bundle_trainer.model.label_trial import try_labels

    trained, validated = (try_labels(model, split, settings, training) for training in (True, False))
    trials = [trial for trial in (trained, validated) if trial]
    if lost := next((trial for trial in trials if trial.vanishes), None):
        message = f"The labels vanish: {lost.describe(sorted(lost.targets))}. {_remedy(model, split, settings)}"
        if settings.check:
            raise InputError(f"{message} To train regardless, pass --no-check.")
        emit("warning", message)
        return model  # Such a table would give the predictions values that no label has.
    if odd := next((trial for trial in trials if trial.strays), None):
        classes = f"The network has {len(model.classes)} classes"
        emit("warning", f"{classes}, but {odd.describe(odd.strays)}. {_remedy(model, split, settings)}")
    if not trials:
        return model
    before, model = model.values, completed(model, labels=trials[-1].table)
    if model.values != before:
        written = ", ".join(
            f"{model.restored[value]} for {name}" for value, name in zip(model.values, model.classes, strict=True)
        )
        emit("notice", f"The bundle converts the labels itself. Predictions will hold {written}.")
    return model


def _remedy(model: Model, split: Split, given: Settings) -> str:
    from bundle_trainer.model.label_trial import try_labels

    for advice, settings in _alternatives(split.profile, given):
        adaptation = model.adaptation if settings.classes or settings.regions else None
        other = make_model(Bundle.read(model.root, settings), model.task, split, settings, adaptation)
        trial = try_labels(other, split, settings, training=True)
        if trial and not trial.vanishes and not trial.strays:
            return f"{advice}: then, {trial.describe(sorted(trial.targets))}."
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
