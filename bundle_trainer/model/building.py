"""Build the parts of a model's configs, with its bundle's code."""

from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.inferers import SimpleInferer
from monai.transforms import Compose

from bundle_trainer import failures
from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.compat.monai import new_parser
from bundle_trainer.compat.old_bundles import migrated
from bundle_trainer.compat.patching import shared
from bundle_trainer.errors import BtError, InputError, quiet_libraries
from bundle_trainer.model import Model
from bundle_trainer.model.weights import match_weights, read_weights

_quietly = shared(quiet_libraries)


@contextmanager
def inside(model: Model) -> Iterator[None]:
    """Let a bundle's code and relative paths work, and explain what fails in them."""
    require_root(model)
    migrations = migrated(model.root, model.allow_pickle)
    with one_bundle(model.root), migrations, chdir(model.root), quiet_libraries(), explaining(model):
        import_from(str(model.root))
        yield


def require_root(model: Model) -> None:
    if not model.root.is_dir():
        raise InputError(f"{model.root}, the run's copy of its bundle, is gone. Restore it from a backup.")


@contextmanager
def explaining(model: Model) -> Iterator[None]:
    try:
        yield
    except (BtError, OSError):
        raise
    except Exception as error:
        explained = InputError(f"The bundle {model.name} failed. {failures.cause(error)}")
        raise failures.own_fault(error) or explained from error


def parser_for(config: Config, model: Model, device: torch.device, **names: Any) -> ConfigParser:
    content = config.content | {"bundle_root": code.literal(str(model.root)), "device": code.torch_device(str(device))}
    return new_parser(_with_classes(content, model.imported) if model.imported else content, names)


def _with_classes(node: Any, imported: Mapping[str, Any]) -> Any:
    """MONAI takes a class for a `_target_` as well as its name."""
    if isinstance(node, dict):
        own = {"_target_": imported[target]} if (target := str(node.get("_target_"))) in imported else {}
        return {key: _with_classes(value, imported) for key, value in node.items()} | own
    return [_with_classes(item, imported) for item in node] if isinstance(node, list) else node


def build_part(parser: ConfigParser, id: str, model: Model) -> Any:
    """Return a part of the inference config, or name the file that it is from."""
    try:
        with _quietly():
            return parser.get_parsed_content(id)
    except Exception as error:
        file = model.inference.file
        config = f"configs/{file} of {model.name}" if file else f"the inference config made for {model.name}"
        explained = InputError(f"`{id}` in {config} cannot be built. {failures.cause(error)}")
        raise failures.own_fault(error) or explained from error


def build_network(model: Model, device: torch.device, state: Mapping[str, Any] | None = None) -> torch.nn.Module:
    """Return the network with every one of its tensors from `state`, or else from the model's weights."""
    parser = parser_for(Config(model.inference.config), model, device)
    network = build_part(parser, model.inference.parts.network, model)
    if not isinstance(network, torch.nn.Module):
        raise InputError(f"`{model.inference.parts.network}` of {model.name} builds no network. Correct that config.")
    load_whole(model, network, state)
    return network.to(device).eval()


def load_whole(model: Model, network: torch.nn.Module, state: Mapping[str, Any] | None = None) -> None:
    match = match_weights(read_weights(model.weights) if state is None else state, network)
    if match.skipped:
        weights = model.weights if state is None else "What was trained"
        raise InputError(
            f"{weights} does not fit the network of the inference config.{match.describe_gaps()}\n"
            "Make that network the same as the trained one."
        )
    network.load_state_dict(match.tensors, strict=False)


def built_steps(transform: Any) -> list[Any]:
    """Return the steps of a built transform, a list of them, or none."""
    if isinstance(transform, list | tuple) or type(transform) is Compose:
        return [step for each in getattr(transform, "transforms", transform) for step in built_steps(each)]
    return [] if transform is None else [transform]


def build_inferer(model: Model, device: torch.device) -> Any:
    config, id = Config(model.inference.config), model.inference.parts.inferer
    return build_part(parser_for(config, model, device), id, model) if config.get(id) else SimpleInferer()
