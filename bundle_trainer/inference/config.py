"""Bring a bundle's inference config up to date with its training, or make one from its validation."""

import copy
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config, is_import, references
from bundle_trainer.bundle.merge import SUFFIXES, merge
from bundle_trainer.bundle.transforms import Step, loader_steps, steps_of
from bundle_trainer.errors import InputError
from bundle_trainer.plan.labels import painting
from bundle_trainer.tasks import Task

# Ids that belong to the place where a config runs.
_OWN = ("bundle_root", "device", "dataset_dir", "output_dir")
_SKELETON: dict[str, Any] = {
    "imports": ["$import pathlib"],
    "bundle_root": ".",
    "dataset_dir": "$@bundle_root + '/data'",
    "output_dir": "$@bundle_root + '/eval'",
    "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
    "datalist": "$sorted(str(path) for path in pathlib.Path(@dataset_dir).glob('[!.]*.*'))",
    "network_def": None,
    "network": "$@network_def.to(@device)",
    "preprocessing": None,
    "dataset": {
        "_target_": "Dataset",
        "data": "$[{'image': path} for path in @datalist]",
        "transform": "@preprocessing",
    },
    "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 1},
    "inferer": {"_target_": "SimpleInferer"},
    "postprocessing": None,
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": "@dataloader",
        "network": "@network",
        "inferer": "@inferer",
        "postprocessing": "@postprocessing",
        "val_handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/models/model.pt'",
                "load_dict": {"model": "@network"},
                "map_location": "@device",
            }
        ],
    },
    "run": ["$@evaluator.run()"],
}
_CLASS_SAVER = {
    "_target_": "ClassificationSaver",
    "output_dir": "@output_dir",
    "batch_transform": "$lambda batch: [item['image'].meta for item in batch]",
    "output_transform": "$monai.handlers.from_engine('pred')",
}


def config_file(root: Path, stem: str) -> Path | None:
    files = (root / "configs" / f"{stem}{suffix}" for suffix in SUFFIXES)
    return next((file for file in files if file.is_file()), None)


def network_id(config: Config) -> str:
    return "network_def" if "network_def" in config else "network"


def for_training(original: Bundle, trained: Bundle, task: Task) -> Config:
    """Return the inference config for weights from `trained`, which is `original` with the user's `--set`."""
    file = config_file(trained.root, "inference")
    own = merge([file], {}, trained.root).config if file else Config({})
    complete = "preprocessing" in own and network_id(own) in own
    if not task.known and not complete:
        return own
    config, ids, source = own if complete else Config(_SKELETON), trained.ids, trained.config

    def changed(*parts: str) -> bool:
        return not complete or any(
            source[id] != original.config.get(id) for id in source.reachable(*parts, stop=_OWN) if id in source
        )

    mine, theirs = head.definition(source, ids.network), head.definition(config, network_id(config))
    if mine and (changed(mine) or (theirs and _disagree(source, mine, config, theirs))):
        offline = {"pretrained": False} if "pretrained" in source[mine] else {}
        _transplant(config, theirs or "network_def", source[mine] | offline, source)
    if not task.known:
        return config
    steps = loader_steps(source, ids.val_loader or ids.train_loader)
    if not ids.val_loader:
        steps = [step for step in steps if not step.kind.startswith("Rand")]
    spare = _spare_fields(steps, source, ids.evaluator or ids.trainer)
    steps = [step for step in steps if not (step.keys and spare.issuperset(step.keys)) and _serves_image(step)]
    if changed(*(step.id for step in steps)):
        transforms = [_without(step, spare) for step in steps]
        _transplant(config, "preprocessing", {"_target_": "Compose", "transforms": transforms}, source)
    if source.get(inferer := source.source(f"{ids.evaluator}#inferer")) and changed(inferer):
        _transplant(config, "inferer", source[inferer], source)
    if task.label_is_mask:
        require_masks(config, task.overlap)
    elif not complete:
        decide = {"_target_": "AsDiscreted", "keys": "pred", "argmax": True}
        config["postprocessing"] = {"_target_": "Compose", "transforms": [decide]}
        config["evaluator#val_handlers"].append(_CLASS_SAVER)
    return config


def require_masks(config: Config, overlap: bool) -> None:
    """Give a config the usual postprocessing, unless its own ends in a mask."""
    steps = steps_of(config, "postprocessing", stop=["preprocessing"])
    if not any(step.kind == "AsDiscrete" and not step.argument("to_onehot") for step in steps):
        _write_masks(config, overlap)
    if any(config.kind(id) == "Invertd" for id in config.components("postprocessing")):
        _hide_normalisation(config)


