"""Compile the network where the run is long enough to repay it."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from monai.engines import SupervisedTrainer

from bundle_trainer.compat.torch import map_leaves, run_what_fails_to_compile
from bundle_trainer.tensors import bare
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.unit import Unit, at_max, on_cuda

# Compiling takes a minute or two and saves a fraction of each step.
_WORTH_COMPILING = 30 * 60


class CompileWhenLong:
    """A callback that compiles the network once the first epoch has shown that the run is long enough."""

    def __init__(self, backend: str = "inductor") -> None:
        self.backend = backend
        self._decided = False

    def on_epoch_end(self, training: Training) -> None:
        trainer, state = training.trainer, training.trainer.state
        if self._decided or type(trainer) is not SupervisedTrainer or trainer.compile or not state.epoch_length:
            return
        self._decided = True
        left = (state.max_epochs * state.epoch_length - state.iteration) * training.seconds["compute"] / training.steps
        if training.ranks.of_first(left > _WORTH_COMPILING):
            run_what_fails_to_compile()
            trainer.inferer = _with_compiled(trainer.inferer, torch.compile(trainer.network, backend=self.backend))
            logging.getLogger("bundle_trainer").info("Speed: torch.compile")


def _with_compiled(inferer: Callable[..., Any], compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler needs plain tensors. MONAI's own `compile` flag gives it those, but fails for a batch above 1."""

    def infer(inputs: Any, _: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        inputs, args, kwargs = map_leaves(torch.Tensor, bare, (inputs, args, kwargs))
        return inferer(inputs, compiled, *args, **kwargs)

    return infer


class Compile(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, training: Training) -> Iterator[str]:
        training.callbacks.append(CompileWhenLong())
        yield from ()  # The callback says so if it compiles.
