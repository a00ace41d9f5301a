"""Find the cases of an evaluation that a model, or the weights that it started from, was trained on."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import SEEN_BY_WEIGHTS, Case, Finding, Split
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.identities import dicom_facts
from bundle_trainer.data.names import main_path
from bundle_trainer.data.patient_names import stated_patient
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.extras import MissingExtra
from bundle_trainer.model import Model
from bundle_trainer.runs import Run
from bundle_trainer.wording import plural


def warn_of_overlap(models: Sequence[Model], checked: Check) -> list[str]:
    """Warn of cases that share their file, their voxels or their group with a training case. Return the warning."""
    seen: set[str | None] = set()
    for model in models:
        if model.run:
            seen |= _trained_on(Run(model.run), model) | _seen_by(Run(model.run).record.settings.weights)
    seen.discard(None)
    contents = {name: image.content for name, image in checked.images.items()}
    groups = {case.name: _patients_of(case) for case in checked.split.val}
    if headers := dicom_facts(checked.split.val):
        trained = (case for model in models if model.run for case in Run(model.run).split.train)
        patients = {facts.patient for facts in dicom_facts(list(trained)).values()} - {""}
        # An export that is made anonymous may give everybody the same name.
        seen |= {image for image, facts in headers.items() if facts.patient in patients and len(patients) > 1}
    cases = [
        case
        for case in checked.split.val
        if {main_path(case.fields), contents.get(case.name), *groups[case.name]} & seen
    ]
    if not cases:
        return []
    text = (
        f"The model was trained on {plural(len(cases), 'case')} among these, or on the same patient, such as "
        f"{cases[0].name}, so the scores are optimistic (data leakage)."
    )
    emit("warning", text)
    return [text]


def with_seen_by_weights(split: Split, weights: Path | None) -> Split:
    """Add a warning to a new run's findings if it starts from another run that has trained on its validation cases."""
    seen = _seen_by(weights)
    if not (
        cases := [
            case.name for case in split.val if {main_path(case.fields), split.validated_contents.get(case.name)} & seen
        ]
    ):
        return split
    text = (
        f"The starting weights were trained on {plural(len(cases), 'case')} of the validation, such as {cases[0]}, "
        "so the validation scores are optimistic (data leakage)."
    )
    emit("warning", text)
    return replace(split, findings=(*split.findings, Finding("warning", None, text, SEEN_BY_WEIGHTS)))


def warn_of_seen_by_weights(splits: Sequence[Split]) -> list[str]:
    """Repeat and return that warning."""
    texts = [finding.message for split in splits for finding in split.findings if finding.kind == SEEN_BY_WEIGHTS]
    for text in texts[:1]:
        emit("warning", text)
    return texts[:1]


def _seen_by(weights: Path | None) -> set[str | None]:
    """Return the paths and contents that a run's weights have trained on, also in the runs that they started from."""
    seen: set[str | None] = set()
    visited = set()
    with suppress(InputError):  # An earlier run that is damaged by now can tell no more.
        while weights and weights not in visited and ((run := Run(weights.parent.parent)).folder / "run.json").exists():
            visited.add(weights)
            seen |= set(map(main_path, run.read("split.json")["train"])) | set(run.split.trained_contents)
            weights = run.record.settings.weights
    return seen - {None}


def _trained_on(run: Run, model: Model) -> set[str | None]:
    """Return the paths, groups and contents of a run's training cases."""
    split, record = run.split, run.record
    cases = split.train or tuple(Case(str(place), own) for place, own in enumerate(run.read("split.json")["train"]))
    contents = split.trained_contents
    if cases and (record.forced or not contents):  # No check has read the files as they are now.
        expected = model.spec.expected if model.bundle else Expectations()
        with suppress(MissingExtra):
            contents += check_split(
                replace(split, train=cases, val=()), record.settings, expected
            ).split.trained_contents
    return {
        *contents,
        *(main_path(case.fields) for case in cases),
        *(each for case in cases for each in _patients_of(case)),
    }


def _patients_of(case: Case) -> set[str | None]:
    subject = re.search(r"(?<![^/_])sub-[A-Za-z0-9]+", case.name)
    return {case.group, stated_patient(case.name), subject and subject[0]}
