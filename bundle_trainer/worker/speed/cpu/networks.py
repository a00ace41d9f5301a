"""Quicker ways through whole networks on the CPU, for those of MONAI whose every layer is known."""

from collections.abc import Iterator
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai import losses
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.inferers import SimpleInferer, SlidingWindowInferer
from monai.networks import blocks, eval_mode, nets
from monai.networks.layers import SkipConnection
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from bundle_trainer.compat.torch import copy_sharing_weights, has_forward_hooks
from bundle_trainer.components.parts import unwrap
from bundle_trainer.tensors import bare
from bundle_trainer.worker.context import WorkerContext
from bundle_trainer.worker.loop.training import Training
from bundle_trainer.worker.speed.cpu import layers
from bundle_trainer.worker.speed.unit import Unit, on_cpu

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
_LOSSES = (losses.DiceLoss, losses.DiceCELoss, losses.DiceFocalLoss)


def _is_known(network: Any) -> bool:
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


def _is_cpu_batch(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_cpu and x.dtype == torch.float32 and x.ndim in (4, 5)


class _Folding:
    """Stands in for an evaluator's inferer, and hands it the folded network."""

    def __init__(self, inferer: Any) -> None:
        self.inferer = inferer
        self._twin: nn.Module | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("inferer"), name)

    def forget(self) -> None:
        self._twin = None

    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        own = unwrap(network)
        if args or kwargs or not _is_cpu_batch(inputs) or torch.is_autocast_enabled("cpu") or not _is_known(own):
            return self.inferer(inputs, network, *args, **kwargs)
        twin = self._twin = self._twin or folded(own)
        return self.inferer(inputs, lambda x: layers.like(twin(bare(x)).contiguous(), x))


def fold_for_validation(evaluator: Any) -> bool:
    fits = (
        type(evaluator) is SupervisedEvaluator
        and evaluator.mode is eval_mode
        and type(evaluator.inferer) in (SimpleInferer, SlidingWindowInferer)
        and _is_known(unwrap(evaluator.network))
        and torch.backends.mkldnn.is_available()
    )
    if fits:
        evaluator.inferer = _Folding(evaluator.inferer)
        evaluator.add_event_handler(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, evaluator.inferer.forget)
    return fits


class _BareInferer(SimpleInferer):
    def __call__(self, inputs: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_cpu_batch(inputs) or not _is_known(unwrap(network)):
            return network(inputs, *args, **kwargs)
        output = network(bare(inputs), *args, **kwargs)
        return [layers.like(each, inputs) for each in output] if type(output) is list else layers.like(output, inputs)


def train_on_bare_tensors(trainer: Engine) -> bool:
    """Put the metadata back after the network, instead of carrying it through each layer and through the loss."""
    fits = (
        type(trainer) is SupervisedTrainer
        and type(trainer.inferer) is SimpleInferer
        and _is_known(unwrap(trainer.network))
    )
    if fits:
        trainer.inferer = _BareInferer()
        if type(trainer.loss_function) in _LOSSES:
            trainer.loss_function.register_forward_pre_hook(lambda _, args: tuple(map(bare, args)))
    return fits


class BareTraining(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, training: Training) -> Iterator[str]:
        if train_on_bare_tensors(training.trainer):
            yield "no metadata inside the network"


class FoldedValidation(Unit[Training]):
    def applies(self, context: WorkerContext) -> bool:
        return on_cpu(context)

    def apply(self, training: Training) -> Iterator[str]:
        if fold_for_validation(training.evaluator):
            yield "a folded network for validation"
