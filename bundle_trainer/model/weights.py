"""Load starting weights so that a poor match is loud, and save weights so that a failure loses nothing."""

import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from bundle_trainer.compat.unpickling import plain_data, refused_class
from bundle_trainer.errors import InputError, TrainingError
from bundle_trainer.events import emit
from bundle_trainer.files import atomic_write

State = dict[str, torch.Tensor]
# Given a name, the file's tensor and the network's, returns the tensor to load.
Fit = Callable[[str, torch.Tensor, torch.Tensor], torch.Tensor]
_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])_orig_mod\.")
_NESTING = 3


@dataclass(frozen=True)
class Match:
    """How a file's tensors fit a network. `skipped` gives the reason for each tensor that keeps its fresh value."""

    tensors: State
    skipped: dict[str, str]
    unused: list[str]
    share: float

    @property
    def total(self) -> int:
        return len(self.tensors) + len(self.skipped)

    def describe_gaps(self) -> str:
        lines = [f"skipped {name}: {reason}" for name, reason in list(self.skipped.items())[:8]]
        if len(self.skipped) > 8:
            lines.append(f"skipped {len(self.skipped) - 8} more")
        if self.unused:
            lines.append(f"{len(self.unused)} of the file's tensors have no place, such as {self.unused[0]}")
        return "".join(f"\n  {line}" for line in lines)


def _load(path: Path, allow_pickle: bool) -> Any:
    if path.suffix.lower() == ".safetensors":
        return safetensors.torch.load(path.read_bytes())
    try:
        with plain_data():
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (allow_pickle and refused_class(error)):
            raise
    emit("warning", f"--allow-pickle: unpickling {path}, which may run any code.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise InputError(f"Cannot unpickle {path}: {error}. Install the code that saved it.") from None
    named = content if isinstance(content, Mapping) else {"model": content}
    return {key: part.state_dict() if isinstance(part, torch.nn.Module) else part for key, part in named.items()}


def read_weights(path: Path, allow_pickle: bool = False) -> Any:
    """Read a file, without running code from it unless that is allowed."""
    try:
        content = _load(path, allow_pickle)
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the weights {path}: {error.strerror}. Check --weights.") from None
    except Exception as error:
        if refused := refused_class(error):
            reason = (
                f"it holds a {refused} object, and reading that could run code. "
                "Save its state_dict() alone, train with --allow-pickle if you trust it"
            )
        elif "TorchScript" in str(error):
            reason = "it is a TorchScript program. Give the state dict, usually model.pt"
        else:
            reason = "it is damaged, a Git LFS pointer or no file of weights. Fetch it again"
        raise InputError(f"Cannot use {path} as weights: {reason}, or pass --no-pretrained.") from None
    if not _candidates(content):
        raise InputError(f"{path} holds no named tensors. Give a file with a state dict, or pass --no-pretrained.")
    return content


def _candidates(content: Any, depth: int = 0) -> list[State]:
    """Return each mapping of names to tensors in a checkpoint, whatever key it is under."""
    if not isinstance(content, Mapping) or depth > _NESTING:
        return []
    own = {_WRAPPERS.sub("", str(name)): value for name, value in content.items() if isinstance(value, torch.Tensor)}
    return [own] * bool(own) + [state for value in content.values() for state in _candidates(value, depth + 1)]


def match_weights(content: Any, network: torch.nn.Module, fit: Fit | None = None) -> Match:
    """Return the best fit among the file's state dicts and their prefixes. Of equal fits, the first wins."""
    wanted = {name: value for name, value in network.state_dict().items() if isinstance(value, torch.Tensor)}
    options = []
    for state in _candidates(content):
        options.append(state)
        for levels in (1, 2):  # As in Lightning's `model.` or `net.module.`
            prefixes = dict.fromkeys(".".join(name.split(".")[:levels]) + "." for name in state)
            options += [
                {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
                for prefix in list(prefixes)[:32]
            ]
    return max((_match(state, wanted, fit) for state in options), key=lambda match: len(match.tensors))


def _match(state: State, wanted: State, fit: Fit | None) -> Match:
    tensors, skipped = {}, {}
    plain = {name: _WRAPPERS.sub("", name) for name in wanted}
    for name, target in wanted.items():
        found = state.get(plain[name])
        if found is not None and fit:
            found = fit(name, found, target)
        if found is None:
            skipped[name] = "not in the file"
        elif found.shape != target.shape:
            skipped[name] = f"{list(found.shape)} in the file, {list(target.shape)} in the network"
        else:
            tensors[name] = found
    # Counters and one-value slopes fit any network of the same family, so the number of values counts too.
    values = sum(value.numel() for value in tensors.values()) / max(1, sum(v.numel() for v in wanted.values()))
    unused = sorted(state.keys() - plain.values())
    return Match(tensors, skipped, unused, min(len(tensors) / max(1, len(wanted)), values))


def load_weights(
    path: Path,
    network: torch.nn.Module,
    least: float,
    fit: Fit | None = None,
    key: str = "model",
    allow_pickle: bool = False,
) -> Match:
    """Load a file into a network. Where it holds several that fit, as a teacher and a student, `key` goes first."""
    content = read_weights(path, allow_pickle)
    match = match_weights({key: content[key], **content} if key in content else content, network, fit)
    if match.share < least:
        raise InputError(
            f"{path} fits the network poorly: {len(match.tensors)} of {match.total} tensors match, "
            f"which fill {match.share:.0%} of it.{match.describe_gaps()}\n"
            "Give other --weights, pass --no-pretrained to start from scratch, or lower --min-weights-match."
        )
    if broken := first_non_finite(match.tensors):
        raise InputError(f"{path} holds NaN or infinite values in {broken}. Give other --weights.")
    network.load_state_dict(match.tensors, strict=False)
    return match


def first_non_finite(state: Mapping[str, Any]) -> str | None:
    """Return the name of a broken tensor. Attention masks hold -inf by design."""
    for name, value in state.items():
        is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_real and (value.isnan().any() if "mask" in name else not value.isfinite().all()):
            return name
    return None


def require_finite(network: torch.nn.Module) -> None:
    if broken := first_non_finite(network.state_dict()):
        raise TrainingError(
            f"The weights became NaN or infinite, first in {broken}, and were not saved. Lower --lr, or pass --no-amp."
        )


def save_tensors(content: Any, path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(content, file)


def portable_state(network: torch.nn.Module) -> dict[str, Any]:
    """Return a bare state dict that loads on any device."""
    require_finite(network)
    state = network.state_dict()
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = value.detach().cpu().contiguous()
    return state
