"""Find the parts of an inference config under whatever ids it has, or give the frame of a new one."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import loader_transforms

_FRAME: dict[str, Any] = {
    "imports": [code.import_of("pathlib")],
    "bundle_root": ".",
    "dataset_dir": code.path_below("bundle_root", "data"),
    "output_dir": code.path_below("bundle_root", "eval"),
    "device": code.BEST_DEVICE,
    "datalist": code.files_in("dataset_dir"),
    "network_def": None,
    "network": code.call_on("network_def", "to", "device"),
    "preprocessing": None,
    "dataset": {
        "_target_": "Dataset",
        "data": code.cases_of("datalist"),
        "transform": code.reference("preprocessing"),
    },
    "dataloader": {"_target_": "DataLoader", "dataset": code.reference("dataset"), "batch_size": 1},
    "inferer": None,
    "postprocessing": None,
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": code.reference("device"),
        "val_data_loader": code.reference("dataloader"),
        "network": code.reference("network"),
        "inferer": code.reference("inferer"),
        "postprocessing": code.reference("postprocessing"),
        "val_handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": code.path_below("bundle_root", "models/model.pt"),
                "load_dict": {"model": code.reference("network")},
                "map_location": code.reference("device"),
            }
        ],
    },
    "run": [code.call_on("evaluator", "run")],
}
WEIGHTS = "models/model.pt"


@dataclass(frozen=True)
class Parts:
    """Where an inference config writes each part. `network` builds it, before it is moved to a device."""

    network: str = "network_def"
    preprocessing: str = "preprocessing"
    inferer: str = "inferer"
    postprocessing: str = "postprocessing"
    evaluator: str | None = "evaluator"


def frame() -> Config:
    """Return an inference config that lacks only its `Parts`, which have their usual ids."""
    return Config(_FRAME)


def find_parts(config: Config) -> Parts | None:
    """Return the parts, or None where they cannot be found. One that the config leaves out gets an empty place."""
    for name in ("bundle_root", "device"):
        config.content.setdefault(name, _FRAME[name])
    for evaluator in [id for id, _ in config.walk() if config.kind(id) and "val_data_loader" in config[id]]:
        transforms = loader_transforms(config, config.source(f"{evaluator}#val_data_loader"))
        if len(transforms) == 1 and config.get(f"{evaluator}#network"):
            return Parts(
                network=_definition(config, f"{evaluator}#network"),
                preprocessing=config.source(transforms[0]),
                inferer=_argument(config, evaluator, "inferer"),
                postprocessing=_argument(config, evaluator, "postprocessing"),
                evaluator=evaluator,
            )
    network = next((id for id in ("network_def", "network") if id in config), None)
    if network and "preprocessing" in config:  # A script of the bundle's own runs them.
        for name in ("inferer", "postprocessing"):
            config.content.setdefault(name, None)
        return Parts(_definition(config, network), evaluator=None)
    return None


def unwrapped(config: Config, network: str) -> str:
    """Return the id that builds a network, inside whatever only moves it to a device or spreads it over several."""
    id = config.source(network)
    node = config[id]
    if str(config.kind(id)).endswith("DataParallel") and "module" in node:
        return unwrapped(config, f"{id}#module")
    inner = code.only_moved(node)
    return unwrapped(config, inner) if inner and inner in config else id


def _definition(config: Config, network: str) -> str:
    """Return an id that can take any network. One that is built and moved in one expression gets a second id."""
    id = unwrapped(config, network)
    if id != config.source(network) or config.kind(id):
        return id
    name = config.free_id("network_def")
    config.update({name: config[id], id: code.call_on(name, "to", "device")})
    return name


def _argument(config: Config, evaluator: str, name: str) -> str:
    if config.get(f"{evaluator}#{name}") is None:
        id = config.free_id(name)
        config.update({id: None, f"{evaluator}#{name}": code.reference(id)})
    return config.source(f"{evaluator}#{name}")


def leads_to(config: Config, network: str) -> Callable[[str], bool]:
    """Return a test of whether an id stands for the network, perhaps on a device or in a wrapper."""
    return lambda id: id in config and unwrapped(config, id) == unwrapped(config, network)


def load_exported_weights(config: Config, is_network: Callable[[str], bool]) -> None:
    """Point whatever loads the network at the export's weights, whatever the parent called its own."""
    for id, node in list(config.walk()):
        if config.kind(id) == "CheckpointLoader":
            loaded = config.get(config.source(f"{id}#load_dict"))
            targets = loaded if isinstance(loaded, dict) else {}
            own = {name: target for name, target in targets.items() if is_network(code.alias(target) or "")}
            path = config.source(f"{id}#load_path")
            if own and len(targets) > 1:  # The rest of that file, such as a trainer's state, is of the old weights.
                config.update({f"{id}#load_dict": own, f"{id}#load_path": code.path_below("bundle_root", WEIGHTS)})
            elif own and not _is_exported_weights(config, path):
                config[path] = code.path_below("bundle_root", WEIGHTS)
        elif (target := code.weights_loaded_into(node)) and is_network(target):
            # The exported file is a bare state dict, so code that picks from a checkpoint would fail on it.
            only_loads = node.startswith(code.call_on(target, "load_state_dict")[:-1])
            if only_loads and not code.has_branches(node):
                config[id] = code.loading_weights(target, WEIGHTS)


def _is_exported_weights(config: Config, id: str) -> bool:
    if path := path_at(config, id):
        return path == WEIGHTS
    return code.mentions(config.get(id), ["model.pt"]) and code.mentions(config.get(id), ["models"])


def path_at(config: Config, id: str) -> str | None:
    """Return the path that an id holds, from the bundle's folder, if reading the config tells it."""
    path = Config(config.content | {"bundle_root": "."}).value(id)
    return os.path.normpath(path) if isinstance(path, str) else None
