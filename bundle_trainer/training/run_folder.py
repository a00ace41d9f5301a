"""Choose a run folder, and write a plan into it."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle, code
from bundle_trainer.data.fingerprints import code_files, fingerprints, tables_of_code
from bundle_trainer.data.names import case_files
from bundle_trainer.data.saved import describe
from bundle_trainer.errors import InputError
from bundle_trainer.files import require_empty, staged_folder, write_json
from bundle_trainer.model import Model, store_model
from bundle_trainer.model.bundle_copy import copy_bundle, files_outside
from bundle_trainer.rewriting.draft import RUN_FOLDER
from bundle_trainer.runs import Run
from bundle_trainer.runs.group import RunGroup
from bundle_trainer.runs.opening import find_group
from bundle_trainer.runs.record import OWN_BUNDLE, Record
from bundle_trainer.settings.callback_specs import named
from bundle_trainer.training.plan import Plan


def choose_folder(bundle: Bundle, out: Path | None) -> Path:
    """Return `out` if it is free, or a new name under `runs/`."""
    if out is None:
        here = Path.cwd().resolve()
        parent = (bundle.root.parent if here.is_relative_to(bundle.root) else here) / "runs"
        name = f"{bundle.name}-{datetime.now():%Y%m%d-%H%M%S}"
        return next(path for n in count(1) if not (path := parent / (name if n == 1 else f"{name}-{n}")).exists())
    out = out.resolve()
    if out.is_relative_to(bundle.root):
        raise InputError(f"--out {out} lies inside the bundle, which `bt` never changes. Choose a folder outside it.")
    refuse_taken(out)
    return out


def refuse_taken(folder: Path) -> None:
    if (folder / "run.json").exists() or find_group(folder):
        resume = Run(folder).command("resume")
        raise InputError(f"{folder} already holds a run. Choose another --out, or continue it with: {resume}")
    require_empty(folder, "Choose another --out.")


def write_plan(plan: Plan) -> Run:
    """Create the run folder. It appears whole or not at all, so whatever exists can be resumed."""
    try:
        return _create(plan)
    except InputError:
        if plan.record.settings.out or not (plan.record.folder / "run.json").exists():
            raise
    # A command that started in the same second has taken the name.
    return write_plan(moved_to(plan, choose_folder(plan.bundle, None), plan.record.has_own_bundle))


def moved_to(plan: Plan, folder: Path, with_bundle: bool) -> Plan:
    """Return a plan for a run in `folder`. `with_bundle`, that run will keep the whole bundle, and train its copy."""
    bundle = folder / OWN_BUNDLE if with_bundle else plan.record.bundle
    record = plan.record.model_copy(update={"folder": folder, "bundle": bundle, "has_own_bundle": with_bundle})
    return replace(plan, record=record, config=placed(plan.config, record))


def placed(config: dict[str, Any], record: Record) -> dict[str, Any]:
    """Return a run's config for where the run lies now."""
    places = {RUN_FOLDER: record.folder} | ({"bundle_root": record.bundle} if record.has_own_bundle else {})
    return config | {id: code.literal(str(path)) for id, path in places.items()}


def _create(plan: Plan) -> Run:
    folder = plan.record.folder
    refuse_taken(folder)
    with staged_folder(folder, "Choose another --out.", last="run.json") as staging:
        _write_files(plan, staging)
    return Run(folder)


def write_group(plans: Iterable[Plan], group: RunGroup, min_metric: float | None, **more: Any) -> None:
    """Create a group's folder with a run for each plan. It appears whole or not at all."""
    with staged_folder(group.folder, "Choose another --out.", last=group.file) as staging:
        for plan in plans:
            (folder := staging / plan.record.folder.name).mkdir()
            _write_files(plan, folder)
        replace(group, folder=staging).create(min_metric, **more)
    group.refresh()


def _write_files(plan: Plan, folder: Path) -> None:
    Run(folder).make_subfolders()
    sides = plan.split.sides
    write_json(folder / "split.json", {side: [dict(case.fields) for case in cases] for side, cases in sides.items()})
    write_json(folder / "findings.json", describe(plan.split))
    write_json(folder / "config.json", plan.config)
    write_json(folder / "metadata.json", plan.bundle.metadata)
    if plan.record.has_own_bundle:
        shutil.copytree(plan.bundle.root, folder / OWN_BUNDLE, ignore=shutil.ignore_patterns("__pycache__"))
    _write_sources(plan, folder)
    assert plan.model
    keep_model(Run(folder), plan.model)
    write_json(folder / "run.json", plan.record.model_dump(mode="json"))


def keep_model(run: Run, model: Model) -> None:
    """Store a model that lies in its bundle, with a copy of what it needs from there."""
    shutil.rmtree(run.bundle_copy, ignore_errors=True)
    copy_bundle(model, run.bundle_copy)
    store_model(run, model.replace(outside=fingerprints(files_outside(model))))


def _write_sources(plan: Plan, folder: Path) -> None:
    bundle = plan.bundle
    data = (file for case in plan.split.cases for file in case_files(case.fields))
    configs = [*bundle.files, *filter(None, [bundle.overlay])]
    callbacks = (spec.file for spec in named(plan.record.settings.callback) if spec.file)
    code = [*code_files(bundle.root), *tables_of_code(bundle.root)]
    own = [*configs, *code]
    if plan.record.has_own_bundle:
        own = [folder / OWN_BUNDLE / file.relative_to(bundle.root) for file in own]
    Run(folder).store_sources(fingerprints([*own, *callbacks, *data]))
