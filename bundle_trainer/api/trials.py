"""Plan the trials of a sweep, all on one split."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from bundle_trainer.api.configuring import configured
from bundle_trainer.api.searching import next_values
from bundle_trainer.api.training import plan_from, tried, with_batch_size
from bundle_trainer.bundle.config import Config
from bundle_trainer.data import fingerprints
from bundle_trainer.data.case import Split
from bundle_trainer.data.wording import first_few, plural
from bundle_trainer.errors import InputError
from bundle_trainer.plan import Plan
from bundle_trainer.plan.draft import RUN_FOLDER
from bundle_trainer.plan.folder import write_plan
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.sweep import Sweep, Trial
from bundle_trainer.settings import Settings
from bundle_trainer.settings.varying import Values, spelled, varied_settings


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


def plan_trial(bundle: Path | str, is_own: bool, base: Settings, values: Values, folder: Path) -> Plan:
    """A bundle that `is_own` was planned for the sweep, and each trial will keep it."""
    with naming(values):
        settings = on_one_device(varied_settings(base, values)).replace(out=folder, min_metric=None)
        with configured(bundle, settings.replace(gpu_memory=None) if is_own else settings) as (root, chosen):
            planned = plan_from(root, with_batch_size(root, chosen, []), [], is_own)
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
    try:
        with chdir(record.directory):
            planned = plan_trial(record.bundle, record.has_own_bundle, base, trial.values, sweep.place(trial.number))
    except InputError as error:
        emit("warning", f"{trial.name} cannot be planned. {error}")
        sweep.note_error(trial.number, str(error))
        return None
    require_comparable(first.split, first.read("config.json"), planned, trial.values)
    return write_plan(planned)
