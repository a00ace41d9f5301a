"""Predict for files and folders, one image at a time."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bundle_trainer.components import user_callbacks
from bundle_trainer.components.callbacks import Callbacks
from bundle_trainer.components.loop import NamingLoop
from bundle_trainer.data.case import Case, Finding, finding_lines
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.groups import named_after_patients
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.data.names import case_files
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import durable_rename
from bundle_trainer.inference import Predictions
from bundle_trainer.inference.opening import caveats, make_folder, open_models, own_cases, refuse_for_unknown_task
from bundle_trainer.inference.own_inference import OwnInference
from bundle_trainer.inference.predictor import Extras, Outcome, Predictor
from bundle_trainer.model import Model
from bundle_trainer.model.building import inside
from bundle_trainer.model.pipeline import require_usable
from bundle_trainer.runs.folder import Target
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.values import OutputOptions, Writer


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


def write_predictions(target: Target, settings: Settings, options: PredictionOptions) -> Predictions:
    assert settings.out
    models, here = open_models(target, settings), Path.cwd()
    if settings.align_images:
        models = [each.replace(align_images=True) for each in models]
    model, result = models[0], Predictions(settings.out, warnings=caveats(target))
    if not model.task.known:
        asked = {name: getattr(options, name) for name in ("mirror", "format", "probabilities", "out_of_fold")}
        refuse_for_unknown_task(models, asked | {"callback": settings.callback, "align_images": settings.align_images})
        return _by_own_config(model, settings, options.split, options.overwrite, result)
    require_usable(model)
    if options.out_of_fold:
        jobs, findings = _out_of_fold(target, models, settings, options.split), list[Finding]()
    else:
        cases, findings = _cases(settings, model.distribution.channels, options.split, result)
        jobs = [(models, cases)]
    cases = [case for _, own in jobs for case in own]
    cases = named_after_patients(cases) if options.format else cases
    extras = Extras(maps=options.probabilities, disagreement=len(jobs[0][0]) > 1)
    writer = model.task.writer(
        OutputOptions(
            settings.out,
            model.name,
            model.labels,
            model.one_class_each,
            options.format,
            extras.maps,
            extras.disagreement,
        )
    )
    refuse_taken(cases, [file for case in cases for file in writer.places(case)], options.overwrite)
    writer.begin(cases, options.overwrite)
    if missing := [key for key in model.inference.fields if key not in cases[0].fields]:
        raise InputError(f"The bundle needs the fields {', '.join(missing)}. Give a JSON list or table with them.")
    device = choose_device(settings)

    def series(callbacks: Callbacks) -> Iterator[Outcome]:
        named = iter(cases)
        for members, own in jobs:
            predictor = Predictor(members, device, options.mirror, quick=settings.speed != "off")
            _call_back(predictor, callbacks, here)
            make_folder(result.folder)
            yield from predictor.outcomes(list(islice(named, len(own))), extras)

    with inside(model):
        with chdir(here):  # A callback's relative paths must not lead into the bundle.
            callbacks = Callbacks(user_callbacks.build(settings.callback, options.callbacks, here))
        _write_all(series(callbacks), len(cases), writer, findings, result)
    _warn(findings, result)
    return replace(result, disagreement=dict(sorted(result.disagreement.items(), key=lambda item: -item[1])))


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


def _cases(
    settings: Settings, channels: Channels, section: str | None, result: Predictions
) -> tuple[Sequence[Case], list[Finding]]:
    found = find_images(settings, channels, section)
    _report_unusable(found.findings, result, others=bool(found.cases))
    _warn(found.findings, result)
    return found.cases, list(found.findings)


def _by_own_config(
    model: Model, settings: Settings, section: str | None, overwrite: bool, result: Predictions
) -> Predictions:
    own = OwnInference(model)
    if settings.data and not own.takes_cases:
        raise InputError(
            f"The inference config of {model.name} reads no list of files. Name no images to run it as it is."
        )
    # Its inference config may take other channels than its training did.
    channels = replace(model.distribution.channels, count=None, namings=())
    cases = _cases(settings, channels, section, result)[0] if own.takes_cases else ()
    emit("notice", "`bt` does not know this task, so the bundle's own inference config reads and writes the files.")
    result.files.extend(written_by(own, cases, result.folder, overwrite, choose_device(settings)))
    result.done.extend(case.name for case in cases)
    return result


def _write_all(
    series: Iterable[Outcome], total: int, writer: Writer, findings: list[Finding], result: Predictions
) -> None:
    """Write each prediction while the next is computed, and add what was noticed to `findings`."""

    def fail(case: Case, reason: str) -> None:
        result.failed[case.name] = reason
        emit("warning", f"{case.name}: {reason}")

    def finish() -> None:
        for case, written in writing:
            try:
                written.result()
            except InputError as error:
                fail(case, str(error))
                continue
            result.files.extend(file for file in writer.places(case) if file not in result.files[-1:])
            result.done.append(case.name)
        writing.clear()

    told: set[str] = set()
    writing: list[tuple[Case, Future[None]]] = []
    with ThreadPoolExecutor(1) as thread:
        for number, outcome in enumerate(series, 1):
            finish()
            if outcome.prediction is None:
                fail(outcome.case, outcome.failure)
                continue
            findings += outcome.noticed
            if (disagreement := outcome.prediction.disagreement) is not None:
                result.disagreement[outcome.case.name] = disagreement
            # The first of a kind is told at once, since the rest may take hours.
            _warn([one for one in outcome.noticed if one.kind not in told], result)
            told.update(one.kind for one in outcome.noticed)
            writing.append((outcome.case, thread.submit(writer.write, outcome.case, outcome.prediction)))
            emit("progress", "Predicting", done=number, total=total)
        finish()


def _report_unusable(findings: Sequence[Finding], result: Predictions, others: bool) -> None:
    """Record the cases whose channels cannot be put together. Without `others` to predict for, that ends it."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if not others:
        raise InputError("\n".join(finding_lines(errors, "error")))
    result.failed.update({str(finding.case): finding.message for finding in errors})
    for line in finding_lines(errors, "error"):
        emit("warning", line)


def _warn(findings: Sequence[Finding], result: Predictions) -> None:
    for line in finding_lines(findings, "warning"):
        if line not in result.warnings:
            result.warnings.append(line)
            emit("warning", line)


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
