"""Turn tensors into plainer values: without MONAI's metadata, or as the numbers that JSON can hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def bare(values: Any) -> torch.Tensor:
    """Return a tensor or an array as a tensor without metadata. It shares their memory and their gradient."""
    tensor = values if isinstance(values, torch.Tensor) else torch.as_tensor(values)
    return tensor.as_subclass(torch.Tensor)


def numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return an engine's metrics as JSON values, with null for what is not a finite number."""

    def clean(value: Any) -> Any:
        if isinstance(value, list):
            return [clean(item) for item in value]
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    arrays = (torch.Tensor, np.ndarray, np.generic)
    return {
        str(name): clean(value.squeeze().tolist() if isinstance(value, arrays) else value)
        for name, value in metrics.items()
        if not isinstance(value, Mapping)  # Ignite also lists a mapping's entries by their own names.
    }
