"""Write a bundle's configs as the run adapted them, without anybody's paths or cases."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.config_files import config_file
from bundle_trainer.bundle.merge import SUFFIXES, merge_as_written, read_mapping
from bundle_trainer.bundle.transforms import inserted, loader_steps
from bundle_trainer.data.names import scan_suffix, stem, texts
from bundle_trainer.errors import InputError
from bundle_trainer.plan import labels
from bundle_trainer.plan.adapt import adapt_config
from bundle_trainer.runs.model import Model
from bundle_trainer.tasks.masks.postprocessing import mapping as mapping_step

_ABSOLUTE = re.compile(r"(\$['\"])?(/|~/|[A-Za-z]:[\\/])[^\s]")


def write_configs(model: Model, folder: Path) -> None:
    """A config that nothing changed is copied, which keeps its comments."""
    assert model.bundle
    bundle, adaptation, root = model.bundle, model.adaptation, model.root
    inference = config_file(root, "inference") or root / "configs" / "inference.json"
    configs = {bundle.files[0]: _training(model, bundle)} | (
        {inference: _inference(model)} if model.inference.config else {}
    )
    for file, config in configs.items():
        _scrub(config)
        if file.exists() and config.content == merge_as_written([file], {}, root)[0].content:
            shutil.copyfile(file, folder / file.name)
        else:
            _dump(config.content, folder / file.name)
    for file in sorted((root / "configs").glob("[!.]*")):
        if (
            file.suffix not in SUFFIXES
            or file.stem == "metadata"
            or file in (*configs, *bundle.files)
            or lists_files(file)
        ):
            continue
        # An overlay's keys are whole ids, which a Config would take apart.
        own = read_mapping(file)
        overlay = Config({key.replace("#", "|"): value for key, value in own.items()})
        if adaptation:
            adapt_config(overlay, model.task, adaptation, "network_def", [])
            labels.repaint(overlay, model.task, adaptation)
        _scrub(overlay)
        content = {key.replace("|", "#"): value for key, value in overlay.content.items()}
        shutil.copyfile(file, folder / file.name) if content == own else _dump(content, folder / file.name)


def lists_files(file: Path) -> bool:
    """Tell a list of cases from a config."""
    if file.suffix not in SUFFIXES:
        return file.suffix.lower() in (".csv", ".tsv", ".xlsx")
    try:
        content = read_mapping(file)
    except InputError:
        return True  # A list, or nothing that MONAI could read.
    return "_target_" not in json.dumps(content) and any(map(_is_scan, texts(content)))


def _training(model: Model, bundle: Bundle) -> Config:
    config = Config(bundle.config.content)
    assert model.training
    defaults = {"bundle_root": "."} | model.training.defaults
    for id in ("bundle_root", *bundle.overridden):
        if any("/" in text or _is_scan(text) for text in texts(config.get(id))):
            config[id] = defaults[id]
    # Its masks get the files' own values back, so its training must map them as `--label-map` did.
    if model.task.label_is_mask and (values := model.label_map):
        mapping = mapping_step("label", values)
        for loader in (bundle.ids.train_loader, bundle.ids.val_loader):
            steps = loader_steps(config, loader)
            load = next((step for step in steps if step.kind == "LoadImage" and step.changes("label")), None)
            if load and not any(config[step.id] == mapping for step in steps):
                config.update(inserted(config, load.id, mapping, after=True))
    return config


def _inference(model: Model) -> Config:
    """Make the config load the exported weights, whatever the bundle called its own."""
    config = Config(model.inference.config)
    for id in [id for id, _ in config.walk() if config.kind(id) == "CheckpointLoader"]:
        loads = config.reachable(f"{id}#load_dict")
        path = config.get(config.source(f"{id}#load_path"))
        if model.inference.parts.network in loads and not str(path).endswith("/model.pt'"):
            config[config.source(f"{id}#load_path")] = "$@bundle_root + '/models/model.pt'"
            config.content.setdefault("bundle_root", ".")
    return config


def _scrub(config: Config) -> None:
    for id, node in list(config.walk()):
        if id not in config:
            continue
        if isinstance(node, str) and _ABSOLUTE.match(node):
            folder = "eval" if re.search("out|result|log", id) else "data"
            config[id] = "." if id == "bundle_root" else f"$@bundle_root + '/{folder}'"
        elif isinstance(node, list) and "_target_" not in repr(node) and any(map(_is_scan, texts(node))):
            config[id] = []


def _is_scan(text: str) -> bool:
    return bool(scan_suffix(text) and stem(text)) and "*" not in text and not text.startswith("$")


def _dump(content: Any, file: Path) -> None:
    if file.suffix == ".json":
        file.write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")
    else:  # Through JSON, so that no two ids share an anchor.
        plain = json.loads(json.dumps(content))
        file.write_text(yaml.safe_dump(plain, sort_keys=False, width=120), encoding="utf-8")
