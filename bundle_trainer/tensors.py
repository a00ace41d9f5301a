"""Take a tensor out of MONAI's MetaTensor. This needs nothing but torch."""

from typing import Any

import torch


def bare(values: Any) -> torch.Tensor:
    """Return a tensor or an array as a tensor without metadata. It shares their memory and their gradient."""
    tensor = values if isinstance(values, torch.Tensor) else torch.as_tensor(values)
    return tensor.as_subclass(torch.Tensor)
