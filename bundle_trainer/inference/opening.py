"""Find the models behind a `RUN_OR_BUNDLE` argument."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_trainer.bundle import ensemble
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import chain
from bundle_trainer.data.case import Split
from bundle_trainer.data.categories import ignored_cases
from bundle_trainer.data.groups import assign_groups
from bundle_trainer.data.layouts.medmnist import unpack_again
from bundle_trainer.data.legends import is_reordered
from bundle_trainer.data.names import new_case, paths
from bundle_trainer.data.patient_tables import with_column
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.extras import extra
from bundle_trainer.model import Model
from bundle_trainer.model.making import completed, model_of_bundle, model_of_run, trained_for
from bundle_trainer.model.published import with_local_weights
from bundle_trainer.runs import VALIDATION, Run, weights
from bundle_trainer.runs.folder import Folder, Target, folder_of
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.opening import find_group, open_trained
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents
from bundle_trainer.wording import first_few

_LEARNT_NOTHING = "The model scored 0 in every validation, so expect its results to be empty or wrong."


def open_models(target: Target, settings: Settings, force: bool, as_trained: bool = False) -> list[Model]:
    """Return the model of a run or a bundle, or those of an ensemble's folds, and say what is amiss in them.

    `as_trained` leaves out the postprocessing that was chosen on validation.
    """
    folder = folder_of(target)
    if holds_runs(folder):
        for name in ("weights", "set", "config", "id", "task"):
            if getattr(settings, name):
                raise InputError(f"{flag(name)} is for a bundle. A run has its own weights and config, so drop it.")
        models = trained_models(open_trained(folder), as_trained)
    else:
        settings = with_local_weights(settings)
        models = [model_of_bundle(folder, settings)]
        if settings.weights:  # The bundle's thresholds are those of its own weights.
            weights.refuse_damaged(settings.weights)
            if not force:
                _require_same_order(models[0], settings.weights)
            models = [each.replace(task=each.task.after_validation(None)) for each in models]
        if settings.weights and ((trained := settings.weights.parent.parent) / "run.json").exists():
            emit(
                "warning",
                "These weights are a run's, but the label values and the transforms are the bundle's. "
                f"To use them as they were trained, name {trained} in place of the bundle.",
            )
        if not settings.weights:
            models = _with_further_folds(models[0])
        for note in models[0].inference.notes:
            emit("notice", note)
    migrations = training.migrations if (training := models[0].training) else ()
    for text in dict.fromkeys([*migrations, *models[0].inference.warnings]):
        emit("warning", text)
    require_proved(models, force)
    return models


def _require_same_order(model: Model, weights: Path) -> None:
    for own, named in zip((model.classes, model.channels), trained_for(weights), strict=True):
        if is_reordered(named, own):
            raise InputError(
                f"These weights were trained for {first_few(named)}, but the bundle has {first_few(own)}. "
                f"Name {weights.parent.parent} in place of the bundle."
            )


def trained_models(found: Run | CrossValidation, as_trained: bool = False) -> list[Model]:
    models = [open_run(run, found) for run in found.runs]
    if as_trained:
        return models
    if found.has_outdated_components:
        again = f"{found.command('evaluate')} --choose-postprocessing"
        whose = "weights" if isinstance(found, Run) else "folds"
        changed = f"The {whose} have changed since their postprocessing was chosen, so it is left out."
        emit("warning", f"{changed} Run: {again}")
    components = found.kept_components or KeptComponents()
    return [with_kept_components(model, components) for model in models]


def with_kept_components(model: Model, components: KeptComponents) -> Model:
    if not components:
        return model
    if components.keeps_largest:
        extra("skimage", "the largest connected component of a mask", "Keeping")
    config, id = Config(model.inference.config), model.inference.parts.postprocessing
    steps = components.added_to(chain(config, id), model.classes, model.labels.overlap)
    config[id] = {"_target_": "Compose", "transforms": steps}
    return model.replace(inference=model.inference.model_copy(update={"config": config.content}))


def _with_further_folds(model: Model) -> list[Model]:
    """An export keeps its chosen postprocessing, and that of a cross-validation is an ensemble here too."""
    chosen = stated.get("postprocessing") if isinstance(stated := model.metadata.get("provenance"), dict) else None
    model = with_kept_components(model, KeptComponents.of_export(chosen, model.classes))
    if not (made := ensemble.provenance_of(model.metadata)):
        return [model]
    files = [model.root / file for file in ensemble.weight_files(len(made["folds"]))]
    if ensemble.was_trained_further(model.root):
        emit("notice", f"{files[0]} is no longer the ensemble's first fold, so it predicts alone.")
        return [model]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file}, one of the ensemble's folds, does not exist. Restore it, or give --weights.")
    return [model.replace(weights=file) for file in files]


def proof_faults(models: Sequence[Model]) -> list[str]:
    proofs = [model.proof for model in models if model.proof]
    faults = [f"Before training, on {proof.case}: {fault}" for proof in proofs for fault in proof.faults]
    made = models[0].metadata.get("provenance") if not models[0].run else None  # An export that was forced.
    return [*faults, *map(str, made.get("proof_faults", ()) if isinstance(made, dict) else ())][:3]


def require_proved(models: Sequence[Model], force: bool) -> None:
    """The proof is of `bt`'s own way to predict, which a task that it does not know never takes."""
    faults = proof_faults(models)
    if faults and models[0].task.known and not force:
        raise InputError(
            f"The model does not predict as it was validated, so its results would be wrong. {faults[0]}\n"
            "Correct the bundle and train again, or pass --force."
        )
    for fault in faults:
        emit("warning", fault)


