"""Find the cases of an evaluation that a model, or the weights that it started from, was trained on."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import SEEN_BY_WEIGHTS, Case, Finding, Split
from bundle_trainer.data.checks.check import Check, check_split
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.leaks import shared_patients
from bundle_trainer.data.names import main_path
from bundle_trainer.data.seen_scans import SeenScans, hashes_of
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.extras import MissingExtra
from bundle_trainer.inference.results_folder import runs_behind
from bundle_trainer.model import Model
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings
from bundle_trainer.wording import plural


def warn_of_overlap(models: Sequence[Model], checked: Check, settings: Settings) -> list[str]:
    """Warn of cases that share their file, their voxels or their patient with a training case. Return the warnings."""
    runs = [Run(model.run) for model in models if model.run]
    seen = seen_by(models)
    contents = {name: image.content for name, image in checked.images.items()}
    return _warn_of(_overlap(checked.split.val, contents, runs, settings, [seen]))


def seen_by(models: Sequence[Model]) -> SeenScans:
    """Return the scans of a model or an ensemble, with those of the runs and the export that it started from."""
    first, *others = (_seen_by_one(model) for model in models)
    more = first.other_folds.union(*(each.train for each in others)) - first.train if others else frozenset()
    unlabelled = first.unlabelled.union(*(each.unlabelled for each in others))
    return SeenScans(train=first.train, val=first.val - first.train, unlabelled=unlabelled, other_folds=more)


def _seen_by_one(model: Model) -> SeenScans:
    if not model.run:
        return SeenScans.beside(model.weights)
    run = Run(model.run)
    own, before = SeenScans.of(run.split), _seen_before(run.record.weights.source)
    train, val = _marks(run, model, "train", own.train) | before.train, _marks(run, model, "val", own.val)
    return SeenScans(train=train, val=val, unlabelled=own.unlabelled | before.unlabelled)


def _seen_before(weights: Path | None) -> SeenScans:
    """Return what these weights have learnt from, in the runs behind them and in the export behind those."""
    runs = _behind(weights)
    every = [SeenScans.of(run.split) for run in runs]
    every += map(SeenScans.beside, (weights, *(run.record.weights.source for run in runs)))
    sides = {side: frozenset().union(*(getattr(each, side) for each in every)) for side in ("train", "unlabelled")}
    return SeenScans(**sides)


def warn_of_overlap_in(folder: Path, files: Mapping[str, str], cases: Split, settings: Settings) -> list[str]:
    """Do the same for the masks that `bt predict` has written. Each goes by the runs that have made it."""
    made_by, alike = runs_behind(folder), defaultdict(list)
    for case in cases.val:
        alike[made_by.get(files[case.name], ())].append(case)
    found: tuple[list[str], list[str]] = [], []
    for folders, own in alike.items():
        with suppress(InputError):  # A run that is gone or damaged by now can tell no more.
            runs = [Run(each) for each in folders if (each / "run.json").exists()]
            trained, unlabelled = _overlap(
                own, cases.validated_contents, runs, settings, [_seen_before(run.model) for run in runs]
            )
            found = [*found[0], *trained], [*found[1], *unlabelled]
    return _warn_of(found)


def _overlap(
    cases: Sequence[Case],
    contents: Mapping[str, str | None],
    runs: Sequence[Run],
    settings: Settings,
    seen: Sequence[SeenScans],
) -> tuple[list[str], list[str]]:
    """Name the cases that were trained on, and the others that were learnt from without their masks."""
    runs = [*runs, *(earlier for run in runs for earlier in _behind(run.record.settings.weights))]
    unlabelled = {main_path(case.fields) for run in runs for case in run.split.unlabelled}
    trained = _seen(cases, contents, runs, settings, {mark for each in seen for mark in each.train | each.other_folds})
    marks = {mark for each in seen for mark in each.unlabelled}
    learnt = (
        case for case in cases if main_path(case.fields) in unlabelled or marks & hashes_of([contents.get(case.name)])
    )
    return trained, [case.name for case in learnt if case.name not in trained]


def _warn_of(overlap: tuple[list[str], list[str]]) -> list[str]:
    trained, cases = overlap
    texts = []
    if trained:
        texts.append(
            f"The model was trained on {plural(len(trained), 'case')} among these, or on the same patient, such as "
            f"{trained[0]}, so the scores are optimistic (data leakage)."
        )
    if cases:
        texts.append(
            f"The model has learnt from {plural(len(cases), 'scan')} among these without their masks, such as "
            f"{cases[0]}, so the scores may be optimistic."
        )
    for text in texts:
        emit("warning", text)
    return texts


def with_seen_by_weights(split: Split, settings: Settings, weights: Path | None) -> Split:
    """Add a warning to a new run's findings if the weights that it starts from were trained on its validation cases."""
    if not (
        cases := _seen(split.val, split.validated_contents, _behind(weights), settings, _seen_before(weights).train)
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


def _behind(weights: Path | None) -> list[Run]:
    """Return the run that has trained these weights, and those that it started from in turn."""
    runs: dict[Path, Run] = {}
    with suppress(InputError):  # An earlier run that is damaged by now can tell no more.
        while weights and weights not in runs and ((run := Run(weights.parent.parent)).folder / "run.json").exists():
            earlier, _ = run.record.settings.weights, run.split
            runs[weights], weights = run, earlier
    return list(runs.values())


def _seen(
    cases: Sequence[Case],
    contents: Mapping[str, str | None],
    runs: Sequence[Run],
    settings: Settings,
    marks: Collection[str],
) -> list[str]:
    """Name the cases that these runs have trained on, or their patients. `marks` are those of their scans."""
    known, places = set[str | None](), set[int]()
    for run in runs:
        split, own = run.split, run.record.settings
        known.update(map(main_path, run.read("split.json")["train"]))
        known |= {case.group for case in split.train}
        both = settings.replace(data=tuple(dict.fromkeys((*own.data, *settings.data))))
        places.update(shared_patients(split.train, cases, both, split.grouped_by))
    known.discard(None)
    return [
        case.name
        for place, case in enumerate(cases)
        if place in places
        or {main_path(case.fields), case.group} & known
        or not hashes_of([contents.get(case.name)]).isdisjoint(marks)
    ]


def _marks(run: Run, model: Model, side: str, stored: frozenset[str]) -> frozenset[str]:
    """Return the marks of a run's cases on one side, also where no check has read the files as they are now."""
    split, record = run.split, run.record
    cases = split.sides[side] or tuple(Case(str(place), own) for place, own in enumerate(run.read("split.json")[side]))
    if cases and (record.forced or not stored):
        expected = model.spec.expected if model.bundle else Expectations()
        with suppress(MissingExtra):
            checked = check_split(replace(split, train=cases, val=(), unlabelled=()), record.settings, expected)
            return stored | hashes_of(checked.split.trained_contents)
    return stored
