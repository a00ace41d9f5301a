"""The folder of a sweep: what each trial varies, how far it has come, and which is best."""

import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from bundle_trainer.runs.group import LEAST_ADVANCED_FIRST, RunGroup
from bundle_trainer.runs.record import FORMAT, Best, Status
from bundle_trainer.runs.run import Run
from bundle_trainer.settings import Settings, flag
from bundle_trainer.settings.varying import SEED, Choices, Values, read_vary, spelled
from bundle_trainer.wording import first_few, plural

# The `stopped_by` of a trial that a search has ended early.
PRUNING = "pruning"
# What a resume of one trial can change, and what then makes its score unlike the others'.
_LENGTHS = ("epochs", "max_iterations", "time_limit", "patience", "batch_size")


@dataclass(frozen=True)
class Trial:
    """A trial whose values could not even be planned has no `run`."""

    number: int
    values: Values
    status: Status | Literal["pruned"]
    run: Run | None = None
    best: Best | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{Sweep.member}_{self.number}"

    def __str__(self) -> str:
        return f"{self.name} ({spelled(self.values)})"


@dataclass(frozen=True)
class Candidate:
    """The finished trials that differ only in their seed, the best one first."""

    values: Values
    trials: list[Trial]
    scores: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def to_json(self) -> dict[str, Any]:
        numbers = [each.number for each in self.trials]
        return {"values": self.values, "trials": numbers, "mean": self.mean, "std": self.std}


