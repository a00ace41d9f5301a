"""Take the bundle's own steps before it trains: to see that it fits its new classes, and which batch size fits."""

import copy
import resource
import sys
from collections.abc import Iterator

import psutil
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer

from bundle_trainer import failures
from bundle_trainer.compat.ignite import handlers_of, muted
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.errors import BtError, InputError, OutOfResources
from bundle_trainer.events import emit
from bundle_trainer.machine import usable_memory
from bundle_trainer.training.worker.batches import TrainingBatches
from bundle_trainer.training.worker.loop import TrainingLoop

SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
LEAST_STEPS_PER_EPOCH = 4
# The rest is for DDP, for larger cases and for gaps in the allocator. The host also holds the cache's pages.
_GPU_SHARE, _HOST_SHARE = 0.85, 0.6
# `--speed max` may go on to hold the cases on the GPU.
_GPU_SHARE_AT_MAX = 0.6


class FirstStepCheck:
    """Leaves no trace in the weights, their statistics or the optimizer."""

    def on_train_begin(self, training: TrainingLoop) -> None:
        if training.trainer.state.iteration:
            return
        try:
            with own_generators():
                _step(training)
                _validate(training)
        except BtError:
            raise
        except Exception as error:
            explained = failures.explain(error, training.run, training=True)
            if isinstance(explained, OutOfResources) or failures.own_fault(error):
                raise explained from error
            raise InputError(
                f"A trial step failed after the classes or channels were changed.\n{explained}\n"
                "If that shows a wrong number of classes or channels, give --classes or --channels, or change it "
                "with --set. --dry-run lists what was changed."
            ) from error
        emit("notice", "A trial step fits the new classes and channels.")


def _step(training: TrainingLoop) -> None:
    trainer, network = training.trainer, training.network
    loader = trainer.data_loader
    early = handlers_of(trainer, Events.ITERATION_STARTED)
    stock = ("monai.", "ignite.", "bundle_trainer.")
    may_change_batch = any(not str(getattr(handler, "__module__", None)).startswith(stock) for handler in early)
    may_change_batch |= any(getattr(handler, "changes_batch", False) for handler in early)
    if not isinstance(trainer, SupervisedTrainer) or not hasattr(loader, "collate_fn") or may_change_batch:
        return  # Its first real step is the trial.
    item = next(iter(loader.dataset))
    # Batch normalisation needs two values.
    batch = loader.collate_fn([item] * min(2, loader.batch_size or 1))
    inputs, targets, *extra = trainer.prepare_batch(batch, training.device, False)
    arguments, options = extra or ((), {})
    saved = copy.deepcopy(network.state_dict())
    with torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
        loss = trainer.loss_function(trainer.inferer(inputs, network.train(), *arguments, **options), targets).mean()
    torch.autograd.grad(loss, [each for each in network.parameters() if each.requires_grad], allow_unused=True)
    network.load_state_dict(saved)


def _validate(training: TrainingLoop) -> None:
    if not (evaluator := training.evaluator):
        return
    length, evaluator.state.epoch_length = evaluator.state.epoch_length, 1
    with muted(evaluator):
        training.validate()
    evaluator.state.epoch_length = length
    training.validations, training.tally.seconds, training.seconds["validation"] = 0, 0, 0


class SearchEnded(BtError):
    """No larger batch is to be tried."""


class BatchSearch:
    """The callback of a run that is planned with batches of one, and then thrown away.

    `fitting` is the largest size that has had a step. `is_full` tells that memory ended the search.
    """

    def __init__(self, procs: int, world_size: int) -> None:
        self.procs, self.world_size = procs, world_size
        self.fitting, self.is_full = 1, True
        self._size = 1

    def on_train_begin(self, training: TrainingLoop) -> None:
        batches = training.trainer.data_loader
        if not isinstance(batches, TrainingBatches):
            raise InputError("--batch-size auto cannot form batches from the bundle's stream. Give a number.")
        if training.device.type != "cpu":
            _limit_device(training)
        training.trainer.state.epoch_length = 10**6  # No epoch ends, and so nothing is saved.
        training.trainer.set_data(batches.trial_batches(self._sizes(training, len(batches.loader))))

    def on_batch_end(self, training: TrainingLoop) -> None:
        if training.steps > getattr(training.trainer, "accumulation_steps", 1):  # The optimizer now has its state.
            self.fitting = self._size

    def _sizes(self, training: TrainingLoop, items: int) -> Iterator[int]:
        """A host that lacks memory kills the process, so there the last step must show that the next will fit."""
        most = max(min(2, items // self.world_size), items // self.world_size // LEAST_STEPS_PER_EPOCH)
        before = psutil.Process().memory_info().rss
        room = _HOST_SHARE * min(usable_memory(), before + psutil.virtual_memory().available) / self.procs - before
        for size in SIZES:
            if size > most:
                break
            if self.fitting > 1 and (_peak_memory() - before) * size / self.fitting > room:
                raise SearchEnded
            self._size = size
            while self.fitting < size:
                yield size
        self.is_full = False
        raise SearchEnded


def _limit_device(training: TrainingLoop) -> None:
    backend, share = torch.get_device_module(training.device), _GPU_SHARE
    if training.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        share = _GPU_SHARE_AT_MAX if training.record.settings.speed == "max" else share
        share *= (free + torch.cuda.memory_reserved()) / total
    # torch's defaults: all of a CUDA device, and of Apple's more than it recommends.
    training.context.cleanup.callback(backend.set_per_process_memory_fraction, 1.0 if backend is torch.cuda else 1.7)
    backend.set_per_process_memory_fraction(share)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
