"""Fold a network's norms into its convolutions for inference on the CPU, if its every layer is known."""

from collections.abc import Callable
from typing import Any

import torch
from monai.networks import blocks, nets
from monai.networks.layers import SkipConnection
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bundle_trainer.compat.torch import copy_sharing_weights, has_forward_hooks
from bundle_trainer.optimizations import layers
from bundle_trainer.tensors import bare

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, layers.Conv3d)
_TRANSPOSED = (nn.ConvTranspose2d, nn.ConvTranspose3d, layers.ConvTranspose3d)
_BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
_SLOPES = (nn.PReLU, layers.PReLU)
_NUMBERED = (blocks.UnetBasicBlock, blocks.UnetResBlock)
# None of these reads metadata, or cares how a tensor lies in memory.
_KNOWN = {
    *(nets.UNet, nets.DynUNet, nets.dynunet.DynUNetSkipLayer, blocks.UnetUpBlock, blocks.UnetOutBlock, *_NUMBERED),
    *(blocks.Convolution, blocks.ResidualUnit, blocks.ADN, SkipConnection, nn.Sequential, nn.ModuleList),
    *(*_CONVOLUTIONS, *_TRANSPOSED, *_BATCH_NORMS, *_SLOPES, nn.ReLU, nn.LeakyReLU, nn.Identity, nn.Dropout),
}


def is_known(network: Any) -> bool:
    """A hook may want to see the real layers, so a network with one is left alone."""
    return type(network) in (nets.UNet, nets.DynUNet) and all(
        type(part) in _KNOWN
        and not (has_forward_hooks(part) or "forward" in vars(part))
        and getattr(part, "track_running_stats", True)
        and getattr(part, "padding_mode", "zeros") == "zeros"
        and not isinstance(getattr(part, "padding", 0), str)
        for part in network.modules()
    )


def _layout(rank: int) -> torch.memory_format:
    return torch.channels_last_3d if rank == 5 else torch.channels_last


class _ChannelsLast(nn.Module):
    """A convolution in oneDNN's own layout, which spares it a copy of its input and one of its output."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = layer.weight.detach().to(memory_format=_layout(layer.weight.ndim))
        self.rest = layer.bias, layer.padding, layer.stride, layer.dilation, layer.groups

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.mkldnn_convolution(x, self.weight, *self.rest)


def _fold(block: nn.Module, holder: nn.Module, name: str) -> None:
    """Move the norm `holder.name`, which directly follows `block.conv`, into that convolution's weights."""
    norm, layer = getattr(holder, name, None), block.get_submodule("conv")
    if isinstance(norm, _BATCH_NORMS) and layer.groups == 1:
        block.conv = fuse_conv_bn_eval(layer, norm, transpose=type(layer) in _TRANSPOSED)  # type: ignore[type-var]
        setattr(holder, name, nn.Identity())


def _starts_with_norm(block: nn.Module) -> bool:
    """Tell whether a `Convolution` block normalises right after it has convolved."""
    following = [name for name, _ in getattr(block, "adn", nn.Module()).named_children()]
    return following[:1] == ["N"]


def folded(network: nn.Module) -> nn.Module:
    """Return a network, for inference with today's weights, whose norms are part of its convolutions."""
    twin = copy_sharing_weights(network).eval()
    for part in list(twin.modules()):
        if type(part) is blocks.Convolution and _starts_with_norm(part):
            _fold(part, part.get_submodule("adn"), "N")
        for number in "123" if type(part) in _NUMBERED else ():
            if hasattr(part, f"conv{number}"):
                _fold(getattr(part, f"conv{number}"), part, f"norm{number}")
    for part in list(twin.modules()):
        for name, layer in list(part.named_children()):
            if isinstance(layer, nn.PReLU) and layer.num_parameters == 1:
                setattr(part, name, nn.LeakyReLU(layer.weight.item(), inplace=True))
            elif type(layer) in _CONVOLUTIONS and max(layer.weight.shape[:2]) > layers.FEW_CHANNELS:  # type: ignore[index]
                setattr(part, name, _ChannelsLast(layer))
    return twin


def is_cpu_batch(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_cpu and x.dtype == torch.float32 and x.ndim in (4, 5)


def for_inference(network: nn.Module) -> Callable[..., Any]:
    """Return what gives a network's outputs most quickly, with today's weights."""
    if not is_known(network):
        return network
    twin = folded(network)

    def infer(x: Any) -> Any:
        if not is_cpu_batch(x) or torch.is_autocast_enabled("cpu"):
            return network(x)
        return layers.like(twin(bare(x)).contiguous(), x)

    return infer
