"""Decide which devices a run uses."""

import os
from typing import TYPE_CHECKING

from bundle_trainer.devices.outer_launch import outer_launch
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.optimizations.process import may_have_gpu
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings

if TYPE_CHECKING:
    import torch


def choose_compute(settings: Settings, delegates: bool = False) -> Compute:
    """Return the devices that the settings ask for, or raise if they are not here or cannot be used.

    A caller that `delegates` leaves even a single GPU to other processes.
    """
    if settings.slurm and (settings.gpus or settings.device == "cuda"):
        # The GPUs are on the node that Slurm will choose, and numbered from 0 there.
        if settings.gpus == "all":
            raise InputError("--slurm must ask for a number of GPUs on each node. List them, such as --gpus 0,1.")
        count = len(settings.gpus or [0])
        return Compute(device="cuda", gpus=tuple(range(count)), procs=count, nodes=settings.nodes)
    compute = _joined(_local(settings), settings)
    _require_usable(compute.gpus, here=compute.world_size == 1 and not delegates)
    return compute


def choose_device(settings: Settings) -> "torch.device":
    """Return the one device on which this process is to predict."""
    import torch

    compute = _local(settings)
    _require_usable(compute.gpus[:1], here=True)
    return torch.device(compute.device, *compute.gpus[:1])


def _require_usable(gpus: tuple[int, ...], here: bool) -> None:
    if gpus:
        from bundle_trainer.devices import cuda

        cuda.require_usable(gpus, here)


def _joined(compute: Compute, settings: Settings) -> Compute:
    outer = outer_launch(settings)
    if outer is None:
        return compute
    if compute.device == "mps" or settings.procs not in (None, outer.procs):
        raise InputError(f"This launch has {outer.procs} processes on each node already. Drop --procs and --device.")
    # Slurm may show each task only its own GPU.
    if 1 < len(compute.gpus) < outer.procs or (len(compute.gpus) == 1 < outer.procs and not outer.by_slurm):
        raise InputError(f"{outer.procs} processes on a node cannot share {compute}. Start one for each GPU.")
    if len(compute.gpus) > outer.procs:
        emit(
            "warning", f"Only {outer.procs} of the node's {len(compute.gpus)} GPUs are used. Start a process for each."
        )
    return Compute(device=compute.device, gpus=compute.gpus[: outer.procs], procs=outer.procs, nodes=outer.nodes)


def _local(settings: Settings) -> Compute:
    if settings.device == "cpu" or settings.procs:
        return Compute(procs=settings.procs or 1, nodes=settings.nodes)
    import torch

    if settings.device == "mps":
        if not torch.backends.mps.is_available() or settings.nodes > 1:
            raise InputError("--device mps needs one Mac with an Apple GPU. Pass --device cpu instead.")
        return Compute(device="mps")
    present = torch.cuda.device_count()
    if not present and settings.device == "auto" and not settings.gpus:
        if torch.backends.mps.is_available():
            emit("notice", "The CPU is used. To use this Mac's GPU, pass --device mps.")
        elif may_have_gpu() and not torch.backends.cuda.is_built():
            emit("notice", "This machine has a GPU driver, but this build of torch has no CUDA, so the CPU is used.")
        elif may_have_gpu():
            emit("notice", "This machine has a GPU driver, but torch finds no GPU, so the CPU is used. See `bt env`.")
        return Compute(nodes=settings.nodes)
    gpus = choose_gpus(settings.gpus, present, torch.backends.cuda.is_built(), torch.backends.mps.is_available())
    return Compute(device="cuda", gpus=gpus, procs=len(gpus), nodes=settings.nodes)


def choose_gpus(
    wanted: tuple[int, ...] | str | None, present: int, built_with_cuda: bool, has_mps: bool = False
) -> tuple[int, ...]:
    """Return CUDA's own device numbers, which already count within CUDA_VISIBLE_DEVICES."""
    gpus = wanted if isinstance(wanted, tuple) else tuple(range(present))
    if gpus and max(gpus) < present:
        return gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    within = "" if visible is None else f" within CUDA_VISIBLE_DEVICES={visible}"
    if present:
        valid = ",".join(map(str, range(present)))
        raise InputError(f"There is no GPU {max(gpus)}: the GPUs{within} count as {valid}. Change --gpus.")
    reason = f"CUDA finds no GPU{within}" if built_with_cuda else "this build of torch has no CUDA"
    instead = "--device mps for this Mac's GPU" if has_mps else "--device cpu"
    raise InputError(f"A GPU was asked for, but {reason}. See `bt env`, or pass {instead}.")
