"""Predict for files and folders, one image at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bundle_trainer import tasks
from bundle_trainer.components import user_callbacks
from bundle_trainer.components.callbacks import Callbacks
from bundle_trainer.components.loop import NamingLoop
from bundle_trainer.data.case import Case, Finding, finding_lines
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.channels.ordering import check_order, in_declared_order
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.fingerprints import code_files, fingerprint
from bundle_trainer.data.groups import named_after_patients
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.data.names import case_files, main_path
from bundle_trainer.data.unlabelled import of_other_patients
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit, noting_warnings
from bundle_trainer.files import durable_rename
from bundle_trainer.inference import Predictions
from bundle_trainer.inference.opening import (
    caveats,
    make_folder,
    open_models,
    own_cases,
    proof_faults,
    refuse_for_unknown_task,
)
from bundle_trainer.inference.own_inference import OwnInference
from bundle_trainer.inference.predictor import Extras, Outcome, Predictor
from bundle_trainer.inference.results_folder import ResultsFolder, digest
from bundle_trainer.inference.to_correct import to_correct
from bundle_trainer.model import Model
from bundle_trainer.model.building import inside
from bundle_trainer.model.pipeline import require_usable
from bundle_trainer.runs import Run, weights
from bundle_trainer.runs.folder import Target
from bundle_trainer.settings import Settings, Speed
from bundle_trainer.tasks.values import BETWEEN_FLAGS, OBJECT_PARTS, Maps, OutputOptions
from bundle_trainer.wording import first_few, plural

UNLABELLED = ("unlabelled", "unlabeled")


@dataclass(frozen=True)
class PredictionOptions:
    """The arguments of `api.predict` that are no settings. `callbacks` are those that were given as objects."""

    split: str | None
    out_of_fold: bool
    mirror: bool
    format: str | None
    probabilities: bool
    overwrite: bool
    callbacks: Sequence[Any]
    force: bool = False
    objects: bool = False


def write_predictions(target: Target, settings: Settings, options: PredictionOptions) -> Predictions:
    assert settings.out
    result = Predictions(settings.out)
    with noting_warnings(result.warnings):
        _predict(target, settings, options, result)
    return replace(
        result,
        disagreement=dict(sorted(result.disagreement.items(), key=lambda item: -item[1])),
        confidence=dict(sorted(result.confidence.items(), key=lambda item: item[1])),
    )


def _predict(target: Target, settings: Settings, options: PredictionOptions, result: Predictions) -> None:
    models, here = open_models(target, settings, options.force), Path.cwd()
    if settings.align_images:
        models = [each.replace(align_images=True) for each in models]
    model = models[0]
    doubts = [*caveats(target), *proof_faults(models)]
    if not model.task.known:
        asked = {
            name: getattr(options, name) for name in ("mirror", "format", "probabilities", "objects", "out_of_fold")
        }
        refuse_for_unknown_task(models, asked | {"callback": settings.callback, "align_images": settings.align_images})
        _by_own_config(model, settings, options, result)
        return
    require_usable(model)
    if options.objects and not model.labels.are_masks:
        raise InputError(f"--objects lists those of a mask, but the task is {model.task}. Drop it.")
    if options.out_of_fold:
        jobs = _out_of_fold(target, models, settings, options.split)
    elif options.split in UNLABELLED:
        jobs = [(models, _without_masks(model, settings))]
    else:
        jobs = [(models, _cases(settings, model.distribution.channels, options, result))]
    cases = [case for _, own in jobs for case in own]
    for wrong in () if options.force or options.out_of_fold else model.distribution.compare_scales(cases):
        raise InputError(f"{wrong.message} To predict regardless, pass --force.")
    cases = named_after_patients(cases) if options.format else cases
    writer = model.task.writer(
        OutputOptions(
            model.name, model.labels, model.one_class_each, options.format, options.probabilities, options.objects
        )
    )
    writer.require_writable(cases)
    are_nifti = all(name.endswith(".nii.gz") for case in cases for name in writer.files(case)[1:2])
    maps: Maps = "packed" if are_nifti else "exact"
    extras = Extras(maps if options.probabilities else None, disagreement=len(jobs[0][0]) > 1, chances=options.objects)
    if missing := [key for key in model.inference.fields if key not in cases[0].fields]:
        raise InputError(f"The bundle needs the fields {', '.join(missing)}. Give a JSON list or table with them.")
    reuses = not (settings.callback or options.callbacks)  # A callback may change anything, and wants every case.
    folder = ResultsFolder(result.folder, writer, _identity(models, options, settings.speed), options.overwrite, reuses)
    cases = folder.named(cases)
    runs = ([str(each.run) for each in members if each.run] for members, own in jobs for _ in own)
    folder.runs = dict(zip((case.name for case in cases), runs, strict=True))
    due = {case.name for case in folder.missing(cases)}
    result.kept.extend(case.name for case in cases if case.name not in due)
    device = choose_device(settings)

    def series(callbacks: Callbacks) -> Iterator[Outcome]:
        named = iter(cases)
        for members, own in jobs:
            if left := [case for case in islice(named, len(own)) if case.name in due]:
                predictor = Predictor(members, device, options.mirror, settings.speed)
                predictor.force = options.force
                _call_back(predictor, callbacks, here)
                yield from predictor.outcomes(left, extras)

    with inside(model):
        with chdir(here):  # A callback's relative paths must not lead into the bundle.
            callbacks = Callbacks(user_callbacks.build(settings.callback, options.callbacks, here))
        outcomes = series(callbacks)
        if first := list(islice(outcomes, 1)):  # A model that cannot be built leaves no folder behind.
            make_folder(result.folder)
            with folder.open():
                _write_all(chain(first, outcomes), len(due), folder, result, doubts)
    result.done.extend(case.name for case in folder.done)
    ready = {*result.done, *result.kept}
    names = [name for case in cases if case.name in ready for name in writer.files(case)]
    files = [result.folder / name for name in names if not name.startswith(OBJECT_PARTS)]
    result.files.extend(files or [folder.table] * bool(ready))
    result.files.extend(folder.join_objects())
    rows = folder.rows_of(ready)
    if options.split in UNLABELLED:
        result.to_correct.extend(to_correct(rows, _patients_to_learn_from(cases, models)))
    for name, row in rows.items():
        result.confidence.update({name: float(row["confidence"])} if row.get("confidence") else {})
        result.flags.update({name: row["flags"].split(BETWEEN_FLAGS)} if row.get("flags") else {})
    folder.warn_of_others()


def _identity(models: Sequence[Model], options: PredictionOptions, speed: Speed) -> str:
    """Return what changes with anything that decides a prediction but its image."""
    parts = [
        (
            weights.sha256_of(each.weights),
            each.inference.config,
            tasks.store(each.task),
            each.classes,
            each.labels.restored,
        )
        for each in models
    ]
    code = list(map(fingerprint, code_files(models[0].root)))
    mirrored, rounded = (options.mirror and models[0].mirror_axes) or (), ["max"] * (speed == "max")
    return digest(parts, code, models[0].align_images, mirrored, options.out_of_fold, *rounded)


def _call_back(predictor: Predictor, callbacks: Callbacks, here: Path) -> None:
    loop = NamingLoop(network=predictor.backend.networks[0], device=predictor.device, callbacks=callbacks)
    with chdir(here):
        loop.fire("on_process_start")

    def watch(data: Any, logits: Any) -> None:
        with chdir(here):
            loop.predicted(data, logits)

    if "on_prediction" in callbacks:
        predictor.watch(watch)


def _out_of_fold(
    target: Target, models: list[Model], settings: Settings, section: str | None
) -> list[tuple[list[Model], Sequence[Case]]]:
    if settings.data or section or settings.images or not models[0].run:
        raise InputError("--out-of-fold predicts a cross-validation's own cases. Name one, and no images.")
    return [(members, split.val) for members, split in own_cases(target, models, Settings())]


def _without_masks(model: Model, settings: Settings) -> Sequence[Case]:
    """List the data as training would now, which is the run's own unless other is given."""
    saved = Run(model.run).record.settings if model.run else Settings()
    given = {"data": settings.data, "unlabelled": ()} if settings.data else {}
    listed = saved.replace(**given, images=settings.images or saved.images)
    if not (listed.data and model.labels.are_masks):
        raise InputError(
            "--split unlabelled takes the scans without a mask, for a model that segments. Name their data."
        )
    if not (cases := Dataset(listed, declared=model.channels).without_masks()):
        raise InputError(f"Every scan of {listed.data[0]} has a mask, or is a test case. Add scans, or drop --split.")
    cases = cases if listed.images else [in_declared_order(case, model.channels) for case in cases]
    if errors := finding_lines(check_order(cases, model.distribution.channels, listed.images), "error"):
        raise InputError("\n".join(errors))
    return cases


