"""What a callback sees, and the hooks that follow directly from the events of the engines and optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents

from bundle_trainer.compat.torch import skips_this_update, unscale_now
from bundle_trainer.components import user_callbacks
from bundle_trainer.components.callbacks import Callbacks, name_of
from bundle_trainer.components.parts import optimizers_of, step_in_epoch
from bundle_trainer.errors import BtError, TrainingError

_EXPLAINED = (BtError, MemoryError, torch.OutOfMemoryError)


def losses_of(output: Any) -> dict[str, Any]:
    """Return the losses in a step's output, the main one first, without waiting for their device."""
    if isinstance(output, list | tuple) and output and isinstance(output[0], dict):
        output = output[0]  # Decollating repeats the batch's loss for each item.
    named = output if isinstance(output, dict) else {"loss": output}
    return {
        str(key): value.detach().float().mean() if isinstance(value, torch.Tensor) else value
        for key, value in sorted(named.items(), key=lambda item: item[0] != "loss")
        if "loss" in str(key).lower() and isinstance(value, torch.Tensor | float | int)
    }


@dataclass(kw_only=True, eq=False, repr=False)
class Loop:
    """The argument of every hook. `trainer` is None where nothing trains, as in `bt predict`."""

    network: torch.nn.Module
    device: torch.device
    callbacks: Callbacks
    trainer: Engine = None
    evaluator: Engine | None = None
    optimizer: Any = None
    rank: int = 0
    world_size: int = 1
    scores: dict[str, Any] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    stopped_by: str | None = None
    prediction: Any = None
    # This rank's own reason to stop. It becomes `stopped_by` once all ranks have heard of it.
    stop_request: str | None = None
    _predicted_batch: Any = None
    _whole_batch: Any = None
    _evaluating: bool = False

    @property
    def epoch(self) -> int:
        return self.trainer.state.epoch if self.trainer else 0

    @property
    def iteration(self) -> int:
        return self.trainer.state.iteration if self.trainer else 0

    @property
    def batch(self) -> Any:
        known = (self._predicted_batch, self._whole_batch, self.trainer and self.trainer.state.batch)
        return next((each for each in known if each is not None), None)

    @property
    def loss(self) -> float | None:
        """The loss of the latest step on this rank. Reading it waits for the device."""
        return next(map(float, losses_of(self.trainer and self.trainer.state.output).values()), None)

    def stop(self, reason: str = "a callback") -> None:
        """End training as finished, on all ranks. Any rank may ask."""
        self.stop_request = self.stop_request or str(reason) or "a callback"

    def fire(self, hook: str) -> None:
        for _, method in self.callbacks.calls[hook]:
            method(self)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Let callbacks put other weights in place while the network is validated, used or saved as the model."""
        if self._evaluating:
            yield
            return
        self._evaluating = True
        try:
            self.fire("on_eval_begin")
            yield
        finally:
            self._evaluating = False
            self.fire("on_eval_end")

    def predicted(self, batch: Any, prediction: Any) -> None:
        before = self._predicted_batch, self.prediction
        self._predicted_batch, self.prediction = batch, prediction
        try:
            self.fire("on_prediction")
        finally:
            self._predicted_batch, self.prediction = before


class TrainerLoop(Loop, ABC):
    """A loop that follows a trainer. Its subclasses say what an epoch's row holds, and how the ranks agree to stop."""

    @abstractmethod
    def _after_batch(self) -> None:
        """Fire `on_batch_end`, and end the epoch early if the ranks agree to stop."""

    @abstractmethod
    def _measure_epoch(self) -> dict[str, Any]:
        """Return the epoch's row."""

    @abstractmethod
    def _settle_epoch(self) -> bool:
        """Tell whether training ends here, now that the callbacks have seen the row."""

    def _end_epoch(self) -> None:
        self.fire("on_epoch_trained")
        self.row = self._measure_epoch()
        self.fire("on_epoch_end")
        is_last = self._settle_epoch()
        self.fire("on_epoch_record")
        if is_last:
            self.trainer.terminate()

    def _end(self) -> None:
        self.fire("on_train_end")

    @property
    def _may_cut_epoch(self) -> bool:
        """Tell whether to stop after this batch if asked. Otherwise the epoch's end decides, or the next update."""
        return step_in_epoch(self.trainer.state) != 0 and not self._between_updates

    @property
    def _between_updates(self) -> bool:
        """Tell whether gradients are being accumulated, which a stop would lose."""
        return step_in_epoch(self.trainer.state) % getattr(self.trainer, "accumulation_steps", 1) != 0

    def _listen(self) -> ExitStack:
        """Fire the hooks of steps and epochs, until the result is closed."""
        stack, on = ExitStack(), self.trainer.add_event_handler
        stack.enter_context(on(Events.EPOCH_STARTED, lambda: self.fire("on_epoch_begin")))
        stack.enter_context(on(Events.ITERATION_STARTED, self._begin_batch))
        stack.enter_context(on(Events.GET_BATCH_STARTED, lambda: setattr(self, "_whole_batch", None)))
        stack.enter_context(on(Events.ITERATION_COMPLETED, self._after_batch))
        stack.enter_context(on(Events.EPOCH_COMPLETED, self._end_epoch))
        stack.enter_context(on(Events.COMPLETED, self._end))
        # An optimizer's own hooks see every trainer's updates, and none that a scaler or accumulation leaves out.
        optimizers = optimizers_of(self.trainer)
        self.optimizer = next(iter(optimizers), None)
        for optimizer in optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(self._before_update))
            stack.enter_context(optimizer.register_step_post_hook(self._after_update))
        if self.evaluator:
            stack.enter_context(
                self.evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._after_forward)
            )
        return stack

    def _begin_batch(self) -> None:
        self.fire("on_batch_begin")
        self._whole_batch = self.trainer.state.batch  # Some trainers go on to split theirs into items.

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if self.callbacks.calls["on_gradients"] and not skips_this_update(optimizer):
            self.optimizer = optimizer
            unscale_now(optimizer)
            self.fire("on_gradients")

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if self.callbacks.calls["on_optimizer_step"] and not skips_this_update(optimizer):
            self.optimizer = optimizer
            self.fire("on_optimizer_step")

    def _after_forward(self, evaluator: Engine) -> None:
        output = evaluator.state.output
        self.predicted(evaluator.state.batch, output.get("pred", output) if isinstance(output, dict) else output)


class NamingLoop(Loop):
    """A loop that says which of the user's callbacks failed, and where."""

    def fire(self, hook: str) -> None:
        for callback, method in self.callbacks.calls[hook]:
            try:
                method(self)
            except Exception as error:
                # These have better explanations than a place in the user's code.
                if type(callback).__module__.startswith("bundle_trainer.") or isinstance(error, _EXPLAINED):
                    raise
                reason = user_callbacks.failure(error)
                raise TrainingError(f"Callback {name_of(callback)} failed in {hook}. {reason}") from error
