"""Muon (Jordan et al. 2024) for the kernels of a convolutional network, with Adam for its other parameters.

torch's own Muon takes only matrices, and works in bfloat16, which most CPUs emulate slowly. A GPU takes longer to be
handed one of these small operations than to do it, so each is applied to many tensors at once.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

# Lets one `lr`, of the size that suits Adam, serve both.
_KERNEL_RATE = 5.0
_ADAM_BETA2, _EPSILON = 0.999, 1e-8


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Bring the singular values of each matrix of a stack near 1, by five steps of a Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + _EPSILON)
    x = x.mT if tall else x
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).contiguous()


class Muon(torch.optim.Optimizer):
    """Norms, biases and the 1×1×1 output layer get Adam, without weight decay."""

    def __init__(self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.05) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [each for each in group["params"] if each.grad is not None]
            if kernels := [each for each in trained if _is_kernel(each)]:
                self._muon(kernels, _KERNEL_RATE * group["lr"], group["momentum"], group["weight_decay"])
            if others := [each for each in trained if not _is_kernel(each)]:
                self._adam(others, group["lr"], group["momentum"])

    def _averaged(self, parameters: list[Any], name: str, values: Any, decay: float) -> list[torch.Tensor]:
        """Update a moving average that each parameter has in its state."""
        for each in parameters:
            if name not in self.state[each]:
                self.state[each][name] = torch.zeros_like(each)
        averages = [self.state[each][name] for each in parameters]
        torch._foreach_lerp_(averages, values, 1 - decay)
        return averages

    def _muon(self, kernels: list[Any], rate: float, momentum: float, decay: float) -> None:
        gradients = [each.grad for each in kernels]
        updates = list(torch._foreach_lerp(gradients, self._averaged(kernels, "mean", gradients, momentum), momentum))
        by_shape = defaultdict(list)
        for place, update in enumerate(updates):
            by_shape[len(update), update.shape[1:].numel()].append(place)
        for (rows, columns), places in by_shape.items():
            # The order of a matrix's columns is of no account, so a channels-last kernel is read as it lies in memory.
            stack = torch.stack([updates[place].as_strided((rows, columns), (columns, 1)) for place in places])
            for place, matrix in zip(places, orthogonalise(stack), strict=True):
                updates[place] = matrix.as_strided(updates[place].shape, updates[place].stride())
        torch._foreach_mul_(kernels, 1 - rate * decay)
        torch._foreach_add_(kernels, updates, alpha=-rate)

    def _adam(self, parameters: list[Any], lr: float, momentum: float) -> None:
        gradients = [each.grad for each in parameters]
        means = self._averaged(parameters, "mean", gradients, momentum)
        squares = self._averaged(parameters, "square", torch._foreach_mul(gradients, gradients), _ADAM_BETA2)
        for each in parameters:
            self.state[each]["step"] = self.state[each].get("step", 0) + 1
        steps = [self.state[each]["step"] for each in parameters]
        deviations = torch._foreach_div(squares, [1 - _ADAM_BETA2**step for step in steps])
        torch._foreach_sqrt_(deviations)
        torch._foreach_add_(deviations, _EPSILON)
        torch._foreach_addcdiv_(parameters, means, deviations, [-lr / (1 - momentum**step) for step in steps])


def _is_kernel(parameter: torch.Tensor) -> bool:
    return parameter.shape[2:].numel() > 1
