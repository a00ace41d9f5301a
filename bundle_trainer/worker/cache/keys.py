"""Name a cache entry after all that decides its content: the files, the built transforms, the code."""

import hashlib
import logging
import os
import re
import sys
import threading
import types
from collections.abc import Mapping
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import get_track_meta

import bundle_trainer
from bundle_trainer.compat.monai import BUILT_TABLE, READER_NOTES
from bundle_trainer.data.fingerprints import Stamp, code_files, fingerprint, stamp
from bundle_trainer.data.names import case_files, texts
from bundle_trainer.runs.record import installed_version

_DEPTH = 16
_LIBRARIES = ("monai", "torch", "numpy", "scipy", "nibabel", "pillow", "itk", "SimpleITK", "pydicom", "pynrrd")


class Unkeyable(Exception):
    """Something whose effect on the result cannot be told from the outside."""


def digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=20).hexdigest()


def code_key(bundle: Path) -> str:
    """Identify the bundle's scripts, `bt` itself and the libraries.

    All of `bt` counts, so that no code that decides an entry can be left out, wherever it moves.
    """
    package = Path(bundle_trainer.__file__).parent
    files = [fingerprint(file) for file in (*code_files(bundle), *code_files(package))]
    return digest(files, bundle_trainer.__version__, [installed_version(name) for name in _LIBRARIES], get_track_meta())


def _source(module: str | None) -> Any:
    """Identify the code of a package from outside the bundle, such as a laboratory's own, which has no version."""
    top = (module or "").partition(".")[0]
    if top in ("monai", "torch", "numpy", "bundle_trainer", *sys.stdlib_module_names):
        return None
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file and "site-packages" not in file and (folders := getattr(sys.modules[top], "__path__", None)):
        return [fingerprint(each) for folder in folders for each in code_files(Path(folder))]
    return file and fingerprint(Path(file))


def _files(value: Any) -> list[Stamp]:
    named = [os.path.abspath(text) for text in texts(value) if re.search(r"[^./][./]|/[^./]", text)]  # noqa: PTH100
    try:
        return [stamp(file, shared=True) for file in case_files({"": named})]
    except OSError as error:
        raise Unkeyable(str(error)) from None


def describe(value: Any, strict: bool = False, depth: int = 0) -> Any:
    """Return plain data that differs whenever `value` may act differently.

    With `strict`, only MONAI's and `bt`'s own objects pass: other code may be random without saying so.
    """

    def inner(part: Any) -> Any:
        return describe(part, strict, depth + 1)

    if depth > _DEPTH:
        raise Unkeyable("it is nested too deeply")
    if isinstance(value, Enum | np.dtype | torch.dtype | torch.memory_format | slice | range | re.Pattern):
        return repr(value)
    if isinstance(value, torch.device) or (isinstance(value, str) and re.fullmatch(r"(cuda|mps)(:\d+)?", value)):
        if str(value) != "cpu":
            raise Unkeyable("it works on a GPU")
        return "cpu"
    if isinstance(value, str | os.PathLike):
        return os.fspath(value), _files(os.fspath(value))
    if value is None or value is ... or isinstance(value, bool | int | float | complex | bytes | np.generic):
        return value
    if isinstance(value, np.ndarray | torch.Tensor):
        array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
        if array.dtype.hasobject:
            return inner(array.tolist())
        facts = inner(getattr(value, "meta", None))
        return array.dtype.str, array.shape, hashlib.blake2b(array.tobytes()).hexdigest(), facts
    if isinstance(value, Mapping):
        return "map", [(inner(key), inner(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [inner(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(each)) for each in value)
    if isinstance(value, logging.Logger | np.random.RandomState):
        return None
    if isinstance(value, type):
        return value.__module__, value.__qualname__, [_source(each.__module__) for each in value.__mro__]
    owner = getattr(value, "__module__", None) or type(value).__module__
    if strict and not owner.startswith(("monai.", "bundle_trainer.")):
        raise Unkeyable(f"it uses {owner}")
    return _describe_code(value, inner)


def _describe_code(value: Any, inner: Any) -> Any:
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        return getattr(value, "__module__", None), value.__name__
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    if isinstance(value, types.FunctionType):
        # A lambda in a config reaches other ids through MONAI's table, under names that are among its constants.
        code, table = _code(value.__code__), value.__globals__.get(BUILT_TABLE, {})
        used = [table[text] for text in texts(code) if text in table]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return (
            value.__module__,
            _source(value.__module__),
            code,
            inner([used, cells, value.__defaults__, value.__kwdefaults__]),
        )
    if not hasattr(value, "__dict__") or type(value).__module__ in ("_io", "_thread"):
        raise Unkeyable(f"it holds a {type(value).__name__}")
    parts = {name: part for name, part in vars(value).items() if not isinstance(part, threading.local)}
    return inner([type(value), {name: part for name, part in parts.items() if name not in READER_NOTES}])


def _code(code: types.CodeType) -> list[Any]:
    constants = [_code(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return [code.co_code, code.co_names, constants]
