"""Widen what `torch.load` reads without running code, and tell what it has refused."""

import argparse
import pickle
import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch


def plain_data() -> AbstractContextManager[None]:
    """Let `weights_only` read the scores and arguments that are often saved beside weights, and that run no code."""
    scalar, array = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
    harmless: list[Any] = [argparse.Namespace, np.dtype, np.ndarray, scalar, array]
    harmless += [(scalar, "numpy.core.multiarray.scalar"), (array, "numpy.core.multiarray._reconstruct")]
    harmless += [type(np.dtype(code)) for code in "?bhilBHILefd"]
    allowed = torch.serialization.get_safe_globals()  # Leaving the block would take the caller's own away too.
    return torch.serialization.safe_globals([each for each in harmless if each not in allowed])


def refused_class(error: Exception) -> str | None:
    """Return the class or function for which `weights_only` refused a file."""
    refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    return refused[1] if refused else None
