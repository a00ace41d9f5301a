"""The commands that look at runs, the cache and this machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.runs.folder import Target, folder_of

if TYPE_CHECKING:
    from bundle_trainer.training.cache.store import CacheUse


def report(run: Target) -> Path:
    """Write `report.html` in the folder of a run, a cross-validation or a sweep, and return its path.

    `report.md` and `report.tex` beside it hold the methods and the tables.
    """
    from bundle_trainer.report.listing import report_on

    return report_on(folder_of(run))


def runs(folder: Path | str = "runs") -> list[dict[str, Any]]:
    """Describe each run below a folder, oldest first.

    `options` are the settings in which the runs differ. `missed` says how a run, or its cross-validation or sweep,
    misses `--min-metric`. Runs that validate on the same cases have the same `validation`.
    """
    from bundle_trainer.report.listing import list_runs

    return list_runs(folder_of(folder))


def cache(*, clear: bool = False) -> "CacheUse":
    """Return what the cache holds. `clear` first empties it, remembered checks included; live runs carry on."""
    from bundle_trainer.training.cache.store import cache_use

    return cache_use(clear)


def env() -> dict[str, Any]:
    """Return the versions and devices that a bug report should name."""
    from bundle_trainer.report.describe import describe_machine

    return describe_machine()
