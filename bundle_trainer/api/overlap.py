"""Find the cases of an evaluation that a model was trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from bundle_trainer.bundle.expectations import Expectations
from bundle_trainer.data.case import Case
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.formats.extras import MissingExtra
from bundle_trainer.data.names import main_path
from bundle_trainer.data.wording import plural
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.model import Model
from bundle_trainer.tasks.expectations import expectations


def warn_of_overlap(models: Sequence[Model], checked: Check) -> list[str]:
    """Warn of cases that share their file, their voxels or their group with a training case. Return the warning."""
    seen: set[str | None] = set()
    for model in models:
        seen |= _trained_on(Run(model.run), model) if model.run else set()
    seen.discard(None)
    contents = {name: image.content for name, image in checked.images.items()}
    cases = [case for case in checked.split.val if {main_path(case.fields), case.group, contents.get(case.name)} & seen]
    if not cases:
        return []
    text = (
        f"The model was trained on {plural(len(cases), 'case')} among these, or on the same patient, such as "
        f"{cases[0].name}, so the scores flatter."
    )
    emit("warning", text)
    return [text]


def _trained_on(run: Run, model: Model) -> set[str | None]:
    """Return the paths, groups and contents of a run's training cases."""
    split, record = run.split, run.record
    cases = split.train or tuple(Case(str(place), own) for place, own in enumerate(run.read("split.json")["train"]))
    contents = split.trained_contents
    if cases and (record.forced or not contents):  # No check has read the files as they are now.
        expected = expectations(model.bundle, model.task) if model.bundle else Expectations()
        with suppress(MissingExtra):
            contents += check_split(
                replace(split, train=cases, val=()), record.settings, expected
            ).split.trained_contents
    return {*contents, *(main_path(case.fields) for case in cases), *(case.group for case in cases)}
