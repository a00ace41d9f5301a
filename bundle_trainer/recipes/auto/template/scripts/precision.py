"""Tell whether training is to compute in bfloat16."""

import torch


def has_bfloat16(device: torch.device, planned_for: str | None) -> bool:
    if device.type != planned_for:
        return False
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
