"""Plan the trials of a sweep, all on one split. In a search, Optuna chooses their values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from bundle_trainer.bundle.config import Config
from bundle_trainer.data import fingerprints
from bundle_trainer.data.case import Split
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.extras import extra
from bundle_trainer.rewriting.draft import RUN_FOLDER
from bundle_trainer.runs import Run
from bundle_trainer.runs.sweep import Sweep, Trial
from bundle_trainer.settings import Settings
from bundle_trainer.settings.groups import FLAGS
from bundle_trainer.settings.varying import MOST_TRIALS, Choices, Range, Values, spelled, typed, varied_settings
from bundle_trainer.training.configure import configured
from bundle_trainer.training.plan import Plan
from bundle_trainer.training.prepare import plan_from, tried, with_batch_size
from bundle_trainer.training.run_folder import write_plan
from bundle_trainer.wording import first_few, plural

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


def on_one_device(settings: Settings) -> Settings:
    """Return the settings with which a trial is planned. It gets its own device when it starts."""
    gpus = settings.gpus[:1] if isinstance(settings.gpus, tuple) else (0,)
    if settings.device in ("cpu", "mps") or settings.procs:
        return settings.replace(device="mps" if settings.device == "mps" else "cpu", procs=None)
    if settings.gpus or settings.device == "cuda":
        return settings.replace(gpus=gpus)
    import torch

    return settings.replace(gpus=gpus) if torch.cuda.device_count() else settings


@contextmanager
def naming(values: Values) -> Iterator[None]:
    """Say with which values a refusal came."""
    try:
        yield
    except InputError as error:
        error.args = (f"With {spelled(values)}: {error}",)
        raise


def plan_trial(bundle: Path | str, is_own: bool, base: Settings, data: Dataset, values: Values, folder: Path) -> Plan:
    """A bundle that `is_own` was planned for the sweep, and each trial will keep it."""
    with naming(values):
        settings = on_one_device(varied_settings(base, values)).replace(out=folder, min_metric=None)
        with configured(bundle, settings.replace(gpu_memory=None) if is_own else settings, data) as (root, chosen):
            planned = plan_from(root, with_batch_size(root, chosen, data, []), data, [], is_own)
        if not (planned.record.ids.evaluator and planned.split.val):
            raise InputError("A sweep needs validation cases, and a bundle with an evaluator to score them.")
        return tried(planned)


def require_comparable(first: Split, first_config: dict[str, Any], planned: Plan, values: Values) -> None:
    """Refuse a trial that would be scored on other cases than the first, or by another measure."""
    metric = f"{planned.record.ids.evaluator}#key_val_metric"
    if _definition(Config(first_config), metric) != _definition(Config(planned.config), metric):
        raise InputError(
            f"With {spelled(values)}, the bundle's key metric is another than in the first trial, so their scores "
            "would not be comparable. Vary something that the metric does not use."
        )
    ours, theirs = ({case.name: case.fields.get("label") for case in each.val} for each in (first, planned.split))
    if apart := sorted(name for name in ours | theirs if name not in ours or theirs.get(name, ()) != ours[name]):
        raise InputError(
            f"With {spelled(values)}, the validation cases differ from the first trial's, in {first_few(apart)}. "
            "A sweep compares its trials on one split. Keep the data as it was, or name those cases with --val-data."
        )


def _definition(config: Config, id: str) -> dict[str, Any]:
    """Return all that an id is built from, but for where the run lies and trains."""
    parts = config.reachable(id, stop=(RUN_FOLDER, "bundle_root", "device"))
    return {part: config[part] for part in parts if not isinstance(config[part], dict | list)}


def waiting_trials(sweep: Sweep) -> Iterator[tuple[Trial, Run]]:
    """Yield each trial that has yet to finish. A search's next one is chosen and planned only when it is asked for."""
    for number in range(sweep.count):
        if not (trial := sweep.trial(number) or _choose_next(sweep)):
            return
        if trial.status not in ("finished", "pruned") and (run := trial.run or _write_late(sweep, trial)):
            yield trial, run


def _choose_next(sweep: Sweep) -> Trial | None:
    trials = sweep.trials
    if values := next_values(sweep.varied, trials, sweep.settings.seed or 0):
        sweep.add_trial(values)
    else:
        emit("notice", f"The search finds no new values, so it ends after {plural(len(trials), 'trial')}.")
        sweep.update(count=len(trials))
    return sweep.trial(len(trials))


def _write_late(sweep: Sweep, trial: Trial) -> Run | None:
    """Plan a trial from the bundle and the files of the first. If its values are refused, only that trial fails."""
    first = sweep.run(0)
    record, base = first.record, sweep.settings
    if changed := fingerprints.changes(first.sources):
        raise InputError(
            f"Files have changed since the sweep began: {first_few(changed)}. "
            "Put them back, or pass --force to score all trials on them as they are."
        )
    data, folder = (
        Dataset(base, needs_score=True),
        sweep.place(trial.number),
    )  # Hours may have passed since the last trial was planned.
    try:
        with chdir(record.directory):
            planned = plan_trial(record.bundle, record.has_own_bundle, base, data, trial.values, folder)
    except InputError as error:
        emit("warning", f"{trial.name} cannot be planned. {error}")
        sweep.note_error(trial.number, str(error))
        return None
    require_comparable(first.split, first.read("config.json"), planned, trial.values)
    return write_plan(planned)
