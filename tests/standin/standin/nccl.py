"""Let gloo pass for NCCL, which takes only the tensors of its rank's own device."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from standin import machine
from standin.tensors import tensors_in, where, without_rules

_COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce", "gather", "all_gather_into_tensor")
_asked_for = []


def _is_nccl(group):
    return _asked_for[-1:] == ["nccl"] and group in (None, dist.group.WORLD)


def _checked(collective):
    def call(*args, **kwargs):
        group = kwargs.get("group") or next((each for each in args if isinstance(each, dist.ProcessGroup)), None)
        for tensor in tensors_in([args, list(kwargs.values())]) if _is_nccl(group) else ():
            if where(tensor) != torch.device("cuda", machine.state.current):
                raise RuntimeError(f"No backend type associated with device {where(tensor)} ({collective.__name__})")
        return collective(*args, **kwargs)

    return call


def install():
    stock_init, stock_backend, stock_wrap = dist.init_process_group, dist.get_backend, DistributedDataParallel.__init__

    def init_process_group(backend=None, **kwargs):
        _asked_for.append(backend)
        stock_init("gloo", **kwargs)

    def wrap(self, module, device_ids=None, output_device=None, **kwargs):
        if device_ids and {where(each) for each in module.parameters()} != {machine.named(device_ids[0])}:
            raise ValueError("DistributedDataParallel's device_ids are not where the module is.")
        with without_rules():
            stock_wrap(self, module, **kwargs)

    dist.init_process_group = init_process_group
    dist.get_backend = lambda group=None: "nccl" if _is_nccl(group) else stock_backend(group)
    dist.is_nccl_available = lambda: True
    for name in _COLLECTIVES:
        setattr(dist, name, _checked(getattr(dist, name)))
    DistributedDataParallel.__init__ = wrap
