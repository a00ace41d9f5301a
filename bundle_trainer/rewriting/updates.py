"""The pass that decides what goes into a step, and how many updates a batch makes."""

from collections.abc import Iterator, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change, Draft
from bundle_trainer.settings import Settings, flag

_STEPS = "bundle_trainer.components.steps"
_DEFAULTS = {"inputs": "image", "truth": "label"}


def set_updates(draft: Draft) -> Iterator[Change]:
    settings, kind = draft.settings, draft.config.kind(draft.ids.trainer)
    given = [name for name in ("inputs", "outputs", "truth", "substeps", "accumulate") if getattr(settings, name)]
    if given and kind != "SupervisedTrainer":
        raise InputError(f"{flag(given[0])} needs MONAI's SupervisedTrainer, but the bundle has a {kind}. Drop it.")
    if settings.boundary_loss and max(len(settings.outputs), len(settings.truth)) > 1:
        raise InputError("--boundary-loss takes one output and one truth. Choose one of each, or drop it.")
    if settings.inputs or settings.outputs or settings.truth:
        yield _route(draft, draft.ids.trainer, settings.outputs, settings.truth, "training")
        if draft.validates:
            yield _route(draft, str(draft.ids.evaluator), settings.outputs[:1], settings.truth[:1], "validation")
    if settings.substeps or settings.accumulate:
        yield _count(draft)


def _route(draft: Draft, engine: str, outputs: Sequence[str | int], truth: Sequence[str | int], side: str) -> Change:
    config, inputs = draft.config, draft.settings.inputs
    edits: dict[str, Any] = {}
    if inputs or truth:
        id = f"{engine}#prepare_batch"
        if config.get(id):
            raise InputError(f"`{id}` already chooses the inputs and the truth. Drop --inputs and --truth.")
        edits[id] = {"_target_": f"{_STEPS}.RouteBatch", "inputs": _keys(inputs), "truth": _keys(truth)}
    if outputs or len(inputs) > 1:
        id = f"{engine}#inferer"
        own = _set_aside(draft, id, edits)
        edits[id] = {"_target_": f"{_STEPS}.RouteOutputs", "outputs": _keys(outputs), "inferer": own}
    if len(outputs) > 1 or len(truth) > 1:
        id = f"{engine}#loss_function"
        own = _set_aside(draft, id, edits)
        edits[id] = {"_target_": f"{_STEPS}.RouteLoss", "loss": own}
    return Change(f"{side} uses the chosen inputs, outputs and truth", edits)


def _keys(keys: Sequence[str | int]) -> list[str | int] | None:
    return [code.literal(key) if isinstance(key, str) else key for key in keys] or None


def _set_aside(draft: Draft, id: str, edits: dict[str, Any]) -> Any:
    """Return what stands at `id`, for a wrapper that takes its place. Whatever else uses it keeps it unwrapped."""
    own = draft.config.get(id)
    users = [each for each, node in draft.config.walk() if code.alias(node) == id]
    edits |= dict.fromkeys(users, own)
    return own


def _count(draft: Draft) -> Change:
    config, trainer, settings = draft.config, draft.ids.trainer, draft.settings
    substeps, id = settings.substeps or 1, f"{trainer}#accumulation_steps"
    if substeps > 1 and not settings.accumulate and config.value(id, 1) != 1:
        raise InputError("The bundle accumulates gradients, which is the opposite of --substeps. Add --accumulate 1.")
    own = config.get(f"{trainer}#iteration_update")
    updates = {"_target_": "bundle_trainer.components.updates.Updates", "substeps": substeps, "step": own}
    edits = {f"{trainer}#iteration_update": updates} | ({id: settings.accumulate} if settings.accumulate else {})
    if substeps > 1:
        return Change(f"each batch makes {substeps} updates", edits)
    return Change(f"an update takes the gradients of {settings.accumulate or 1} batches", edits)


def routed(config: Config, engines: Sequence[str], settings: Settings | None, name: str) -> list[str | int]:
    """Return `--inputs` or `--truth`, or those of the first of these engines' `RouteBatch`, or else the default."""
    routes = (config.source(f"{engine}#prepare_batch") for engine in engines)
    own = (config.value(f"{id}#{name}") for id in routes if config.kind(id) == "RouteBatch")
    chosen = [list(getattr(settings, name, ())), *own, _DEFAULTS[name]]
    keys = next(each for each in chosen if each not in (None, []))
    return keys if isinstance(keys, list) else [keys]
