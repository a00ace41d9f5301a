"""Score the starting weights, and say at the end if training made them worse."""

from bundle_trainer.runs.events import emit
from bundle_trainer.worker.loop.training import Training


class Baseline:
    def on_train_begin(self, training: Training) -> None:
        evaluator, metric = training.evaluator, training.metric
        # Only rank 0 has written down what was loaded.
        fresh = training.ranks.of_first(training.run.record.weights.loaded and not training.run.checkpoints)
        if not (evaluator and metric and fresh):
            return
        emit("notice", "Scoring the starting weights.")
        value = training.score_aside()
        if isinstance(value, int | float):
            emit("notice", f"Before training: {metric} {value:.4f}")
            if training.ranks.first:
                training.run.update(before=value)
        training.fire("on_baseline_end")

    def on_train_end(self, training: Training) -> None:
        best, before = training.best, training.run.record.before
        if best and before is not None and best.is_worse_than(before):
            emit(
                "warning",
                f"Training made the model worse: {best.metric} was {before:.4f} at the start, and at best "
                f"{best.value:.4f} since. Keep the starting weights, or try a lower --lr or --freeze.",
            )
