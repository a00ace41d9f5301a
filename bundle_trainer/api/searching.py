"""Let Optuna choose the values of a search's next trial."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.data.formats.extras import extra
from bundle_trainer.runs.sweep import Trial
from bundle_trainer.settings.groups import FLAGS
from bundle_trainer.settings.varying import MOST_TRIALS, Choices, Range, Values, typed

# Trials that are drawn at random, before the scores begin to steer.
_RANDOM_FIRST = 5
# How often to ask for values that no earlier trial has had.
_MOST_DRAWS = 30


def next_values(varied: Mapping[str, Choices], earlier: Sequence[Trial], seed: int) -> Values | None:
    """Return None if nothing new turns up. The study is made anew from the runs, so it needs no storage of its own."""
    optuna = extra("optuna", "with --trials", "Searching")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {name: _distribution(optuna.distributions, choices) for name, choices in varied.items()}
    lower_is_better = any(trial.best and trial.best.lower_is_better for trial in earlier)
    seed = (MOST_TRIALS * seed + len(earlier)) % 2**32
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_FIRST, seed=seed)
    study = optuna.create_study(direction="minimize" if lower_is_better else "maximize", sampler=sampler)
    states = optuna.trial.TrialState
    for trial in earlier:
        told = {"params": {name: _parameter(name, text, varied[name]) for name, text in trial.values.items()}}
        told["distributions"] = space
        if trial.status == "finished" and trial.best:
            study.add_trial(optuna.trial.create_trial(value=trial.best.value, **told))
        elif trial.status in ("pruned", "failed"):  # Optuna steers away from the pruned, and would forget the failed.
            study.add_trial(optuna.trial.create_trial(state=states.PRUNED, **told))
    for draw in range(_MOST_DRAWS):
        if draw == 1:  # The best guess has been tried already.
            study.sampler = optuna.samplers.RandomSampler(seed=seed)
        drawn = study.ask(space).params
        values = {name: _text(name, drawn[name], choices) for name, choices in varied.items()}
        if all(values != trial.values for trial in earlier):
            return values
    return None


def _distribution(distributions: Any, choices: Choices) -> Any:
    if not isinstance(choices, Range):
        return distributions.CategoricalDistribution(choices)
    kind = distributions.IntDistribution if choices.is_whole else distributions.FloatDistribution
    return kind(choices.low, choices.high, log=choices.is_logarithmic)


def _text(name: str, drawn: Any, choices: Choices) -> str:
    """Three digits are as many as a search can tell apart, and can be typed again."""
    if not isinstance(choices, Range):
        return str(drawn)
    rounded = drawn if choices.is_whole else float(f"{drawn:.3g}")
    return typed(name, rounded if choices.low <= rounded <= choices.high else drawn)


def _parameter(name: str, text: str, choices: Choices) -> Any:
    if not isinstance(choices, Range):
        return text
    number = text.removesuffix(FLAGS[name].unit if name in FLAGS else "")
    return int(number) if choices.is_whole else float(number)