@dataclass(frozen=True)
class Sweep(RunGroup):
    """A folder with the runs `trial_0`, `trial_1` and so on.

    Its file has what is to `vary`, the `count` of trials, the values `chosen` for each so far, the `settings` that a
    new trial starts from, and the `errors` that a trial could not record itself.
    """

    member: ClassVar[str] = "trial"
    file: ClassVar[str] = "sweep.json"

    @property
    def count(self) -> int:
        return int(self.read(self.file)["count"])

    @property
    def is_search(self) -> bool:
        return bool(self.read(self.file)["search"])

    @property
    def settings(self) -> Settings:
        """What a new trial starts from, and the devices of the whole sweep."""
        return Settings().replace(**self.read(self.file)["settings"])

    @property
    def varied(self) -> dict[str, Choices]:
        return read_vary(self.read(self.file)["vary"])

    @property
    def trials(self) -> list[Trial]:
        """The trials so far. A search chooses each one's values only when its turn has come."""
        stored = self.read(self.file)
        return [self._trial(number, stored) for number in range(len(stored["chosen"]))]

    def trial(self, number: int) -> Trial | None:
        stored = self.read(self.file)
        return self._trial(number, stored) if number < len(stored["chosen"]) else None

    def _trial(self, number: int, stored: dict[str, Any]) -> Trial:
        values, error = stored["chosen"][number], stored["errors"].get(str(number))
        if not self.place(number).exists():
            return Trial(number, values, "failed" if error else "planned", error=error)
        run = self.run(number)
        record, status = run.record, run.status
        if status == "finished":
            return Trial(number, values, "pruned" if record.stopped_by == PRUNING else status, run, record.best)
        if status == "failed" or (error and status != "running"):
            return Trial(number, values, "failed", run, record.best, error or record.error)
        return Trial(number, values, status, run, record.best)

    @property
    def runs(self) -> list[Run]:
        return [trial.run for trial in self.trials if trial.run]

    def add_trial(self, values: Values) -> None:
        self.update(chosen=[*self.read(self.file)["chosen"], values])

    def note_error(self, number: int, error: str | None) -> None:
        errors = self.read(self.file)["errors"] | {str(number): error}
        self.update(errors={key: text for key, text in errors.items() if text})

    @property
    def status(self) -> Status:
        """A sweep has failed only if every trial has."""
        trials = self.trials
        states = {"finished" if each.status == "pruned" else each.status for each in trials if each.status != "failed"}
        if len(trials) < self.count:
            states.add("planned")
        if self.request or ("planned" in states and any(each.status != "planned" for each in trials)):
            states.add("interrupted")
        return next((status for status in LEAST_ADVANCED_FIRST if status in states), "failed")

    @property
    def ranking(self) -> list[Candidate]:
        """The values of the finished trials, best first. There is none if they were scored by different metrics."""
        scored = [(trial, trial.best) for trial in self.trials if trial.status == "finished" and trial.best]
        if len({(best.metric, best.lower_is_better) for _, best in scored}) != 1:
            return []
        sign = 1 if scored[0][1].lower_is_better else -1
        candidates: dict[str, Candidate] = {}
        for trial, best in sorted(scored, key=lambda pair: sign * pair[1].value):
            values = {name: value for name, value in trial.values.items() if name != SEED}
            candidate = candidates.setdefault(json.dumps(values), Candidate(values, [], []))
            candidate.trials.append(trial)
            candidate.scores.append(best.value)
        return sorted(candidates.values(), key=lambda candidate: sign * candidate.mean)

    def summary(self) -> dict[str, Any]:
        """`best` is the best trial among those whose values have the best mean over their seeds."""
        trials, ranking = self.trials, self.ranking
        rows = [
            {
                "trial": trial.number,
                "folder": str(self.place(trial.number)),
                "values": trial.values,
                "status": trial.status,
                "best": trial.best and trial.best.model_dump(),
                "error": trial.error,
            }
            for trial in trials
        ]
        return {
            "format": FORMAT,
            "status": self.status,
            "folder": str(self.folder),
            "metric": next((trial.best.metric for trial in trials if trial.best), None),
            "min_metric": self.min_metric,
            "best": rows[ranking[0].trials[0].number] if ranking else None,
            "ranking": [candidate.to_json() for candidate in ranking],
            "trials": rows,
            "notes": self._notes(trials, ranking),
        }

    def _notes(self, trials: list[Trial], ranking: list[Candidate]) -> list[str]:
        notes = []
        if failed := [trial.name for trial in trials if trial.status == "failed"]:
            notes.append(f"{plural(len(failed), 'trial')} of {self.count} failed: {first_few(failed)}.")
        finished = [trial for trial in trials if trial.status == "finished"]
        if ranking:
            notes.append(
                "A score that was chosen as the best is optimistic, because the same validation cases chose it. "
                "Report a score on cases that the sweep has not seen."
            )
        elif finished:
            notes.append("No trial is named the best, because they have no validation score in common.")
        if len({len(candidate.trials) for candidate in ranking}) > 1:
            notes.append("The means are over different numbers of seeds.")
        return [*notes, *_unlike(finished)]

    @property
    def missed_min_metric(self) -> str | None:
        least = self.min_metric
        if least is None or self.status != "finished":
            return None
        if not (ranking := self.ranking):
            return f"The trials gave no best score, which misses --min-metric {least:g}."
        best, mean = ranking[0].trials[0].best, ranking[0].mean
        assert best
        if best.model_copy(update={"value": mean}).is_worse_than(least):
            return f"The best {best.metric}, {mean:.4f}, misses --min-metric {least:g}."
        return None


def _unlike(finished: list[Trial]) -> Iterator[str]:
    """Name a trial that differs from the first in more than the sweep varies, and two that do not differ at all."""
    runs = [(trial, trial.run, trial.run.record) for trial in finished if trial.run]
    for (first, first_run, usual), (trial, run, own) in itertools.product(runs[:1], runs[1:]):
        names = (name for name in _LENGTHS if name not in trial.values)
        if other := [flag(name) for name in names if getattr(own.settings, name) != getattr(usual.settings, name)]:
            yield f"{trial.name} was trained with another {', '.join(other)} than {first.name}, and is ranked alike."
        if (own.forced or usual.forced) and run.validation_files != first_run.validation_files:
            yield f"{trial.name} and {first.name} were scored on different versions of the validation files."
    steps = sorted({own.observed.steps for _, _, own in runs if own.settings.time_limit and own.observed})
    if len(steps) > 1:
        yield f"In their time, the trials took {steps[0]:,} to {steps[-1]:,} steps, which also bears on their scores."
    seen: dict[str, Trial] = {}
    for trial, run, _ in runs:
        curve = [{name: value for name, value in row.items() if name != "seconds"} for row in run.metrics]
        if curve and (twin := seen.setdefault(json.dumps(curve), trial)) is not trial:
            yield f"{twin} and {trial} have the same losses and scores in every epoch."
            return
