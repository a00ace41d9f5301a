"""Choose which items of a batch go to the network, which outputs go to the loss, and which items are the truth.

A choice is a key, a position, or a list of them. Several chosen things travel through the engine as a tuple.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.engines import PrepareBatch
from monai.inferers import Inferer, SimpleInferer, SlidingWindowInferer

from bundle_trainer.errors import InputError, suggest

Key = str | int
Choice = Key | Sequence[Key]


def pick(items: Any, key: Key, where: str) -> Any:
    """Return an item of a mapping, a sequence or a named tuple. Anything else is its own only item."""
    if isinstance(key, str) and hasattr(items, "_asdict"):
        items = items._asdict()
    if isinstance(items, Mapping):
        if key in items or str(key) in items:
            return items[key if key in items else str(key)]
        if isinstance(key, str):
            raise InputError(f"There is no `{key}` in {where}. {suggest(key, map(str, items))}")
        items = list(items.values())
    items = items if isinstance(items, list | tuple) else [items]
    if isinstance(key, str) or not -len(items) <= key < len(items):
        raise InputError(f"There is no {key!r} in {where}. Choose by position, from 0 to {len(items) - 1}.")
    return items[key]


def _keys(choice: Any, name: str) -> list[Key]:
    keys = list(choice) if isinstance(choice, list | tuple) else [choice]
    if not keys or not all(isinstance(key, str | int) for key in keys):
        raise InputError(f"`{name}` must be a key, a position or a list of them, not {choice!r}.")
    return keys


def _packed(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _spread(packed: Any) -> tuple[Any, ...]:
    return packed if isinstance(packed, tuple) else (packed,)


def _moved(item: Any, **options: Any) -> Any:
    if isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
        # numpy's default is float64, and a network's is not.
        item = torch.as_tensor(item.copy(), dtype=torch.get_default_dtype() if item.dtype.kind == "f" else None)
    if isinstance(item, Mapping):
        return {key: _moved(each, **options) for key, each in item.items()}
    if isinstance(item, list | tuple):
        return [_moved(each, **options) for each in item]
    return item.to(**options) if isinstance(item, torch.Tensor) else item


class RouteBatch(PrepareBatch):
    """An engine's `prepare_batch`. By default `image` or the first item is the input, `label` or the last the truth."""

    def __init__(self, inputs: Choice | None = None, truth: Choice | None = None) -> None:
        self.inputs = None if inputs is None else _keys(inputs, "inputs")
        self.truth = None if truth is None else _keys(truth, "truth")

    def inputs_of(self, batch: Any, **options: Any) -> list[Any]:
        keys = self.inputs or ["image" if isinstance(batch, Mapping) else 0]
        return [_moved(pick(batch, key, "the batch"), **options) for key in keys]

    def __call__(self, batch: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        if not isinstance(batch, Mapping) and not self.truth:
            count = len(batch) if isinstance(batch, list | tuple) else 1
            if count != len(self.inputs or [0]) + 1:
                items = "1 item" if count == 1 else f"{count} items"
                raise InputError(
                    f"A batch has {items}, so it is not clear which are the inputs and which "
                    "the truth. Choose them, as in inputs=[0, 1], truth=2."
                )
        options |= {"device": device, "non_blocking": non_blocking}
        first, *others = self.inputs_of(batch, **options)
        keys = self.truth or ["label" if isinstance(batch, Mapping) else -1]
        return first, _packed([_moved(pick(batch, key, "the batch"), **options) for key in keys]), tuple(others), {}


class RouteOutputs(Inferer):
    """An engine's `inferer`, which keeps the chosen outputs. A sliding window cuts all inputs that share a grid."""

    def __init__(self, outputs: Choice | None = None, inferer: Callable[..., Any] | None = None) -> None:
        self.outputs = None if outputs is None else _keys(outputs, "outputs")
        self.inferer = inferer or SimpleInferer()

    def __call__(self, inputs: Any, network: Callable[..., Any], *others: Any, **options: Any) -> Any:
        def chosen(*arguments: Any, **named: Any) -> Any:
            given = network(*arguments, **named)
            return _packed([pick(given, key, "the network's output") for key in self.outputs or ()] or [given])

        if others and isinstance(self.inferer, SlidingWindowInferer):
            return self._in_windows([inputs, *others], chosen)
        # Some inferers look inside the network, so it stays itself where nothing is chosen.
        return self.inferer(inputs, chosen if self.outputs else network, *others, **options)

    def _in_windows(self, inputs: list[Any], network: Callable[..., Any]) -> Any:
        """MONAI cuts only the first input, so the others ride along as its channels."""
        tensors = [place for place, each in enumerate(inputs) if isinstance(each, torch.Tensor) and each.ndim]
        grids = [place for place in tensors if inputs[place].shape[2:] == inputs[0].shape[2:]]
        if grids != tensors and len(inputs[0]) > 1:
            raise InputError("A sliding window cannot share out an input that is no image. Validate in batches of 1.")

        def on_windows(stacked: torch.Tensor) -> Any:
            parts = dict(zip(grids, stacked.split([inputs[place].shape[1] for place in grids], 1), strict=True))
            cut = {place: part.to(inputs[place].dtype) for place, part in parts.items()}
            cut |= {place: inputs[place].repeat_interleave(len(stacked), 0) for place in tensors if place not in cut}
            return network(*(cut.get(place, each) for place, each in enumerate(inputs)))

        return self.inferer(torch.cat([inputs[place] for place in grids], 1), on_windows)


class RouteLoss(torch.nn.Module):
    """A trainer's `loss_function`, which calls `loss(*outputs, *truth)`, or sums a list of one loss for each output."""

    def __init__(self, loss: Callable[..., torch.Tensor] | Sequence[Callable[..., torch.Tensor]]) -> None:
        super().__init__()
        self._paired = isinstance(loss, Sequence)
        self._losses = list(loss) if isinstance(loss, Sequence) else [loss]
        if not self._losses or not all(callable(each) and not isinstance(each, type) for each in self._losses):
            raise InputError(f"The loss must be a function or an object such as MSELoss(), not {loss!r}.")
        self.parts = torch.nn.ModuleList(each for each in self._losses if isinstance(each, torch.nn.Module))

    def forward(self, prediction: Any, truth: Any) -> torch.Tensor:
        outputs, truths = _spread(prediction), _spread(truth)
        if not self._paired:
            return self._losses[0](*outputs, *truths)
        if not len(self._losses) == len(outputs) == len(truths):
            raise InputError(
                f"There are {len(self._losses)} losses for {len(outputs)} outputs and {len(truths)} truths. "
                "Choose one output and one truth for each loss."
            )
        pairs = zip(self._losses, outputs, truths, strict=True)
        return torch.stack([loss(output, target).mean() for loss, output, target in pairs]).sum()