def _patients_to_learn_from(cases: Sequence[Case], models: Sequence[Model]) -> dict[str, str]:
    """A corrected mask of a validation patient would not be trained on."""
    if not (folder := models[0].run):
        return {case.name: case.name for case in cases}
    split, settings = (run := Run(folder)).split, run.record.settings
    groups = {main_path(case.fields): case.group for case in split.unlabelled}
    usable = of_other_patients(cases, split.val if len(models) == 1 else (), settings, split.grouped_by)
    return {case.name: groups.get(main_path(case.fields)) or case.name for case in usable}


def _cases(settings: Settings, channels: Channels, options: PredictionOptions, result: Predictions) -> Sequence[Case]:
    """Record the files that are no images, and the cases that cannot be put together. If that leaves none, it ends."""
    found = find_images(settings, channels, options.split, options.force)
    errors = [finding for finding in found.findings if finding.severity == "error"]
    if not found.cases:
        raise InputError("\n".join(finding_lines(errors, "error")))
    result.failed.update({str(finding.case): finding.message for finding in errors})
    result.skipped.update(found.skipped)
    for line in (*finding_lines(errors, "error"), *finding_lines(found.findings, "warning")):
        emit("warning", line)
    for reason, count in Counter(found.skipped.values()).items():
        names = [Path(file).name for file, own in found.skipped.items() if own == reason]
        emit("notice", f"Left out: {plural(count, 'file')} ({reason}): {first_few(names)}.")
    return found.cases


