"""Cross-validation: a child run for each fold, in one folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.devices.outer_launch import outer_launch
from bundle_trainer.errors import InputError, Interrupted
from bundle_trainer.events import Listener, emit, listening, without_repeats
from bundle_trainer.report import ensure_report
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.state import requested_settings
from bundle_trainer.settings import Settings, settle
from bundle_trainer.training.configure import configured
from bundle_trainer.training.groups import request_to, requested, require_min_metric, write_scripts
from bundle_trainer.training.launch import is_first
from bundle_trainer.training.prepare import plan_from, tried, with_batch_size
from bundle_trainer.training.resume import continue_run, read_options, say_finished
from bundle_trainer.training.run_folder import choose_folder, write_group
from bundle_trainer.training.signals import StopSignal

# These place one command among others, so they are not stored.
_OF_THIS_COMMAND = ("nodes", "node_rank", "rendezvous")


def prepare_folds(
    bundle: Path | str | None = None,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> CrossValidation:
    """Check and plan every fold before any trains, and write their run folders.

    All folds share one bundle. If that has to be planned or adapted, it is from the training cases of fold 0.
    """
    chosen = settle(settings, options)
    if not (folds := chosen.folds) or chosen.fold is not None:
        raise InputError("Cross-validation needs --folds N, without --fold.")
    if outer_launch(chosen) or (chosen.nodes > 1 and not chosen.slurm):
        raise InputError("--folds starts its own runs. Under another launcher, start each with --folds N --fold K.")
    data = Dataset(chosen)
    with listening(on_event), without_repeats(), configured(bundle, chosen, data) as (root, chosen):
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


def cross_validate(
    bundle: Path | str | None = None,
    settings: Settings | Path | str | None = None,
    *,
    on_event: Listener | None = None,
    **options: Any,
) -> CrossValidation:
    """Train `folds` runs, one after the other. `min_metric` applies to their mean, and `time_limit` to each."""
    chosen = settle(settings, options)
    folds = prepare_folds(bundle, chosen, on_event=on_event)
    return folds if chosen.slurm else resume_folds(folds, on_event=on_event)


def resume_folds(
    folds: CrossValidation, *, force: bool = False, on_event: Listener | None = None, **options: Any
) -> CrossValidation:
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
        request = request_to(folds, settings, given.keys() - placing.keys(), force)
        with requested(folds, folds.runs, request, least, objects):
            if folds.status == "finished":
                say_finished(folds)
            _train(folds, placing, objects, every=bool(given) and bool(placing or outer_launch(settings)))
        ensure_report(folds)
    require_min_metric(folds)
    return folds


def _train(group: CrossValidation, given: Mapping[str, Any], objects: Sequence[Any], every: bool) -> None:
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
