"""Join `bt` to the bundle's built engines, just before they run."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.data import SmartCacheDataset
from monai.transforms import Randomizable

from bundle_trainer.bundle.code import normal_id
from bundle_trainer.compat.ignite import detach, replace_run
from bundle_trainer.components import user_callbacks
from bundle_trainer.components.callbacks import Callbacks, declared, name_of
from bundle_trainer.components.handler import CallbackHandler
from bundle_trainer.components.parts import unwrap
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import write_json
from bundle_trainer.runs import Run
from bundle_trainer.training.cache.dataset import fill_in_memory
from bundle_trainer.training.callbacks import built_in
from bundle_trainer.training.speed import Tuning
from bundle_trainer.training.worker import batches, precision, ranks, seeding
from bundle_trainer.training.worker.context import WorkerContext
from bundle_trainer.training.worker.loop import TrainingLoop
from bundle_trainer.training.worker.pretrained import Start
from bundle_trainer.training.worker.proof import check_consistency
from bundle_trainer.training.worker.schedules import Schedules
from bundle_trainer.training.worker.state import stateful_parts
from bundle_trainer.training.worker.validation import key_metric, pools_scores


def attach_to_engines(
    context: WorkerContext, device: torch.device, built: Mapping[str, Any], every_rank: Sequence[Any]
) -> None:
    """`every_rank` are the handlers that all ranks need, even where an overlay has cut them off."""
    context.device, context.built = device, built
    by_id = {normal_id(id): part for id, part in built.items()}
    _find_engines(context, by_id)
    context.ranks = ranks.Ranks(context.settings.rank_timeout)
    own_callbacks = _own_callbacks(context, by_id)
    context.has_own_callbacks = len(own_callbacks) > 0
    start = Start(context)
    start.load_weights()

    tuning = Tuning(context)
    tuning.start()
    if context.settings.channels_last:
        precision.use_channels_last(context.network)
    if context.ranks.size > 1:
        _join_ranks(context, every_rank)
    if context.ranks.first:
        check_consistency(context.run, context.network, context.evaluator, device)
    precision.set_precision(context.engines, context.settings, device)
    seeding.choose_algorithms(context.settings.deterministic, context.cleanup)
    tuning.networks()
    if context.ranks.first:
        _record_own_cases(context.run, context.engines)
    for engine in context.engines:
        _replace_loader(context, engine, tuning)
    context.ranks.limit_waits()

    training = _make_training(context, by_id)
    # Checkpoints name the parts by MONAI's own spelling of their ids, and keep the callbacks' state apart.
    others = {id: part for id, part in built.items() if not any(part is each for each in own_callbacks)}
    parts = stateful_parts(others, context.trainer, context.network)
    training.callbacks.extend(built_in(training, parts, tuning.caching_seconds))
    training.callbacks.extend(own_callbacks)
    tuning.loop(training)
    training.attach(start)


def _find_engines(context: WorkerContext, by_id: Mapping[str, Any]) -> None:
    ids = context.record.ids
    trainer, evaluator, network = (by_id[id] if id else None for id in (ids.trainer, ids.evaluator, ids.network))
    if not isinstance(trainer, Engine) or not isinstance(network, torch.nn.Module):
        raise InputError(
            f"`{ids.trainer}` must be a MONAI trainer and `{ids.network}` a network. "
            "Name the right ids with --id trainer=ID or --id network=ID."
        )
    if evaluator and context.settings.val_split == 0:
        replace_run(evaluator, lambda global_epoch=1: None)  # The bundle's own handler would still start it.
        evaluator = None
    context.trainer, context.evaluator, context.network = trainer, evaluator, unwrap(network)


def _own_callbacks(context: WorkerContext, by_id: Mapping[str, Any]) -> Callbacks:
    """Return the bundle's callbacks, even where an overlay has cut their handler off, and then the user's."""
    found = Callbacks()
    for handler in dict.fromkeys(part for part in by_id.values() if isinstance(part, CallbackHandler)):
        for engine in context.engines:
            detach(engine, handler)
        found.extend(handler.callbacks)
    found.extend(user_callbacks.build(context.settings.callback, context.callback_objects, context.record.working_dir))
    for callback in found:
        if (declared(callback, "rank") or 0) >= context.ranks.size:
            emit("warning", f"Callback {name_of(callback)} never runs: this run has no rank {callback.rank}.")
    return found


def _join_ranks(context: WorkerContext, every_rank: Sequence[Any]) -> None:
    ranks.wrap_networks(context.trainer, context.evaluator, context.device)
    ranks.restore_handlers(context.ranks, context.engines, every_rank)


def _make_training(context: WorkerContext, by_id: Mapping[str, Any]) -> TrainingLoop:
    config, ids, settings = context.config, context.record.ids, context.settings
    metric, lower_is_better = key_metric(config, ids, context.evaluator) if context.evaluator else (None, False)
    if not metric and (settings.patience or settings.min_metric is not None):
        raise InputError("--patience and --min-metric need a score, but the evaluator has no key_val_metric.")
    in_engines = config.reachable(*ids.engines, stop=filter(None, (ids.train_loader, ids.val_loader)))
    parts = [by_id.get(id) for id in in_engines if config.source(id) == id]
    return TrainingLoop(
        context=context,
        network=context.network,
        device=context.device,
        trainer=context.trainer,
        evaluator=context.evaluator,
        rank=context.ranks.rank,
        world_size=context.ranks.size,
        callbacks=Callbacks(rank=context.ranks.rank),
        schedules=Schedules(config, ids, by_id),
        metric=metric,
        lower_is_better=lower_is_better,
        random_parts=[part for part in parts if isinstance(part, Randomizable)],
    )


def _record_own_cases(run: Run, engines: Sequence[Engine]) -> None:
    """Hold the built datasets against `split.json`, and note there the cases that the bundle found itself."""
    split = run.read("split.json")
    for side, engine in zip(("train", "val"), engines, strict=False):
        dataset = getattr(engine.data_loader, "dataset", None)
        if isinstance(dataset, Sized) and type(dataset) is not SmartCacheDataset:
            with suppress(TypeError, NotImplementedError):
                if len(dataset) < len(split[side]):
                    emit("warning", f"The bundle's dataset uses only {len(dataset)} of your {len(split[side])} cases.")
        cases = getattr(dataset, "data", None)
        if not split[side] and isinstance(cases, list) and all(isinstance(case, dict) for case in cases):
            try:
                write_json(run.folder / "split.json", split | {side: cases})
                split[side] = cases
            except TypeError:
                continue  # The cases are arrays, not files.


def _replace_loader(context: WorkerContext, engine: Engine, tuning: Tuning) -> None:
    loader, seed, group = engine.data_loader, context.record.seed, context.ranks
    trains = engine is context.trainer
    side = "training" if trains else "validation"
    if not batches.is_supported(loader):
        if group.size > 1:
            raise InputError(f"`bt` cannot divide the stream of a {type(loader).__name__} among ranks. Use one device.")
        if engine.state.epoch_length == 0:  # MONAI would skip the engine with a warning in the log.
            raise InputError(
                f"The {side} cases fill no batch. Give more, or lower that loader's batch_size with --set."
            )
        emit("warning", "The bundle streams its data, so a resume is not exact and --workers has no effect.")
        fill_in_memory(getattr(loader, "dataset", None))
        engine.add_event_handler(Events.EPOCH_STARTED, batches.seed_stream(loader, seed))
        return
    supply = tuning.supply(engine, side)
    if trains:
        engine.data_loader = batches.TrainingBatches(loader, seed, group, supply, engine.state)
    else:
        engine.data_loader = batches.ValidationBatches(loader, seed, group, supply, pools_scores(engine))
        if not len(engine.data_loader):
            raise InputError("The bundle found no cases to validate on. Give --val-data, or pass --val-split 0.")
    context.cleanup.callback(engine.data_loader.close)
    # A length that the bundle chose stands, but all ranks must take the same number of training steps.
    length = len(engine.data_loader) if engine.state.epoch_length == len(loader) else engine.state.epoch_length
    engine.state.epoch_length = max(1, *group.gather(length)) if trains else min(length, len(engine.data_loader))
