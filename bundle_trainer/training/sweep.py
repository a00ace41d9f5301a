"""A sweep: runs that differ in a few options, on one split."""

import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.devices import choose_compute
from bundle_trainer.devices.outer_launch import outer_launch
from bundle_trainer.errors import InputError, Interrupted, TrainingError
from bundle_trainer.events import emit, without_repeats
from bundle_trainer.report import refresh_report
from bundle_trainer.report.tables import verdict
from bundle_trainer.runs import Run
from bundle_trainer.runs.group import Request
from bundle_trainer.runs.state import DEVICES
from bundle_trainer.runs.sweep import Sweep, Trial
from bundle_trainer.settings import Settings, flag, varying
from bundle_trainer.settings.varying import MOST_TRIALS, SEED, Choices, Range, Values
from bundle_trainer.training.configure import configured
from bundle_trainer.training.groups import min_metric_apart, request_to, requested, require_min_metric, write_scripts
from bundle_trainer.training.launch.trials import Slot, TrialProcess, slots_of
from bundle_trainer.training.plan import Plan
from bundle_trainer.training.rounds import refuse_run
from bundle_trainer.training.run_folder import choose_folder, write_group
from bundle_trainer.training.signals import StopSignal
from bundle_trainer.training.sweep_trials import (
    naming,
    next_values,
    on_one_device,
    plan_trial,
    require_comparable,
    waiting_trials,
)
from bundle_trainer.wording import plural


def write_sweep(bundle: Path | str | None, base: Settings, varied: Mapping[str, Choices], trials: int | None) -> Sweep:
    """Check and plan every trial of a grid, or the first of a search, and write their folders."""
    refuse_run(bundle, "A sweep")
    _refuse_unfit(base, varied, trials)
    base = base.replace(split_seed=(base.seed or 0) if base.split_seed is None else base.split_seed)
    chosen = varying.grid(varied) if trials is None else _first_draws(varied, trials if base.slurm else 1, base)
    for values in _each_value(varied, chosen[0]):
        with naming(values):
            varying.varied_settings(base, values)
    with without_repeats(), ExitStack() as stack:
        choose_compute(base, delegates=True)  # A device that is not here is refused before anything is written.
        first = on_one_device(varying.varied_settings(base, chosen[0]))
        data = Dataset(base, needs_score=True)
        root = stack.enter_context(configured(None, first, data))[0] if bundle is None else bundle
        group = Sweep(choose_folder(Bundle.read(root, first.replace(set=base.set)), base.out))
        plans = _plans(root, bundle is None, base, data, chosen, group)
        count = len(chosen) if trials is None or base.slurm else trials
        stored = base.replace(out=None, min_metric=None).model_dump(mode="json")
        told = {"vary": varying.as_typed(varied), "count": count, "search": trials is not None}
        write_group(plans, group, base.min_metric, **told, chosen=chosen, settings=stored, errors={})
        emit("notice", f"Plan: {plural(count, 'trial')}, each validated on the same cases, in {group.folder}.")
        if base.slurm:
            write_scripts(group)
    return group


def _refuse_unfit(settings: Settings, varied: Mapping[str, Choices], trials: int | None) -> None:
    if not settings.data and "data" not in varied:
        raise InputError("A sweep needs cases from --data, so that all trials validate on the same ones.")
    if settings.folds and settings.fold is None:
        raise InputError("A sweep trains on one split. Add --fold K, and cross-validate the best trial afterwards.")
    _require_one_machine(settings)
    if trials is not None and not 1 < trials <= MOST_TRIALS:
        raise InputError(f"--trials cannot be {trials}: give a number from 2 to {MOST_TRIALS:,}.")
    if trials and SEED in varied:
        raise InputError("A search for the best seed would only pick luck. Vary the seed in a sweep without --trials.")


def _require_one_machine(settings: Settings) -> None:
    if outer_launch(settings) or settings.nodes > 1:
        raise InputError("A sweep starts its own runs, each on one device. For several machines, use --slurm.")


def _first_draws(varied: Mapping[str, Choices], count: int, base: Settings) -> list[Values]:
    """No score can steer these."""
    drawn: list[Trial] = []
    while len(drawn) < count and (values := next_values(varied, drawn, base.seed or 0)):
        drawn.append(Trial(len(drawn), values, "planned"))
    return [trial.values for trial in drawn]


