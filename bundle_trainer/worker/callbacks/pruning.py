"""End a search's trial early when it lags behind those that have finished."""

import statistics

from bundle_trainer.errors import InputError
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Best, Record
from bundle_trainer.runs.sweep import PRUNING, Sweep
from bundle_trainer.worker.loop.training import Training

# A slow starter gets this share of its epochs, and a median needs this many finished trials.
_GRACE, _LEAST_FINISHED = 0.25, 3


def may_be_pruned(record: Record) -> bool:
    """A trial that somebody has extended is wanted, whatever its score."""
    sweep = Sweep.find(record.folder.parent)
    is_trial = sweep and record.folder.name.startswith(f"{Sweep.member}_") and sweep.is_search
    return bool(is_trial) and not record.extension_count


class Pruning:
    """Holds the best score so far against the median of the others', at the same share of each one's epochs.

    It reads the others' folders, so it works alike beside a `bt sweep` and in a job array.
    """

    rank = 0

    def on_validation_end(self, training: Training) -> None:
        best, state = training.best, training.trainer.state
        share = state.epoch / state.max_epochs
        if best is None or not _GRACE <= share < 1:
            return
        try:
            finished = [each.run for each in Sweep(training.run.folder.parent).trials if each.status == "finished"]
        except InputError:  # Another trial's damaged file is no reason to lose this one.
            return
        scores = [score for run in finished if run and (score := _best_by(run, share, best)) is not None]
        if len(scores) >= _LEAST_FINISHED and best.is_worse_than(statistics.median(scores)):
            training.stop(PRUNING)


def _best_by(run: Run, share: float, like: Best) -> float | None:
    last = share * (run.record.epochs or 0) + 1e-9
    scores = [row[like.metric] for row in run.metrics if row["epoch"] <= last and row.get(like.metric) is not None]
    return (min if like.lower_is_better else max)(scores, default=None)
