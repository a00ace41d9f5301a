"""The folds of a cross-validation as one network."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


def _mean(outputs: Sequence[Any]) -> Any:
    """A network may give several outputs, by name or by position."""
    first = outputs[0]
    if isinstance(first, Mapping):
        return {name: _mean([each[name] for each in outputs]) for name in first}
    if isinstance(first, list | tuple):
        means = [_mean(each) for each in zip(*outputs, strict=True)]
        return type(first)(*means) if hasattr(first, "_fields") else means
    return sum(each.float() for each in outputs) / len(outputs) if isinstance(first, torch.Tensor) else first


class MeanEnsemble(torch.nn.ModuleList):
    def forward(self, image: torch.Tensor) -> Any:
        outputs = [network(image) for network in self]
        if torch.jit.is_scripting():
            return torch.stack(outputs).mean(0)
        return _mean(outputs)


class FoldEnsemble(MeanEnsemble):
    """It loads and saves weights as `network` alone does, so that whatever takes a bundle's `model.pt` serves it.

    Given the weights in the first of the bundle's `files`, it averages them all. Any other weights, such as those of
    further training, predict alone.
    """

    def __init__(self, network: torch.nn.Module, files: Sequence[str]) -> None:
        super().__init__([network])
        self.files = [str(Path(__file__).resolve().parents[1] / file) for file in files]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self[0].state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        del self[1:]
        keys, loaded = self[0].load_state_dict(state_dict, strict, assign), self.state_dict()
        first, *others = (torch.load(file, map_location="cpu", weights_only=True) for file in self.files)
        if all(torch.equal(loaded[name].cpu(), tensor) for name, tensor in first.items()):
            for weights in others:
                self.append(copy.deepcopy(self[0]))
                self[-1].load_state_dict(weights)
        return keys
