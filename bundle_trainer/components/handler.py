"""Run callbacks on any MONAI trainer, also where there is no run folder."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

from bundle_trainer.compat.ignite import replace_run
from bundle_trainer.components.callbacks import Callbacks
from bundle_trainer.components.loop import TrainerLoop
from bundle_trainer.components.parts import place, unwrap


@dataclass(kw_only=True, eq=False, repr=False)
class PlainLoop(TrainerLoop):
    """The loop where there is no run folder. It keeps each batch's loss."""

    losses: list[float] = field(default_factory=list)
    _epoch_from: int = 0
    _started: bool = False

    def begin(self, stack: ExitStack) -> None:
        """Follow `trainer` until `stack` is closed."""
        self.losses, self._epoch_from, self.stop_request, self.stopped_by = [], 0, None, None
        stack.enter_context(self._listen())
        if not self._started:
            self._started = True
            self.fire("on_process_start")
        self.fire("on_train_begin")

    def validated(self, scores: dict[str, Any]) -> None:
        self.scores = scores
        self.fire("on_validation_end")

    def _after_batch(self) -> None:
        if (loss := self.loss) is not None:
            self.losses.append(loss)
        self.fire("on_batch_end")
        if self._may_cut_epoch and self._agree_to_stop():
            self._end_epoch()

    def _measure_epoch(self) -> dict[str, Any]:
        losses, self._epoch_from = self.losses[self._epoch_from :], len(self.losses)
        return {"epoch": self.epoch, "train_loss": sum(losses) / len(losses) if losses else None} | self.scores

    def _settle_epoch(self) -> bool:
        return self._agree_to_stop()

    def _agree_to_stop(self) -> bool:
        requested = bool(self.stop_request)
        if self.world_size > 1:
            requests = torch.tensor(float(requested), device=self.device)
            dist.all_reduce(requests)
            requested = bool(requests)
        if requested:
            self.stopped_by = self.stop_request or "another rank"
        return requested


class CallbackHandler:
    """Names callbacks in a bundle's `train_handlers`. `bt` takes them over; under stock MONAI, this runs them.

    Only stock MONAI needs `evaluator`, for the hooks of validation.
    """

    def __init__(self, callbacks: Iterable[Any], evaluator: Engine | None = None) -> None:
        self.callbacks, self._evaluator = Callbacks(callbacks, place()[0]), evaluator
        self._stack = ExitStack()

    def attach(self, engine: Engine) -> None:
        # MONAI attaches its handlers before the trainer has a network or an optimizer.
        engine.add_event_handler(Events.STARTED, self._start)

    def _start(self, trainer: Engine) -> None:
        self._stack.close()
        network = next(part for part in vars(trainer).values() if isinstance(part, torch.nn.Module))
        rank, size = place()
        loop = PlainLoop(
            network=unwrap(network),
            device=trainer.state.device,
            callbacks=self.callbacks,
            trainer=trainer,
            evaluator=self._evaluator,
            rank=rank,
            world_size=size,
        )
        if evaluator := self._evaluator:

            def validate(global_epoch: int = 1) -> None:
                with loop.evaluating():
                    run(global_epoch)
                    loop.validated(dict(evaluator.state.metrics))

            run = replace_run(evaluator, validate)
            self._stack.callback(replace_run, evaluator, run)
        loop.begin(self._stack)
