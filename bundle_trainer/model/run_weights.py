"""Save a run's `model.pt`, and restore a faulty one from a checkpoint that holds the same weights."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.model.weights import portable_state, save_tensors
from bundle_trainer.runs import Run, checkpoints, weights
from bundle_trainer.runs.record import Record
from bundle_trainer.tensors import bare

# The callbacks whose state in a checkpoint is known to hold no weights, or to hold them as `_candidates` reads them.
_KNOWN_STATES = {"AverageWeights", "Patience", "TimeLimit"}


def keep_weights(run: Run, network: torch.nn.Module, epoch: int, **changes: Any) -> None:
    """Make the network's weights the run's model. `changes` enter the record in the same step."""
    state = portable_state(network)
    write = partial(save_tensors, state)
    weights.replace_weights(run, write, epoch, _digest(state), revision=run.record.revision + 1, **changes)


def can_restore(run: Run) -> bool:
    return bool(weights.recorded_aside(run) or _find(run))


def restore(run: Run) -> None:
    """Put the recorded weights back in `model.pt`, or raise that they are lost. The caller holds the run's lock."""
    if weights.recorded_aside(run):
        weights.recover_weights(run)
    if not (fault := weights.weights_fault(run)):
        return
    if not (found := _find(run)):
        raise lost(run, fault)
    checkpoint, state = found
    rejected = weights.set_aside_faulty(run)
    weights.replace_weights(run, partial(save_tensors, state), run.weights_epoch, _digest(state))
    moved = f" What was there is now {rejected.name}." if rejected else ""
    emit("warning", f"{run.model} {fault}, so it was restored from the checkpoint {checkpoint.name}.{moved}")


def lost(run: Run, fault: str) -> InputError:
    text = f"{run.model} {fault}, and no checkpoint holds its weights, of epoch {run.weights_epoch}, so they are lost."
    if newest := checkpoints.newest_intact(run):
        remedy = f"go on with the weights of the checkpoint {newest.name}: {run.command('resume')} --force"
    elif run.checkpoints or run.has_lost_checkpoints:
        remedy = "train a new run"
    else:
        remedy = f"train them again: {run.command('resume')}"
    return InputError(f"{text} Restore the file from a backup, or {remedy}")


def _find(run: Run) -> tuple[Path, dict[str, Any]] | None:
    record = run.record
    for path in filter(checkpoints.is_intact, run.checkpoints):
        saved = torch.load(path, map_location="cpu", weights_only=True)
        states = list(_candidates(saved))
        if record.kept and record.kept.tensors:
            states = [state for state in states if _digest(state) == record.kept.tensors]
        elif not _was_saved_with_model(saved, record):
            continue
        if states:
            return path, states[0]
    return None


def _candidates(saved: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the weights that a checkpoint could have saved as the model: under `--ema`, the average."""
    trained = saved["parts"]["network"]
    if not all(isinstance(value, torch.Tensor) for value in trained.values()):
        return  # A checkpoint need not hold a layer's extra state as it was.
    if average := saved["callbacks"].get("AverageWeights"):
        yield trained | average["average"]
    yield trained


def _was_saved_with_model(saved: Mapping[str, Any], record: Record) -> bool:
    """Format 1 has no digest to compare, so the checkpoint must be of the very validation that chose the model."""
    ends_epoch = saved["last"] or (saved["epoch_length"] and saved["iteration"] % saved["epoch_length"] == 0)
    if not ends_epoch or saved["callbacks"].keys() - _KNOWN_STATES:
        return False
    if best := record.best:
        return bool(saved["epoch"] == best.epoch and saved.get("scores", {}).get(best.metric) == best.value)
    return bool(record.status == "finished" and saved["last"] and saved["leg"] == record.extension_count)


def _digest(state: Mapping[str, Any]) -> str:
    """Identify weights by their names and values, whatever file holds them."""
    digest = hashlib.sha256()
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(bare(value).detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
