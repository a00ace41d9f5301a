"""Write a run as a complete bundle that needs nothing of `bt` and tells nothing of the cases."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from bundle_trainer.bundle.ensemble import average_folds, weight_files
from bundle_trainer.events import emit
from bundle_trainer.export import programs
from bundle_trainer.export.bundle_files import copy_bundle_files
from bundle_trainer.export.card import model_card
from bundle_trainer.export.configs import write_configs
from bundle_trainer.export.inference import inference_config
from bundle_trainer.export.metadata import BundleIdentity, new_metadata
from bundle_trainer.export.privacy import refuse_private
from bundle_trainer.export.usage import Usage, write_usage
from bundle_trainer.files import write_json
from bundle_trainer.inference.predictor import joint_model
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_network, inside
from bundle_trainer.runs import Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.settings import flag
from bundle_trainer.wording import plural


def write_bundle(
    trained: Run | CrossValidation,
    models: Sequence[Model],
    root: Path,
    identity: BundleIdentity,
    formats: Sequence[str],
) -> Usage:
    """Fill the empty folder `root`, and return how the bundle is used. `formats` are keys of `programs.WRITERS`.

    The folds of a cross-validation share all but their weights, so the first stands for them.
    """
    run, model, files = trained.runs[0], joint_model(models), weight_files(len(models))
    for name in ("configs", "docs", "models"):
        (root / name).mkdir()
    for each, file in zip(models, files, strict=True):
        shutil.copyfile(each.weights, root / file)
    inference = inference_config(model, run.split)
    if inference and len(models) > 1:
        average_folds(inference, model.inference.parts.inferer, files)
    training_file = write_configs(model, inference, root)
    usage = write_usage(model, run, inference, training_file)
    copy_bundle_files(model, root)
    metadata = new_metadata(model, trained, identity)
    write_json(root / "configs" / "metadata.json", metadata)
    (root / "docs" / "README.md").write_text(model_card(metadata, model.labels, usage), encoding="utf-8")
    refuse_private(run, root)
    _warn_of_reading(usage)
    _warn_of_gaps(run, model, root, usage)
    if inference or formats:
        with inside(model):
            # Building refuses weights that do not fit.
            networks = [build_network(each, torch.device("cpu")) for each in models]
            network = networks[0] if len(networks) == 1 else programs.MeanEnsemble(networks).eval()
            for name in formats:
                programs.write(name, network, model, metadata, root / "models")
    return usage


def _warn_of_reading(usage: Usage) -> None:
    if usage.misread:
        file, reason = next(iter(usage.misread.items()))
        emit(
            "warning",
            f"The export cannot read {plural(len(usage.misread), 'image')} of the run as `bt` does, such as {file}, "
            f"which `bt` reads {reason}. Give it images in the form that its card names, or use `bt predict`.",
        )
    if usage.align_images:
        emit("warning", "Stock MONAI cannot do --align-images. Give the export modalities on the first one's grid.")


def _warn_of_gaps(run: Run, model: Model, root: Path, usage: Usage) -> None:
    if usage.ignore_label is not None:
        text = "The export predicts as the run does, but its training config cannot ignore a label under stock MONAI."
        emit("warning", f"{text} To train it on such masks, use `bt train` with --ignore-label {usage.ignore_label}.")
    if routes := [flag(name) for name in ("inputs", "outputs", "truth") if getattr(run.record.settings, name)]:
        text = f"The export's configs do not hold the run's {' and '.join(routes)}, so give that again to train it."
        if model.routes.inputs != ("image",):
            text += " Before you use it, see that its inference config gives the network the same inputs."
        emit("warning", text)
    configs = "".join(file.read_text("utf-8", "replace") for file in root.glob("configs/*.[jy]*"))
    if outside := [path for path in model.outside if path in configs]:
        emit("warning", f"The export reads {', '.join(outside)}, which lies outside it. Other machines need that too.")
    if "bundle_trainer." in configs:
        emit("warning", "The export's configs name components of bundle_trainer, so its users must install that.")
    if not any(root.glob("LICEN[CS]E*")):
        emit("warning", f"{model.name} has no LICENSE, so the export has none. Add one before you share it.")
    if not model.inference.config:
        emit("warning", f"{model.name} has no inference config, and `bt` cannot make one for its task.")
