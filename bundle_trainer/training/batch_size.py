"""`--batch-size auto`: find what fits, in a run on one device that is then thrown away."""

import gc
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_trainer.bundle import Bundle
from bundle_trainer.devices.child import in_child
from bundle_trainer.errors import InputError, OutOfMemory
from bundle_trainer.events import emit, listening
from bundle_trainer.runs import Run
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings.callback_specs import stand_in
from bundle_trainer.training.plan import Plan, make_plan
from bundle_trainer.training.run_folder import write_plan
from bundle_trainer.training.signals import StopSignal
from bundle_trainer.training.worker.entry import execute

if TYPE_CHECKING:
    from bundle_trainer.training.callbacks.first_steps import BatchSearch

# What would end the trial early, act outside it, or only slow it down.
_LEFT_OUT = dict.fromkeys(("time_limit", "max_iterations", "patience", "min_metric", "tracking", "fold", "folds"))


def fitting_batch_size(planned: Plan) -> int:
    """Return the largest batch that the plan's trainer has taken a step on. This runs the bundle's code."""
    from bundle_trainer.training.callbacks.first_steps import LEAST_STEPS_PER_EPOCH, SIZES, BatchSearch

    compute = planned.record.compute
    if planned.record.settings.slurm:
        raise InputError("--batch-size auto cannot try the node that Slurm will choose. Give a number.")
    emit("notice", "Trying ever larger batches.")
    search = BatchSearch(compute.procs, compute.world_size)
    with tempfile.TemporaryDirectory(prefix="bt-") as scratch, listening(lambda event: None):
        run = write_plan(_trial(planned, Path(scratch, "run"), stand_in(search)))
        search = in_child(_searched, run, search) if compute.gpus else _searched(run, search)
    reason = "a larger one would not leave enough memory to spare"
    if not search.is_full:
        reason = f"a larger one would leave an epoch under {LEAST_STEPS_PER_EPOCH} steps"
        reason = "no larger one is tried" if search.fitting == SIZES[-1] else reason
    emit("notice", f"--batch-size {search.fitting}, since {reason}. `bt` does not scale the learning rate.")
    return search.fitting


def _searched(run: Run, search: "BatchSearch") -> "BatchSearch":
    import torch

    from bundle_trainer.training.callbacks.first_steps import SearchEnded

    with suppress(SearchEnded, OutOfMemory):
        execute(run, time.time(), StopSignal(), [search])
    gc.collect()
    torch.cuda.empty_cache()
    return search


def _trial(planned: Plan, folder: Path, callback: str) -> Plan:
    record, model = planned.record, planned.model
    assert model
    settings = record.settings.replace(
        **_LEFT_OUT, batch_size=1, workers=0, val_split=0, val_data=(), callback=callback
    )
    if settings.freeze_epochs or record.world_size > 1:  # Frozen layers will then have gradients too.
        settings = settings.replace(freeze=(), freeze_epochs=None)
    bundle = Bundle.read(planned.bundle.root, settings)
    compute = Compute(device=record.compute.device, gpus=record.compute.gpus[:1])
    split = replace(planned.split, val=())
    return replace(make_plan(bundle, model.task, split, settings, compute, folder, record.adaptation), model=model)
