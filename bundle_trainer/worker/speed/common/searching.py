"""Spare DDP its search for unused parameters, where the first step uses them all."""

import logging
from collections.abc import Iterator

import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from bundle_trainer.compat.ignite import add_first_handler
from bundle_trainer.compat.torch import retire_ddp
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.distributed.ranks import AddedDDP
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.unit import Unit, on_cuda


class _Watch:
    """Notes which parameters each backward pass reaches.

    Without its search, DDP would wait for ever for one that a later step leaves out. That one then gets a gradient of
    zero, as it has on one device.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self._parameters = [each for each in training.trainer.network.parameters() if each.requires_grad]
        self._reached: set[int] = set()
        self._left_some_out = False
        self._searches = True
        self._hooks = [each.register_post_accumulate_grad_hook(self._note) for each in self._parameters]
        add_first_handler(training.trainer, IterationEvents.BACKWARD_COMPLETED, self._after_backward)
        training.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._decide)

    def _note(self, parameter: torch.Tensor) -> None:
        self._reached.add(id(parameter))

    def _after_backward(self) -> None:
        if unused := [each for each in self._parameters if id(each) not in self._reached]:
            self._left_some_out = True
            if not self._searches:
                _give_zeros(unused)
        self._reached.clear()

    def _decide(self) -> None:
        training = self._training
        if training.steps != 1:
            return
        if any(training.ranks.gather(self._left_some_out)):
            for hook in self._hooks:
                hook.remove()
            return
        retire_ddp(training.trainer.network)
        training.trainer.network = AddedDDP(training.trainer.network.module, training.device, searches=False)
        self._searches = False
        logging.getLogger("bundle_trainer").info("Speed: DDP does not search for unused parameters")


def _give_zeros(parameters: list[torch.nn.Parameter]) -> None:
    frozen_since = [each.requires_grad_() for each in parameters if not each.requires_grad]
    torch.autograd.backward(parameters, [torch.zeros_like(each) for each in parameters])
    for each in frozen_since:
        each.requires_grad_(False)


class SearchOnlyIfNeeded(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        # Without the search, DDP regroups its sums after one step. Three terms would then round otherwise on a resume.
        may_round_otherwise = on_cuda(context) and not context.settings.deterministic
        is_ours = type(getattr(context.trainer, "network", None)) is AddedDDP
        return is_ours and not context.trainer.optim_set_to_none and (context.ranks.size == 2 or may_round_otherwise)

    def apply(self, training: Training) -> Iterator[str]:
        _Watch(training)
        yield from ()  # It says so once the first step has shown it.
