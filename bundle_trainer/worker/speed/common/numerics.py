"""The parts of `--speed max`, which may change the numbers."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from monai.engines import SupervisedTrainer
from monai.utils import TransformBackends

from bundle_trainer.compat.torch import run_what_fails_to_compile
from bundle_trainer.components.steps import RouteLoss
from bundle_trainer.settings import Settings
from bundle_trainer.worker.cache.dataset import CachedDataset
from bundle_trainer.worker.loop.training import Training

# Compiling takes a minute or two and saves a fraction of each step.
_WORTH_COMPILING = 30 * 60
# The rest of the GPU's memory is for the network's activations.
_CACHE_SHARE = 0.25


def with_gpu_defaults(settings: Settings, bfloat16: bool) -> Settings:
    """Choose mixed precision and channels-last where the user has not chosen."""
    changes: dict[str, Any] = {"channels_last": settings.channels_last is not False}
    if settings.amp is not False and settings.amp_dtype is None:
        changes["amp_dtype"] = "bfloat16" if bfloat16 else "float16"
    return settings.replace(**changes)


def allow_tf32_and_autotuning(deterministic: bool | None, cleanup: ExitStack) -> None:
    cleanup.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("high")
    if not deterministic:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True


def fits_on_device(cached: CachedDataset, free_bytes: int) -> bool:
    """Tell whether the cases fit on the GPU, and every remaining transform is one of MONAI's that runs there."""
    paths = [cached.store.path(key) for key in cached.keys]
    in_torch = all(
        type(each).__module__.startswith("monai.") and TransformBackends.TORCH in getattr(each, "backend", ())
        for each in cached.rest
    )
    return (
        in_torch
        and all(path.exists() for path in paths)
        and sum(path.stat().st_size for path in paths) < _CACHE_SHARE * free_bytes
    )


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
