"""Join a launch that torchrun or srun has already made."""

import os
import subprocess
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.settings import Settings

# Planning includes checking every case, which the other ranks sit out.
_PLANNING = timedelta(hours=12)


@dataclass(frozen=True)
class OuterLaunch:
    """This process's place in a launch of `procs` processes on each of `nodes` machines."""

    rank: int
    procs: int
    nodes: int
    by_slurm: bool


def outer_launch(settings: Settings) -> OuterLaunch | None:
    """Return the launch that this process is one rank of. With `--nodes` or `--slurm`, `bt` makes its own."""
    env = os.environ
    if settings.nodes > 1 or settings.slurm:
        return None
    by_slurm = "LOCAL_WORLD_SIZE" not in env
    # In the shell of `srun -n 4 --pty bash`, the other tasks are not running this command.
    if by_slurm and "SLURM_PROCID" in env and "SLURM_PTY_PORT" not in env:
        rank, size, nodes = (
            int(env.get(f"SLURM_{name}", 1)) for name in ("PROCID", "STEP_NUM_TASKS", "STEP_NUM_NODES")
        )
    elif not by_slurm:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        nodes = int(env.get("GROUP_WORLD_SIZE", size // int(env["LOCAL_WORLD_SIZE"])))
    else:
        return None
    if size % nodes:
        raise InputError(f"{size} processes do not divide evenly among {nodes} nodes. Start as many on each.")
    return OuterLaunch(rank, size // nodes, nodes, by_slurm) if size > 1 else None


class PlanRendezvous:
    """Where rank 0 tells the others which folder it has planned, or why it could not."""

    def __init__(self, outer: OuterLaunch, seconds: float) -> None:
        import torch.distributed as dist

        if outer.by_slurm:
            _describe_slurm_step(outer)
        emit("notice", f"Joining a launch of {outer.procs * outer.nodes} processes.")
        store, _, self._size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
        store.set_timeout(_PLANNING)
        self._store = dist.PrefixStore(f"bt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def announce(self, folder: Path | None, error: str = "") -> None:
        self._store.set("error", error)
        self._store.set("folder", os.fsencode(folder or ""))  # type: ignore[arg-type]
        self._store.wait([f"heard/{rank}" for rank in range(1, self._size)])

    def listen(self, rank: int) -> Path:
        folder, error = os.fsdecode(self._store.get("folder")), self._store.get("error").decode()
        self._store.set(f"heard/{rank}", "")
        if not folder:
            raise InputError(error)
        return Path(folder)


def _describe_slurm_step(outer: OuterLaunch) -> None:
    """Set the variables that torchrun would have."""
    env = os.environ
    env.update(RANK=str(outer.rank), WORLD_SIZE=str(outer.procs * outer.nodes), LOCAL_RANK=env["SLURM_LOCALID"])
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostnames", env.get("SLURM_STEP_NODELIST", "")]
        env["MASTER_ADDR"] = "127.0.0.1" if outer.nodes == 1 else subprocess.check_output(command, text=True).split()[0]
    # Below the range that Linux hands out by itself, and different for steps that share a node.
    step = int(env.get("SLURM_JOB_ID", 0)) * 16 + int(env.get("SLURM_STEP_ID", 0))
    env.setdefault("MASTER_PORT", str(20000 + step % 12000))
