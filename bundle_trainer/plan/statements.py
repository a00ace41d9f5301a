"""Write the worker's statements into the config: its needs, migrations, the process, seeds and hooks."""

import re
from collections.abc import Iterator
from typing import Any

from bundle_trainer.bundle.config import Config, is_import, literal
from bundle_trainer.bundle.requirements import imported_modules, is_local
from bundle_trainer.errors import InputError
from bundle_trainer.plan.draft import DEVICE, RUN_FOLDER, Change, Draft, warning
from bundle_trainer.plan.needs import check_needs
from bundle_trainer.plan.ranks import expects_process_group

_SEED = re.compile(r"set_determinism\(\s*(?:seed\s*=\s*)?(\d+|@[\w:]+)")
# Overlays cut these from ranks above 0 by accident; without them the ranks hang or drift apart.
_EVERY_RANK = re.compile(r"ValidationHandler|LrScheduleHandler|ParamSchedulerHandler")
_MIGRATIONS = "bundle_trainer.runtime.migrations"


def bundle_seed(config: Config, run: str) -> int:
    """Return the seed that the bundle gives to `set_determinism`, else 0."""
    for id in config.reachable("initialize", run):
        if isinstance(config[id], str) and (match := _SEED.search(config[id])):
            seed = int(match[1]) if match[1].isdecimal() else config.value(match[1][1:].replace("::", "#"))
            if isinstance(seed, int):
                return seed % 2**32
    return 0


def add_steps(draft: Draft) -> Iterator[Change]:
    from bundle_trainer.compat.monai import BUILT_TABLE

    config, ids = draft.config, draft.ids
    for name in ("patience", "min_metric"):
        if getattr(draft.settings, name) is not None and not draft.validates:
            raise InputError(f"--{name.replace('_', '-')} needs a validation score, and this run has no validation.")

    yield from map(warning, draft.bundle.migrations)
    yield from check_needs(draft)

    folder = f"@{RUN_FOLDER}"
    attach = {
        "_target_": "bundle_trainer.runtime.attach.attach",
        "_requires_": [f"@{id}" for id in (*ids.engines, ids.network)],
        "folder": folder,
        "device": f"@{DEVICE}",
        "built": f"${BUILT_TABLE}",
        "every_rank": [f"@{id}" for id in draft.components() if _EVERY_RANK.fullmatch(config.kind(id) or "")],
    }
    labels = {"_target_": f"{_MIGRATIONS}.accept_whole_labels", "trainer": f"@{ids.trainer}"}
    seed = {"_target_": "bundle_trainer.runtime.seeding.seed_networks", "folder": folder}
    networks = [ids.network, *(f"{id}#params" for id in ids.optimizers if f"{id}#params" in config)]
    modules = {ids.network, *config.components(*networks)}

    lists: dict[str, list[Any]] = {"initialize": _preamble(draft), "run": []}
    seeded = False
    calls = [step for step in config.steps(ids.run) if ids.trainer in config.reachable(step)]
    start = next((step for step in calls if any(".run(" in str(config[id]) for id in _own(config, step, draft))), None)
    start = start or next(reversed(calls), None)
    for name, id in (("initialize", "initialize"), ("run", ids.run)):
        for step in config.steps(id):
            if not seeded and modules.intersection(config.reachable(step)):
                # Building a loader disturbs torch's generator, so the networks are built first.
                lists[name] += [seed, *(f"@{network}" for network in networks)]
                seeded = True
            if step == start:
                lists[name] += [labels, attach]
            if config[step] != "$None":
                lists[name].append(config[step])
    if attach not in lists["run"]:
        raise InputError(f"`{ids.run}` does not use the trainer `{ids.trainer}`. Name the right one with --id run=ID.")
    prepare = {
        "_target_": "bundle_trainer.runtime.process.prepare",
        "folder": folder,
        "process_group": draft.compute.world_size > 1 or expects_process_group(draft),
    }
    edits = {RUN_FOLDER: literal(str(draft.folder)), DEVICE: prepare, **lists}
    yield Change("load weights, seed, checkpoint and report through `bt`'s hooks", edits)


def _own(config: Config, step: str, draft: Draft) -> list[str]:
    """Return what a statement says itself, apart from the engines that it uses."""
    return [id for id in config.reachable(step, stop=draft.ids.engines) if isinstance(config[id], str)]


def _preamble(draft: Draft) -> list[Any]:
    # MONAI tries every import before the first statement, when the bundle is not yet on the path.
    # One that stands in `initialize` is tried again after its turn.
    local_imports = [
        node
        for _, node in draft.config.walk()
        if is_import(node) and any(is_local(draft.bundle.root, module) for module in imported_modules(node))
    ]
    root = literal(str(draft.bundle.root))
    return [
        "$import json",
        "$import pathlib",
        {"_target_": "bundle_trainer.runtime.process.import_from", "root": root},
        {"_target_": "bundle_trainer.runtime.process.require_needs", "folder": f"@{RUN_FOLDER}"},
        {"_target_": f"{_MIGRATIONS}.apply", "folder": f"@{RUN_FOLDER}"},
        *local_imports,
        f"@{DEVICE}",
    ]
