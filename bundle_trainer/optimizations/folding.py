"""Fold a network's batch norms and activations into its convolutions, for inference on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from monai.networks import blocks, nets
from monai.networks.layers import SkipConnection
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bundle_trainer.compat.torch import copy_sharing_weights, has_forward_hooks, map_leaves
from bundle_trainer.optimizations import layers
from bundle_trainer.optimizations.channels_last import Norms, Step, channels_first, convolution
from bundle_trainer.tensors import bare

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, layers.Conv3d)
_TRANSPOSED = (nn.ConvTranspose2d, nn.ConvTranspose3d, layers.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
# By name, since a planned bundle brings a class of its own.
_OWN_STATISTICS = ("InstanceNorm", "InstanceNorm2d", "InstanceNorm3d", "GroupNorm")
_SLOPES = (nn.PReLU, layers.PReLU)
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Dropout3d)
_NUMBERED = (blocks.UnetBasicBlock, blocks.UnetResBlock)
# None of these reads metadata, or cares how a tensor lies in memory.
_KNOWN = {
    *(nets.UNet, nets.DynUNet, nets.dynunet.DynUNetSkipLayer, blocks.UnetUpBlock, blocks.UnetOutBlock, *_NUMBERED),
    *(blocks.Convolution, blocks.ResidualUnit, blocks.ADN, SkipConnection, nn.Sequential, nn.ModuleList),
    *(*_CONVOLUTIONS, *_TRANSPOSED, *_BATCH_NORMS, *_SLOPES, nn.ReLU, nn.LeakyReLU, nn.Identity, nn.Dropout),
}


def can_fold(network: nn.Module) -> bool:
    """A hook may want to see the real layers, so a network with one is left alone. So is one that is compiled."""
    return torch.backends.mkldnn.is_available() and not any(
        has_forward_hooks(part) or "forward" in vars(part) or isinstance(part, torch.jit.ScriptModule)
        for part in network.modules()
    )


def is_known(network: Any) -> bool:
    """Tell whether every layer is known so well that the folded network needs no proof."""
    return (
        type(network) in (nets.UNet, nets.DynUNet)
        and can_fold(network)
        and all(
            type(part) in _KNOWN and getattr(part, "track_running_stats", True) and _pads_plainly(part)
            for part in network.modules()
        )
    )


def _pads_plainly(layer: nn.Module) -> bool:
    return getattr(layer, "padding_mode", "zeros") == "zeros" and not isinstance(getattr(layer, "padding", 0), str)


def _is_convolution(layer: Any) -> bool:
    return (
        type(layer) in (*_CONVOLUTIONS, *_TRANSPOSED) and layer.weight.dtype == torch.float32 and _pads_plainly(layer)
    )


def _is_chain(part: nn.Module) -> bool:
    return type(part).forward is nn.Sequential.forward


def _in_order(part: Any) -> Iterator[nn.Module]:
    """Yield the layers that do anything, of chains within chains."""
    if _is_chain(part):
        for each in part:
            yield from _in_order(each)
    elif type(part) not in _IDLE:
        yield part


def _slope(layer: Any) -> float | None:
    if type(layer) in _SLOPES and layer.num_parameters == 1:
        return float(layer.weight.item())
    return 0.0 if type(layer) is nn.ReLU else layer.negative_slope if type(layer) is nn.LeakyReLU else None


def _steps(chain: list[Any], dtype: torch.dtype) -> Iterator[Step]:
    """Yield one step for a convolution with the batch norm and the activation that follow it."""
    while chain:
        if not _is_convolution(layer := chain.pop(0)):
            yield layer
            continue
        if chain and type(chain[0]) in _BATCH_NORMS and chain[0].running_mean is not None and layer.groups == 1:
            layer = fuse_conv_bn_eval(layer, chain.pop(0), transpose=layer.transposed)
        if (slope := _slope(chain[0]) if chain else None) is not None:
            chain.pop(0)
        yield convolution(layer, slope, dtype)
        if chain and type(chain[0]).__name__ in _OWN_STATISTICS:
            yield partial(_in_place, chain.pop(0))


def _in_place(norm: nn.Module, x: torch.Tensor) -> Any:
    """Nothing else holds what a chain's convolution has just given."""
    with Norms(in_place=True):
        return norm(x)


class _Forward:
    """Stands in for the `forward` of a chain or a convolution. Most lie within another chain, and are never called."""

    def __init__(self, part: nn.Module, dtype: torch.dtype) -> None:
        self._chain, self._dtype = list(_in_order(part)), dtype

    @cached_property
    def _steps(self) -> list[Step]:
        return list(_steps(list(self._chain), self._dtype))

    def __call__(self, input: Any) -> Any:
        for step in self._steps:
            input = step(input)
        return input


def folded(network: nn.Module, dtype: torch.dtype = torch.float32) -> Callable[[torch.Tensor], Any]:
    """Return what gives a network's outputs most quickly, computing in `dtype`, until its weights change.

    Every layer keeps its place and its class, since a bundle's own code may ask for either.
    """
    twin = copy_sharing_weights(network).eval()
    for block in [part for part in twin.modules() if type(part) in _NUMBERED]:
        for number in (each for each in "123" if hasattr(block, f"conv{each}")):
            setattr(
                block, f"conv{number}", nn.Sequential(*(getattr(block, name + number) for name in ("conv", "norm")))
            )
            setattr(block, f"norm{number}", nn.Identity())
    for part in twin.modules():
        if _is_chain(part) or _is_convolution(part):
            part.forward = _Forward(part, dtype)

    def plain(output: torch.Tensor) -> torch.Tensor:
        return channels_first(output, torch.float32 if output.dtype == dtype else output.dtype)

    @torch.no_grad()
    def infer(x: torch.Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16), Norms():
            outputs = twin(x)
        return map_leaves(torch.Tensor, plain, outputs)

    return infer


def is_cpu_batch(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_cpu and x.dtype == torch.float32 and x.ndim in (4, 5)


def for_inference(network: nn.Module) -> Callable[..., Any]:
    """Return a known network folded, for batches that may have metadata."""
    twin = folded(network)

    def infer(x: Any) -> Any:
        if is_cpu_batch(x) and not torch.is_autocast_enabled("cpu"):
            with suppress(RuntimeError):  # A kernel that oneDNN lacks on some processor must not end a run.
                return layers.like(twin(bare(x)), x)
        return network(x)

    return infer
