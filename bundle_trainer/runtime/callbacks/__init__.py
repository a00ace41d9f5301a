"""The behaviours that `bt` adds to a bundle's training, one in each file."""

from collections.abc import Mapping
from typing import Any

from bundle_trainer.runtime.callbacks.baseline import Baseline
from bundle_trainer.runtime.callbacks.best import BestWeights
from bundle_trainer.runtime.callbacks.checkpoints import Checkpoints, Resume
from bundle_trainer.runtime.callbacks.examples import Examples
from bundle_trainer.runtime.callbacks.freeze import Freeze
from bundle_trainer.runtime.callbacks.history import History
from bundle_trainer.runtime.callbacks.limits import IterationLimit, Patience, TimeLimit
from bundle_trainer.runtime.callbacks.progress import Progress
from bundle_trainer.runtime.callbacks.tracking import MLflow, TensorBoard
from bundle_trainer.runtime.callbacks.trial import Trial
from bundle_trainer.runtime.training import Training


def built_in(training: Training, parts: Mapping[str, Any]) -> list[Any]:
    """Return the callbacks in the order in which they must run. `parts` is what a checkpoint holds."""
    settings = training.record.settings
    callbacks: list[Any] = [Resume(parts), BestWeights()]
    if settings.freeze:
        callbacks.append(Freeze(training.network, settings.freeze, settings.freeze_epochs))
    if training.record.adaptation and training.record.adaptation.reshapes:
        callbacks.append(Trial())
    if training.evaluator:
        callbacks += [Baseline(), Examples(training)]
    if settings.max_iterations:
        callbacks.append(IterationLimit(settings.max_iterations))
    if settings.patience:
        callbacks.append(Patience(settings.patience))
    if settings.time_limit:
        callbacks.append(TimeLimit(settings.time_limit, fit=settings.epochs is None))
    if training.ranks.first:
        # A row is written before its checkpoint: a resume can drop a row, but cannot make up a missing one.
        callbacks += [History(), Checkpoints(parts, settings.checkpoint_every), Progress(), TensorBoard()]
        if settings.tracking:
            callbacks.append(MLflow())
    return callbacks
