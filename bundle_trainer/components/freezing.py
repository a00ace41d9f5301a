"""Choose the parts of a network to hold still, by their names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from bundle_trainer.errors import InputError, suggest


def select(
    network: torch.nn.Module, patterns: Sequence[str], option: str = "--freeze"
) -> tuple[list[torch.Tensor], list[torch.nn.Module]]:
    """Return the parameters, and the layers with running statistics, that the patterns name.

    A pattern is a glob on a name or on a module above it. With a leading `!` it takes matches back out.
    """
    parts: dict[str, Any] = dict(network.named_parameters(remove_duplicate=False))
    layers = network.named_modules(remove_duplicate=False)
    parts |= {f"{name}.running_mean": layer for name, layer in layers if getattr(layer, "track_running_stats", False)}
    chosen: dict[int, Any] = {}
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        found = {
            id(part): part for name, part in parts.items() if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")
        }
        if not found:
            names = sorted({".".join(name.split(".")[:depth]) for name in parts for depth in (1, 2, 3)}, key=_depth)
            raise InputError(f"{option} {pattern} matches nothing in the network. {suggest(glob, names)}")
        chosen = chosen | found if pattern == glob else {key: chosen[key] for key in chosen if key not in found}
    return (
        [part for part in chosen.values() if isinstance(part, torch.Tensor)],
        [part for part in chosen.values() if isinstance(part, torch.nn.Module)],
    )


def _depth(name: str) -> tuple[int, str]:
    return name.count("."), name


def keep_statistics(layer: torch.nn.Module, _: Any) -> None:
    layer.training = False
