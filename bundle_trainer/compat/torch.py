"""Reach into torch: its modules, optimizers, autograd, loaders and process groups."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

from bundle_trainer.compat.patching import replaced_attribute


def cpu_has_bfloat16() -> bool:
    """Tell whether the processor has instructions for bfloat16. Any other emulates it, at a loss."""
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


def packed_convolution(
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Sequence[Any],
    slope: float | None,
    transposed: bool = False,
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return oneDNN's convolution, and with a `slope` the leaky ReLU after it. Its outputs have their channels last.

    `geometry` is the padding, if `transposed` the output padding, the stride, the dilation and the groups.
    """
    onednn, packed = torch.ops.mkldnn, list[torch.Tensor]()
    pack = onednn._reorder_convolution_transpose_weight if transposed else onednn._reorder_convolution_weight
    run = onednn._convolution_transpose_pointwise if transposed else onednn._convolution_pointwise.default
    activation = ("none", []) if slope is None else ("leaky_relu", [slope]) if slope else ("relu", [])

    def convolve(x: torch.Tensor) -> torch.Tensor:
        if not packed:  # Only an input's shape tells in which order oneDNN wants the weights.
            packed.append(pack(weight, *geometry, list(x.shape)))
        result: torch.Tensor = run(x, packed[0], bias, *geometry, *activation, "")
        return result

    return convolve


def map_leaves(kind: type, convert: Callable[[Any], Any], nested: Any) -> Any:
    """Return nested dicts, lists and tuples with each value of `kind` converted."""
    return _pytree.tree_map_only(kind, convert, nested)


def join_leaves(join: Callable[[Any], Any], alike: Sequence[Any]) -> Any:
    """Return one nested value for several of the same form, with what `join` makes of the leaves in each place."""
    return _pytree.tree_map(lambda *leaves: join(leaves), *alike)


def leaves_of(nested: Any) -> list[Any]:
    return _pytree.tree_leaves(nested)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """Return the module inside the result of `torch.compile`, or None for any other module."""
    return module._modules.get("_orig_mod")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def copy_sharing_weights(module: nn.Module) -> nn.Module:
    """Copy the tree of modules, but not their weights."""
    outline = copy.copy(module)
    children = module._modules.items()
    outline._modules = {name: copy_sharing_weights(child) for name, child in children if child is not None}
    return outline


def watching_state_dicts(note: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Within the block, call `note` with each state dict that any module is about to load."""
    stock = nn.Module.load_state_dict

    @wraps(stock)
    def load_state_dict(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        note(state_dict)
        return stock(module, state_dict, *args, **kwargs)

    return replaced_attribute(nn.Module, "load_state_dict", load_state_dict)


def writable_view(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Reshape a result of an autograd function. A true view of one could not be changed in place."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def after_this_backward(action: Callable[[], None]) -> None:
    """From inside a backward pass, call `action` when that pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def run_what_fails_to_compile() -> None:
    """Let code that `torch.compile` cannot handle run as before."""
    torch._dynamo.config.suppress_errors = True


def switch_to_fused(optimizer: torch.optim.Optimizer) -> None:
    """Make a built optimizer that has no state yet what `fused=True` would have made it."""
    for group in (*optimizer.param_groups, optimizer.defaults):
        group["fused"] = True
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def skips_this_update(optimizer: Any) -> bool:
    """A scaler calls a fused optimizer even after an overflow, and leaves it to skip the update."""
    return bool(getattr(optimizer, "found_inf", False))


def unscale_now(optimizer: Any) -> None:
    """Unscale the gradients that a scaler has left for a fused optimizer to unscale in its update."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is None:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.div_(scale.to(parameter.device))
    optimizer.grad_scale = None


def kill_loader_workers(iterator: Any) -> None:
    """End the worker processes behind a DataLoader's iterator, if it has any."""
    if not hasattr(iterator, "_shutdown_workers"):
        return
    if iterator._worker_pids_set:  # Otherwise torch would report the deaths as a failure.
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    for worker in iterator._workers:
        worker.kill()
    iterator._shutdown_workers()


def retire_ddp(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Make a DDP let go of its network, so that another can take it."""
    wrapper._remove_autograd_hooks()


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    """Change how long a process group waits for its ranks. None is the default group."""
    dist.distributed_c10d._set_pg_timeout(timeout, group)
