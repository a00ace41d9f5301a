"""Cross-validation: a child run for each fold, in one folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.devices.outer_launch import outer_launch
from bundle_trainer.errors import InputError, Interrupted
from bundle_trainer.events import emit, without_repeats
from bundle_trainer.report import ensure_report
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.state import requested_settings
from bundle_trainer.settings import Settings
from bundle_trainer.training.configure import configured
from bundle_trainer.training.groups import min_metric_apart, request_to, requested, require_min_metric, write_scripts
from bundle_trainer.training.launch import is_first
from bundle_trainer.training.prepare import plan_from, tried, with_batch_size
from bundle_trainer.training.resume import continue_run, say_finished
from bundle_trainer.training.rounds import refuse_run
from bundle_trainer.training.run_folder import choose_folder, write_group
from bundle_trainer.training.signals import StopSignal

# These place one command among others, so they are not stored.
_OF_THIS_COMMAND = ("nodes", "node_rank", "rendezvous")


def write_folds(bundle: Path | str | None, settings: Settings) -> CrossValidation:
    """Check and plan every fold, and write their run folders."""
    if not (folds := settings.folds) or settings.fold is not None:
        raise InputError("Cross-validation needs --folds N, without --fold.")
    if outer_launch(settings) or (settings.nodes > 1 and not settings.slurm):
        raise InputError("--folds starts its own runs. Under another launcher, start each with --folds N --fold K.")
    refuse_run(bundle, "--folds")
    data = Dataset(settings)
    with without_repeats(), configured(bundle, settings, data) as (root, chosen):
        found = Bundle.read(root, chosen)
        if found.ids.evaluator is None or not chosen.data:
            raise InputError("--folds needs cases from --data, and a bundle with an evaluator to score them.")
        group = CrossValidation(choose_folder(found, chosen.out))
        sized = with_batch_size(root, chosen.replace(fold=0), data, [])
        chosen = chosen.replace(batch_size=sized.batch_size)
        each_fold = [chosen.replace(fold=fold, out=group.place(fold), min_metric=None) for fold in range(folds)]
        plans = [plan_from(root, each, data, [], is_own=bundle is None) for each in each_fold]
        write_group([tried(each) for each in plans], group, chosen.min_metric)
        if chosen.slurm:
            write_scripts(group)
    return group


def train_folds(folds: CrossValidation, changes: Mapping[str, Any], force: bool) -> CrossValidation:
    """Train the folds that have not finished. `changes` are the options of a resume, and apply to every fold."""
    given, least = min_metric_apart(folds, changes)
    placing = {name: value for name, value in given.items() if name in _OF_THIS_COMMAND}
    settings = requested_settings(folds.runs[0].record, given)
    if not is_first(settings):  # Another command of this launch stores the request.
        _train(folds, given, every=bool(given))
        return folds
    request = request_to(folds, settings, given.keys() - placing.keys(), force)
    with requested(folds, folds.runs, request, least):
        if folds.status == "finished":
            say_finished(folds)
        _train(folds, placing, every=bool(given) and bool(placing or outer_launch(settings)))
    ensure_report(folds)
    require_min_metric(folds)
    return folds


def _train(group: CrossValidation, given: Mapping[str, Any], every: bool) -> None:
    """With `every`, finished runs are entered too: the commands of one launch must meet for the same runs."""
    runs, stop = group.runs, StopSignal()
    try:
        for fold, run in enumerate(runs):
            if run.status == "finished" and not every:
                continue
            if stop.number:
                raise Interrupted(stop.number)
            emit("notice", f"Fold {fold} ({fold + 1} of {len(runs)})")
            continue_run(run, given, False, (), stop := StopSignal())
    except Interrupted as signal:
        raise Interrupted(signal.signal_number, f"Stopped. Continue with: {group.command('resume')}") from None
