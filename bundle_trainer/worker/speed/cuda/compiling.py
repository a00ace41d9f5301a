"""Compile the network where the run is long enough to repay it."""

import logging
from collections.abc import Iterator

import torch
from monai.engines import SupervisedTrainer

from bundle_trainer.compat.torch import run_what_fails_to_compile
from bundle_trainer.components.steps import RouteLoss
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
        if isinstance(trainer.loss_function, RouteLoss):  # When it compiles, MONAI expects a single output.
            return
        left = (state.max_epochs * state.epoch_length - state.iteration) * training.seconds["compute"] / training.steps
        if training.ranks.of_first(left > _WORTH_COMPILING):
            run_what_fails_to_compile()
            # With the flag, MONAI hands the network plain tensors, which the compiler needs.
            trainer.network, trainer.compile = torch.compile(trainer.network, backend=self.backend), True
            logging.getLogger("bundle_trainer").info("Speed: torch.compile")


class Compile(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, training: Training) -> Iterator[str]:
        training.callbacks.append(CompileWhenLong())
        yield from ()  # The callback says so if it compiles.
