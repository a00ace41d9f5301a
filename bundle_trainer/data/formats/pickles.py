"""Read a pickle of plain numbers, lists and dictionaries, without importing or calling anything that it names."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data import limits
from bundle_trainer.errors import InputError


class _Type:
    """Stands in for a NumPy dtype, and accepts only those of real numbers."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "iuf":
            raise pickle.UnpicklingError(f"it holds NumPy values of type {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _numbers(content: bytes | str, kind: _Type, *layout: Any) -> list[float]:
    return np.frombuffer(_bytes(content), kind.dtype).tolist()


def _bytes(content: bytes | str, *encoding: str) -> bytes:
    """Pickles before protocol 3 hold bytes as Latin-1 text."""
    return content.encode("latin-1") if isinstance(content, str) else content


class _Array(list[float]):
    """Stands in for a NumPy array, as a flat list."""

    def __init__(self, *empty: Any) -> None:
        super().__init__()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self[:] = _numbers(state[4], state[2])


_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _Type,
    "numpy.ndarray": _Array,
    "numpy._reconstruct": _Array,
    "numpy._frombuffer": _numbers,
    "numpy.scalar": lambda kind, content: _numbers(content, kind)[0],
    "_codecs.encode": _bytes,
    "collections.OrderedDict": OrderedDict,
}


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # NumPy has moved these between its inner modules.
        if stand_in := _STAND_INS.get(f"{module.partition('.')[0]}.{name}"):
            return lambda *arguments: stand_in(*arguments)  # A new function, whose attributes a pickle may set.
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")


def read_pickle(path: Path) -> Any:
    content = limits.read_list(path)
    try:
        return _PlainData(io.BytesIO(content), encoding="latin-1").load()
    except Exception as error:  # A damaged pickle may raise anything.
        raise InputError(f"{path} is not a pickle of plain numbers ({error}). Save its values as JSON.") from None
