"""What a cross-validation and a sweep do alike: take a request for all their runs, go to Slurm, and meet a score."""

import shlex
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any

from bundle_trainer.errors import InputError, MetricMissed
from bundle_trainer.events import emit, without_repeats
from bundle_trainer.files import remove_unfinished
from bundle_trainer.runs import Run, state
from bundle_trainer.runs.group import Request, RunGroup
from bundle_trainer.settings import Settings
from bundle_trainer.training.launch.slurm import write_array_script, write_script
from bundle_trainer.training.resume import ResumePlan, decide, tidy


def write_scripts(group: RunGroup) -> None:
    """Write a job array for all runs, and for each run a job of its own."""
    for run in group.runs:
        write_script(run)
    emit("notice", f"Submit all {group.member}s with: sbatch {shlex.quote(str(write_array_script(group)))}")


def min_metric_apart(group: RunGroup, changes: Mapping[str, Any]) -> tuple[dict[str, Any], float | None]:
    """Return the options of a resume that are for each run, and the `--min-metric`, which is for the group."""
    given = dict(changes)
    return given, Settings.gather(min_metric=given.pop("min_metric", group.min_metric)).min_metric


def require_min_metric(group: RunGroup) -> None:
    if text := group.missed_min_metric:
        missed = MetricMissed(text)
        missed.details = group.summary()
        raise missed


def request_to(group: RunGroup, settings: Settings, names: Set[str], force: bool) -> Request:
    """Ask for these of the settings. A new time limit alone, for an unfinished group, spares its finished runs."""
    only_more_time = "time_limit" in names and "epochs" not in names and group.status != "finished"
    return Request(settings.model_dump(mode="json", include=set(names)), force, only_more_time)


@contextmanager
def requested(group: RunGroup, runs: Sequence[Run], request: Request, least: float | None) -> Iterator[None]:
    """Put a request into the record of each of `runs` or of none, so that any later resume goes on with it."""
    with _locked(runs), without_repeats():
        earlier = group.request, group.min_metric
        request = group.request.then(request) if group.request else request
        reopenings = [_decide(run, request) for run in runs]
        ways_back = [each.prepare() for each in reopenings]
        asks_something = request != Request()
        group.store(request if asks_something else None, least)
        for each in reopenings:
            each.apply()
        group.store(None, least)
    try:
        yield
    except Exception as error:
        if state.is_due(ways_back, error):
            with _locked(runs):
                group.store(request, least)
                for way_back in ways_back:
                    way_back.apply()
                group.store(*earlier)
            emit("notice", f"Nothing new was saved, so every {group.member} is as it was.")
        raise
    else:
        with _locked(runs):
            remove_unfinished(group.folder)
            for run in runs:
                tidy(run)
    finally:
        group.refresh()


@contextmanager
def _locked(runs: Sequence[Run]) -> Iterator[None]:
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.lock())
        yield


def _decide(run: Run, request: Request) -> ResumePlan:
    try:
        return decide(run, request.options_for(run.record), request.force, ())
    except InputError as error:
        raise InputError(f"{run.folder.name}: {error}") from None
