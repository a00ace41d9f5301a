"""Show a run or a group of runs as a page, or many runs in a table."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from bundle_trainer.data.names import paths
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.report import write_report
from bundle_trainer.report.command import options_of
from bundle_trainer.runs import Run
from bundle_trainer.runs.group import RunGroup
from bundle_trainer.runs.opening import find_group, open_runs


def report_on(folder: Path) -> Path:
    opened = open_runs(folder)
    for each in opened.runs:
        each.warn_of_flaws()
    # Slurm's jobs train a group's runs one by one, and leave its summary as it was. A live command keeps it itself.
    if isinstance(opened, RunGroup) and not opened.is_live():
        with opened.lock():
            opened.refresh()
    return write_report(opened)


def list_runs(root: Path) -> list[dict[str, Any]]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds your runs.")
    rows, missed_by_group = [], {}
    for place, children, files in os.walk(root):
        children[:] = [] if "run.json" in files else [name for name in children if not name.startswith(".")]
        try:
            if group := find_group(place):
                missed_by_group[group.folder] = group.missed_min_metric
            elif "run.json" in files:
                rows.append(_row(Run(Path(place)), root, missed_by_group.get(Path(place).parent)))
        except InputError as error:
            emit("warning", str(error).splitlines()[0])
    every = [row["options"] for row in rows]
    for row in rows:
        row["options"] = {
            name: value for name, value in row["options"].items() if any(other.get(name) != value for other in every)
        }
    return sorted(rows, key=lambda row: (row["created"], row["run"]))


def _validation_key(run: Run) -> str:
    """A run that validates on its bundle's own cases lists none."""
    listed = (run.read_if_sound("split.json") or {}).get("val")
    cases = sorted(json.dumps([paths(case), case.get("label")]) for case in listed or ())
    return hashlib.sha256(json.dumps(cases or str(run.record.bundle)).encode()).hexdigest()[:12]


def _row(run: Run, root: Path, missed_by_group: str | None) -> dict[str, Any]:
    record = run.record
    run.warn_of_flaws()
    return {
        "run": str(run.folder.relative_to(root)) if run.folder != root else root.name,
        "folder": str(run.folder),
        "bundle": record.bundle.name,
        "created": record.created,
        "status": run.status,
        "missed": record.missed_min_metric or missed_by_group,
        "epochs_done": record.epochs_done,
        "epochs": record.epochs,
        "validation": _validation_key(run),
        "before": record.before,
        "best": record.best and record.best.model_dump(),
        "seconds": run.training_seconds,
        "options": {name: words for name, words in options_of(record).items() if name != "epochs"},
    }
