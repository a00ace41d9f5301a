"""Make Adam and AdamW update many tensors at once."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bundle_trainer.compat.torch import switch_to_fused
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Unit, at_max, on_cpu

_FEW_WEIGHTS = 2**21


def _adams(parts: Iterable[Any]) -> list[Any]:
    return [each for each in parts if type(each) in (torch.optim.Adam, torch.optim.AdamW)]


def update_together(parts: Iterable[Any]) -> bool:
    """Choose torch's `foreach`, as it does itself on a GPU. On the CPU, the results are the same to the bit."""
    groups = [group for each in _adams(parts) for group in each.param_groups]
    free = [group for group in groups if group["foreach"] is group["fused"] is None and not group["differentiable"]]
    # It keeps a copy of all the moments at once, and takes no rate that is a tensor.
    free = [group for group in free if sum(each.numel() for each in group["params"]) < _FEW_WEIGHTS]
    free = [group for group in free if not any(map(torch.is_tensor, (group["lr"], *group["betas"])))]
    for group in free:
        group["foreach"] = True
    return bool(free)


def fuse_optimizers(parts: Iterable[Any]) -> bool:
    """Update all parameters in one kernel. With a scaler, that also spares the host a wait in each step.

    Not SGD, whose fused momentum stays uninitialised when the scaler skips the first step.
    """
    fused = False
    for optimizer in _adams(parts):
        if optimizer.state:
            continue
        groups = optimizer.param_groups
        chosen = any(group["foreach"] or group["fused"] is not None or group["differentiable"] for group in groups)
        if not chosen and all(each.is_floating_point() for group in groups for each in group["params"]):
            switch_to_fused(optimizer)
            fused = True
    return fused


class UpdateTogether(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context) and not at_max(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        if update_together(vars(context.trainer).values()):
            yield "Adam updates all tensors in one call"


class FusedOptimizers(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return at_max(context) and context.device.type != "mps"

    def apply(self, context: WorkerContext) -> Iterator[str]:
        if fuse_optimizers(vars(context.trainer).values()):
            yield "fused optimizers"
