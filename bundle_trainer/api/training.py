"""The commands that plan, train and resume a run, a cross-validation or a sweep."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.components.user_callbacks import set_objects_apart
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.events import Listener, listening
from bundle_trainer.runs import Run
from bundle_trainer.runs.folder import Target, folder_of
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.opening import open_runs
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.settings import Settings, flag
from bundle_trainer.settings.callback_specs import is_stand_in
from bundle_trainer.settings.combined import Given, settle
from bundle_trainer.settings.commands import SETTINGS_OF
from bundle_trainer.settings.varying import Vary, read_vary

if TYPE_CHECKING:
    from bundle_trainer.training.plan import Plan


def plan(
    bundle: Path | str | None = None, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> "Plan":
    """Check and plan a run, as `--dry-run` does. Writes no run folder, and runs none of the bundle's code.

    The user's own callback files are imported, so that a mistake in them shows now.
    """
    from bundle_trainer.training.prepare import plan_run

    options, objects = set_objects_apart(options)
    with listening(on_event):
        return plan_run(bundle, settle("train", settings, options), objects)


def hooks(plan: "Plan") -> dict[str, list[str]]:
    """Return the names of a plan's callbacks under each hook, in the order in which they will run."""
    from bundle_trainer.training.hooks import hooks_of

    return hooks_of(plan)


def prepare(
    bundle: Path | str | None = None, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> Run:
    """Write the run folder and stop, as `--plan-only` and `--slurm` do. `resume` starts it."""
    from bundle_trainer.training.prepare import prepare_run

    options, objects = set_objects_apart(options)
    with listening(on_event):
        return prepare_run(bundle, _one_run(settings, options), objects)


def train(
    bundle: Path | str | None = None, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> Run:
    """Train a bundle and return the finished run. Without a bundle, one is planned from the cases.

    In place of a bundle, an earlier run gives its bundle, classes, weights and validation cases.
    `options` are those of `bt train`, as in `train("spleen", data="dataset.json", epochs=50, gpus=[0, 1])`.
    `settings` may be a `Settings` or a YAML file. `on_event` receives the progress.
    """
    from bundle_trainer.training.prepare import train_run

    options, objects = set_objects_apart(options)
    with listening(on_event):
        return train_run(bundle, _one_run(settings, options), objects)


def _one_run(given: Given, options: dict[str, Any]) -> Settings:
    settings = settle("train", given, options)
    if settings.folds and settings.fold is None:
        raise InputError(
            f"folds={settings.folds} is several runs. Call api.cross_validate or api.prepare_folds, or add fold=K."
        )
    return settings


def prepare_folds(
    bundle: Path | str | None = None, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> CrossValidation:
    """Check and plan every fold before any trains, and write their run folders.

    All folds share one bundle. If that has to be planned or adapted, it is from the training cases of fold 0.
    """
    from bundle_trainer.training.folds import write_folds

    with listening(on_event):
        return write_folds(bundle, settle("train", settings, options))


def cross_validate(
    bundle: Path | str | None = None, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> CrossValidation:
    """Train `folds` runs, one after the other. `min_metric` applies to their mean, and `time_limit` to each."""
    from bundle_trainer.training.folds import train_folds, write_folds

    with listening(on_event):
        folds = write_folds(bundle, chosen := settle("train", settings, options))
        return folds if chosen.slurm else train_folds(folds, {}, force=False)


def prepare_sweep(
    bundle: Path | str | None = None,
    settings: Given = None,
    *,
    vary: Vary,
    trials: int | None = None,
    on_event: Listener | None = None,
    **options: Any,
) -> Sweep:
    """Check and plan every trial of a grid before any trains, and write their folders. A search plans its first.

    All trials share one bundle. If that has to be planned, it is with the options of the first trial.
    """
    from bundle_trainer.training.sweep import write_sweep

    with listening(on_event):
        return write_sweep(bundle, settle("sweep", settings, options), read_vary(vary), trials)


def sweep(
    bundle: Path | str | None = None,
    settings: Given = None,
    *,
    vary: Vary,
    trials: int | None = None,
    on_event: Listener | None = None,
    **options: Any,
) -> Sweep:
    """Train a run for each combination of `vary`, as in `{"lr": [1e-3, 3e-3], "seed": [0, 1]}`.

    With `trials`, Optuna chooses that many, and a value may be a range such as `"1e-4..1e-2"`. Each trial takes one of
    the devices. A failed trial does not raise, unless all have failed. `min_metric` applies to the best.
    """
    from bundle_trainer.training.sweep import train_sweep, write_sweep

    with listening(on_event):
        planned = write_sweep(bundle, chosen := settle("sweep", settings, options), read_vary(vary), trials)
        return planned if chosen.slurm else train_sweep(planned, {}, force=False)


def resume(
    run: Target, *, force: bool = False, on_event: Listener | None = None, **options: Any
) -> Run | CrossValidation | Sweep:
    """Continue a run, a cross-validation or a sweep from its saved plan and split, and return it finished.

    `options` are those of `bt resume`, and apply to every fold or trial. `force` accepts data or a bundle that has
    changed, the loss of the best weights, and settings that this version does not know.
    `callback` takes the objects that the run was started with, if any.
    """
    from bundle_trainer.training.folds import train_folds
    from bundle_trainer.training.resume import resume_run

    held, objects = set_objects_apart({"callback": options.pop("callback", None) or ()})
    given, found = _changes(options), open_runs(folder_of(run))
    if any(each not in filter(is_stand_in, found.runs[0].record.settings.callback) for each in held["callback"]):
        raise InputError("A resume cannot change the callbacks. Give only the objects that the run began with.")
    with listening(on_event):
        if isinstance(found, Sweep):
            return resume_sweep(found, force=force, **given)
        if isinstance(found, CrossValidation):
            return train_folds(found, given, force)
        return resume_run(found, given, force, objects)


def resume_sweep(sweep: Target, *, force: bool = False, on_event: Listener | None = None, **options: Any) -> Sweep:
    """Train the trials that have not finished, also those that have failed.

    `options` are those of `resume`. The devices are shared out, and the others apply to every trial that is not pruned.
    """
    from bundle_trainer.training.sweep import train_sweep

    given, found = _changes(options), open_runs(folder_of(sweep))
    if not isinstance(found, Sweep):
        raise InputError(f"{found.folder} is no sweep. Continue it with api.resume.")
    with listening(on_event):
        return train_sweep(found, given, force)


def _changes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a resume was given. They are validated together with those of each run."""
    given, own = {name: value for name, value in options.items() if value is not None}, SETTINGS_OF["resume"]
    for name in given.keys() - own:
        raise InputError(f"A resume cannot change {flag(name)}. {suggest(name, own)}")
    if given.get("batch_size") == "auto":
        raise InputError("--batch-size auto is for a new run. To change this one's, give a number.")
    return given
