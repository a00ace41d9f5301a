"""The folder of a cross-validation, whose folds together are one model."""

import statistics
from dataclasses import dataclass
from typing import Any, ClassVar

from bundle_trainer.errors import InputError
from bundle_trainer.runs.group import LEAST_ADVANCED_FIRST, RunGroup
from bundle_trainer.runs.postprocessing import Postprocessed
from bundle_trainer.runs.record import FORMAT, Status
from bundle_trainer.runs.run import VALIDATION, Run
from bundle_trainer.settings import flag
from bundle_trainer.settings.groups import FLAGS, RESUMABLE
from bundle_trainer.tasks import table_of_scores
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents
from bundle_trainer.wording import plural

_SHARED = [
    name for name in FLAGS if name not in (*RESUMABLE, "fold", "out", "nodes", "node_rank", "rendezvous", "slurm")
]


@dataclass(frozen=True)
class CrossValidation(RunGroup, Postprocessed):
    """A folder with the runs `fold_0`, `fold_1` and so on."""

    member: ClassVar[str] = "fold"
    file: ClassVar[str] = "folds.json"

    @property
    def runs(self) -> list[Run]:
        return [self.run(number) for number in range(self.run(0).record.settings.folds or 0)]

    def run(self, number: int) -> Run:
        run = super().run(number)
        if (held := run.record.settings.fold) != number:
            raise InputError(f"{run.folder} holds fold {held}, not fold {number}. Restore the right one from a backup.")
        return run

    @property
    def status(self) -> Status:
        states = {run.status for run in self.runs}
        if self.request:
            states.add("interrupted")
        return next(status for status in LEAST_ADVANCED_FIRST if status in states)

    def summary(self) -> dict[str, Any]:
        """Return each fold's best score and, once all have finished, their mean and sample standard deviation."""
        runs, status = self.runs, self.status
        bests = [run.record.best for run in runs]
        values = [best.value for best in bests if best]
        whole = status == "finished" and len(values) == len(runs)
        return {
            "format": FORMAT,
            "status": status,
            "folder": str(self.folder),
            "metric": next((best.metric for best in bests if best), None),
            "mean": statistics.fmean(values) if whole else None,
            "std": statistics.stdev(values) if whole else None,
            "min_metric": self.min_metric,
            "folds": [
                {"fold": fold, "folder": str(run.folder), "status": run.status, "best": best and best.model_dump()}
                for fold, (run, best) in enumerate(zip(runs, bests, strict=True))
            ],
        }

    @property
    def missed_min_metric(self) -> str | None:
        least, summary = self.min_metric, self.summary()
        best, mean = self.runs[0].record.best, summary["mean"]
        if least is None or summary["status"] != "finished":
            return None
        if best is None or mean is None:
            return f"The folds gave no mean score, which misses --min-metric {least:g}."
        if best.model_copy(update={"value": mean}).is_worse_than(least):
            return f"The mean {best.metric}, {mean:.4f}, misses --min-metric {least:g}."
        return None

    @property
    def caveat(self) -> str | None:
        """Say why the runs' weights are not those of a finished cross-validation, if they are not."""
        runs = self.runs
        if behind := [run for run in runs if run.status != "finished"]:
            states = "; ".join(f"{run.folder.name} is {run.progress}" for run in behind)
            return (
                f"The cross-validation has not finished: {states}. All folds still count equally. "
                f"To finish it: {self.command('resume')}"
            )
        if overlap := self.overlap:
            return f"The folds are not parts of one split: {overlap} So their mean is no cross-validated score."
        first = runs[0].record.settings
        for run in runs[1:]:
            own = run.record.settings
            if other := [flag(name) for name in _SHARED if getattr(own, name) != getattr(first, name)]:
                return f"{run.folder.name} was trained with another {', '.join(other)} than fold_0, and counts alike."
        # Under a time limit, each fold's count follows from its pace.
        by_time = all(run.record.settings.time_limit for run in runs)
        if len({run.record.epochs for run in runs}) > 1 and not by_time:
            lengths = ", ".join(str(run.record.epochs) for run in runs)
            longest = max(run.record.epochs or 0 for run in runs)
            return (
                f"The folds were trained to different lengths: {lengths} epochs. All folds still count equally. "
                f"To give each {plural(longest, 'epoch')}: {self.command('resume')} --epochs {longest}"
            )
        return None

    @property
    def overlap(self) -> str | None:
        """Say which folds validate on the same case, if any do. There is then no one out-of-fold score for it."""
        owners: dict[str, Run] = {}
        for run in self.runs:
            for case in (run.read_if_sound("findings.json") or {}).get("val", ()):
                if (owner := owners.setdefault(case["name"], run)) is not run:
                    return f"{owner.folder.name} and {run.folder.name} both validate on {case['name']}."
        return None

    def require_one_split(self) -> None:
        if overlap := self.overlap:
            raise InputError(
                f"The folds are not parts of one split: {overlap} Train the odd fold again with the same --data and "
                "--split-seed as the others, or use the folds one by one."
            )

    def pooled_scores(self) -> dict[str, Any] | None:
        """Return the scores of all cases, each from its own fold's best validation. It takes every fold's."""
        runs = self.runs
        found = [scores for run in runs if (scores := run.scores(VALIDATION))]
        if self.overlap or len(found) < len(runs) or len({(each["task"], *each["classes"]) for each in found}) > 1:
            return None
        groups = {case.name: case.group for run in runs for case in run.split.val}
        rows = [row | {"group": groups.get(row["case"])} for scores in found for row in scores["cases"]]
        return table_of_scores(found[0]).summary_of(rows, intervals=True)

    @property
    def marks(self) -> list[dict[str, int]]:
        return [run.scores_mark for run in self.runs]

    @property
    def scores_mark(self) -> dict[str, Any]:
        """What a file of scores holds to tell which weights it scored, and with which postprocessing."""
        marks = self.marks
        return marks[0] | {
            "folds": marks,
            "postprocessing": (self.kept_components or KeptComponents()).to_json(),
        }

    def scores(self, name: str) -> dict[str, Any] | None:
        """Return a file of scores, unless it is absent or damaged, or the model has changed since."""
        content = self.read_if_sound(name)
        return content if content and all(content.get(key) == mark for key, mark in self.scores_mark.items()) else None
