"""Each command of `bt` as a Python function. Failures raise the errors of `bundle_trainer.errors`."""

from bundle_trainer.api.caching import CacheUse, cache
from bundle_trainer.api.checking import DataError, check
from bundle_trainer.api.comparing import compare
from bundle_trainer.api.configuring import new
from bundle_trainer.api.describe import Description, env, inspect
from bundle_trainer.api.evaluating import Evaluation, evaluate
from bundle_trainer.api.exporting import export
from bundle_trainer.api.folds import cross_validate, prepare_folds, resume_folds
from bundle_trainer.api.predicting import Predictions, predict
from bundle_trainer.api.previews import hooks
from bundle_trainer.api.published import get
from bundle_trainer.api.reporting import report, runs
from bundle_trainer.api.resuming import resume
from bundle_trainer.api.sweeping import prepare_sweep, resume_sweep, sweep
from bundle_trainer.api.training import plan, prepare, train
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import Sweep

__all__ = [
    "CacheUse",
    "CrossValidation",
    "DataError",
    "Description",
    "Evaluation",
    "Predictions",
    "Sweep",
    "cache",
    "check",
    "compare",
    "cross_validate",
    "env",
    "evaluate",
    "export",
    "get",
    "hooks",
    "inspect",
    "new",
    "plan",
    "predict",
    "prepare",
    "prepare_folds",
    "prepare_sweep",
    "report",
    "resume",
    "resume_folds",
    "resume_sweep",
    "runs",
    "sweep",
    "train",
]
