"""Predict for files and folders, one image at a time."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.components import user_callbacks
from bundle_trainer.data.case import Case, Finding, finding_lines
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.groups import named_after_patients
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import InputError
from bundle_trainer.events import Listener, emit, listening
from bundle_trainer.inference.opening import caveats, make_folder, open_models, own_cases
from bundle_trainer.inference.own_configs import refuse_for_unknown_task, refuse_taken, written_by
from bundle_trainer.model import Model
from bundle_trainer.runs.folder import Target
from bundle_trainer.settings import Settings
from bundle_trainer.settings.commands import refuse_others
from bundle_trainer.tasks.values import OutputOptions, Writer

if TYPE_CHECKING:
    from bundle_trainer.components.callbacks import Callbacks
    from bundle_trainer.inference.outcomes import Outcome
    from bundle_trainer.inference.predictor import Predictor


@dataclass(frozen=True)
class Predictions:
    """The files that were written, how many images they cover, and the reason for each image that failed.

    `warnings` tell of unfinished training, of images unlike the training data, and of how channels were put together.
    An ensemble gives each image's `disagreement` between its folds, the most doubtful first.
    """

    folder: Path
    files: list[Path] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    disagreement: dict[str, float] = field(default_factory=dict)


def predict(
    target: Target,
    images: Path | str | Sequence[Path | str] = (),
    *,
    out: Path | str,
    modalities: str | Sequence[str] = (),
    split: str | None = None,
    out_of_fold: bool = False,
    mirror: bool = False,
    format: str | None = None,
    probabilities: bool = False,
    overwrite: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Predictions:
    """Write a mask for each image, or one table. An image that fails is recorded, and the rest go on.

    The folds of a cross-validation act as an ensemble. `modalities` is `--images`: a pattern or column for each
    channel, needed only where the names of the files do not tell them. `split` chooses the `train`, `val` or `test`
    section of the data. For a task that `bt` does not know, the bundle's own inference config writes what it will.

    With `out_of_fold` and no images, each fold predicts its own validation cases, as a single run would.
    """
    from bundle_trainer.components.callbacks import Callbacks
    from bundle_trainer.inference.inputs import training_distribution
    from bundle_trainer.inference.outcomes import outcomes
    from bundle_trainer.inference.predictor import Predictor
    from bundle_trainer.model.building import inside
    from bundle_trainer.model.pipeline import require_usable

    refuse_others("predict", options)
    if not all(isinstance(each, str | PathLike) for each in (images if isinstance(images, list | tuple) else [images])):
        raise InputError("predict takes the paths of files, folders or lists. Save an image that is in memory first.")
    options, objects = user_callbacks.set_objects_apart(options)
    with listening(on_event), ExitStack() as stack:
        settings, here = Settings.gather(data=images, images=modalities, out=out, **options), Path.cwd()
        assert settings.out
        models = open_models(target, settings)
        if settings.align_images:
            models = [each.replace(align_images=True) for each in models]
        model, result = models[0], Predictions(settings.out, warnings=caveats(target))
        if not model.task.known:
            asked = {"mirror": mirror, "format": format, "probabilities": probabilities}
            asked |= {"callback": bool(settings.callback), "align_images": settings.align_images}
            refuse_for_unknown_task(models, asked | {"out_of_fold": out_of_fold})
            return _by_own_config(model, settings, split, overwrite, result)
        require_usable(model)
        if out_of_fold:
            jobs, findings = _out_of_fold(target, models, settings, split), list[Finding]()
        else:
            cases, findings = _cases(settings, training_distribution(model).channels, split, result)
            jobs = [(models, cases)]
        cases = [case for _, own in jobs for case in own]
        cases = named_after_patients(cases) if format else cases
        one_class_each = bool(model.profile and model.profile.classes)
        writing = OutputOptions(settings.out, model.name, model.labels, one_class_each, format, probabilities)
        writer = model.task.writer(replace(writing, is_ensemble=len(jobs[0][0]) > 1))
        refuse_taken(cases, [file for case in cases for file in writer.places(case)], overwrite)
        writer.begin(cases, overwrite)
        device = choose_device(settings)
        stack.enter_context(inside(model))
        with chdir(here):  # A callback's relative paths must not lead into the bundle.
            callbacks = Callbacks(user_callbacks.build(settings.callback, objects, here))
        if missing := [key for key in model.inference.fields if key not in cases[0].fields]:
            raise InputError(f"The bundle needs the fields {', '.join(missing)}. Give a JSON list or table with them.")

        def series() -> Iterator["Outcome"]:
            named = iter(cases)
            for members, own in jobs:
                predictor = Predictor(members, device, mirror, quick=settings.speed != "off")
                predictor.gives_maps, predictor.gives_disagreement = probabilities, len(members) > 1
                _call_back(predictor, callbacks, here)
                make_folder(writing.folder)
                yield from outcomes(predictor, list(islice(named, len(own))), training_distribution(members[0]))

        _write_all(series(), len(cases), writer, findings, result)
        _warn(findings, result)
        return replace(result, disagreement=dict(sorted(result.disagreement.items(), key=lambda item: -item[1])))


def _call_back(predictor: "Predictor", callbacks: "Callbacks", here: Path) -> None:
    from bundle_trainer.components.loop import NamingLoop

    loop = NamingLoop(network=predictor.networks[0], device=predictor.device, callbacks=callbacks)
    with chdir(here):
        loop.fire("on_process_start")

    def watch(data: Any, logits: Any) -> None:
        with chdir(here):
            loop.predicted(data, logits)

    if "on_prediction" in callbacks:
        predictor.watch = watch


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
    from bundle_trainer.inference.inputs import training_distribution
    from bundle_trainer.inference.own_inference import OwnInference

    own = OwnInference(model)
    if settings.data and not own.takes_cases:
        raise InputError(
            f"The inference config of {model.name} reads no list of files. Name no images to run it as it is."
        )
    # Its inference config may take other channels than its training did.
    channels = replace(training_distribution(model).channels, count=None, namings=())
    cases = _cases(settings, channels, section, result)[0] if own.takes_cases else ()
    emit("notice", "`bt` does not know this task, so the bundle's own inference config reads and writes the files.")
    result.files.extend(written_by(own, cases, result.folder, overwrite, choose_device(settings)))
    result.done.extend(case.name for case in cases)
    return result


def _write_all(
    series: Iterable["Outcome"], total: int, writer: Writer, findings: list[Finding], result: Predictions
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
