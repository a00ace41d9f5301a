"""Prove with one step and one validation batch that a bundle fits its new classes and channels."""

import copy

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer

from bundle_trainer import failures
from bundle_trainer.compat.ignite import handlers_of, muted
from bundle_trainer.errors import BtError, InputError, OutOfResources
from bundle_trainer.runs.events import emit
from bundle_trainer.worker.cache.origins import is_editable
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.seeding import own_generators


class Trial:
    """Leaves no trace in the weights, their statistics or the optimizer."""

    def on_train_begin(self, training: Training) -> None:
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


def _step(training: Training) -> None:
    trainer, network = training.trainer, training.network
    loader = trainer.data_loader
    early = handlers_of(trainer, Events.ITERATION_STARTED)
    may_change_batch = any(is_editable(type(handler).__module__) for handler in early)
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


def _validate(training: Training) -> None:
    if not (evaluator := training.evaluator):
        return
    length, evaluator.state.epoch_length = evaluator.state.epoch_length, 1
    with muted(evaluator):
        training.validate()
    evaluator.state.epoch_length = length
    training.validations, training.tally.seconds, training.seconds["validation"] = 0, 0, 0
