"""Losses that read distance maps and pixel weights, and a scheduled sum that hands each loss its fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
from ignite.engine import Engine
from monai.utils import ensure_tuple
from torch.nn import functional

from bundle_trainer.errors import InputError, suggest
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times


def _floats(tensor: torch.Tensor) -> torch.Tensor:
    return bare(tensor).float()


def _first(outputs: Any) -> torch.Tensor:
    """With deep supervision, the first output is the one at full resolution."""
    return outputs[0] if isinstance(outputs, list | tuple) else outputs


class BoundaryLoss(torch.nn.Module):
    """Kervadec et al.'s loss: the mean of each class's probability times its signed distance map.

    It is negative for a good prediction. Without `include_background`, the maps may lack the background's channel.
    """

    def __init__(
        self, activation: Literal["softmax", "sigmoid"] | None = "softmax", include_background: bool = False
    ) -> None:
        super().__init__()
        if activation not in ("softmax", "sigmoid", None):
            raise InputError(f"activation cannot be {activation!r}. Give softmax, sigmoid, or null for probabilities.")
        self.activation, self.include_background = activation, include_background

    def forward(self, outputs: Any, distance: torch.Tensor) -> torch.Tensor:
        outputs = _floats(_first(outputs))
        outputs = outputs[:, 0] if outputs.ndim == distance.ndim + 1 else outputs
        if self.activation:
            single = self.activation == "sigmoid" or outputs.shape[1] == 1
            outputs = outputs.sigmoid() if single else outputs.softmax(1)
        classes = outputs.shape[1] if self.include_background else max(1, outputs.shape[1] - 1)
        spare = distance.shape[1] - classes
        if outputs.shape[2:] != distance.shape[2:] or spare not in (0, not self.include_background):
            raise InputError(
                f"The network gives {times(outputs.shape)} but the distance maps are {times(distance.shape)}. "
                "Make a map for each class, and add its key to every transform that moves or crops the label."
            )
        return (outputs[:, -classes:] * _floats(distance)[:, -classes:]).mean()


class WeightedCrossEntropyLoss(torch.nn.Module):
    """Cross-entropy with a weight for each pixel, divided by the sum of the weights.

    With `classes`, only the pixels labelled as one of those count, as suits scribbles and other weak labels.
    """

    def __init__(self, classes: Sequence[int] | None = None) -> None:
        super().__init__()
        self.classes = classes

    def forward(self, logits: torch.Tensor, label: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
        for name, each in (("label", label), ("weights", weight)):
            if each is not None and each.shape[2:] != logits.shape[2:]:
                raise InputError(
                    f"The network gives {times(logits.shape)} but the {name} {times(each.shape)}. "
                    "Add that key to every transform that moves or crops the image."
                )
        target = _floats(label).argmax(1) if label.shape[1] > 1 else _floats(label)[:, 0].long()
        losses = functional.cross_entropy(_floats(logits), target, reduction="none")
        weights = torch.ones_like(losses) if weight is None else _floats(weight)[:, 0]
        if self.classes is not None:
            weights = weights * torch.isin(target, target.new_tensor(self.classes))
        return (losses * weights).sum() / weights.sum().clamp(min=1e-8)


@dataclass(frozen=True)
class Term:
    """A part of a `LossSum`.

    `weight` is a number, or the numbers at the start and at the last step. `reads` are the fields that the loss gets
    after the network's output. With `source`, the term counts only for the batches of that source of a `MixedLoader`.
    """

    loss: Callable[..., torch.Tensor]
    weight: float | Sequence[float] = 1.0
    reads: str | Sequence[str] = "label"
    source: str | None = None

    def __post_init__(self) -> None:
        weights = ensure_tuple(self.weight)
        if len(weights) not in (1, 2) or not all(isinstance(each, int | float) for each in weights):
            raise InputError(f"A term's weight cannot be {self.weight!r}. Give a number, or two as in [1, 0.5].")

    def weight_at(self, progress: float) -> float:
        weights = ensure_tuple(self.weight)
        return weights[0] + (weights[-1] - weights[0]) * progress


def _term(written: Term | Mapping[str, Any]) -> Term:
    if isinstance(written, Term):
        return written
    if not isinstance(written, Mapping) or not callable(written.get("loss")):
        raise InputError("Each term of a LossSum needs a loss. Write it as {loss: ..., weight: ..., reads: ...}.")
    names = [field.name for field in fields(Term)]
    if unknown := [name for name in written if name not in names]:
        raise InputError(f"A term of a LossSum has no `{unknown[0]}`. {suggest(unknown[0], names)}")
    return Term(**written)


class LossSum(torch.nn.Module):
    """A weighted sum of losses, each a `Term` or a mapping of its fields.

    It is also a handler: the trainer gives a loss only the label, so the other fields come from the engine's batch. The
    weights are a function of the engine's step, which is why they need no state to resume.
    """

    def __init__(self, terms: Sequence[Term | Mapping[str, Any]]) -> None:
        super().__init__()
        self.terms = [_term(term) for term in terms]
        self.parts = torch.nn.ModuleList(term.loss for term in self.terms if isinstance(term.loss, torch.nn.Module))
        self._engine: Engine | None = None

    def attach(self, engine: Engine) -> None:
        self._engine = engine
        named = [term.source for term in self.terms if term.source]
        sources = getattr(getattr(engine, "data_loader", None), "sources", ())
        if wrong := [name for name in named if name not in sources]:
            remedy = suggest(wrong[0], sources) if sources else "Train from a MixedLoader, or drop `source`."
            raise InputError(f"A term of the LossSum is for the source {wrong[0]}, but there is none. {remedy}")

    def forward(self, outputs: Any, label: Any) -> torch.Tensor:
        if self._engine is None:
            raise InputError("A LossSum reads its trainer's batches. List it among the train_handlers as well.")
        state = self._engine.state
        if not state.iteration:
            return self.on_label_alone(outputs, label)
        epochs = state.iteration / state.epoch_length if state.epoch_length else state.epoch - 1
        batch = state.batch if isinstance(state.batch, Mapping) else {}
        return self.total(outputs, {**batch, "label": label}, epochs / state.max_epochs)

    def on_label_alone(self, outputs: Any, label: Any) -> torch.Tensor:
        """For trials before the first step, when the engine has no batch to take other fields from."""
        terms = [term for term in self.terms if ensure_tuple(term.reads) == ("label",)]
        return sum((term.loss(outputs, label).mean() for term in terms), 0 * _first(outputs).sum())

    def applies(self, batch: Mapping[str, Any]) -> bool:
        """Tell whether a batch has a term, and all that its terms read."""
        terms = self._terms(batch)
        return bool(terms) and all(batch.get(key) is not None for term in terms for key in ensure_tuple(term.reads))

    def total(self, outputs: Any, batch: Mapping[str, Any], progress: float = 1.0) -> torch.Tensor:
        """Return the sum for a batch, where `progress` runs from 0 at the start of training to 1 at its last step."""
        if not (terms := self._terms(batch)):
            raise InputError(f"No term of the LossSum is for the source {batch.get('source')}. Add one.")
        device = _first(outputs).device
        values = []
        for term in terms:
            if missing := [key for key in ensure_tuple(term.reads) if batch.get(key) is None]:
                raise InputError(
                    f"{type(term.loss).__name__} reads the field `{missing[0]}`, but the batch has only "
                    f"{', '.join(key for key in batch if batch[key] is not None)}. Add the transform that makes it."
                )
            read = (batch[key] if key == "label" else batch[key].to(device) for key in ensure_tuple(term.reads))
            values.append(term.weight_at(min(progress, 1.0)) * _floats(term.loss(outputs, *read)).mean())
        return torch.stack(values).sum()

    def _terms(self, batch: Mapping[str, Any]) -> list[Term]:
        return [term for term in self.terms if term.source is None or term.source == batch.get("source")]
