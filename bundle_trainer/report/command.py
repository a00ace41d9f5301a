"""Spell a run's settings as the command that repeats it."""

import json
import shlex
from pathlib import Path
from typing import Any

from bundle_trainer.data.labels import LabelMap
from bundle_trainer.runs.record import Record
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.settings import Settings, flag
from bundle_trainer.settings.groups import FLAGS


def command_of(record: Record) -> str:
    """Paths below the folder in which the run was started are relative to that folder."""
    settings = record.settings.replace(gpu_memory=None)  # The bundle that was planned for it is named instead.
    options = [word for words in words_of(settings, record.working_dir).values() for word in words]
    return shlex.join(["bt", "train", _text(record.bundle, record.working_dir), *options])


def cross_validation_of(record: Record) -> str | None:
    """Return the command that trains all folds with a run's options. One with `--val-data` has none."""
    settings = record.settings
    if settings.val_data:
        return None
    folds = settings.folds or 5
    changes = {"folds": folds, "fold": None, "val_split": None, "gpus": None, "slurm": False}
    return command_of(record.model_copy(update={"settings": settings.replace(**changes)}))


def sweep_command(sweep: Sweep) -> str:
    stored, first = sweep.read(sweep.file), sweep.run(0).record
    settings = sweep.settings.replace(gpu_memory=None, min_metric=sweep.min_metric)
    words = [word for words in words_of(settings, first.working_dir).values() for word in words]
    for name, values in stored["vary"].items():
        words += ["--vary", f"{name}={values if isinstance(values, str) else ','.join(values)}"]
    words += ["--trials", str(sweep.count)] if sweep.is_search else []
    return shlex.join(["bt", "sweep", _text(first.bundle, first.working_dir), *words])


def options_of(record: Record) -> dict[str, list[str]]:
    return words_of(record.settings, record.working_dir)


def words_of(settings: Settings, here: Path) -> dict[str, list[str]]:
    """Return the words for each setting that is not at its default."""
    defaults = Settings()
    return {
        name: _words(name, value, here)
        for name, value in settings
        if value != getattr(defaults, name) and name != "out"
    }


def _words(name: str, value: Any, here: Path) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    items = _items(name, value, here)
    if not FLAGS[name].repeats:
        items = [",".join(items)]
    return [word for item in items for word in (flag(name), item)]


def _items(name: str, value: Any, here: Path) -> list[str]:
    if name == "callback":
        return [text.removeprefix(f"{here}/") for text in value]
    if name == "config":  # Without `./`, a name is looked for in the bundle first.
        return [f"./{_text(file, here)}" if file.is_relative_to(here) else str(file) for file in value]
    if name == "label_map":
        return [str(LabelMap(value))]
    if isinstance(value, dict):
        return [f"{key}={item if isinstance(item, str) else json.dumps(item)}" for key, item in value.items()]
    if isinstance(value, tuple):
        return [_text(item, here) for item in value]
    unit = FLAGS[name].unit
    return [f"{value:.10g}{unit}" if unit else _text(value, here)]


def _text(value: Any, here: Path) -> str:
    inside = isinstance(value, Path) and value.is_relative_to(here)
    return str(value.relative_to(here) if inside else value)
