"""Write a run as a complete bundle that needs nothing of `bt` and tells nothing of the cases."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bundle_trainer.bundle import ensemble
from bundle_trainer.bundle.inference import WEIGHTS
from bundle_trainer.compat import removed_transforms
from bundle_trainer.compat.old_bundles import SHIPPED_TRANSFORMS
from bundle_trainer.evaluation.leakage import seen_by
from bundle_trainer.events import emit
from bundle_trainer.export.bundle_files import copy_bundle_files
from bundle_trainer.export.card import model_card
from bundle_trainer.export.configs import write_configs
from bundle_trainer.export.contents import FILES, PACKAGES, needed_packages, shipped_files
from bundle_trainer.export.inference import inference_config
from bundle_trainer.export.metadata import BundleIdentity, new_metadata
from bundle_trainer.export.privacy import refuse_private
from bundle_trainer.export.processing import HOUNSFIELD, PICTURE_SIDES, PROCESSING, describe_processing
from bundle_trainer.export.programs import embed, write_programs
from bundle_trainer.export.script import write_script
from bundle_trainer.export.shipped import fold_ensemble
from bundle_trainer.export.usage import Usage, write_usage
from bundle_trainer.files import write_json
from bundle_trainer.inference.predictor import joint_model
from bundle_trainer.model import Model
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
    """Fill the empty folder `root`, and return how the bundle is used. `formats` are keys of `programs.FORMATS`.

    The folds of a cross-validation share all but their weights, so the first stands for them.
    """
    run, model = trained.runs[0], joint_model(models)
    labels = replace(model.labels, ignored=run.record.settings.ignore_label)
    for name in ("configs", "docs", "models"):
        (root / name).mkdir()
    for each, file in zip(models, ensemble.weight_files(len(models)), strict=True):
        shutil.copyfile(each.weights, root / file)
    if seen := seen_by(models):
        seen.write_beside(root / WEIGHTS)
    inference = inference_config(model, run.split)
    training_file = write_configs(model, labels, inference, len(models), root)
    usage = write_usage(model, run, inference, training_file)
    copy_bundle_files(model, root)
    _ship_removed_transforms(root)
    if len(models) > 1:
        _ship_ensemble(root)
    # Even without a format this builds the networks, which refuses weights that do not fit.
    sizes = write_programs(formats, models, root) if inference or formats else {}
    metadata = new_metadata(model, labels, trained, identity)
    if inference:
        packages = [*(metadata.get(PACKAGES) or {}).items(), *needed_packages(root, inference, usage).items()]
        metadata[PACKAGES] = dict({name.lower(): (name, version) for name, version in packages}.values())
    if inference and usage.layout:
        metadata[PROCESSING] = describe_processing(inference, model.inference.parts, usage.layout.ending)
        metadata[PROCESSING] |= {PICTURE_SIDES: sides} if (sides := model.distribution.picture_sides) else {}
        metadata[PROCESSING] |= {HOUNSFIELD: own} if (own := model.distribution.channels_with_air) else {}
    has_script = "ONNX" in formats and PROCESSING in metadata and write_script(model, metadata[PROCESSING], root)
    usage = replace(usage, formats=tuple(formats), has_script=has_script)
    metadata[FILES] = shipped_files(len(models), sizes, has_script, bool(seen))
    write_json(root / "configs" / "metadata.json", metadata)
    (root / "docs" / "README.md").write_text(model_card(metadata, labels, usage), encoding="utf-8")
    if "TorchScript" in formats:
        embed(root, {"metadata.json": metadata} | ({"inference.json": inference.content} if inference else {}))
    refuse_private(run, root)
    _warn_of_reading(usage)
    _warn_of_gaps(run, model, root, usage)
    for name, size in sizes.items():
        emit("notice", f"{name} matches the network on random inputs, and takes {size}.")
    return usage


def _ship_ensemble(root: Path) -> None:
    """The first fold's weights are there twice, so that the ensemble can tell when others have taken their place."""
    shutil.copyfile(root / ensemble.weight_files(1)[0], root / ensemble.fold_files(1)[0])
    _ship_script(fold_ensemble.__file__, root / ensemble.SCRIPT)


def _ship_removed_transforms(root: Path) -> None:
    sources = (file for pattern in ("configs/*", "**/*.py") for file in root.glob(pattern) if file.is_file())
    if any(SHIPPED_TRANSFORMS.encode() in file.read_bytes() for file in sources):
        _ship_script(removed_transforms.__file__, root / f"{SHIPPED_TRANSFORMS.replace('.', '/')}.py")


def _ship_script(source: str, file: Path) -> None:
    if not file.parent.exists():
        file.parent.mkdir()
        (file.parent / "__init__.py").touch()
    shutil.copyfile(source, file)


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
    if run.record.settings.ignore_label is not None and model.labels.are_masks:
        text = "The export predicts as the run does, but its training config cannot ignore a label under stock MONAI."
        emit("warning", f"{text} To train it on such masks, use `bt train`.")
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
