"""Write the worker's statements into the config: its needs, migrations, the process, seeds and hooks."""

import re
from collections.abc import Iterator
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.requirements import imported_modules, is_local
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.checks import check_needs
from bundle_trainer.rewriting.draft import DEVICE, RUN_FOLDER, Change, Draft, warning
from bundle_trainer.rewriting.ranks import expects_process_group
from bundle_trainer.settings import flag

# Overlays cut these from ranks above 0 by accident; without them the ranks hang or drift apart.
_EVERY_RANK = re.compile(r"ValidationHandler|LrScheduleHandler|ParamSchedulerHandler")
_MIGRATIONS = "bundle_trainer.runtime.migrations"
_FOLDER = code.reference(RUN_FOLDER)


def bundle_seed(config: Config, run: str) -> int:
    """Return the seed that the bundle gives to `set_determinism`, else 0."""
    for id in config.reachable("initialize", run):
        given = code.seed_given(config[id])
        seed = config.value(given) if isinstance(given, str) else given
        if isinstance(seed, int):
            return seed % 2**32
    return 0


def before_trainer(draft: Draft, statement: Any) -> dict[str, Any]:
    """Return the edit that runs a statement before the trainer. A handler would not do, since an overlay may cut it."""
    config, ids = draft.config, draft.ids
    statements = [config[step] for step in config.steps(ids.run)]
    first = next((at for at, step in enumerate(config.steps(ids.run)) if ids.trainer in config.reachable(step)), 0)
    return {ids.run: [*statements[:first], statement, *statements[first:]]}


def add_steps(draft: Draft) -> Iterator[Change]:
    for name in ("patience", "min_metric"):
        if getattr(draft.settings, name) is not None and not draft.validates:
            raise InputError(f"{flag(name)} needs a validation score, and this run has no validation.")

    yield from map(warning, draft.bundle.migrations)
    yield from check_needs(draft)

    prepare = {
        "_target_": "bundle_trainer.runtime.process.prepare",
        "folder": _FOLDER,
        "process_group": draft.compute.world_size > 1 or expects_process_group(draft),
    }
    edits = {RUN_FOLDER: code.literal(str(draft.folder)), DEVICE: prepare, **_statements(draft)}
    yield Change("load weights, seed, checkpoint and report through `bt`'s hooks", edits)


def _statements(draft: Draft) -> dict[str, list[Any]]:
    """Return `initialize` and `run`: the bundle's own statements, with the worker's between them."""
    config, ids = draft.config, draft.ids
    networks = [ids.network, *(f"{id}#params" for id in ids.optimizers if f"{id}#params" in config)]
    modules = {ids.network, *config.components(*networks)}
    start = _starting_statement(draft)
    lists: dict[str, list[Any]] = {"initialize": _preamble(draft), "run": []}
    seeded = False
    for name, id in (("initialize", "initialize"), ("run", ids.run)):
        for step in config.steps(id):
            if not seeded and modules.intersection(config.reachable(step)):
                # Building a loader disturbs torch's generator, so the networks are built first.
                lists[name].append({"_target_": "bundle_trainer.runtime.seeding.seed_networks", "folder": _FOLDER})
                lists[name] += map(code.reference, networks)
                seeded = True
            if step == start:
                lists[name] += _before_training(draft)
            if config[step] != code.NOTHING:
                lists[name].append(config[step])
    return lists


def _starting_statement(draft: Draft) -> str:
    """Return the first statement that uses the trainer and calls `run`, else the last that uses the trainer."""
    config, ids = draft.config, draft.ids
    users = [step for step in config.steps(ids.run) if ids.trainer in config.reachable(step)]
    if not users:
        raise InputError(f"`{ids.run}` does not use the trainer `{ids.trainer}`. Name the right one with --id run=ID.")
    for step in users:
        if any(code.calls_run(config[id]) for id in config.reachable(step, stop=ids.engines)):
            return step
    return users[-1]


def _before_training(draft: Draft) -> list[Any]:
    from bundle_trainer.compat.monai import BUILT_TABLE

    config, ids = draft.config, draft.ids
    accept_labels = {"_target_": f"{_MIGRATIONS}.accept_whole_labels", "trainer": code.reference(ids.trainer)}
    attach = {
        "_target_": "bundle_trainer.runtime.attach.attach",
        "_requires_": [code.reference(id) for id in (*ids.engines, ids.network)],
        "folder": _FOLDER,
        "device": code.reference(DEVICE),
        "built": code.expression(BUILT_TABLE),
        "every_rank": [code.reference(id) for id in draft.components() if _EVERY_RANK.fullmatch(config.kind(id) or "")],
    }
    return [accept_labels, attach]


def _preamble(draft: Draft) -> list[Any]:
    # MONAI tries every import before the first statement, when the bundle is not yet on the path.
    # One that stands in `initialize` is tried again after its turn.
    local_imports = [
        node
        for _, node in draft.config.walk()
        if code.is_import(node) and any(is_local(draft.bundle.root, module) for module in imported_modules(node))
    ]
    root = code.literal(str(draft.bundle.root))
    if draft.config.get("bundle_root") == root:  # A run that keeps its bundle changes that id when it moves.
        root = code.reference("bundle_root")
    return [
        code.import_of("json"),
        code.import_of("pathlib"),
        {"_target_": "bundle_trainer.runtime.process.import_from", "root": root},
        {"_target_": "bundle_trainer.runtime.process.require_needs", "folder": _FOLDER},
        {"_target_": f"{_MIGRATIONS}.apply", "folder": _FOLDER},
        *local_imports,
        code.reference(DEVICE),
    ]