def _hide_normalisation(config: Config) -> None:
    """MONAI 1.6 inverts `NormalizeIntensityd` too, and would scale the prediction as if it were the image."""
    steps = [step for step in steps_of(config, "preprocessing") if step.kind == "NormalizeIntensity"]
    for number, step in enumerate(steps):
        name, node = f"normalize_{number}", config[step.id]
        own = {key: node[key] for key in ("keys", "allow_missing_keys") if key in node}
        config[name] = {key: node[key] for key in node if key not in own} | {"_target_": "NormalizeIntensity"}
        func = f"$lambda image: monai.data.MetaTensor(@{name}(image.as_tensor())).copy_meta_from(image)"
        config[step.id] = {"_target_": "Lambdad", **own, "func": func}


def _write_masks(config: Config, overlap: bool) -> None:
    count = head.size(config, network_id(config), head.OUTPUTS) or 1
    deciding: list[dict[str, Any]] = [{"_target_": "AsDiscreted", "argmax": True}]
    if overlap:
        deciding = [
            {"_target_": "Activationsd", "sigmoid": True},
            {"_target_": "AsDiscreted", "threshold": 0.5},
            {"_target_": "Lambdad", "func": painting(range(1, count + 1))},
        ]
    config.content.setdefault("output_dir", _SKELETON["output_dir"])
    saving = {"output_dir": "@output_dir", "output_postfix": "seg", "output_dtype": "uint8", "separate_folder": False}
    transforms = [
        {"_target_": "Invertd", "transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False},
        *deciding,
        {"_target_": "SaveImaged", **saving},
    ]
    config["postprocessing"] = {"_target_": "Compose", "transforms": [each | {"keys": "pred"} for each in transforms]}


def _disagree(one: Config, id: str, other: Config, other_id: str) -> bool:
    """Tell whether the network was edited for training alone. Switches such as `pretrained` may differ by design."""
    values = [(one.value(f"{id}#{name}"), other.value(f"{other_id}#{name}")) for name in one[id] if name != "_target_"]
    return any(None not in pair and not isinstance(pair[0], bool) and pair[0] != pair[1] for pair in values)


def _serves_image(step: Step) -> bool:
    """Tell the steps that a prediction needs from `bt`'s own, which check a sample or derive maps from its label."""
    return step.config.kind(step.id) not in ("CheckSampled", "SignedDistanceMapd", "BorderWeightsd", "BackgroundLabeld")


def _spare_fields(steps: list[Step], config: Config, engine: str) -> set[str]:
    """Return the label and its maps, and any further field if nothing could bring it to the network."""
    maps = [step for step in steps if not _serves_image(step) and config.kind(step.id) != "CheckSampled"]
    spare = {"label", *(key for step in maps for key in step.keys or ("distance", "weight"))}
    others = [step for step in steps if _serves_image(step)]
    if config.get(f"{engine}#prepare_batch") or not all(step.kind and step.keys for step in others):
        return spare
    if any(step.kind in ("ConcatItems", "CopyItems", "SplitDim") for step in others):
        return spare
    named = [step.argument(name) for step in others for name in config[step.id] if name.endswith("_key")]
    fields = {key for step in others for key in step.keys or ()}
    return spare | {key for key in fields - {"image"} if key not in named} if "image" in fields else spare


def _without(step: Step, spare: set[str]) -> Any:
    """Return a validation transform as it applies to a new image."""
    node, keys = copy.deepcopy(step.config[step.id]), step.keys
    if not isinstance(node, dict):
        return node
    if "label" in (step.argument("source_key"), step.argument("label_key")):
        raise InputError(
            f"Validation's `{step.id}` needs the label, which a new image lacks. "
            "Give the bundle a configs/inference.json."
        )
    if keys and spare.intersection(keys):
        for name in node.keys() - {"keys", "spatial_size", "roi_size", "pixdim", "spatial_axis", "indices"}:
            if isinstance(values := step.argument(name), list) and len(values) == len(keys):
                node[name] = [value for key, value in zip(keys, values, strict=True) if key not in spare]
        node["keys"] = [key for key in keys if key not in spare]
    return node


def _transplant(config: Config, id: str, node: Any, source: Config) -> None:
    """Write a part of the training config into `config`, with all that it refers to."""
    wanted = [target for _, text in Config({"node": node}).walk() for target in references(text)]
    for needed in source.reachable(*wanted, stop=[own for own in _OWN if own in config]):
        if needed in wanted or not any(needed.startswith(f"{other}#") for other in wanted):
            wanted.append(needed)
            parts = needed.split("#")
            for parent in ("#".join(parts[:depth]) for depth in range(1, len(parts))):
                config.update({} if parent in config else {parent: {}})
            config[needed] = source[needed]
    config[id] = node
    present = [text for _, text in config.walk() if is_import(text)]
    if imports := [text for text in source.get("imports", []) if text not in present]:
        config["imports"] = [*config.get("imports", []), *imports]
