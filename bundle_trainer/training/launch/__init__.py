"""Start the worker: in this process, under torchrun, or as one rank of somebody else's launch."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from bundle_trainer.devices import choose_compute
from bundle_trainer.devices.outer_launch import PlanRendezvous, outer_launch
from bundle_trainer.errors import BtError, InputError, Interrupted
from bundle_trainer.events import emit
from bundle_trainer.report import refresh_report
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings
from bundle_trainer.training import signals
from bundle_trainer.training.launch.torchrun import run_ranks
from bundle_trainer.training.worker.entry import execute

# Creates or reopens a run and holds its lock. Of all the commands of one launch, only the first calls it.
Claim = Callable[[], AbstractContextManager[Run]]


def is_first(settings: Settings) -> bool:
    """Tell whether this command is the one that plans the run and reports on it."""
    outer = outer_launch(settings)
    return settings.node_rank == 0 and (outer is None or outer.rank == 0)


def launch(
    claim: Claim,
    settings: Settings,
    started: float,
    callback_objects: Sequence[Any] = (),
    stop_signal: signals.StopSignal | None = None,
) -> Run:
    """Train a run to its end. However it ends, short of SIGKILL, `run.json` says so.

    A signal in the last epoch lets the run finish. `stop_signal` then tells the caller not to start another.
    """
    stop_signal = stop_signal or signals.StopSignal()
    outer = outer_launch(settings)
    with signals.handling(signals.raise_interrupted), ExitStack() as stack:
        meeting = PlanRendezvous(outer, max(600, settings.rank_timeout)) if outer else None
        if not is_first(settings):
            run = Run(meeting.listen(outer.rank)) if meeting and outer else _await_first_node(settings)
            emit("run", str(run.folder))
            if run.record.status == "finished":
                return run
            if outer:
                execute(run, started, stop_signal, callback_objects)
            else:
                run_ranks(run, choose_compute(settings).procs, settings, started, stop_signal)
            return run

        try:
            run = stack.enter_context(claim())
        except BtError as error:
            if meeting:
                meeting.announce(None, str(error))
            raise
        emit("run", str(run.folder))
        if meeting:
            meeting.announce(run.folder)
        if (record := run.record).status == "finished":
            return run
        try:
            run.update(status="running", error=None)
            if outer or record.world_size == 1:
                execute(run, started, stop_signal, callback_objects)
            else:
                run_ranks(run, record.compute.procs, settings, started, stop_signal)
        except Interrupted as stop:
            if run.record.status == "finished":
                stop_signal.number = stop.signal_number
                return run
            with suppress(OSError):
                run.update(status="interrupted")
            raise Interrupted(stop.signal_number, f"Stopped. Continue with: {run.command('resume')}") from None
        except Exception as error:
            with suppress(OSError):
                run.update(status="failed", error=str(error))
            raise
        refresh_report(run)
        return run


def _await_first_node(settings: Settings) -> Run:
    assert settings.out
    run = Run(settings.out.resolve())
    emit("notice", f"Waiting for node 0 to start {run.folder}.")
    deadline = time.monotonic() + settings.rank_timeout
    while not ((run.folder / "run.json").exists() and run.status == "running"):
        if time.monotonic() > deadline:
            raise InputError(
                f"Node 0 has not started {run.folder} within {settings.rank_timeout:g} s. "
                "Start it with --node-rank 0, and check that all nodes share that folder."
            )
        time.sleep(0.3)
    return run
