"""Start a run's ranks with torchrun, relay what they say, tell why they failed, and leave none of them behind."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bundle_trainer.compat.torchrun import failed_exits
from bundle_trainer.errors import BtError, InputError, Interrupted, TrainingError
from bundle_trainer.events import Event, Tail, forward
from bundle_trainer.machine import die_with_parent, usable_cores
from bundle_trainer.optimizations.process import cpu_environment
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings
from bundle_trainer.training import signals
from bundle_trainer.training.launch.rank import Scratch
from bundle_trainer.training.signals import STOP_SIGNALS

_HINTS = {
    signal.SIGKILL: " The system does that when memory runs out: lower --batch-size or --workers, or ask for more.",
    signal.SIGABRT: " NCCL does that when a rank hangs. If a step may really take that long, raise --rank-timeout.",
}
# How long the other ranks get to leave by themselves: after a rank has named the cause, and while none has.
_GRACE, _LONG_GRACE = 3, 40


def is_own(failure: Event) -> bool:
    """Tell a rank's own fault from its reaction to the loss of another rank, or to torchrun's SIGTERM after it."""
    return failure.values["own"]


def _silent_exits(failures: list[Event], log: str) -> list[tuple[int, int]]:
    """Return the rank and exit code of each that ended without a word, and not at torchrun's hand.

    torchrun's own "first failure" is no guide: it polls, so a rank that only noticed the loss may come first.
    """
    reported = {each.values["rank"] for each in failures}
    exits = [each for each in failed_exits(log) if not each.forced and -each.code not in STOP_SIGNALS]
    return [(each.rank, each.code) for each in exits if each.rank not in reported]


def cause(failures: list[Event], stop_signal: int, log: str) -> BtError | Interrupted:
    silent = _silent_exits(failures, log)
    # No rank kills another, so whatever the others report after a SIGKILL is its consequence.
    killed = [each for each in silent if each[1] == -signal.SIGKILL]
    if not killed and (own := next(filter(is_own, failures), None)):
        if own.values["exit_code"] == InputError.exit_code:
            return InputError(own.text)
        return TrainingError(f"Rank {own.values['rank']}: {own.text}")
    if stop_signal:
        return Interrupted(stop_signal)
    if silent:
        rank, code = (killed or silent)[-1]
        if code > 0:
            return TrainingError(f"The process of rank {rank} ended with exit code {code} and gave no reason.")
        killer = signal.Signals(-code)
        return TrainingError(f"The process of rank {rank} was killed by {killer.name}.{_HINTS.get(killer, '')}")
    if stopped := next((each for each in failures if each.values["exit_code"] > 128), None):
        return Interrupted(stopped.values["exit_code"] - 128)
    if failures:
        return TrainingError(f"Rank {failures[0].values['rank']}: {failures[0].text}")
    if exited := failed_exits(log):
        return TrainingError(f"The process of rank {exited[-1].rank} was stopped from outside before it could save.")
    last_error = (re.findall(r"^\S*(?:Error|Exception): .*", log, re.MULTILINE) or ["it gave no reason"])[-1]
    return TrainingError(f"torchrun failed: {last_error[:400]}\nWith several nodes, check --rendezvous on each.")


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
        program = ["-m", "bundle_trainer.training.launch.rank", run.folder, events, scratch, os.getpid(), started]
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
