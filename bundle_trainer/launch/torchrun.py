"""Start a run's ranks with torchrun, relay what they say, and leave none of them behind."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bundle_trainer.launch.causes import cause, is_own
from bundle_trainer.machine import die_with_parent, usable_cores
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import Event, Tail, forward
from bundle_trainer.settings import Settings
from bundle_trainer.worker import signals
from bundle_trainer.worker.distributed.scratch import Scratch
from bundle_trainer.worker.speed.common.process import cpu_environment

# How long the other ranks get to leave by themselves: after a rank has named the cause, and while none has.
_GRACE, _LONG_GRACE = 3, 40


def command(procs: int, settings: Settings, scratch: Path) -> list[str]:
    """Return the launcher's command line, up to the program that it starts."""
    # A `torchrun` on the PATH may belong to another environment.
    start = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={settings.nodes}", f"--nproc-per-node={procs}"]
    start.append(f"--log-dir={scratch}")
    if settings.rendezvous is None:
        # Every TCP store listens on all interfaces, so one machine meets through files.
        meeting = [f"--rdzv-endpoint={scratch / 'rendezvous'}", "--rdzv-conf=store_type=file"]
        return [*start, "--rdzv-backend=c10d", "--local-addr=127.0.0.1", *meeting]
    host, _, port = settings.rendezvous.rpartition(":")
    timeout = f"--rdzv-conf=timeout={max(60, round(settings.rank_timeout))}"
    return [*start, f"--node-rank={settings.node_rank}", f"--master-addr={host}", f"--master-port={port}", timeout]


def environment(procs: int, settings: Settings, scratch: Path, device: str) -> dict[str, str]:
    # Left alone, torchrun gives each rank one thread.
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // procs)), "PYTHONSAFEPATH": "1"}
    if device == "cpu" and settings.speed != "off":
        defaults |= cpu_environment(os.environ)
    if settings.rendezvous is None:
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        return defaults | os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "BT_STORE_FILE": f"{scratch}/store"}
    return defaults | os.environ


def run_ranks(run: Run, procs: int, settings: Settings, started: float, stop_signal: signals.StopSignal) -> None:
    """Run this machine's ranks to their end. Raises the error of the rank that failed first."""
    events = run.folder / ".events"
    events.mkdir(exist_ok=True)
    tail = Tail(events)
    with tempfile.TemporaryDirectory(prefix="bt-") as name, run.log.open("ab") as log:
        scratch, log_start = Path(name), log.tell()
        program = ["-m", "bundle_trainer.worker.distributed.rank", run.folder, events, scratch, os.getpid(), started]
        agent = subprocess.Popen(
            [*command(procs, settings, scratch), *map(str, program)],
            env=environment(procs, settings, scratch, run.record.compute.device),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C must not reach torchrun, which would kill the ranks mid-step.
            preexec_fn=die_with_parent,
        )
        try:
            failures = _watch(agent, tail, Scratch(scratch), stop_signal)
        finally:
            if agent.poll() is None:
                signals.kill_tree(agent.pid)
            agent.wait()
            if settings.nodes == 1:
                shutil.rmtree(events, ignore_errors=True)
        done = Scratch(scratch).ranks_done == procs
    if agent.returncode and not done:
        with run.log.open("rb") as log:
            log.seek(log_start)
            raise cause(failures, stop_signal.number, log.read().decode(errors="replace"))


def _watch(
    agent: subprocess.Popen[bytes], tail: Tail, scratch: Scratch, stop_signal: signals.StopSignal
) -> list[Event]:
    failures: list[Event] = []
    deadline = float("inf")
    stop_signal.deferred = True
    with stop_signal.noting():
        while time.monotonic() < deadline:
            ended = agent.poll() is not None
            if stop_signal.number:
                scratch.ask_to_stop()
            for event in tail.read():
                if event.kind == "failure":
                    failures.append(event)
                    grace = _GRACE if is_own(event) or stop_signal.number else _LONG_GRACE
                    deadline = min(deadline, time.monotonic() + grace)
                else:
                    forward(event)
            if ended:
                break
            time.sleep(0.05)
        return failures
