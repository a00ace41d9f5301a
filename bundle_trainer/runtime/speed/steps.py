"""Spend less of the host's time on each step: in the optimizer, and in waiting for the GPU's loss."""

from collections.abc import Iterable
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai import handlers
from monai.engines import IterationEvents, SupervisedTrainer

from bundle_trainer.runtime.engines import handlers_of

LAG = 16
_FEW_WEIGHTS = 2**21
_REPORTERS = (handlers.StatsHandler, handlers.TensorBoardStatsHandler)
_BLIND = (handlers.LrScheduleHandler, handlers.ValidationHandler, handlers.CheckpointSaver, handlers.LogfileHandler)


def update_together(parts: Iterable[Any]) -> bool:
    """Choose torch's `foreach`, as it does itself on a GPU. On the CPU, the results are the same to the bit."""
    groups = [
        group for each in parts if type(each) in (torch.optim.Adam, torch.optim.AdamW) for group in each.param_groups
    ]
    free = [group for group in groups if group["foreach"] is group["fused"] is None and not group["differentiable"]]
    # It keeps a copy of all the moments at once, and takes no rate that is a tensor.
    free = [group for group in free if sum(each.numel() for each in group["params"]) < _FEW_WEIGHTS]
    free = [group for group in free if not any(map(torch.is_tensor, (group["lr"], *group["betas"])))]
    for group in free:
        group["foreach"] = True
    return bool(free)


def stop_reading_each_loss(trainer: Engine) -> bool:
    """Where nothing but logs looks at a step's output, stop splitting it into items, and log every `LAG`-th step.

    A trainer with postprocessing, metrics or handlers of its own is left as it is.
    """

    def is_known(part: Any) -> bool:
        inner = getattr(part, "__qualname__", "").rpartition(".")[2] in ("_decollate_data", "set_sampler_epoch")
        return inner or part is trainer or type(part) in (*_REPORTERS, *_BLIND)

    present = handlers_of(trainer)
    reporters = [part for part in present if type(part) in _REPORTERS]
    # `from_engine` reads a batch whether or not it was split. A function of the bundle's may not.
    readable = all(not each.iteration_log or "from_engine" in repr(each.output_transform) for each in reporters)
    if type(trainer) is not SupervisedTrainer or not all(map(is_known, present)) or not readable:
        return False
    trainer._event_handlers[IterationEvents.MODEL_COMPLETED].clear()
    for reporter in reporters:
        if reporter.iteration_log is True:
            trainer.remove_event_handler(reporter.iteration_completed, Events.ITERATION_COMPLETED)
            trainer.add_event_handler(Events.ITERATION_COMPLETED(every=LAG), reporter.iteration_completed)
    return True
