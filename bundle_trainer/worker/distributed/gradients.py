"""Average gradients over the ranks for networks that DDP cannot serve, since it must see their forward pass."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from bundle_trainer.compat.torch import after_this_backward


def average_after_backward(modules: Sequence[torch.nn.Module], parameters: Sequence[torch.nn.Parameter]) -> None:
    """Start from rank 0's tensors, and average the gradients of `parameters` whenever a backward pass reached any.

    A GAN's loss holds the discriminator itself, and a detector is used through its methods, so neither would go
    through a wrapper.
    """
    for tensor in (each for module in modules for each in (*module.parameters(), *module.buffers())):
        dist.broadcast(tensor.detach(), 0)
    reached: set[int] = set()

    def note(parameter: torch.Tensor) -> None:
        if not reached:
            after_this_backward(average)
        reached.add(id(parameter))

    def average() -> None:
        # Ranks may take different branches, so they first agree on which gradients there are.
        counts = torch.tensor([id(each) in reached for each in parameters], device=parameters[0].device).int()
        reached.clear()
        dist.all_reduce(counts)
        chosen = [each for each, count in zip(parameters, counts.tolist(), strict=True) if count]
        flat = torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in chosen])
        dist.all_reduce(flat)
        parts = flat.div_(dist.get_world_size()).split([each.numel() for each in chosen])
        for parameter, part in zip(chosen, parts, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))

    for parameter in parameters:
        parameter.register_post_accumulate_grad_hook(note)
