"""The statement in `config.json` that joins `bt` to the bundle's built engines, just before they run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.handlers import CheckpointLoader

from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json
from bundle_trainer.runs import Run
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Record, Weights
from bundle_trainer.runtime import batches, precision, ranks, seeding
from bundle_trainer.runtime.callbacks import built_in
from bundle_trainer.runtime.callbacks.timing import Timing
from bundle_trainer.runtime.engines import detach, handlers_of, unwrap
from bundle_trainer.runtime.heads import transfer
from bundle_trainer.runtime.process import current_scope
from bundle_trainer.runtime.schedules import Schedules
from bundle_trainer.runtime.speed.caching import fill_in_memory
from bundle_trainer.runtime.speed.tuning import Tuning
from bundle_trainer.runtime.state import stateful_parts
from bundle_trainer.runtime.training import Training
from bundle_trainer.runtime.validation import key_metric
from bundle_trainer.runtime.weights import load_weights


def attach(folder: str, device: torch.device, built: Mapping[str, Any], every_rank: Sequence[Any]) -> None:
    run = Run(Path(folder))
    record, config = run.record, Config(run.read("config.json"))
    ids, settings = record.ids, record.settings
    trainer, evaluator, network = (
        built[id.replace("#", "::")] if id else None for id in (ids.trainer, ids.evaluator, ids.network)
    )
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
    _start_from_weights(run, record, trainer, network, group)
    tuning = Tuning(record, device, group, built)
    settings = tuning.settings
    if settings.channels_last:
        precision.use_channels_last(network)
    if group.size > 1:
        ranks.wrap_networks(trainer, evaluator, device)
        ranks.restore_handlers(group, engines, every_rank)
    precision.set_precision(engines, settings, device)
    seeding.choose_algorithms(settings.deterministic)
    tuning.networks(trainer)
    if group.first:
        _record_own_cases(run, engines)
    for engine in engines:
        _replace_loader(engine, engine is trainer, record, group, tuning)

    training = Training(run, record, group, device, trainer, evaluator, network, Schedules(config, ids, built))
    if evaluator:
        training.metric, training.lower_is_better = key_metric(config, ids, evaluator)
    if not training.metric and (settings.patience or settings.min_metric is not None):
        raise InputError("--patience and --min-metric need a score, but the evaluator has no key_val_metric.")
    training.callbacks = built_in(training, stateful_parts(built, trainer, network))
    if group.first:
        training.callbacks.append(Timing(tuning.caching_seconds))
    tuning.loop(training)
    training.attach()


def _start_from_weights(
    run: Run, record: Record, trainer: Engine, network: torch.nn.Module, group: ranks.Ranks
) -> None:
    """Load the weights ourselves: MONAI's loader can load nothing and report success."""
    source = record.weights.source
    for loader in [each for each in handlers_of(trainer) if isinstance(each, CheckpointLoader)]:
        modules = {key: part for key, part in loader.load_dict.items() if isinstance(part, torch.nn.Module)}
        if keys := [key for key, part in modules.items() if unwrap(part) is network]:
            if record.settings.pretrained and not record.settings.weights:
                source = Path(loader.load_path).absolute()
            # Whatever else it loads, such as an optimizer's state, belongs to its own file's weights.
            loader.load_dict = {key: part for key, part in modules.items() if key not in keys}
            if not loader.load_dict:
                detach(trainer, loader)
    if run.checkpoints:
        return
    weights = Weights(total=len(network.state_dict()))
    if source:
        fit = transfer(record, Config(run.read("config.json")), network, source)
        match = load_weights(source, network, record.settings.min_weights_match, fit)
        weights = Weights(source=source, loaded=len(match.tensors), total=match.total)
        summary = f"Weights: loaded {weights.loaded} of {weights.total} tensors from {source}{match.describe_gaps()}"
        emit("warning" if match.skipped else "notice", summary + (fit.describe() if fit else ""))
    else:
        emit("notice", "Weights: none loaded, so training starts from the network as the bundle builds it.")
    if group.first:
        run.update(weights=weights)


def _record_own_cases(run: Run, engines: Sequence[Engine]) -> None:
    """Where the bundle found its own cases, note them in `split.json` too."""
    split = run.read("split.json")
    for side, engine in zip(("train", "val"), engines, strict=False):
        cases = getattr(getattr(engine.data_loader, "dataset", None), "data", None)
        if not split[side] and isinstance(cases, list) and all(isinstance(case, dict) for case in cases):
            try:
                write_json(run.folder / "split.json", split | {side: cases})
                split[side] = cases
            except TypeError:
                continue  # The cases are arrays, not files.


def _replace_loader(engine: Engine, trains: bool, record: Record, group: ranks.Ranks, tuning: Tuning) -> None:
    loader = engine.data_loader
    if not batches.is_supported(loader):
        if group.size > 1:
            raise InputError(f"`bt` cannot divide the stream of a {type(loader).__name__} among ranks. Use one device.")
        emit("warning", "The bundle streams its data, so a resume is not exact and --workers has no effect.")
        fill_in_memory(getattr(loader, "dataset", None))
        engine.add_event_handler(Events.EPOCH_STARTED, batches.seed_stream(loader, record.seed))
        return
    if trains:
        engine.data_loader = batches.TrainingBatches(
            loader, record.seed, group, tuning.supply(engine, "training"), engine.state
        )
    else:
        engine.data_loader = batches.ValidationBatches(loader, record.seed, group, tuning.supply(engine, "validation"))
        if not len(engine.data_loader):
            raise InputError("The bundle found no cases to validate on. Give --val-data, or pass --val-split 0.")
    current_scope().cleanup.callback(engine.data_loader.close)
    # A length that the bundle chose stands, but all ranks must take the same number of training steps.
    length = len(engine.data_loader) if engine.state.epoch_length == len(loader) else engine.state.epoch_length
    engine.state.epoch_length = max(1, *group.gather(length)) if trains else min(length, len(engine.data_loader))
