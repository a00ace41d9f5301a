"""Hold parts of the network still, with their normalisation statistics."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch

from bundle_trainer.components.freezing import keep_statistics, select
from bundle_trainer.errors import InputError
from bundle_trainer.runs.events import emit
from bundle_trainer.worker.loop.training import Training


class Freeze:
    """Freezes for `epochs`, or throughout. The epoch alone decides, so a resume needs no saved state."""

    def __init__(self, network: torch.nn.Module, patterns: Sequence[str], epochs: int | None) -> None:
        parameters, self._layers = select(network, patterns)
        self._parameters = [each for each in parameters if each.requires_grad]
        self._epochs = epochs
        self._total = sum(each.numel() for each in network.parameters() if each.requires_grad)
        self._trainable = self._total - sum(each.numel() for each in self._parameters)
        if not self._trainable:
            raise InputError("--freeze leaves nothing to train. Take the head back out, as in --freeze '!NAME'.")
        if not self._parameters and not self._layers:
            raise InputError("--freeze freezes nothing: `!NAME` only takes back. Put --freeze '*' before it.")
        self._thaw: ExitStack | None = None

    def on_epoch_begin(self, training: Training) -> None:
        wanted = self._epochs is None or training.trainer.state.epoch <= self._epochs
        if wanted and self._thaw is None:
            self._thaw = self._freeze(training)
            until = f", until the end of epoch {self._epochs}" if self._epochs else ""
            frozen = self._total - self._trainable
            emit("notice", f"Training {self._trainable:,} of {self._total:,} parameters; {frozen:,} are frozen{until}.")
        elif not wanted and self._thaw is not None:
            self._thaw.close()
            self._thaw = None
            emit("notice", f"Training all {self._total:,} parameters from here on.")

    def _freeze(self, training: Training) -> ExitStack:
        thaw = ExitStack()
        for layer in self._layers:  # The trainer calls train() on the whole network before every step.
            thaw.enter_context(layer.register_forward_pre_hook(keep_statistics))
        if training.ranks.size == 1:
            for parameter in self._parameters:
                parameter.requires_grad_(False)
                thaw.callback(parameter.requires_grad_, True)
        return thaw

    def on_gradients(self, training: Training) -> None:
        # DDP waits for a gradient of every parameter that it was built with, so they are computed and dropped.
        if self._thaw is not None and training.ranks.size > 1:
            for parameter in self._parameters:
                parameter.grad = None
