"""Spell a run's settings as the command that repeats it."""

import json
import shlex
from pathlib import Path
from typing import Any

from bundle_trainer.runs.record import Record
from bundle_trainer.settings import Settings, flag

_DURATIONS = ("time_limit", "rank_timeout")
_JOINED = ("gpus", "classes", "inputs", "outputs", "truth")


def command_of(record: Record) -> str:
    """Paths below the folder in which the run was started are relative to that folder."""
    options = options_of(record)
    return shlex.join(
        ["bt", "train", _text(record.bundle, record), *(word for words in options.values() for word in words)]
    )


def options_of(record: Record) -> dict[str, list[str]]:
    """Return the words for each setting that is not at its default."""
    return {
        name: _words(name, value, record)
        for name, field in Settings.model_fields.items()
        if (value := getattr(record.settings, name)) != field.default and name != "out"
    }


def _words(name: str, value: Any, record: Record) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if name == "label_map":
        items = [",".join(f"{old}={new}" for old, new in value.items())]
    elif name == "callback":
        items = [text.removeprefix(f"{record.working_dir}/") for text in value]
    elif name == "config":  # Without `./`, a name is looked for in the bundle first.
        items = ["./" * item.is_relative_to(record.working_dir) + _text(item, record) for item in value]
    elif isinstance(value, dict):
        items = [f"{key}={item if isinstance(item, str) else json.dumps(item)}" for key, item in value.items()]
    elif isinstance(value, tuple):
        items = [",".join(map(str, value))] if name in _JOINED else [_text(item, record) for item in value]
    else:
        items = [f"{value:.10g}s" if name in _DURATIONS else _text(value, record)]
    return [word for item in items for word in (flag(name), item)]


def _text(value: Any, record: Record) -> str:
    inside = isinstance(value, Path) and value.is_relative_to(record.working_dir)
    return str(value.relative_to(record.working_dir) if inside else value)
