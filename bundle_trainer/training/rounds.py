"""Go on from an earlier run in a new one, with more masks: `bt train RUN`."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bundle_trainer.bundle.inference import WEIGHTS
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.names import main_path, paths
from bundle_trainer.data.seen_scans import SeenScans
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit, listening
from bundle_trainer.model.making import model_of_run
from bundle_trainer.runs import Run
from bundle_trainer.runs.opening import find_group
from bundle_trainer.settings import Settings, flag
from bundle_trainer.settings.groups import GROUP_OF, BundleSettings, CaseSettings, StepSettings
from bundle_trainer.wording import plural

# The network's inputs and outputs, which the weights have learnt.
_FIXED = ("channels", "regions", "task", "config")
_OF_ONE_RUN = ("val_data", "val_split", "fold", "folds", "limit", "check", "adapt", "gpu_memory", "callback", "epochs")
_TAKEN_OVER = [
    name
    for name, group in GROUP_OF.items()
    if (group in (CaseSettings, BundleSettings, StepSettings) and name not in _OF_ONE_RUN) or name in _FIXED
]


@dataclass(frozen=True)
class Origin:
    """What a run starts from. `bundle` is None where one is to be planned, and one that `is_own` stays with the run.

    The inputs and outputs of an `earlier` run stay as it has adapted them.
    """

    bundle: Path | str | None
    settings: Settings
    data: Dataset
    is_own: bool
    earlier: Run | None = None


def origin_of(given: Path | str | None, settings: Settings) -> Origin:
    """`given` is a bundle, a run or nothing."""
    if given is None or not (Path(given, "run.json").exists() or find_group(Path(given))):
        return Origin(given, settings, Dataset(settings, seen=_seen_by_start(given, settings)), is_own=given is None)
    if group := find_group(Path(given)):
        raise InputError(f"{given} holds several runs. Go on from one of them, such as {group.place(0)}.")
    run = Run(Path(given).resolve())
    if not run.model.exists():
        raise InputError(f"{given} has no weights yet. Finish it first: {run.command('resume')}")
    run.record.require_bundle()
    keeps_classes, settings = settings.classes is None, _taken_over(run, settings)
    earlier = run.split
    if (
        not keeps_classes and (labels := model_of_run(run).labels).are_masks
    ):  # Its names keep their values in the files.
        earlier = replace(earlier, classes={labels.restored.get(at, at): name for at, name in labels.by_value.items()})
    data = Dataset(settings, earlier=earlier if earlier.train else None, seen=SeenScans.of(earlier))
    return Origin(run.record.bundle, settings, data, run.record.has_own_bundle, run if keeps_classes else None)


def _seen_by_start(bundle: Path | str | None, settings: Settings) -> SeenScans:
    """An export's cases keep their sides as a run's do, unless an option divides them."""
    is_divided = settings.val_data or any(
        each is not None for each in (settings.val_split, settings.fold, settings.folds)
    )
    if bundle is None or is_divided or not settings.pretrained:
        return SeenScans()
    return SeenScans.beside(settings.weights or Path(bundle).expanduser() / WEIGHTS)


def refuse_run(given: Path | str | None, what: str) -> None:
    if given is not None and Path(given, "run.json").exists():
        raise InputError(f"{what} cannot go on from a run. Name a bundle, or leave it out.")


def _taken_over(run: Run, settings: Settings) -> Settings:
    saved, given = run.record.settings, settings.given
    refused = ("weights", "pretrained", "adapt", "fold", "folds")
    for name in sorted(given):
        if name in refused or (name in _FIXED and getattr(settings, name) != getattr(saved, name)):
            raise InputError(
                f"A run that goes on from {run.folder.name} keeps its bundle, weights and validation cases. "
                f"Drop {flag(name)}, or train a bundle."
            )
    names = [*_TAKEN_OVER, *(() if given & {"epochs", "time_limit"} else ("epochs", "time_limit"))]
    names += [] if given & {"val_data", "val_split"} else ["val_data"]
    kept = {
        name: value
        for name, value in saved.model_dump(include=set(names), exclude_defaults=True).items()
        if name not in given
    }
    also = f", and its {', '.join(map(flag, kept))}" if kept else ""
    emit("notice", f"Going on from {run.folder.name}, with its bundle and weights{also}.")
    return settings.replace(**kept | {"set": saved.set | settings.set, "weights": run.model})


def tell_of_new_masks(run: Run) -> None:
    """A run keeps the cases that it began with, however its folder has grown."""
    settings, split = run.record.settings, run.split
    if not (settings.data and any(paths(case.fields.get("label")) for case in split.train)):
        return
    known, unlabelled = (
        {main_path(case.fields) for case in side} for side in (split.train + split.val, split.unlabelled)
    )
    began, new = (run.folder / "split.json").stat().st_mtime, 0
    with suppress(InputError, OSError), listening(lambda event: None):
        for case in Dataset(settings).listed():
            image, masks = main_path(case.fields), paths(case.fields.get("label"))
            if masks and image not in known:  # An older one was left out on purpose, as by --limit.
                new += image in unlabelled or any(Path(mask).lstat().st_ctime > began for mask in masks)
    if new:
        data = " ".join(f"--data {shlex.quote(str(path))}" for path in settings.data)
        emit(
            "warning",
            f"The data has {plural(new, 'new mask')}, which this run does not use: it keeps the cases that it began "
            f"with. To learn from them too, go on in a new run: {run.command('train')} {data}",
        )
