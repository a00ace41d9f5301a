"""Prepare a process for a bundle: its needs, migrations and seed, its device and its process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from bundle_trainer.compat.old_bundles import migrated
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.checks import unmet_needs
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.seeding import seed_host

# Names a file through which the ranks of one machine meet, so that they need no listening port.
STORE_VARIABLE = "BT_STORE_FILE"
_SLOWEST_START = 600


def require_needs(context: WorkerContext) -> None:
    """Refuse before anything is built, where a missing package might otherwise show only in the first validation."""
    if context.settings.check and (needs := unmet_needs(context.record.bundle, context.config, "initialize", "run")):
        raise InputError("\n".join([*needs, "If it can do without, train with --no-check."]))


def apply_migrations(context: WorkerContext) -> None:
    """Let an old bundle's code run, until the run ends."""
    on_read = context.own_loads.weights.note_read
    context.cleanup.enter_context(migrated(context.record.bundle, context.settings.allow_pickle, on_read))


def seed_networks(context: WorkerContext) -> None:
    """Seed the first weights, so that every rank draws the same ones, and watch what the bundle loads over them."""
    context.cleanup.callback(context.own_loads.close)
    context.own_loads.watch(set(context.config.reachable(context.record.ids.network)))
    seed_host(context.record.seed)
    torch.manual_seed(context.record.seed)


def prepare(context: WorkerContext, process_group: bool) -> torch.device:
    """Return this rank's device, having joined the other ranks."""
    compute = context.record.compute
    if context.settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read when CUDA starts.
    device = torch.device(compute.device)
    if compute.device == "cuda":
        local_rank = int(os.environ.get("LOCAL_RANK", 0)) if compute.world_size > 1 else 0
        device = torch.device("cuda", compute.gpus[local_rank % len(compute.gpus)])
        torch.cuda.set_device(device)
    if process_group and not dist.is_initialized():
        _join(context, device)
    return device


def _join(context: WorkerContext, device: torch.device) -> None:
    world_size = context.record.compute.world_size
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
        timeout=timedelta(seconds=max(context.settings.rank_timeout, _SLOWEST_START)),
    )

    def leave(error: object, *_: object) -> None:
        # After a failure, closing the group could wait for a rank that is stuck.
        if dist.is_initialized() and (error is None or world_size == 1):
            dist.destroy_process_group()

    context.cleanup.push(leave)
