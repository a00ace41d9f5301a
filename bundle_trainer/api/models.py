"""The commands that use a trained model. Each imports its work, and torch with it, only when it is called."""

import random
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.components.user_callbacks import set_objects_apart
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation import Evaluation
from bundle_trainer.events import Listener, listening, noting_warnings
from bundle_trainer.inference import Predictions
from bundle_trainer.runs.folder import Target
from bundle_trainer.settings import Settings
from bundle_trainer.settings.commands import refuse_others

if TYPE_CHECKING:
    import torch

    from bundle_trainer.inference.predictor import Predictor


def load(
    run_or_bundle: Target,
    device: "str | torch.device | None" = None,
    *,
    mirror: bool = False,
    force: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> "Predictor":
    """Return the model of a run or a bundle, or the ensemble of a cross-validation, ready to predict.

    `device` is `cpu`, `mps`, `cuda` or `cuda:1`, and by default the first GPU if there is one. `options` may be
    `speed`, and for a bundle `weights`, `config`, `set` and `task`.
    """
    drawn = random.getstate()  # One of the libraries draws when it is first imported.
    from bundle_trainer.inference.loading import load_predictor

    random.setstate(drawn)
    refuse_others("load", options)
    kind, _, number = str(device or "auto").partition(":")
    gpus = {"gpus": number} if kind == "cuda" and number else {}
    with listening(on_event):
        return load_predictor(run_or_bundle, Settings.gather(device=kind, **gpus, **options), mirror, force)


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
    objects: bool = False,
    overwrite: bool = False,
    force: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Predictions:
    """Write a mask for each image, or one table. An image that fails is recorded, and the rest go on.

    The folds of a cross-validation act as an ensemble. `modalities` is `--images`: a pattern or column for each
    channel, needed only where the names of the files do not tell them. `split` chooses the `train`, `val` or `test`
    section of the data, or as `unlabelled` the scans of a run's data that have no mask yet. For a task that `bt` does
    not know, the bundle's own inference config writes what it will.

    With `out_of_fold` and no images, each fold predicts its own validation cases, as a single run would.
    With `objects`, `objects.csv` lists each connected component of each class.
    With `force`, a model or an image is taken although the result would be wrong.
    """
    from bundle_trainer.compat.process_state import as_found
    from bundle_trainer.inference.predict import PredictionOptions, write_predictions

    refuse_others("predict", options)
    if not all(isinstance(each, str | PathLike) for each in (images if isinstance(images, list | tuple) else [images])):
        raise InputError("predict takes paths. For an image in memory, use bundle_trainer.load(run).predict(image).")
    options, callbacks = set_objects_apart(options)
    settings = Settings.gather(data=images, images=modalities, out=out, **options)
    asked = PredictionOptions(split, out_of_fold, mirror, format, probabilities, overwrite, callbacks, force, objects)
    with listening(on_event), as_found():
        return write_predictions(target, settings, asked)


def evaluate(
    target: Target,
    *,
    mirror: bool = False,
    tolerance: float | None = None,
    per_slice: bool = False,
    split: str | None = None,
    by: str | None = None,
    choose_postprocessing: bool = False,
    force: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Evaluation:
    """Score a run's validation cases, or the cases of `data`. `tolerance` is that of the surface Dice, in mm.

    Each fold of a cross-validation scores its own validation cases. On `data`, the folds act as an ensemble. Grouped
    slices give a row for each patient, or with `per_slice` for each slice. `split` chooses the `train`, `val` or
    `test` section of `data`, or the test section of the run's own data. `by` names a column of the cases, whose
    subgroups are also scored by themselves. A folder of masks may stand in the place of a model.

    `choose_postprocessing` first finds, on the validation cases, the classes of which only the largest piece, or no
    small one, should be kept. The choice is stored, and later predictions, scores and exports follow it.
    """
    from bundle_trainer.compat.process_state import as_found
    from bundle_trainer.evaluation.evaluate import EvaluationOptions, evaluate_target

    refuse_others("evaluate", options)
    settings = Settings.gather(**options)
    asked = EvaluationOptions(settings, options, mirror, tolerance, per_slice, split, by, choose_postprocessing, force)
    with listening(on_event), as_found():
        return evaluate_target(target, asked)


def compare(
    *targets: Target,
    mirror: bool = False,
    tolerance: float | None = None,
    per_slice: bool = False,
    split: str | None = None,
    force: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score each target as `evaluate` does with these options, and return the differences of every two.

    A sweep stands for its best trial, which is also compared with each of its others.

    In `pairs`, a difference is the score of `b` less that of `a`. Its `p` is corrected by Holm's method: among the
    pairs for the main metric, which alone decides a verdict, and among all the others for any other metric.
    """
    from bundle_trainer.compat.process_state import as_found
    from bundle_trainer.evaluation.compare import compare_targets
    from bundle_trainer.evaluation.evaluate import EvaluationOptions

    refuse_others("compare", options)
    asked = EvaluationOptions(Settings.gather(**options), options, mirror, tolerance, per_slice, split, force=force)
    with listening(on_event), as_found(), noting_warnings([]) as warnings:
        return compare_targets(targets, asked) | {"warnings": warnings}


def export(
    run: Target,
    folder: Path | str,
    *,
    version: str | None = None,
    authors: str | None = None,
    torchscript: bool = False,
    onnx: bool = False,
    check: bool = True,
    force: bool = False,
    on_event: Listener | None = None,
    **options: Any,
) -> Path:
    """Write a complete bundle into `folder`, which must be new or empty, and return that folder.

    The bundle of a cross-validation averages its folds.
    With `check`, the bundle is first tried under stock MONAI. One event has the outcome in `values["trial"]`.
    """
    from bundle_trainer.compat.process_state import as_found
    from bundle_trainer.export.export import export_run

    refuse_others("export", options)
    formats = [name for name, wanted in (("TorchScript", torchscript), ("ONNX", onnx)) if wanted]
    with listening(on_event), as_found():
        return export_run(run, folder, version, authors, formats, check, force)
