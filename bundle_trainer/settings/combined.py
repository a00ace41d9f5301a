"""Combine the settings from flags, a YAML file, the environment or Python, and validate them in one place."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError, model_validator

from bundle_trainer.errors import InputError, suggest
from bundle_trainer.events import emit
from bundle_trainer.settings.commands import SETTINGS_OF, refuse_others
from bundle_trainer.settings.file import read_file
from bundle_trainer.settings.flags import flag
from bundle_trainer.settings.groups import FLAGS, AllGroups

# A flag adds to what a settings file holds for these. Any other flag replaces the file's value.
_ADDED_TO = ("set", "id")


class Settings(BaseModel, AllGroups):
    """Every option of `bt train`, named as its flag is."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    # The options that were given as '', which their values do not tell from those that were left out.
    _emptied: frozenset[str] = PrivateAttr(frozenset())

    @property
    def given(self) -> set[str]:
        """The options that differ from their defaults, or that were emptied on purpose."""
        return {*self.model_dump(exclude_defaults=True), *self._emptied}

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if conflicts := list(self.conflicts()):
            raise ValueError("\n".join(conflicts))
        return self

    @classmethod
    def gather(cls, file: Path | str | None = None, **options: Any) -> Self:
        """Combine options, then a settings file, then the environment. An option that is `None` is not given."""
        values: dict[str, Any] = {}
        origins: dict[str, str] = {}
        for name, declared in FLAGS.items():
            if declared.variable and (text := os.environ.get(declared.variable, "").strip()):
                values[name], origins[name] = text, declared.variable
        for name, value in (read_file(Path(file)) if file else {}).items():
            values[name], origins[name] = value, f"{file}: {name}"
        for name, value in options.items():
            if value is None:
                continue
            if name in _ADDED_TO and name in values:
                from_file, from_flag = cls._checked({name: values[name]}, origins), cls._checked({name: value}, {})
                value = getattr(from_file, name) | getattr(from_flag, name)
            values[name] = value
            origins.pop(name, None)
        return cls._checked(values, origins)

    def replace(self, **changes: Any) -> Self:
        """Return validated settings that differ by `changes`."""
        return self._checked(self.model_dump() | dict.fromkeys(self._emptied, "") | changes, {})

    @classmethod
    def _checked(cls, values: dict[str, Any], origins: dict[str, str]) -> Self:
        """Validate `values`. `origins` names the file or variable of each one that did not come from a flag."""
        try:
            settings: Self = cls.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(_explain(fault, origins) for fault in error.errors())) from None
        settings._emptied = frozenset(name for name, value in values.items() if isinstance(value, str) and not value)
        return settings


def _explain(fault: Mapping[str, Any], origins: dict[str, str]) -> str:
    reason = fault["msg"].removeprefix("Value error, ")
    if not fault["loc"]:
        return reason
    name = str(fault["loc"][0])
    where = origins.get(name, flag(name))
    if fault["type"] == "extra_forbidden":
        return f"{where} is not an option. {suggest(name, FLAGS)}"
    return f"{where} cannot be {repr(fault['input'])[:200]}: {reason[0].lower()}{reason[1:]}."


Given = Settings | Path | str | None


def settle(command: str, settings: Given, options: dict[str, Any]) -> Settings:
    """Return the settings of a call: `options` over a `Settings` or a settings file. Those of others are refused.

    Only a file may hold more, since the file for `bt train` also serves the commands that lead up to it.
    """
    refuse_others(command, options)
    if isinstance(settings, Settings):
        refuse_others(command, dict.fromkeys(_others(command, chosen := settings.replace(**options)), True))
    elif others := _others(command, chosen := Settings.gather(settings, **options)):
        emit("notice", f"{settings} also holds options that are for `bt train`: {', '.join(others)}.")
    return chosen


def _others(command: str, settings: Settings) -> list[str]:
    """Return the options of other commands that have been set. The environment is there for all commands."""
    changed = settings.model_dump(exclude_defaults=True, exclude=set(SETTINGS_OF[command]))
    return [name for name in changed if not os.environ.get(FLAGS[name].variable or "")]
