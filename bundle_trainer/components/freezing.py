"""Choose parts of a network by their names, and hold them still."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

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


class Freezer:
    """Holds parameters still, and the running statistics of layers, until they are thawed."""

    def __init__(self) -> None:
        self._hooks: dict[torch.nn.Module, RemovableHandle] = {}

    def freeze(self, parameters: Iterable[torch.Tensor], layers: Iterable[torch.nn.Module]) -> None:
        for parameter in parameters:
            parameter.requires_grad_(False)
            parameter.grad = None
        for layer in layers:
            if layer not in self._hooks:  # A trainer calls train() on the whole network before every step.
                self._hooks[layer] = layer.register_forward_pre_hook(_keep_statistics)

    def thaw(self, parameters: Iterable[torch.Tensor], layers: Iterable[torch.nn.Module]) -> None:
        for parameter in parameters:
            parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        for layer in layers:
            if layer in self._hooks:
                self._hooks.pop(layer).remove()


def _keep_statistics(layer: torch.nn.Module, _: Any) -> None:
    layer.training = False
