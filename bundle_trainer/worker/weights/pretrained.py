"""Give the network its starting weights, in place of the bundle's own loaders."""

from pathlib import Path

import torch
from ignite.engine import Engine
from monai.handlers import CheckpointLoader

from bundle_trainer.compat.ignite import detach, handlers_of
from bundle_trainer.components.parts import unwrap
from bundle_trainer.model.weights import load_weights
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Record, Weights
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.weights.heads import transfer


def start_from_weights(context: WorkerContext) -> None:
    """Load the weights ourselves: MONAI's loader can load nothing and report success."""
    run, record, network = context.run, context.record, context.network
    source, key = _take_over_loaders(record, context.trainer, network)
    if run.checkpoints:
        return
    weights = Weights(total=len(network.state_dict()))
    if source:
        fit = transfer(record, context.config, network, source)
        settings = record.settings
        match = load_weights(source, network, settings.min_weights_match, fit, key, settings.allow_pickle)
        weights = Weights(source=source, loaded=len(match.tensors), total=match.total)
        summary = f"Weights: loaded {weights.loaded} of {weights.total} tensors from {source}{match.describe_gaps()}"
        emit("warning" if match.skipped else "notice", summary + (fit.describe() if fit else ""))
    else:
        emit("notice", "Weights: none loaded, so training starts from the network as the bundle builds it.")
    if context.ranks.first:
        run.update(weights=weights)


def _take_over_loaders(record: Record, trainer: Engine, network: torch.nn.Module) -> tuple[Path | None, str]:
    """Keep the bundle's loaders off the network. Return the file to load, and the key that a loader would read."""
    source, key = record.weights.source, "model"
    user_chose = bool(record.settings.weights) or not record.settings.pretrained
    inner = {id(layer) for layer in network.modules()}
    for loader in [each for each in handlers_of(trainer) if isinstance(each, CheckpointLoader)]:
        modules = {name: unwrap(part) for name, part in loader.load_dict.items() if isinstance(part, torch.nn.Module)}
        whole = [name for name, part in modules.items() if part is network]
        parts = [name for name, part in modules.items() if id(part) in inner and part is not network]
        if whole:
            source, key = source if user_chose else Path(loader.load_path).absolute(), whole[0]
        if parts and not user_chose:
            emit("notice", f"Weights: the bundle itself then loads {', '.join(parts)} from {loader.load_path}.")
        if taken := whole + parts * user_chose:
            # Whatever else it loads, such as an optimizer's state, belongs to its own file's weights.
            loader.load_dict = {name: part for name, part in modules.items() if name not in taken}
            if not loader.load_dict:
                detach(trainer, loader)
    return source, key
