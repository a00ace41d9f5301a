"""Watch what a bundle's own code loads before its trainer starts: which weights, and which progress, to be undone.

A tensor counts as loaded if it has changed to values that were read from somewhere. Any other change, such as an
initialisation of the bundle's own, is part of building the network.
"""

import os
import threading
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite.handlers.param_scheduler import BaseParamScheduler
from monai.engines import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bundle_trainer.bundle.code import normal_id
from bundle_trainer.compat.monai import watching_builds
from bundle_trainer.compat.torch import leaves_of, watching_state_dicts
from bundle_trainer.tensors import bare
from bundle_trainer.training.worker.state import refill, storable

# Tells tensors apart by their values alone, whatever their name, type and device.
_Signature = tuple[int, int]
HOLDS_PROGRESS = Trainer | Optimizer | LRScheduler | BaseParamScheduler
_COUNTERS = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters")


@dataclass(frozen=True)
class LoadedWeights:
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

    def loaded_into(self, network: nn.Module) -> LoadedWeights | None:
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
        return LoadedWeights(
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


def name_of_progress(part: Any) -> str:
    if isinstance(part, Trainer):
        return "epoch count"
    return "optimizer" if isinstance(part, Optimizer) else "schedule"


class ProgressGuard:
    """Compares the parts that it is shown with how they were at its last check. `undone` says what it has put back."""

    def __init__(self) -> None:
        self.undone: set[str] = set()
        self._marks: dict[int, _Mark] = {}

    def note(self, built: Any) -> None:
        """Follow an object, and those that it holds, as a handler may hold its scheduler."""
        for part in (built, *getattr(built, "__dict__", {}).values()):
            if issubclass(type(part), HOLDS_PROGRESS) and id(part) not in self._marks:
                self._marks[id(part)] = _mark(part)

    def check(self, has_read: bool) -> None:
        """If any part has moved on without training, put all of them back. `has_read` tells of a checkpoint at hand."""
        marks = list(self._marks.values())
        restored = [mark.part for mark in marks if _is_restored(mark, has_read)]
        if restored and not any(map(_has_trained, marks)):
            self.undone.update(map(name_of_progress, restored))
            for mark in marks:
                _put_back(mark)
        self._marks = {id(mark.part): _mark(mark.part) for mark in marks}

    def schedules_under_way(self) -> list[Any]:
        """Return the schedulers that were built at a later step than their first."""
        return [mark.part for mark in self._marks.values() if _position(mark.part) > 1]


@dataclass(frozen=True)
class _Mark:
    """A part at one moment. `sign` is what tells later whether it has moved on."""

    part: Any
    state: dict[str, Any]
    sign: Any


def _mark(part: Any) -> _Mark:
    if isinstance(part, Trainer):
        counters = {name: value for name, value in vars(part.state).items() if name in _COUNTERS}
        return _Mark(part, counters, part.state.output)
    sign = getattr(part, "state", None) if isinstance(part, Optimizer) else _position(part)
    return _Mark(part, storable(part.state_dict()), sign)


def _position(scheduler: Any) -> int:
    return max(0, getattr(scheduler, "last_epoch", getattr(scheduler, "event_index", 0)))


def _has_trained(mark: _Mark) -> bool:
    """A bundle may run a first stage itself, whose progress is real."""
    return isinstance(mark.part, Trainer) and mark.part.state.output is not mark.sign


def _is_restored(mark: _Mark, has_read: bool) -> bool:
    """A setting that the bundle merely changes, such as a rate, is no progress."""
    part = mark.part
    if isinstance(part, Trainer):
        return part.state.epoch > mark.state["epoch"] or part.state.iteration > mark.state["iteration"]
    if isinstance(part, Optimizer):  # Loading replaces the table of state, and an update only fills it.
        return getattr(part, "state", None) is not mark.sign
    # Without a checkpoint, a single step is how some schedulers begin.
    steps_allowed = 0 if has_read else 1
    return _position(part) - mark.sign > steps_allowed


def _put_back(mark: _Mark) -> None:
    part = mark.part
    if isinstance(part, Trainer):
        vars(part.state).update(mark.state)
        return
    part.load_state_dict(refill(mark.state, part.state_dict()))
    if isinstance(part, Optimizer):
        for group in part.param_groups:  # A scheduler that is yet to be built at a later step would miss it.
            if "lr" in group:
                group.setdefault("initial_lr", group["lr"])


class OwnLoads:
    """Sees each object as MONAI builds it, before any statement or handler can have loaded into it."""

    def __init__(self) -> None:
        self.weights, self.progress = WeightWatch(), ProgressGuard()
        self._builds, self._state_dicts = ExitStack(), ExitStack()

    def watch(self, network_ids: Collection[str]) -> None:
        """`network_ids` are the ids that make up the trained network."""

        def after_build(id: str, built: Any) -> None:
            self.undo_progress()
            self.progress.note(built)
            if isinstance(built, torch.nn.Module) and normal_id(id) in network_ids:
                self.weights.note_layers(built)

        self._builds.enter_context(watching_builds(after_build))
        self._state_dicts.enter_context(watching_state_dicts(lambda state: self.weights.note_read(None, state)))

    def undo_progress(self) -> None:
        self.progress.check(self.weights.has_read)

    def stop_watching_builds(self) -> None:
        self._builds.close()

    def close(self) -> None:
        self._builds.close()
        self._state_dicts.close()
        self.weights.close()
