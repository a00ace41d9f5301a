"""Predict for files and folders, one image at a time."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.api.models import Target, caveats, choose_device, make_folder, open_models
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.data.names import case_files
from bundle_trainer.data.wording import lines
from bundle_trainer.errors import InputError
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.values import Prediction, Writer
from bundle_trainer.worker import extensions

if TYPE_CHECKING:
    from bundle_trainer.model.outcomes import Outcome


@dataclass(frozen=True)
class Predictions:
    """The files that were written, how many images they cover, and the reason for each image that failed.

    `warnings` tell of unfinished training, of images unlike the training data, and of how channels were put together.
    """

    folder: Path
    files: list[Path] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def predict(
    target: Target,
    images: Path | str | Sequence[Path | str],
    *,
    out: Path | str,
    modalities: str | Sequence[str] = (),
    split: str | None = None,
    mirror: bool = False,
    overwrite: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Predictions:
    """Write a mask for each image, or one table of classes. An image that fails is recorded, and the rest go on.

    The folds of a cross-validation act as an ensemble. `modalities` is `--images`: a pattern or column for each
    channel, needed only where the names of the files do not tell them. `split` chooses the `train`, `val` or `test`
    section of the data.
    """
    from bundle_trainer.components.callbacks import Callbacks
    from bundle_trainer.model.building import inside
    from bundle_trainer.model.inputs import familiar_to
    from bundle_trainer.model.outcomes import outcomes
    from bundle_trainer.model.pipeline import require_usable
    from bundle_trainer.model.predictor import Predictor
    from bundle_trainer.worker.loop.training import NamingLoop

    options, objects = extensions.set_objects_apart(options)
    with listening(on_event), ExitStack() as stack:
        settings, here = Settings.gather(data=images, images=modalities, out=out, **options), Path.cwd()
        assert settings.out
        models = open_models(target, settings)
        if settings.align_images:
            models = [each.model_copy(update={"align_images": True}) for each in models]
        model, result = models[0], Predictions(settings.out, warnings=caveats(target))
        require_usable(model)
        familiar = familiar_to(model)
        found = find_images(settings, familiar.channels, split)
        cases, findings = found.cases, list(found.findings)
        _report_unusable(found.findings, result, others=bool(cases))
        _warn(findings, result)
        writer = model.task.writer(settings.out, model.classes, bool(model.profile and model.profile.classes))
        _refuse_taken(cases, [writer.place(case) for case in cases], overwrite)
        device = choose_device(settings)
        stack.enter_context(inside(model))
        predictor = Predictor(models, device, mirror, quick=settings.speed != "off")
        with chdir(here):  # A callback's relative paths must not lead into the bundle.
            callbacks = Callbacks(extensions.build(settings.callback, objects, here))
            loop = NamingLoop(network=predictor.networks[0], device=device, callbacks=callbacks)
            loop.fire("on_process_start")

        def watch(data: Any, logits: Any) -> None:
            with chdir(here):
                loop.predicted(data, logits)

        if "on_prediction" in callbacks:
            predictor.watch = watch
        if missing := [key for key in model.inference.fields if key not in cases[0].fields]:
            raise InputError(f"The bundle needs the fields {', '.join(missing)}. Give a JSON list or table with them.")
        make_folder(settings.out)
        _write_all(outcomes(predictor, cases, familiar), len(cases), writer, findings, result)
        _warn(findings, result)
        return result


def _write_all(
    series: Iterable["Outcome"], total: int, writer: Writer, findings: list[Finding], result: Predictions
) -> None:
    """Write each prediction while the next is computed, and add what was noticed to `findings`."""

    def write(case: Case, prediction: Prediction) -> None:
        writer.write(case, prediction)
        if (file := writer.place(case)) not in result.files[-1:]:
            result.files.append(file)
        result.done.append(case.name)

    told: set[str] = set()
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as thread:
        for number, outcome in enumerate(series, 1):
            if outcome.prediction is None:
                result.failed[outcome.case.name] = outcome.failure
                emit("warning", f"{outcome.case.name}: {outcome.failure}")
                continue
            findings += outcome.noticed
            # The first of a kind is told at once, since the rest may take hours.
            _warn([one for one in outcome.noticed if one.kind not in told], result)
            told.update(one.kind for one in outcome.noticed)
            if writing:
                writing.result()
            writing = thread.submit(write, outcome.case, outcome.prediction)
            emit("progress", "Predicting", done=number, total=total)
        if writing:
            writing.result()


def _report_unusable(findings: Sequence[Finding], result: Predictions, others: bool) -> None:
    """Record the cases whose channels cannot be put together. Without `others` to predict for, that ends it."""
    errors = [finding for finding in findings if finding.severity == "error"]
    if not others:
        raise InputError("\n".join(lines(errors, "error")))
    result.failed.update({str(finding.case): finding.message for finding in errors})
    for line in lines(errors, "error"):
        emit("warning", line)


def _warn(findings: Sequence[Finding], result: Predictions) -> None:
    for line in lines(findings, "warning"):
        if line not in result.warnings:
            result.warnings.append(line)
            emit("warning", line)


def _refuse_taken(cases: Sequence[Case], files: Sequence[Path], overwrite: bool) -> None:
    inputs = {file.resolve() for case in cases for file in case_files(case.fields)}
    if taken := [file for file in dict.fromkeys(files) if file.exists()]:
        if own := [file for file in taken if file.resolve() in inputs]:
            raise InputError(f"A prediction would replace your own file {own[0]}. Choose another --out.")
        if not overwrite:
            raise InputError(f"{taken[0]} exists already. Choose another --out, or pass --overwrite.")
