"""Each command of `bt` as a Python function. Failures raise the errors of `bundle_trainer.errors`."""

from bundle_trainer.api.caching import CacheUse, cache
from bundle_trainer.api.models import compare, evaluate, export, load, predict
from bundle_trainer.data.dataset import DataError
from bundle_trainer.evaluation import Evaluation
from bundle_trainer.inference import Predictions
from bundle_trainer.model.published import get
from bundle_trainer.report.describe import Description, env, inspect
from bundle_trainer.report.listing import report, runs
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.training.checking import check
from bundle_trainer.training.configure import new
from bundle_trainer.training.folds import cross_validate, prepare_folds, resume_folds
from bundle_trainer.training.hooks import hooks
from bundle_trainer.training.prepare import plan, prepare, train
from bundle_trainer.training.resume import resume
from bundle_trainer.training.sweep import prepare_sweep, resume_sweep, sweep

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
    "load",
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
