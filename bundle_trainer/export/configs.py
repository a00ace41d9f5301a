"""Write an export's configs: training as it really was, the inference config, and the parent's other configs."""

import json
import pickle
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml

from bundle_trainer.bundle import Bundle, code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import config_file, configs_in
from bundle_trainer.bundle.ensemble import average_folds
from bundle_trainer.bundle.inference import (
    leads_to,
    load_exported_weights,
    path_at,
)
from bundle_trainer.bundle.merge import merge_as_written, migrate, read_mapping
from bundle_trainer.compat.old_bundles import with_current_names
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.names import texts
from bundle_trainer.errors import InputError
from bundle_trainer.export.labels import convert_labels
from bundle_trainer.export.monai_label import fit_to_monai_label
from bundle_trainer.export.privacy import lists_cases, names_scans, scrub
from bundle_trainer.model import Model
from bundle_trainer.rewriting.adapt import adapt_config
from bundle_trainer.rewriting.labels import repaint

# The overlay that makes an inference config read a plain folder. Each export writes its own.
FOLDER_OVERLAY = "inference_folder.json"


def write_configs(model: Model, labels: LabelSchema, inference: Config | None, folds: int, root: Path) -> Path:
    """Return the training config's file. `inference` is edited, so that it equals what is written."""
    bundle = model.bundle
    assert bundle
    training_file = root / "configs" / _training_name(bundle)
    replaced = {"train", "inference"} if inference else {"train"}
    for file in configs_in(model.root / "configs"):
        is_replaced = file.stem in replaced or file in bundle.files or file.name == FOLDER_OVERLAY
        if not is_replaced and not lists_cases(file):
            _write_other(model, bundle, file, root / "configs" / file.name)

    training = _training(model, bundle)
    convert_labels(training, bundle, labels)
    _make_portable(training, model, leads_to(training, bundle.ids.network))
    fit_to_monai_label(training)
    _write(training, model.root, training_file, bundle.files)
    if inference:
        _make_portable(inference, model, leads_to(inference, model.inference.parts.network))
        if folds > 1:
            average_folds(inference, model.inference.parts.network, folds)
        _write(inference, model.root, root / "configs" / inference_name(model))
    return training_file


def inference_name(model: Model) -> str:
    own = config_file(model.root, "inference")
    return own.name if own else "inference.json"


def dump(content: Any, file: Path) -> None:
    if file.suffix == ".json":
        file.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")
    else:  # Through JSON, so that no two ids share an anchor.
        plain = json.loads(json.dumps(content))
        file.write_text(yaml.safe_dump(plain, sort_keys=False, width=120), encoding="utf-8")


def _training_name(bundle: Bundle) -> str:
    """However many files were merged, they become `train`. Only one stage of several keeps its name."""
    first = bundle.files[0]
    if own := config_file(bundle.root, "train"):
        return own.name
    return first.name if first.stem.startswith("train_") and len(bundle.files) == 1 else f"train{first.suffix}"


def _training(model: Model, bundle: Bundle) -> Config:
    """Return the training config without the user's paths."""
    assert model.training
    config = Config(bundle.config.content)
    config["bundle_root"] = "."
    config.content.pop("useful_samples", None)  # It was planned for this run's cases, and a fine-tuning has others.
    for id, default in model.training.defaults.items():
        value = config.get(id)
        is_private = names_scans(value) or any(map(code.holds_absolute_path, texts(value)))
        if is_private and id != "bundle_root" and "_target_" not in repr(value):
            config[id] = default
    return config


def _with_macros(expanded: Config, files: Sequence[Path]) -> Config:
    """Let validation copy training's transforms again, where it did, so that a later change reaches both."""
    written = (Config(read_mapping(file)) for file in files if file.is_file())
    macros = {id: node for each in written for id, node in each.walk() if code.copied_id(node)}
    config = expanded.copy()
    for id, macro in macros.items():
        is_copy = id in config and expanded.get(id) == expanded.get(str(code.copied_id(macro)))
        if is_copy and expanded.components(id) and "handlers" not in id:  # MONAI Label looks into each handler.
            config[id] = macro
    return config


def _write_other(model: Model, bundle: Bundle, source: Path, file: Path) -> None:
    """Write a config that the run did not use. Most are overlays of the training config."""
    original = read_mapping(source)
    # An overlay's keys are whole ids, which a Config would take apart.
    config = Config({id.replace("#", "|"): value for id, value in original.items()})
    migrate(config)
    if model.adaptation:
        adapt_config(config, model.adaptation, "network_def", [])
        repaint(config, model.adaptation.labels)
    is_other_stage = source.stem.startswith("train")
    is_network = (lambda id: False) if is_other_stage else leads_to(bundle.config, bundle.ids.network)
    _make_portable(config, model, is_network, overlay=True)
    content = {id.replace("|", "#"): value for id, value in config.content.items()}
    if content == original:
        shutil.copyfile(source, file)
    else:
        dump(content, file)


def _write(config: Config, parent: Path, file: Path, sources: Sequence[Path] = ()) -> None:
    """Copy the parent's file, which keeps its comments, if that means the same in the export."""
    with suppress(FileNotFoundError, InputError):
        shutil.copyfile(parent / "configs" / file.name, file)
        if merge_as_written([file], {}, file.parents[1])[0].content == config.content:
            return
    dump(_with_macros(config, sources).content, file)


def _make_portable(config: Config, model: Model, is_network: Callable[[str], bool], overlay: bool = False) -> None:
    """Edit a config so that it works on any machine, under today's libraries, with the export's weights."""
    scrub(config, model.root)
    if not overlay and "bundle_root" in config:
        config["bundle_root"] = "."
    load_exported_weights(config, is_network)
    for id, node in list(config.walk()):
        if code.is_expression(node):
            config[id] = with_current_names(node)
            files = [model.root / path for each in code.torch_loaded(node) if (path := path_at(config, each))]
            if any(map(_holds_more_than_tensors, files)):
                config[id] = code.unpickling_all(config[id])
    if not overlay and "bundle_root" in code.references_within(config.content):
        config.content.setdefault("bundle_root", ".")


def _holds_more_than_tensors(file: Path) -> bool:
    """Tell whether a plain `torch.load` refuses one of the parent's files, as it does for NumPy's arrays."""
    try:
        torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return True
    except (OSError, RuntimeError, EOFError):
        return False
    return False