def _by_own_config(model: Model, settings: Settings, options: PredictionOptions, result: Predictions) -> None:
    own = OwnInference(model)
    if settings.data and not own.takes_cases:
        raise InputError(
            f"The inference config of {model.name} reads no list of files. Name no images to run it as it is."
        )
    # Its inference config may take other channels than its training did.
    channels = replace(model.distribution.channels, count=None, namings=())
    cases = _cases(settings, channels, options, result) if own.takes_cases else ()
    emit("notice", "`bt` does not know this task, so the bundle's own inference config reads and writes the files.")
    result.files.extend(written_by(own, cases, result.folder, options.overwrite, choose_device(settings)))
    result.done.extend(case.name for case in cases)


def _write_all(
    series: Iterable[Outcome], total: int, folder: ResultsFolder, result: Predictions, doubts: Sequence[str]
) -> None:
    """Write each prediction while the next is computed. `doubts` are about the model, and flag every case."""

    def fail(case: Case, reason: str) -> None:
        result.failed[case.name] = reason
        folder.drop(case)
        emit("warning", f"{case.name}: {reason}")

    def finish() -> None:
        for case, written in writing:
            if reason := written.result():
                fail(case, reason)
        writing.clear()

    def tell(findings: Sequence[Finding]) -> None:
        for line in finding_lines(findings, "warning"):
            if line not in result.warnings:
                emit("warning", line)

    noticed: list[Finding] = []
    told: set[str] = set()
    writing: list[tuple[Case, Future[str | None]]] = []
    with ThreadPoolExecutor(1) as thread:
        for number, outcome in enumerate(series, 1):
            finish()
            if outcome.prediction is None:
                fail(outcome.case, outcome.failure)
                continue
            noticed += outcome.noticed
            if (disagreement := outcome.prediction.disagreement) is not None:
                result.disagreement[outcome.case.name] = disagreement
            # The first of a kind is told at once, since the rest may take hours.
            tell([one for one in outcome.noticed if one.kind not in told])
            told.update(one.kind for one in outcome.noticed)
            flagged = replace(outcome.prediction, flags=(*doubts, *outcome.prediction.flags))
            writing.append((outcome.case, thread.submit(folder.add, outcome.case, flagged)))
            emit("progress", "Predicting", done=number, total=total)
        finish()
    tell(noticed)


def refuse_taken(cases: Sequence[Case], files: Sequence[Path], overwrite: bool) -> None:
    inputs = {file.resolve() for case in cases for file in case_files(case.fields)}
    if taken := [file for file in dict.fromkeys(files) if file.exists()]:
        if own := [file for file in taken if file.resolve() in inputs]:
            raise InputError(f"A prediction would replace your own file {own[0]}. Choose another --out.")
        if not overwrite:
            raise InputError(f"{taken[0]} exists already. Choose another --out, or pass --overwrite.")


def written_by(
    own: OwnInference, cases: Sequence[Case], out: Path, overwrite: bool, device: torch.device
) -> list[Path]:
    """Return the files that the config has written. Only its run tells their names, so they first land aside."""
    make_folder(out)
    with TemporaryDirectory(".partial", ".", out) as scratch:
        own.run(cases, Path(scratch), device)
        files = {file: out / file.relative_to(scratch) for file in sorted(Path(scratch).rglob("*")) if file.is_file()}
        if not files:
            raise InputError("The bundle's inference config has run, but wrote no file. Give it a saver.")
        refuse_taken(cases, list(files.values()), overwrite)
        for file, place in files.items():
            make_folder(place.parent)
            durable_rename(file, place)
    return list(files.values())
