"""Train and fine-tune any MONAI bundle on your own scans."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Most of these need torch, which `bt --help` must not wait for.
_ON_DEMAND = {
    "load": "api.models",
    "Predictor": "inference.predictor",
    "Trainer": "training.standalone",
    "Callbacks": "components.callbacks",
    "ClipGradients": "components.clipping",
    "AverageWeights": "components.averaging",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
