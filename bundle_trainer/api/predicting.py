"""Predict for files and folders, one image at a time."""

from collections.abc import Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bundle_trainer.api.models import Target, choose_device, make_folder, open_models
from bundle_trainer.data.case import Case
from bundle_trainer.data.images import find_images
from bundle_trainer.data.names import case_files, main_path
from bundle_trainer.errors import InputError, TrainingError
from bundle_trainer.runs.events import Listener, emit, listening
from bundle_trainer.runtime import extensions
from bundle_trainer.scores.tables import write_row
from bundle_trainer.settings import Settings

TABLE = "predictions.csv"


@dataclass(frozen=True)
class Predictions:
    """The files that were written, how many images they cover, and the reason for each image that failed."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


def predict(
    target: Target,
    images: Path | str | Sequence[Path | str],
    *,
    out: Path | str,
    mirror: bool = False,
    overwrite: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Predictions:
    """Write a mask for each image, or one table of classes. An image that fails is recorded, and the rest go on.

    The folds of a cross-validation act as an ensemble.
    """
    from bundle_trainer.bundle import head
    from bundle_trainer.components.callbacks import Callbacks
    from bundle_trainer.inference.config import network_id
    from bundle_trainer.inference.masks import mask_suffix, write_mask
    from bundle_trainer.inference.predictor import Predictor, inside
    from bundle_trainer.runtime import failures
    from bundle_trainer.runtime.training import NamingLoop

    with extensions.holding(options) as options, listening(on_event), ExitStack() as stack:
        settings, here = Settings.gather(data=images, out=out, **options), Path.cwd()
        assert settings.out
        models = open_models(target, settings)
        model, result = models[0], Predictions(settings.out)
        cases = find_images(settings, head.size(model.inference, network_id(model.inference), head.INPUTS) or 1)
        files = {
            case.name: settings.out
            / (case.name + mask_suffix(str(main_path(case.fields))) if model.task.label_is_mask else TABLE)
            for case in cases
        }
        _refuse_taken(cases, list(files.values()), overwrite)
        device = choose_device(settings)
        stack.enter_context(inside(model))
        predictor = Predictor(models, device, mirror)
        with chdir(here):  # A callback's relative paths must not lead into the bundle.
            callbacks = Callbacks(extensions.build(settings.callback, here))
            loop = NamingLoop(network=predictor.networks[0], device=device, callbacks=callbacks)
            loop.fire("on_process_start")

        def watch(data: Any, logits: Any) -> None:
            with chdir(here):
                loop.predicted(data, logits)

        if "on_prediction" in callbacks:
            predictor.watch = watch
        if missing := [key for key in predictor.fields if key not in cases[0].fields]:
            raise InputError(f"The bundle needs the fields {', '.join(missing)}. Give a JSON list or table with them.")
        make_folder(settings.out)
        if not model.task.label_is_mask:
            result.files.append(settings.out / TABLE)
            table = stack.enter_context(result.files[0].open("w", encoding="utf-8", newline="", buffering=1))
            write_row(table, ["case", "image", "predicted", *(f"probability_{name}" for name in model.names)])
        for number, case in enumerate(cases, 1):
            try:
                prediction, image = predictor(case.fields), str(main_path(case.fields))
            except TrainingError:  # A callback failed, which is not this image's fault.
                raise
            except Exception as error:
                result.failed[case.name] = failures.cause(error)
                emit("warning", f"{case.name}: {result.failed[case.name]}")
                continue
            if prediction.mask is not None:
                write_mask(prediction.mask, image, files[case.name])
                result.files.append(files[case.name])
            elif chances := prediction.probabilities:
                named = dict(zip(model.names, chances, strict=True))
                several = model.task.overlap or len(chances) == 1
                said = [name for name in named if named[name] > 0.5] if several else [max(named, key=named.__getitem__)]
                write_row(table, [case.name, image, "; ".join(said), *(round(chance, 6) for chance in chances)])
            result.done.append(case.name)
            emit("progress", "Predicting", done=number, total=len(cases))
        return result


def _refuse_taken(cases: Sequence[Case], files: Sequence[Path], overwrite: bool) -> None:
    inputs = {file.resolve() for case in cases for file in case_files(case.fields)}
    if taken := [file for file in dict.fromkeys(files) if file.exists()]:
        if own := [file for file in taken if file.resolve() in inputs]:
            raise InputError(f"A prediction would replace your own file {own[0]}. Choose another --out.")
        if not overwrite:
            raise InputError(f"{taken[0]} exists already. Choose another --out, or pass --overwrite.")