def _each_value(varied: Mapping[str, Choices], first: Values) -> Iterator[Values]:
    """Yield the first trial with each listed value, and each end of a range, in turn."""
    for name, choices in varied.items():
        for value in (choices.low, choices.high) if isinstance(choices, Range) else choices:
            yield first | {name: varying.typed(name, value)}


def _plans(
    root: Path | str, is_own: bool, base: Settings, data: Dataset, chosen: list[Values], group: Sweep
) -> list[Plan]:
    plans: list[Plan] = []
    for number, values in enumerate(chosen):
        plans.append(plan_trial(root, is_own, base, data, values, group.place(number)))
        require_comparable(plans[0].split, plans[0].config, plans[-1], values)
        emit("progress", "Planning", done=len(plans), total=len(chosen))
    return plans


def train_sweep(sweep: Sweep, changes: Mapping[str, Any], force: bool) -> Sweep:
    """Train the trials that have not finished. `changes` are the options of a resume."""
    given, least = min_metric_apart(sweep, changes)
    with sweep.lock():
        settings = _requested_settings(sweep, given)
        slots = slots_of(choose_compute(settings, delegates=True))
        request = request_to(sweep, settings, given.keys() - DEVICES, force)
        is_asked = request != Request() or sweep.request
        runs = [each.run for each in sweep.trials if each.run and is_asked and (force or each.status != "pruned")]
        with requested(sweep, runs, request, least):
            sweep.update(settings=settings.model_dump(mode="json"))
        if all(trial.status in ("finished", "pruned") for trial in sweep.trials) and sweep.status == "finished":
            emit("notice", "The sweep has already finished.")
        try:
            with without_repeats():
                _train(sweep, slots)
        finally:
            sweep.refresh()
        refresh_report(sweep)
        if sweep.missed_min_metric:  # The error will take the place of the results.
            emit("notice", f"{verdict(sweep) or 'No trial is the best.'} All trials are in {sweep.report}")
    if sweep.status == "failed":
        failure = TrainingError(f"Every trial has failed. {sweep.trials[0].name}: {sweep.trials[0].error}")
        failure.details = sweep.summary()
        raise failure
    require_min_metric(sweep)
    return sweep


def _requested_settings(sweep: Sweep, given: Mapping[str, Any]) -> Settings:
    for name in given.keys() & sweep.varied.keys():
        raise InputError(f"The sweep varies {flag(name)}, so a resume cannot set it for all. Resume single trials.")
    base = sweep.settings
    # Under Slurm, the devices were those of other machines.
    reset = {"device": "auto", "gpus": None, "procs": None} if given.keys() & DEVICES or base.slurm else {}
    settings = base.replace(**{**reset, "slurm": False, **given})
    _require_one_machine(settings)
    return settings


def _train(sweep: Sweep, slots: list[Slot]) -> None:
    """Keep every slot busy. At a signal, each trial saves and leaves."""
    waiting, stop = waiting_trials(sweep), StopSignal(deferred=True)
    running: dict[int, tuple[Trial, TrialProcess]] = {}

    def start(place: int, trial: Trial, run: Run) -> None:
        emit("notice", f"{trial} starts on {slots[place]}: {trial.number + 1} of {sweep.count}.")
        sweep.note_error(trial.number, None)
        running[place] = trial, TrialProcess(run, slots[place], others=len(slots) - 1)
        stack.callback(running[place][1].close)

    def wait_while(busy: int) -> None:
        while len(running) >= busy:
            time.sleep(0.1)
            for place, (trial, process) in list(running.items()):
                if process.has_ended():
                    del running[place]
                    _note_end(sweep, trial, process.error)
                elif stop.number:
                    process.stop()

    with stop.noting(), ExitStack() as stack:
        try:
            while not stop.number and (turn := next(waiting, None)):
                start(min(set(range(len(slots))) - running.keys()), *turn)
                wait_while(busy=len(slots))
        except InputError:  # The next trial is refused, which is no reason to lose those under way.
            wait_while(busy=1)
            raise
        wait_while(busy=1)
    if sweep.status not in ("finished", "failed"):
        raise Interrupted(stop.number or signal.SIGTERM, f"Stopped. Continue with: {sweep.command('resume')}")


def _note_end(sweep: Sweep, trial: Trial, error: str | None) -> None:
    if error:
        emit("warning", f"{trial} has failed, and the sweep goes on without it. {error}")
        sweep.note_error(trial.number, error)
