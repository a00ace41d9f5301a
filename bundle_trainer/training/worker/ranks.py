"""Keep several ranks in step: their decisions, their networks and their handlers."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch.nn.parallel import DistributedDataParallel

from bundle_trainer.compat.ignite import handlers_of
from bundle_trainer.compat.monai import has_supervised_step
from bundle_trainer.compat.torch import after_this_backward, set_group_timeout
from bundle_trainer.components.parts import optimizers_of, parameters_of, place, unwrap
from bundle_trainer.errors import InputError

T = TypeVar("T")
_SETTING_UP = timedelta(hours=2)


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


class Ranks:
    """This process's place among the others. With one process, every method returns what it is given."""

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = place()
        self.first, self._timeout = self.rank == 0, timedelta(seconds=timeout)
        if self.size > 1:
            # Decisions travel between the hosts, so that agreeing on one never waits for a GPU.
            self._hosts = dist.new_group(backend="gloo", timeout=max(self._timeout, _SETTING_UP))
            dist.barrier(self._hosts)

    def limit_waits(self) -> None:
        """Hold the ranks to `--rank-timeout` from now on. They may finish filling their caches far apart."""
        for group in (self._hosts, None) if self.size > 1 else ():
            set_group_timeout(group, self._timeout)

    def sum(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self._hosts)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def of_first(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        return self.gather(value)[0]

    def share_weights(self, network: torch.nn.Module) -> None:
        """Give every rank all of rank 0's network."""
        if self.size > 1:
            for parameter in network.parameters():
                dist.broadcast(parameter.detach(), 0)
        self.share_buffers(network)

    def share_buffers(self, network: torch.nn.Module) -> None:
        """Give every rank rank 0's normalisation statistics, so that the score is that of the saved weights."""
        if self.size > 1:
            for buffer in network.buffers():
                dist.broadcast(buffer, 0)


class AddedDDP(DistributedDataParallel):
    """The DDP that `bt` supplies. One that `searches` looks for unused parameters in every step."""

    def __init__(self, network: torch.nn.Module, device: torch.device, searches: bool) -> None:
        device_ids = [device] if device.type == "cuda" else None
        super().__init__(network, device_ids=device_ids, find_unused_parameters=searches)


def wrap_networks(trainer: Engine, evaluator: Engine | None, device: torch.device) -> None:
    """Keep the trained networks equal on all ranks, unless the bundle does, and take the evaluator's out of DDP."""
    # The ids of the parameters that train, less those that the bundle has wrapped in DDP itself.
    trained = {id(p) for each in optimizers_of(trainer) for p in parameters_of(each) if p.requires_grad}
    modules = {name: part for name, part in vars(trainer).items() if isinstance(part, torch.nn.Module)}
    for module in modules.values():
        for inner in module.modules():
            if isinstance(inner, DistributedDataParallel):
                trained -= {id(p) for p in inner.parameters()}
    owners = {name: module for name, module in modules.items() if trained & set(map(id, module.parameters()))}
    owned = {id(p): p for module in owners.values() for p in module.parameters() if id(p) in trained}
    # Only MONAI's own step is known to call its network, and to use nothing else of it.
    if list(owners) == ["network"] and has_supervised_step(trainer):
        trainer.network = AddedDDP(owners["network"], device, searches=True)
    elif owners:
        average_after_backward(list(owners.values()), list(owned.values()))
    if trained - owned.keys():
        raise InputError(
            "The optimizer trains parameters that belong to none of the trainer's networks, so `bt` cannot keep "
            "the ranks equal. Give the bundle a multi_gpu_train config that wraps them, or train on one device."
        )
    # Ranks validate different numbers of cases, and DDP expects every rank at its next forward pass.
    for name, part in dict(vars(evaluator) if evaluator else {}).items():
        if isinstance(part, DistributedDataParallel):
            setattr(evaluator, name, unwrap(part))


def restore_handlers(ranks: Ranks, engines: Sequence[Engine], handlers: Sequence[Any]) -> None:
    """Attach here each of `handlers` that rank 0 has and that an overlay cut from this rank."""
    for engine in engines:
        present = [any(handler is other for other in handlers_of(engine)) for handler in handlers]
        for handler, here, there in zip(handlers, present, ranks.of_first(present), strict=True):
            if there and not here:
                handler.attach(engine)
