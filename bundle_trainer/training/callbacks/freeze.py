"""Hold parts of the network still, with their normalisation statistics."""

from collections.abc import Sequence

import torch

from bundle_trainer.components.freezing import Freezer, select
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.training.worker.loop import TrainingLoop


class Freeze:
    """Freezes for `epochs`, or throughout. The epoch alone decides, so a resume needs no saved state."""

    def __init__(self, network: torch.nn.Module, patterns: Sequence[str], epochs: int | None) -> None:
        parameters, self._layers = select(network, patterns)
        self._parameters = [each for each in parameters if each.requires_grad]
        self._epochs = epochs
        self._total = sum(each.numel() for each in network.parameters() if each.requires_grad)
        self._trainable = self._total - sum(each.numel() for each in self._parameters)
        if not self._trainable:
            raise InputError("--freeze leaves nothing to train. Exclude the head, as in --freeze '!NAME'.")
        if not self._parameters and not self._layers:
            raise InputError("--freeze freezes nothing: `!NAME` only excludes. Put --freeze '*' before it.")
        self._freezer, self._frozen = Freezer(), False

    def on_epoch_begin(self, training: TrainingLoop) -> None:
        wanted = self._epochs is None or training.trainer.state.epoch <= self._epochs
        if wanted == self._frozen:
            return
        self._frozen = wanted
        # DDP waits for a gradient of every parameter that it was built with, so there they are computed and dropped.
        parameters = self._parameters if training.ranks.size == 1 else []
        if wanted:
            self._freezer.freeze(parameters, self._layers)
            until = f", until the end of epoch {self._epochs}" if self._epochs else ""
            frozen = self._total - self._trainable
            emit("notice", f"Training {self._trainable:,} of {self._total:,} parameters; {frozen:,} are frozen{until}.")
        else:
            self._freezer.thaw(parameters, self._layers)
            emit("notice", f"Training all {self._total:,} parameters from here on.")

    def on_gradients(self, training: TrainingLoop) -> None:
        if self._frozen and training.ranks.size > 1:
            for parameter in self._parameters:
                parameter.grad = None
