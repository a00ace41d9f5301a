"""The statement in `config.json` that joins `bt` to the bundle's built engines, just before they run."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.data import SmartCacheDataset
from monai.transforms import Randomizable

from bundle_trainer.bundle.config import Config, normal_id
from bundle_trainer.compat.ignite import detach
from bundle_trainer.components.callbacks import Callbacks, declared, name_of
from bundle_trainer.components.handler import CallbackHandler
from bundle_trainer.components.parts import unwrap
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Record
from bundle_trainer.worker import extensions, seeding
from bundle_trainer.worker.batches import serving
from bundle_trainer.worker.callbacks import built_in
from bundle_trainer.worker.distributed import ranks
from bundle_trainer.worker.loop import precision
from bundle_trainer.worker.loop.schedules import Schedules
from bundle_trainer.worker.loop.state import stateful_parts
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.loop.validation import key_metric, pools_scores
from bundle_trainer.worker.process import current_scope
from bundle_trainer.worker.proof import prove_model
from bundle_trainer.worker.speed.common.caching import fill_in_memory
from bundle_trainer.worker.speed.tuning import Tuning
from bundle_trainer.worker.weights.pretrained import start_from_weights


def attach(folder: str, device: torch.device, built: Mapping[str, Any], every_rank: Sequence[Any]) -> None:
    run = Run(Path(folder))
    record, config = run.record, Config(run.read("config.json"))
    ids, settings = record.ids, record.settings
    by_id = {normal_id(id): part for id, part in built.items()}
    trainer, evaluator, network = (by_id[id] if id else None for id in (ids.trainer, ids.evaluator, ids.network))
    if not isinstance(trainer, Engine) or not isinstance(network, torch.nn.Module):
        raise InputError(
            f"`{ids.trainer}` must be a MONAI trainer and `{ids.network}` a network. "
            "Name the right ids with --id trainer=ID or --id network=ID."
        )
    network = unwrap(network)
    if evaluator and settings.val_split == 0:
        evaluator.run, evaluator = lambda global_epoch=1: None, None
    engines = [trainer, evaluator] if evaluator else [trainer]

    group = ranks.Ranks(settings.rank_timeout)
    own = _own_callbacks(record, by_id, engines, group)
    start_from_weights(run, record, trainer, network, group)
    tuning = Tuning(record, device, group, built)
    settings = tuning.settings
    if settings.channels_last:
        precision.use_channels_last(network)
    if group.size > 1:
        ranks.wrap_networks(trainer, evaluator, device)
        ranks.restore_handlers(group, engines, every_rank)
    if group.first:
        prove_model(run, network, evaluator, device)
    precision.set_precision(engines, settings, device)
    seeding.choose_algorithms(settings.deterministic)
    tuning.networks(trainer)
    if group.first:
        _record_own_cases(run, engines)
    for engine in engines:
        _replace_loader(engine, engine is trainer, record, group, tuning)
    group.limit_waits()

    training = Training(
        network=network,
        device=device,
        callbacks=Callbacks(rank=group.rank),
        trainer=trainer,
        evaluator=evaluator,
        rank=group.rank,
        world_size=group.size,
        run=run,
        record=record,
        ranks=group,
        schedules=Schedules(config, ids, by_id),
    )
    in_engines = config.reachable(*ids.engines, stop=filter(None, (ids.train_loader, ids.val_loader)))
    parts = (by_id.get(id) for id in in_engines if config.source(id) == id)
    training.random_parts = [part for part in parts if isinstance(part, Randomizable)]
    if evaluator:
        training.metric, training.lower_is_better = key_metric(config, ids, evaluator)
    if not training.metric and (settings.patience or settings.min_metric is not None):
        raise InputError("--patience and --min-metric need a score, but the evaluator has no key_val_metric.")
    # Checkpoints name the parts by MONAI's own spelling of their ids, and keep the callbacks' state apart.
    others = {id: part for id, part in built.items() if not any(part is each for each in own)}
    training.callbacks.extend(built_in(training, stateful_parts(others, trainer, network), tuning.caching_seconds))
    training.callbacks.extend(own)
    tuning.loop(training)
    training.attach()


def _own_callbacks(
    record: Record, by_id: Mapping[str, Any], engines: Sequence[Engine], group: ranks.Ranks
) -> Callbacks:
    """Return the bundle's callbacks, even where an overlay has cut their handler off, and then the user's."""
    found = Callbacks()
    for handler in dict.fromkeys(part for part in by_id.values() if isinstance(part, CallbackHandler)):
        for engine in engines:
            detach(engine, handler)
        found.extend(handler.callbacks)
    found.extend(extensions.build(record.settings.callback, record.working_dir))
    for callback in found:
        if (declared(callback, "rank") or 0) >= group.size:
            emit("warning", f"Callback {name_of(callback)} never runs: this run has no rank {callback.rank}.")
    return found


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


def _replace_loader(engine: Engine, trains: bool, record: Record, group: ranks.Ranks, tuning: Tuning) -> None:
    loader = engine.data_loader
    if not serving.is_supported(loader):
        if group.size > 1:
            raise InputError(f"`bt` cannot divide the stream of a {type(loader).__name__} among ranks. Use one device.")
        if engine.state.epoch_length == 0:  # MONAI would skip the engine with a warning in the log.
            side = "training" if trains else "validation"
            raise InputError(
                f"The {side} cases fill no batch. Give more, or lower that loader's batch_size with --set."
            )
        emit("warning", "The bundle streams its data, so a resume is not exact and --workers has no effect.")
        fill_in_memory(getattr(loader, "dataset", None))
        engine.add_event_handler(Events.EPOCH_STARTED, serving.seed_stream(loader, record.seed))
        return
    if trains:
        engine.data_loader = serving.TrainingBatches(
            loader, record.seed, group, tuning.supply(engine, "training"), engine.state
        )
    else:
        supply = tuning.supply(engine, "validation")
        engine.data_loader = serving.ValidationBatches(loader, record.seed, group, supply, pools_scores(engine))
        if not len(engine.data_loader):
            raise InputError("The bundle found no cases to validate on. Give --val-data, or pass --val-split 0.")
    current_scope().cleanup.callback(engine.data_loader.close)
    # A length that the bundle chose stands, but all ranks must take the same number of training steps.
    length = len(engine.data_loader) if engine.state.epoch_length == len(loader) else engine.state.epoch_length
    engine.state.epoch_length = max(1, *group.gather(length)) if trains else min(length, len(engine.data_loader))
