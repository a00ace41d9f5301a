"""Find out which weights the bundle's own code has loaded into the network, by comparing before and after.

A tensor counts as loaded if it has changed to values that were read from somewhere. Any other change, such as an
initialisation of the bundle's own, is part of building the network.
"""

import os
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bundle_trainer.compat.torch import leaves_of
from bundle_trainer.tensors import bare

# Tells tensors apart by their values alone, whatever their name, type and device.
_Signature = tuple[int, int]


@dataclass(frozen=True)
class Loaded:
    """`count` tensors came from `source`, if that is known. `whole` tells that every parameter is among them.

    `changes` pairs each tensor that the loading changed with its values before.
    """

    source: Path | None
    count: int
    whole: bool
    changes: list[tuple[torch.Tensor, torch.Tensor]]

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in self.changes:
            tensor.copy_(before)


class WeightWatch:
    """Keeps a copy of the layers that it is shown, and what is read while it is `listening`."""

    def __init__(self) -> None:
        self.listening = True
        self._thread = threading.get_ident()  # Other threads read cases, for a cache.
        self._reads: list[tuple[Path | None, Any]] = []
        self._copies: dict[int, tuple[nn.Module, dict[str, torch.Tensor]]] = {}

    @property
    def has_read(self) -> bool:
        return bool(self._reads)

    def note_read(self, file: Any, content: Any) -> None:
        """`file` is what `torch.load` was given, or None for content of unknown origin."""
        if self.listening and threading.get_ident() == self._thread:
            name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
            self._reads.append((Path(name).absolute() if isinstance(name, str | os.PathLike) else None, content))

    def note_layers(self, module: nn.Module) -> None:
        """Copy the weights of each layer that is new."""
        for layer in module.modules():
            if id(layer) not in self._copies:
                copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors_of(layer)}
                self._copies[id(layer)] = layer, copies

    def forget_layers(self) -> None:
        self._copies.clear()

    def close(self) -> None:
        self.listening = False
        self._reads.clear()
        self._copies.clear()

    def loaded_into(self, network: nn.Module) -> Loaded | None:
        """Return what has been loaded since the network's layers were noted."""
        changes = list(self._changes(network)) if self._reads else []
        if not changes:
            return None
        read = self._signatures_read(network)
        anywhere = set().union(*read.values())
        changes = [(tensor, before) for tensor, before in changes if _signature(tensor) in anywhere]
        # Zeros or ones would match any file by chance.
        telling = {_signature(tensor) for tensor, _ in changes if not _is_constant(tensor)}
        if not telling:
            return None
        files = [file for file in read if file and read[file] & telling]
        source = max(files, key=lambda file: len(read[file] & telling), default=None)
        loaded = {_signature(tensor) for tensor, _ in changes} | (read[source] if source else set())
        return Loaded(
            source,
            count=sum(_signature(each) in loaded for each in network.state_dict().values() if _has_values(each)),
            whole=all(_signature(each) in loaded for each in network.parameters() if _has_values(each)),
            changes=changes,
        )

    def _changes(self, network: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for layer in network.modules():
            _, copies = self._copies.get(id(layer), (layer, {}))
            for name, tensor in _tensors_of(layer):
                before = copies.get(name)
                if before is not None and before.shape == tensor.shape and _signature(before) != _signature(tensor):
                    yield tensor, before

    def _signatures_read(self, network: nn.Module) -> dict[Path | None, set[_Signature]]:
        own = {each.data_ptr() for each in network.state_dict().values() if _has_values(each)}
        read: dict[Path | None, set[_Signature]] = {}
        for file, content in self._reads:
            # The network's own tensors, on their way into a copy of it, were not read from anywhere.
            tensors = [
                each for each in leaves_of(content) if _has_values(each) and (file or each.data_ptr() not in own)
            ]
            read.setdefault(file, set()).update(map(_signature, tensors))
        return read


def _has_values(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized) and value.numel() > 0


def _is_constant(tensor: torch.Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())


def _tensors_of(layer: nn.Module) -> list[tuple[str, torch.Tensor]]:
    named = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return [(name, tensor) for name, tensor in named if _has_values(tensor)]


def _signature(tensor: torch.Tensor) -> _Signature:
    values = bare(tensor).detach().cpu().float().flatten().contiguous()
    return len(values), zlib.crc32(values.numpy().data)
