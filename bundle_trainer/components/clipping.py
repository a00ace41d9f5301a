"""`--clip-grad`: a callback that limits the length of the gradient."""

import torch

from bundle_trainer.components.loop import Loop
from bundle_trainer.components.parts import parameters_of
from bundle_trainer.errors import InputError


class ClipGradients:
    """Scales an optimizer's gradients down together, to a norm of at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        if not max_norm > 0:
            raise InputError(f"ClipGradients needs a max_norm above 0, not {max_norm}.")
        self.max_norm = max_norm

    def on_gradients(self, training: Loop) -> None:
        torch.nn.utils.clip_grad_norm_(parameters_of(training.optimizer), self.max_norm)
