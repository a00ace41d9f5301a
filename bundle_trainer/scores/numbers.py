"""Turn what an engine has measured into values that JSON can hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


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
