"""Apply `--amp`, `--channels-last` and `--non-blocking` to built engines."""

from collections.abc import Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedEvaluator, SupervisedTrainer
from torch.overrides import TorchFunctionMode

from bundle_trainer.autoconfig.template.scripts.precision import has_bfloat16
from bundle_trainer.compat.torch import map_leaves
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.settings import Settings

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def set_precision(engines: Sequence[Engine], settings: Settings, device: torch.device) -> None:
    wanted = True if settings.amp_dtype else settings.amp
    bfloat16 = settings.amp_dtype == "bfloat16"
    if bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use --amp-dtype float16.")
    if settings.amp is False or (settings.amp_dtype == "float16" and device.type == "cuda"):
        for network in _in_own_bfloat16(getattr(engines[0], "network", None)):
            network.bfloat16_on = None
    for engine in engines:
        if settings.non_blocking is not None:
            engine.non_blocking = settings.non_blocking
        if device.type != "cuda":
            engine.amp = False  # MONAI's `amp` means CUDA, whatever the device.
            if bfloat16 and device.type == "cpu":
                _autocast_on_cpu(engine)
        elif wanted is not None:
            engine.amp = wanted
            if settings.amp_dtype:
                engine.amp_kwargs = {**engine.amp_kwargs, "dtype": getattr(torch, settings.amp_dtype)}
    if bfloat16 and device.type == "cuda":
        engines[0].add_event_handler(Events.STARTED, scale_nothing)
        for engine in engines:
            if isinstance(engine, SupervisedTrainer | SupervisedEvaluator):
                engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, widen_outputs)


def _in_own_bfloat16(network: Any) -> list[Any]:
    """A planned network turns to bfloat16 by itself, on the kind of device that it names."""
    parts = network.modules() if isinstance(network, torch.nn.Module) else ()
    return [part for part in parts if getattr(part, "bfloat16_on", None)]


def precision_of(trainer: Engine, network: torch.nn.Module, settings: Settings, device: torch.device) -> str:
    """Return the type in which training computes, by the trainer's doing or by the network's own."""
    if any(has_bfloat16(device, part.bfloat16_on) for part in _in_own_bfloat16(network)):
        return "bfloat16"
    if getattr(trainer, "amp", False):
        return str(getattr(trainer, "amp_kwargs", {}).get("dtype", torch.float16)).removeprefix("torch.")
    is_cast = settings.amp_dtype == "bfloat16" and device.type == "cpu" and hasattr(trainer, "inferer")
    return "bfloat16" if is_cast else "float32"


def scale_nothing(trainer: Engine) -> None:
    """bfloat16 does not overflow, but MONAI only autocasts when the trainer has a scaler."""
    trainer.scaler = torch.GradScaler("cuda", enabled=False)


def widen_outputs(engine: Engine) -> None:
    """Metrics and postprocessing may use NumPy, which has no bfloat16."""
    if isinstance(output := engine.state.output, dict) and "pred" in output:
        output["pred"] = map_leaves(torch.Tensor, _widen, output["pred"])


class _ThinVolumesInFloat32(TorchFunctionMode):
    """On the CPU, torch 2.13 gives a wrong gradient for a 3D convolution in bfloat16 with a side of 2 or less."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv3d, torch.conv_transpose3d) and args and min(args[0].shape[-3:]) <= 2:
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def _autocast_on_cpu(engine: Engine) -> None:
    if not hasattr(engine, "inferer"):
        emit("warning", f"--amp-dtype has no effect on {type(engine).__name__}, which has no inferer.")
        return
    inferer = engine.inferer

    def infer(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16), _ThinVolumesInFloat32():
            output = inferer(*args, **kwargs)
        return map_leaves(torch.Tensor, _widen, output)

    engine.inferer = infer


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def use_channels_last(network: torch.nn.Module) -> None:
    """Lay out 2D and 3D kernels channels-last. A convolution's output follows its kernel."""
    kernels = [parameter for parameter in network.parameters() if parameter.ndim in _CHANNELS_LAST]
    for kernel in kernels:
        kernel.data = kernel.data.to(memory_format=_CHANNELS_LAST[kernel.ndim])
    if not kernels:
        emit("warning", "--channels-last has no effect: the network has no 2D or 3D convolution.")
