"""Muon (Jordan et al. 2024) for the kernels of a convolutional network, with Adam for its other parameters.

torch's own Muon takes only matrices, and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch

# Lets one `lr`, of the size that suits Adam, serve both.
_KERNEL_RATE = 5.0
_ADAM_BETA2, _EPSILON = 0.999, 1e-8


def orthogonalise(update: torch.Tensor) -> torch.Tensor:
    """Bring a kernel's singular values near 1, by five steps of a Newton-Schulz iteration."""
    matrix = update.flatten(1)
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + _EPSILON)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).reshape(update.shape)


class Muon(torch.optim.Optimizer):
    """Norms, biases and the 1×1×1 output layer get Adam, without weight decay."""

    def __init__(self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.05) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["momentum"], group["weight_decay"])

    def _update(self, weights: torch.Tensor, gradient: torch.Tensor, lr: float, momentum: float, decay: float) -> None:
        state, is_kernel = self.state[weights], weights.shape[2:].numel() > 1
        if not state:
            state["mean"] = torch.zeros_like(weights)
            state |= {} if is_kernel else {"square": torch.zeros_like(weights), "step": 0}
        mean = state["mean"].lerp_(gradient, 1 - momentum)
        if is_kernel:
            rate = _KERNEL_RATE * lr
            weights.mul_(1 - rate * decay).add_(orthogonalise(gradient.lerp(mean, momentum)), alpha=-rate)
        else:
            state["step"] += 1
            square = state["square"].lerp_(gradient.square(), 1 - _ADAM_BETA2) / (1 - _ADAM_BETA2 ** state["step"])
            weights.addcdiv_(mean, square.sqrt() + _EPSILON, value=-lr / (1 - momentum ** state["step"]))
