"""Prepare a process for a bundle: its imports, its device and its process group."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError
from bundle_trainer.plan.needs import unmet_needs
from bundle_trainer.runs import Run

# Names a file through which the ranks of one machine meet, so that they need no listening port.
STORE_VARIABLE = "BT_STORE_FILE"
_SLOWEST_START = 600


@dataclass(frozen=True)
class Scope:
    """When the command began, and what to undo when the run ends."""

    started: float = field(default_factory=time.time)
    cleanup: ExitStack = field(default_factory=ExitStack)


_scope: ContextVar[Scope] = ContextVar("scope")


@contextmanager
def scope(started: float) -> Iterator[None]:
    token = _scope.set(Scope(started))
    try:
        with current_scope().cleanup:
            yield
    finally:
        _scope.reset(token)


def current_scope() -> Scope:
    """Return the worker's scope, or a new one where stock MONAI executes the config."""
    if _scope.get(None) is None:
        _scope.set(Scope())
    return _scope.get()


def require_needs(folder: str) -> None:
    """Refuse before anything is built, where a missing package might otherwise show only in the first validation."""
    run = Run(Path(folder))
    record, config = run.record, Config(run.read("config.json"))
    if record.settings.check and (needs := unmet_needs(record.bundle, config, "initialize", "run")):
        raise InputError("\n".join([*needs, "If it can do without, train with --no-check."]))


def prepare(folder: str, process_group: bool) -> torch.device:
    """Return this rank's device, having joined the other ranks."""
    record = Run(Path(folder)).record
    compute = record.compute
    if record.settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read when CUDA starts.
    device = torch.device(compute.device)
    if compute.device == "cuda":
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if compute.world_size > 1 else 0
        device = torch.device("cuda", compute.gpus[local_rank % len(compute.gpus)])
        torch.cuda.set_device(device)
    if process_group and not dist.is_initialized():
        _join(device, compute.world_size, record.settings.rank_timeout)
    return device


def _join(device: torch.device, world_size: int, seconds: float) -> None:
    store: dist.Store | None = None
    if world_size > 1 and os.environ.get("WORLD_SIZE") != str(world_size):
        raise InputError(
            f"The run is planned for {world_size} processes, but {os.environ.get('WORLD_SIZE', 1)} were started. "
            "Give every node the same number of devices."
        )
    if world_size == 1:
        store = dist.HashStore()
        for name in ("RANK", "LOCAL_RANK"):
            os.environ.setdefault(name, "0")
    elif STORE_VARIABLE in os.environ:
        store = dist.FileStore(os.environ[STORE_VARIABLE], world_size)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=int(os.environ["RANK"]) if world_size > 1 else 0,
        world_size=world_size,
        timeout=timedelta(seconds=max(seconds, _SLOWEST_START)),
    )

    def leave(error: object, *_: object) -> None:
        # After a failure, closing the group could wait for a rank that is stuck.
        if dist.is_initialized() and (error is None or world_size == 1):
            dist.destroy_process_group()

    current_scope().cleanup.push(leave)
