"""Cross-validation: a child run for each fold, in one folder."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bundle_trainer.api.configuring import configured
from bundle_trainer.api.reopening import Reopening, decide
from bundle_trainer.api.resuming import continue_run, read_options, say_finished, tidy
from bundle_trainer.api.training import plan_from, tried, with_batch_size
from bundle_trainer.bundle import Bundle
from bundle_trainer.errors import InputError, Interrupted, MetricMissed
from bundle_trainer.files import remove_unfinished
from bundle_trainer.launch import is_first
from bundle_trainer.launch.joined import outer_launch
from bundle_trainer.launch.slurm import write_script
from bundle_trainer.plan.folder import choose_folder, write_group
from bundle_trainer.runs import Run, undo
from bundle_trainer.runs.events import Listener, emit, listening, without_repeats
from bundle_trainer.runs.group import Request, RunGroup
from bundle_trainer.runs.state import requested_settings
from bundle_trainer.settings import Settings, settle
from bundle_trainer.worker.signals import StopSignal

CrossValidation = RunGroup
# These place one command among others, so they are not stored.
_OF_THIS_COMMAND = ("nodes", "node_rank", "rendezvous")


def prepare_folds(
    bundle: Path | str | None = None,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> RunGroup:
    """Check and plan every fold before any trains, and write their run folders.

    All folds share one bundle. If that has to be planned or adapted, it is from the training cases of fold 0.
    """
    chosen = settle(settings, options)
    if not (folds := chosen.folds) or chosen.fold is not None:
        raise InputError("Cross-validation needs --folds N, without --fold.")
    if outer_launch(chosen) or (chosen.nodes > 1 and not chosen.slurm):
        raise InputError("--folds starts its own runs. Under another launcher, start each with --folds N --fold K.")
    with listening(on_event), without_repeats(), configured(bundle, chosen) as (root, chosen):
        found = Bundle.read(root, chosen)
        if found.ids.evaluator is None or not chosen.data:
            raise InputError("--folds needs cases from --data, and a bundle with an evaluator to score them.")
        group = RunGroup(choose_folder(found, chosen.out))
        sized = with_batch_size(root, chosen.replace(fold=0), [])
        chosen = chosen.replace(batch_size=sized.batch_size)
        each_fold = [chosen.replace(fold=fold, out=group.place(fold), min_metric=None) for fold in range(folds)]
        plans = [plan_from(root, each, [], is_own=bundle is None) for each in each_fold]
        write_group([tried(each) for each in plans], group, chosen.min_metric)
        for run in group.runs if chosen.slurm else ():
            emit("notice", f"Submit it with: sbatch {shlex.quote(str(write_script(run)))}")
    return group


def cross_validate(
    bundle: Path | str | None = None,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> RunGroup:
    """Train `folds` runs, one after the other. `min_metric` applies to their mean, and `time_limit` to each."""
    chosen = settle(settings, options)
    folds = prepare_folds(bundle, chosen, on_event=on_event)
    return folds if chosen.slurm else resume_folds(folds, on_event=on_event)


def resume_folds(folds: RunGroup, *, force: bool = False, on_event: Listener | None = None, **options: Any) -> RunGroup:
    """Train the folds that have not finished. `options` are those of `resume`, and apply to every fold."""
    least = Settings.gather(min_metric=options.pop("min_metric", folds.min_metric)).min_metric
    first = folds.runs[0]
    given, objects = read_options(first, options)
    placing = {name: value for name, value in given.items() if name in _OF_THIS_COMMAND}
    settings = requested_settings(first.record, given)
    with listening(on_event):
        if not is_first(settings):  # Another command of this launch stores the request.
            _train(folds, given, objects, every=bool(given))
            return folds
        stored = settings.model_dump(mode="json", include=given.keys() - placing.keys())
        only_more_time = "time_limit" in given and "epochs" not in given and folds.status != "finished"
        with _requested(folds, Request(stored, force, only_more_time), least, objects):
            if folds.status == "finished":
                say_finished(folds)
            _train(folds, placing, objects, every=bool(given) and bool(placing or outer_launch(settings)))
    if text := folds.missed_min_metric:
        missed = MetricMissed(text)
        missed.details = folds.summary()
        raise missed
    return folds


@contextmanager
def _requested(group: RunGroup, request: Request, least: float | None, objects: Sequence[Any]) -> Iterator[None]:
    """Put a request into the record of every run or of none, so that any later resume goes on with it."""
    with _locked(group), without_repeats():
        earlier = group.request, group.min_metric
        request = group.request.then(request) if group.request else request
        reopenings = [_decide(run, request, objects) for run in group.runs]
        ways_back = [each.prepare() for each in reopenings]
        asks_something = request != Request()
        group.store(request if asks_something else None, least)
        for each in reopenings:
            each.apply()
        group.store(None, least)
    try:
        yield
    except Exception as error:
        if undo.is_due(ways_back, error):
            with _locked(group):
                group.store(request, least)
                for way_back in ways_back:
                    way_back.apply()
                group.store(*earlier)
            emit("notice", "Nothing new was saved, so every fold is as it was.")
        raise
    else:
        with _locked(group):
            remove_unfinished(group.folder)
            for run in group.runs:
                tidy(run)
    finally:
        group.refresh()


@contextmanager
def _locked(group: RunGroup) -> Iterator[None]:
    with ExitStack() as stack:
        for run in group.runs:
            stack.enter_context(run.lock())
        yield


def _decide(run: Run, request: Request, objects: Sequence[Any]) -> Reopening:
    try:
        return decide(run, request.options_for(run.record), request.force, objects)
    except InputError as error:
        raise InputError(f"{run.folder.name}: {error}") from None


def _train(group: RunGroup, given: Mapping[str, Any], objects: Sequence[Any], every: bool) -> None:
    """With `every`, finished runs are entered too: the commands of one launch must meet for the same runs."""
    runs, stop = group.runs, StopSignal()
    try:
        for fold, run in enumerate(runs):
            if run.status == "finished" and not every:
                continue
            if stop.number:
                raise Interrupted(stop.number)
            emit("notice", f"Fold {fold} ({fold + 1} of {len(runs)})")
            continue_run(run, given, False, objects, stop := StopSignal())
    except Interrupted as signal:
        raise Interrupted(signal.signal_number, f"Stopped. Continue with: {group.command('resume')}") from None
