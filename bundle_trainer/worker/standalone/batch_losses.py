"""Have an evaluator note each batch's loss."""

from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents

from bundle_trainer.compat.torch import leaves_of
from bundle_trainer.errors import InputError


@dataclass(frozen=True)
class BatchLosses:
    """Each batch's loss, and its number of items."""

    losses: list[float]
    sizes: list[int]

    @property
    def mean(self) -> float:
        return sum(loss * size for loss, size in zip(self.losses, self.sizes, strict=True)) / sum(self.sizes)


def record_losses(evaluator: Engine, loss_function: torch.nn.Module) -> None:
    def note(engine: Engine) -> None:
        output, noted = engine.state.output, engine.state.batch_losses
        with torch.no_grad(), torch.autocast("cuda", enabled=engine.amp):
            output["loss"] = loss_function(output["pred"], output["label"]).mean()
        noted.losses.append(float(output["loss"]))
        noted.sizes.append(_size(output["image"]))

    def finish(engine: Engine) -> None:
        if not engine.state.batch_losses.losses:
            raise InputError("The data gave no batch. If it is a generator, it may have been read before.")
        engine.state.metrics["loss"] = engine.state.batch_losses.mean

    evaluator.on(Events.STARTED)(lambda engine: setattr(engine.state, "batch_losses", BatchLosses([], [])))
    evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, note)
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, finish)


def _size(inputs: Any) -> int:
    """Count the items of a batch by its first tensor."""
    return next((len(each) for each in leaves_of(inputs) if getattr(each, "ndim", 0)), 1)
