"""Choose the types in which a device computes, and keep cuDNN from timing kernels in vain."""

from collections.abc import Callable

import torch
from ignite.engine import Engine, Events


def has_bfloat16(device: torch.device, planned_for: str | None) -> bool:
    """`planned_for` is "cpu" or "gpu". In a config, "cuda" would be taken for the device to train on."""
    if device.type == "cuda":
        return planned_for == "gpu" and torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == planned_for


def compute(
    forward: Callable[[torch.Tensor], torch.Tensor], image: torch.Tensor, training: bool, in_bfloat16: bool
) -> torch.Tensor:
    """float16 ends at 65,504. Training's scaler skips a step that goes beyond, and a prediction is made again."""
    if in_bfloat16:
        with torch.autocast(image.device.type, torch.bfloat16):
            return forward(image)
    outputs = forward(image)
    if training or outputs.dtype != torch.float16 or outputs.isfinite().all():
        return outputs
    with torch.autocast(image.device.type, enabled=False):
        return forward(image)


def has_float16(device: torch.device) -> bool:
    """Tensor cores came with the V100 and the T4."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7


def trains_in_float16(device: torch.device | str, amp: bool, bfloat16_on: str | None) -> bool:
    """float16 needs the trainer to scale the loss. The network turns to bfloat16 by itself, which needs no scaling."""
    device = torch.device(device)
    return amp and has_float16(device) and not has_bfloat16(device, bfloat16_on)


class PauseAutotuning:
    """A handler for an evaluator whose inputs have many sizes. cuDNN would time all its kernels again for each."""

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.STARTED, self._pause)
        evaluator.add_event_handler(Events.COMPLETED, self._resume)

    def _pause(self) -> None:
        self._was, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False

    def _resume(self) -> None:
        torch.backends.cudnn.benchmark = self._was
