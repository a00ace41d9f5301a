"""The options of a run: declared in `groups`, and validated by `Settings`, wherever they come from."""

from importlib import import_module
from typing import TYPE_CHECKING

from bundle_trainer.settings.flags import flag
from bundle_trainer.settings.groups import DEFAULT_VAL_SPLIT, Speed

if TYPE_CHECKING:
    from bundle_trainer.settings.combined import Settings
else:

    def __getattr__(name: str) -> object:
        """Import pydantic only when something is validated: help reads the groups, and would wait twice as long."""
        if name != "Settings":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.combined"), name)


__all__ = ["DEFAULT_VAL_SPLIT", "Settings", "Speed", "flag"]
