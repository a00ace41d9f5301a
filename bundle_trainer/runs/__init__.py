"""Run folders: what they hold, and the news of a run."""

from bundle_trainer.runs.run import BEFORE, EVALUATIONS, VALIDATION, Run

__all__ = ["BEFORE", "EVALUATIONS", "VALIDATION", "Run"]
