"""The behaviours that `bt` adds to a bundle's training."""

from collections.abc import Callable, Mapping
from typing import Any

from bundle_trainer.components.averaging import AverageWeights
from bundle_trainer.components.clipping import ClipGradients
from bundle_trainer.runs.record import Record
from bundle_trainer.training.callbacks.best import Baseline, BestWeights, Examples
from bundle_trainer.training.callbacks.checkpoints import Checkpoints, Resume
from bundle_trainer.training.callbacks.first_steps import FirstStepCheck
from bundle_trainer.training.callbacks.freeze import Freeze
from bundle_trainer.training.callbacks.progress import History, Progress, Timing
from bundle_trainer.training.callbacks.stopping import IterationLimit, Patience, Pruning, TimeLimit, may_be_pruned
from bundle_trainer.training.callbacks.tracking import MLflow, TensorBoard
from bundle_trainer.training.worker.loop import TrainingLoop


def built_in_classes(record: Record) -> list[type]:
    """Return the callbacks that a run gets, in the order of their registration."""
    settings = record.settings
    validates = record.ids.evaluator and settings.val_split != 0
    wanted: dict[type, object] = {
        Resume: True,
        BestWeights: True,
        Freeze: settings.freeze,
        FirstStepCheck: record.adaptation and record.adaptation.reshapes,
        Baseline: validates,
        Examples: validates,
        IterationLimit: settings.max_iterations,
        Patience: settings.patience,
        Pruning: may_be_pruned(record),
        TimeLimit: settings.time_limit,
        ClipGradients: settings.clip_grad,
        AverageWeights: settings.ema,
        # A row is written before its checkpoint: a resume can drop a row, but cannot make up a missing one.
        History: True,
        Checkpoints: True,
        Progress: True,
        TensorBoard: True,
        MLflow: settings.tracking,
        Timing: True,
    }
    return [kind for kind, applies in wanted.items() if applies]


def built_in(training: TrainingLoop, parts: Mapping[str, Any], caching_seconds: float) -> list[Any]:
    """Construct the callbacks. `parts` is what a checkpoint holds."""
    settings = training.record.settings
    useful_samples = training.context.config.value("useful_samples")
    arguments: dict[Callable[..., Any], tuple[Any, ...]] = {
        Resume: (parts,),
        Freeze: (training.network, settings.freeze, settings.freeze_epochs),
        Examples: (training,),
        IterationLimit: (settings.max_iterations,),
        Patience: (settings.patience,),
        TimeLimit: (settings.time_limit, settings.epochs is None, training.context.started, useful_samples),
        ClipGradients: (settings.clip_grad,),
        AverageWeights: (settings.ema,),
        Checkpoints: (parts, settings.checkpoint_every),
        Timing: (caching_seconds,),
    }
    return [kind(*arguments.get(kind, ())) for kind in built_in_classes(training.record)]
