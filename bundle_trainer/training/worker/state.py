"""Capture and restore every object of a run that has state, as data that `weights_only` can read."""

import copy
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.metrics import Metric

from bundle_trainer.components.parts import unwrap
from bundle_trainer.errors import InputError
from bundle_trainer.tensors import bare

_KEEP, _ARRAY = "<as built>", "<array>"


def _has_state(part: Any) -> bool:
    # Metrics start afresh in each epoch, and the engines' counters are restored apart.
    methods = hasattr(type(part), "state_dict") and hasattr(type(part), "load_state_dict")
    return methods and not isinstance(part, Engine | Metric)


def stateful_parts(built: Mapping[str, Any], trainer: Engine, network: torch.nn.Module) -> dict[str, Any]:
    """Return the networks, optimizers, schedulers and stateful handlers, under names that survive a resume."""
    candidates: dict[str, Any] = {"network": network}
    candidates |= {f"trainer.{name}": part for name, part in vars(trainer).items() if name != "scaler"}
    candidates |= dict(sorted(built.items()))
    for name, part in sorted(built.items()):
        if hasattr(type(part), "attach") and not isinstance(part, Metric):  # A handler may keep its own scheduler.
            candidates |= {f"{name}.{key}": value for key, value in getattr(part, "__dict__", {}).items()}

    parts: dict[str, Any] = {}
    seen: set[int] = set()
    for name, part in candidates.items():
        part = unwrap(part) if isinstance(part, torch.nn.Module) else part
        if id(part) not in seen and _has_state(part):
            seen |= {id(inner) for inner in part.modules()} if isinstance(part, torch.nn.Module) else {id(part)}
            if not isinstance(part, torch.nn.Module) or part.state_dict():
                parts[name] = part
    return parts


def capture(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {name: storable(part.state_dict()) for name, part in parts.items()}


def restore(parts: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        try:
            if isinstance(part, torch.optim.Optimizer):
                _restore_optimizer(part, refill(saved[name], part.state_dict()))
            elif name in saved or isinstance(part, torch.nn.Module):
                part.load_state_dict(refill(saved[name], part.state_dict()))
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"The checkpoint does not fit the bundle's `{name}` any more: {str(error)[:300]}\n"
                "Put the bundle back as it was, or start a new run with --weights."
            ) from None


def _restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Keep this process's kernels and layout, which may not be those that the checkpoint was written with."""
    for group, own in zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False):
        group.update({name: own[name] for name in ("fused", "foreach") if name in own})
    optimizer.load_state_dict(saved)
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if torch.is_tensor(parameter) else ():
            # A fused kernel walks a weight and its moments side by side, whatever their strides.
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def storable(value: Any) -> Any:
    """Return `value` as tensors and built-in types. A function or other object is marked to be kept as built."""
    if isinstance(value, torch.Tensor):
        return bare(value).detach()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        return {_storable_key(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(storable(item) for item in value)
    if isinstance(value, str):
        return str.__str__(value)
    return value if value is None or type(value) in (bool, int, float, bytes) else _KEEP


def is_whole(captured: Any) -> bool:
    """Tell whether `storable` could keep everything."""
    if isinstance(captured, dict):
        return all(map(is_whole, captured.items()))
    if isinstance(captured, list | tuple):
        return all(map(is_whole, captured))
    return not (isinstance(captured, str) and captured == _KEEP)


def _storable_key(key: Any) -> Any:
    """MONAI's MetricLogger keys its state by an Enum."""
    return repr(key) if isinstance(key, Enum) and not isinstance(key, str) else storable(key)


def refill(saved: Any, fresh: Any = None) -> Any:
    """Undo `storable`, with the help of the state that a new object has."""
    if isinstance(saved, str) and saved == _KEEP:
        return fresh
    if isinstance(saved, dict) and list(saved) == [_ARRAY]:
        return saved[_ARRAY].numpy()
    if isinstance(fresh, np.ndarray) and isinstance(saved, torch.Tensor):  # A checkpoint need not mark its arrays.
        return saved.numpy()
    if isinstance(saved, dict):
        fresh = fresh if isinstance(fresh, dict) else {}
        # A copy keeps the type, such as MultiStepLR's Counter, and a module's record of its layers' versions.
        merged = copy.copy(fresh)
        merged.clear()
        keys = {_storable_key(key): key for key in fresh}
        for name, item in saved.items():
            key = keys.get(name, name)
            merged[key] = refill(item, fresh.get(key))
        return merged
    if isinstance(saved, list | tuple):
        fits = isinstance(fresh, list | tuple) and len(saved) == len(fresh)
        return type(saved)(map(refill, saved, fresh if fits else [None] * len(saved)))
    return saved
