"""Find the parts of a training: this process's place, the step, the optimizers and the network itself."""

import torch
import torch.distributed as dist
from ignite.engine import Engine, State

from bundle_trainer.compat.torch import uncompiled


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def step_in_epoch(state: State) -> int:
    """Count the epoch's steps so far. After its last one, that is 0 again."""
    return state.iteration % state.epoch_length if state.epoch_length else state.iteration


def optimizers_of(trainer: Engine) -> list[torch.optim.Optimizer]:
    return list(dict.fromkeys(part for part in vars(trainer).values() if isinstance(part, torch.optim.Optimizer)))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def unwrap(network: torch.nn.Module) -> torch.nn.Module:
    """Return the network inside DDP and `torch.compile`, whose keys have no prefix."""
    while True:
        if isinstance(network, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            network = network.module
        elif (inner := uncompiled(network)) is not None:
            network = inner
        else:
            return network