def holds_runs(folder: Path) -> bool:
    places = (folder, folder / "fold_0", folder / "trial_0")
    return any((place / "run.json").exists() for place in places) or find_group(folder) is not None


def caveats(target: Target) -> list[str]:
    """Warn where a target's weights are not those of a finished and successful training, and return the warnings."""
    folder = folder_of(target)
    if not holds_runs(folder):
        return []
    trained = open_trained(folder)
    bests = (run.record.best for run in trained.runs)
    has_failed = any(best and best.value == 0 and not best.lower_is_better for best in bests)
    texts = [*filter(None, [trained.caveat]), *[_LEARNT_NOTHING] * has_failed]
    for text in texts:
        emit("warning", text)
    return texts


def open_run(run: Run, within: Folder | None = None) -> Model:
    """Return a run's model, with the weights that it recorded."""
    # A live run may be replacing the file just now, and has verified it at its start.
    if run.status != "running" and (fault := weights.weights_fault(run)):
        from bundle_trainer.model import run_weights

        if not run_weights.can_restore(run):
            raise run_weights.lost(run, fault)
        with run.lock():
            run_weights.restore(run)
    if not run.model.exists():
        raise InputError(f"{run.folder} has no weights yet. Train it with: {(within or run).command('resume')}")
    run.warn_of_flaws()
    model = model_of_run(run)
    model = model.replace(task=model.task.after_validation(run.scores(VALIDATION)))
    if run.record.stores_model:
        return model
    from bundle_trainer.verification.labels import try_labels

    # Format 1 kept nothing of what the bundle makes of the labels.
    trial = try_labels(model, run.split, run.record.settings, training=False)
    return completed(model, labels=trial.table) if trial else model


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another --out.") from None


def own_cases(target: Target, models: Sequence[Model], settings: Settings) -> list[tuple[list[Model], Split]]:
    """Return each of a target's models with the cases that it has validated on."""
    if folds := CrossValidation.find(folder_of(target)):
        folds.require_one_split()
    if models[0].run:
        Run(models[0].run).warn_of_newer_lists()
    return [([model], _validation_cases(model, settings)) for model in models]


def _validation_cases(model: Model, settings: Settings) -> Split:
    if not model.run:
        raise InputError("A bundle has no cases of its own to score. Name them with --data PATH.")
    run = Run(model.run)
    fields, split = run.read("split.json"), run.split
    unpack_again((*run.record.settings.data, *run.record.settings.val_data), paths(fields))
    if not fields["val"]:
        raise InputError("The run has no validation cases. Name cases to score with --data PATH.")
    cases = split.val or tuple(map(new_case, fields["val"]))
    if settings.group_by not in (None, run.record.settings.group_by):
        sources = (*run.record.settings.data, *run.record.settings.val_data)
        cases = tuple(assign_groups(with_column(cases, sources, settings.group_by), settings.group_by)[0])
    is_new = settings.ignore_label != run.record.settings.ignore_label
    ignored = ignored_cases(list(cases), settings.ignore_label if is_new else None)
    return replace(split, train=(), val=tuple(case for case in cases if case.name not in ignored))


def refuse_for_unknown_task(models: Sequence[Model], asked: Mapping[str, object]) -> None:
    """Refuse the options that only `bt`'s own way can serve."""
    if len(models) > 1:
        raise InputError("`bt` does not know this task, so it cannot average the folds' outputs. Name one fold.")
    if given := [flag(name) for name, value in asked.items() if value]:
        raise InputError(f"`bt` does not know this task, so only the bundle's own config runs. Drop {given[0]}.")
