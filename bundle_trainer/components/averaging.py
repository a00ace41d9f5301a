"""`--ema`: a callback that validates and saves a moving average of the weights."""

from typing import Any

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from bundle_trainer.components.loop import Loop
from bundle_trainer.components.parts import parameters_of
from bundle_trainer.errors import InputError


class AverageWeights:
    """Averages parameters and normalisation statistics after each update. Training itself never sees the average."""

    shared_state = True

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 < decay < 1:
            raise InputError(f"AverageWeights needs a decay between 0 and 1, such as 0.999, not {decay}.")
        self.decay, self._updates = decay, 0
        self._average: dict[str, torch.Tensor] = {}
        self._trained: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_optimizer_step(self, training: Loop) -> None:
        weights = floating_weights(training.network)
        if {*map(id, weights.values())}.isdisjoint(map(id, parameters_of(training.optimizer))):
            return  # The update of another network, such as a discriminator.
        self._updates += 1
        self._average = {
            name: self._average[name].to(each.device) if self._average else each.detach().clone()
            for name, each in weights.items()
        }
        # A short memory at first, or the early weights would stay in the average for thousands of updates.
        decay = min(self.decay, self._updates / (self._updates + 9))
        get_ema_multi_avg_fn(decay)(list(self._average.values()), list(weights.values()), self._updates)

    @torch.no_grad()
    def on_eval_begin(self, training: Loop) -> None:
        if self._average:
            weights = floating_weights(training.network)
            self._trained = [(each, each.clone()) for each in weights.values()]
            for name, each in weights.items():
                each.copy_(self._average[name])

    @torch.no_grad()
    def on_eval_end(self, training: Loop) -> None:
        for each, trained in self._trained:
            each.copy_(trained)
        self._trained = []

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._updates, "average": self._average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updates, self._average = state["updates"], dict(state["average"])


def floating_weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    state = network.state_dict(keep_vars=True)
    return {name: each for name, each in state.items() if isinstance(each, torch.Tensor) and each.is_floating_point()}
