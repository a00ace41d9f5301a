"""Import the libraries of an extra, or say how to install them."""

import importlib
from typing import Any

from bundle_trainer.errors import InputError

_EXTRAS = {
    "SimpleITK": "formats",
    "nrrd": "formats",
    "pydicom": "formats",
    "highdicom": "formats",
    "h5py": "formats",
    "python_calamine": "excel",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "onnxruntime": "onnx",
    "optuna": "study",
    "skimage": "study",
}


class MissingExtra(InputError):
    """A format's library is not installed. It concerns all such files, so it is not reported case by case."""


def extra(module: str, purpose: str, verb: str = "Reading") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise MissingExtra(
            f"{verb} {purpose} needs {package}. Install it with: pip install 'bundle_trainer[{_EXTRAS[package]}]'"
        ) from None
