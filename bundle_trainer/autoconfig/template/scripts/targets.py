"""The losses, scores and sampling for classes, findings and measurements of whole images.

A finding's label is 1 or 0, or -1 where it is unknown.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch.nn import functional


class FindingLoss(torch.nn.Module):
    """Binary cross-entropy over the cells that are known."""

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        labels = labels.reshape(logits.shape)
        known = (labels >= 0).float()
        total = functional.binary_cross_entropy_with_logits(logits, labels.clamp(min=0), known, reduction="sum")
        return total / known.sum().clamp(min=1)


class MeasurementLoss(torch.nn.Module):
    """The smooth L1 loss, in units of each measurement's `scale`."""

    def __init__(self, scale: Sequence[float]) -> None:
        super().__init__()
        self.scale = torch.tensor(scale)

    def forward(self, values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.scale = self.scale.to(values.device)
        return functional.smooth_l1_loss(values / self.scale, labels.reshape(values.shape) / self.scale, beta=0.1)


def mean_error(values: torch.Tensor, labels: torch.Tensor) -> float:
    return float((values - labels.reshape(values.shape)).abs().mean())


def scaled_error(values: torch.Tensor, labels: torch.Tensor) -> float:
    """Count each measurement's mean error in units of its standard deviation, so that its unit has no say."""
    labels = labels.reshape(values.shape).double()
    spread = labels.std(0, correction=0)
    return float(((values - labels).abs().mean(0) / spread)[spread > 0].mean())


def auc_of_classes(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """Each class is held against the rest."""
    return auc_of_findings(logits.double().log_softmax(1), functional.one_hot(labels.long(), logits.shape[1]))


def auc_of_findings(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the mean over the findings that are both present and absent in some cases."""
    columns = (each.as_subclass(torch.Tensor).reshape(len(each), -1).T for each in (scores, labels))
    return float(
        torch.stack([_auc(own[true == 1], own[true == 0]) for own, true in zip(*columns, strict=True)]).nanmean()
    )


def _auc(present: torch.Tensor, absent: torch.Tensor) -> torch.Tensor:
    """Return the share of pairs in which the case that has it scores higher. A tie counts half."""
    below, up_to = (torch.searchsorted(absent.sort().values, present, right=right) for right in (False, True))
    return (below + up_to).double().sum() / (2 * len(present) * len(absent))


def chances_of(cases: Sequence[Mapping[str, Any]]) -> list[float]:
    """Return how often to draw each case, so that all classes come equally often."""
    counts = Counter(case["label"] for case in cases)
    return [1 / counts[case["label"]] for case in cases]


class Prevalence:
    """A trainer's handler. A network that meets all classes equally often gets their true shares as its prior."""

    def __init__(self, network: Any, dataset: Any, balanced: bool) -> None:
        self.network, self.dataset, self.balanced = network, dataset, balanced
        self.prior: torch.Tensor | None = None

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self) -> None:
        if self.prior is None:
            counts = torch.ones(len(self.network.prior))
            labels = [case["label"] for case in self.dataset.data] if self.balanced else []
            for label, count in Counter(labels).items():
                counts[int(self.dataset[labels.index(label)]["label"])] = count  # The transforms tell its output.
            self.prior = (counts / counts.mean()).log()
        self.network.prior.copy_(self.prior)
