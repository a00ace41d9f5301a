"""The cheaper arithmetic of `--speed max` on a GPU, which changes the numbers."""

from collections.abc import Iterator
from typing import Any

import torch

from bundle_trainer.settings import Settings
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.speed.unit import Unit, at_max, on_cuda


def with_gpu_defaults(settings: Settings, bfloat16: bool) -> Settings:
    """Choose mixed precision and channels-last where the user has not chosen."""
    changes: dict[str, Any] = {"channels_last": settings.channels_last is not False}
    if settings.amp is not False and settings.amp_dtype is None:
        changes["amp_dtype"] = "bfloat16" if bfloat16 else "float16"
    return settings.replace(**changes)


class MixedPrecision(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        since_ampere = torch.cuda.get_device_capability(context.device)[0] >= 8
        context.settings = with_gpu_defaults(context.settings, bfloat16=since_ampere)
        if context.settings.amp_dtype:
            yield f"mixed precision in {context.settings.amp_dtype}"
        if context.settings.channels_last:
            yield "channels-last"


class FastKernels(Unit[WorkerContext]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cuda(context) and at_max(context)

    def apply(self, context: WorkerContext) -> Iterator[str]:
        context.cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
        if context.settings.deterministic:
            yield "TF32"
        else:
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
            yield "TF32 and cuDNN autotuning"
