"""Each command of `bt` as a Python function. Failures raise the errors of `bundle_trainer.errors`.

A function reads its arguments, and only then imports its work, so that none waits for what another needs.
"""

from bundle_trainer.api.bundles import check, get, inspect, new
from bundle_trainer.api.housekeeping import cache, env, report, runs
from bundle_trainer.api.models import compare, evaluate, export, load, predict
from bundle_trainer.api.training import (
    cross_validate,
    hooks,
    plan,
    prepare,
    prepare_folds,
    prepare_sweep,
    resume,
    resume_sweep,
    sweep,
    train,
)

__all__ = [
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
    "resume_sweep",
    "runs",
    "sweep",
    "train",
]
