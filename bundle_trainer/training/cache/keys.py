"""Name a cache entry after all that decides its content: the files, the built transforms, the code."""

import hashlib
import logging
import os
import random
import re
import threading
import types
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import get_track_meta

import bundle_trainer
from bundle_trainer.compat.monai import BUILT_TABLE, READER_NOTES
from bundle_trainer.data.fingerprints import code_files, fingerprint, stamp, tables_of_code
from bundle_trainer.data.names import case_files, texts
from bundle_trainer.runs.record import installed_version
from bundle_trainer.training.cache.origins import is_editable, source_key

_DEPTH = 48
_LIBRARIES = (
    *("monai", "torch", "numpy", "scipy", "nibabel", "pillow", "itk", "SimpleITK", "pydicom", "pynrrd"),
    *("highdicom", "tifffile", "imagecodecs"),
)
GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)
_KNOWN = ("monai.", "bundle_trainer.")


class Unkeyable(Exception):
    """Something whose effect on the result cannot be told from the outside."""


class _Random(Unkeyable):
    """Something that draws random numbers, however seldom they change the result."""


def digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=20).hexdigest()


def code_key(bundle: Path) -> str:
    """Identify the bundle's scripts with their tables, `bt` itself and the libraries.

    All of `bt` counts, so that no code that decides an entry can be left out, wherever it moves.
    """
    package = Path(bundle_trainer.__file__).parent
    files = [fingerprint(file) for file in (*code_files(bundle), *tables_of_code(bundle), *code_files(package))]
    return digest(files, bundle_trainer.__version__, [installed_version(name) for name in _LIBRARIES], get_track_meta())


def named_files(value: Any) -> list[Path]:
    """Return the existing files that the texts within a value name."""
    named = [os.path.abspath(text) for text in texts(value) if re.search(r"[^./][./]|/[^./]", text)]  # noqa: PTH100
    return case_files({"": named})


def describe(value: Any, strict: bool = False, mentioned: set[str] | None = None) -> Any:
    """Return plain data that differs whenever `value` may act differently, or raise `Unkeyable`.

    With `strict`, only MONAI's and `bt`'s own objects pass: other code may be random without saying so.
    The texts within code are added to `mentioned`. They may name a file that it reads, or one that it writes.
    """
    return Walk(strict, set() if mentioned is None else mentioned).describe(value)


class Walk:
    """One description, which visits each function, class and object once."""

    def __init__(self, strict: bool, mentioned: set[str]) -> None:
        self._strict, self._mentioned = strict, mentioned
        self._depth = 0
        self._within_code = False
        # Each is kept beside its number, so that no other can get its address.
        self._seen: dict[int, tuple[int, Any]] = {}

    def describe(self, value: Any) -> Any:
        if self._depth > _DEPTH:
            raise Unkeyable("it is nested too deeply")
        self._depth += 1
        try:
            return self._data(value)
        finally:
            self._depth -= 1

    def _data(self, value: Any) -> Any:
        if isinstance(value, Enum | np.dtype | torch.dtype | torch.memory_format | slice | range | re.Pattern):
            return repr(value)
        if isinstance(value, torch.device) or (isinstance(value, str) and re.fullmatch(r"(cuda|mps)(:\d+)?", value)):
            return self._device(str(value))
        if isinstance(value, str | os.PathLike):
            return self._text(os.fspath(value))
        if value is None or value is ... or isinstance(value, bool | int | float | complex | bytes | np.generic):
            return value
        if isinstance(value, np.ndarray | torch.Tensor):
            array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
            if array.dtype.hasobject:
                return self.describe(array.tolist())
            facts = self.describe(getattr(value, "meta", None))
            return array.dtype.str, array.shape, hashlib.blake2b(array.tobytes()).hexdigest(), facts
        if isinstance(value, Mapping):
            return "map", [(self.describe(key), self.describe(each)) for key, each in value.items()]
        if isinstance(value, list | tuple):
            return [self.describe(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(each)) for each in value)
        if isinstance(value, logging.Logger):
            return None
        return self._object(value)

    def _object(self, value: Any) -> Any:
        self._refuse_random(value)
        if self._strict:
            _refuse_unknown(value)
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._code(value)

    def _device(self, name: str) -> str:
        if name != "cpu" and not self._within_code:
            raise Unkeyable("it works on a GPU")
        return name

    def _text(self, text: str) -> Any:
        if self._within_code:
            self._mentioned.add(text)
            return text, os.environ.get(text) if text.isidentifier() else None
        try:
            return text, [stamp(file, shared=True) for file in named_files(text)]
        except OSError as error:
            raise Unkeyable(str(error)) from None

    def _code(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return value.__name__, source_key(value.__name__)
        if isinstance(value, types.BuiltinFunctionType | np.ufunc):
            self._refuse_random(getattr(value, "__self__", None))
            return getattr(value, "__module__", None), value.__name__
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, self.describe(value.co_consts)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod | property):
            return self.describe(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            members = [part for each in value.__mro__ if is_editable(each.__module__) for part in vars(each).values()]
            sources = [source_key(each.__module__) for each in value.__mro__]
            return value.__module__, value.__qualname__, sources, list(map(self._used_by_code, members))
        if not hasattr(value, "__dict__") or type(value).__module__ in ("_io", "_thread"):
            raise Unkeyable(f"it holds a {type(value).__name__}")
        # A plain Compose has a generator only to seed the transforms within it.
        ignored = READER_NOTES | {"R"} if type(value) is mt.Compose else READER_NOTES
        parts = {name: part for name, part in vars(value).items() if not isinstance(part, threading.local)}
        return self.describe([type(value), {name: part for name, part in parts.items() if name not in ignored}])

    def _function(self, function: types.FunctionType) -> Any:
        codes, scope = list(nested_code(function.__code__)), function.__globals__
        # A lambda in a config reaches other ids through MONAI's table, under names that are among its constants.
        table = scope.get(BUILT_TABLE, {})
        ids = [table[text] for code in codes for text in texts(code.co_consts) if text in table]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        held = self.describe([ids, cells, function.__defaults__, function.__kwdefaults__])
        module = scope.get("__name__")
        if not is_editable(module):
            return module, function.__code__.co_qualname, function.__code__.co_firstlineno, source_key(module), held
        names = sorted({name for code in codes for name in code.co_names} - {BUILT_TABLE})
        used = [function.__code__, *named_in(scope, names)]
        return module, source_key(module), held, list(map(self._used_by_code, used))

    def _used_by_code(self, value: Any) -> Any:
        """Code also uses locks, streams and the like, which are no reason to do without the cache."""
        was_within, self._within_code = self._within_code, True
        try:
            return self.describe(value)
        except _Random:
            raise
        except Exception:
            return type(value).__name__
        finally:
            self._within_code = was_within

    def _refuse_random(self, value: Any) -> None:
        if isinstance(value, (mt.RandomizableTrait, *GENERATORS)) and type(value) is not mt.Compose:
            raise _Random(f"it holds a {type(value).__name__}, which is random")


def _refuse_unknown(value: Any) -> None:
    if isinstance(value, mt.Lambda | mt.Lambdad):
        raise Unkeyable("it calls a function")
    if isinstance(value, type):
        if not is_editable(value.__module__):  # Such as a `dtype`.
            return
        owner = value.__module__
    elif isinstance(value, types.FunctionType):
        owner = value.__globals__.get("__name__", "a config's code")  # A decorator may have replaced `__module__`.
    elif isinstance(value, types.MethodType):
        return  # Its function and its object are looked at next.
    else:
        owner = type(value).__module__
    if not owner.startswith(_KNOWN):
        raise Unkeyable(f"it uses {owner}")


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def named_in(scope: Mapping[str, Any], names: list[str]) -> list[Any]:
    """Return what the names stand for in a function's globals, and in the editable modules that they lead to."""
    found, scopes = [], [scope]
    for each in scopes:
        for value in (each[name] for name in names if name in each):
            found.append(value)
            leads_on = isinstance(value, types.ModuleType) and is_editable(value.__name__)
            if leads_on and not any(vars(value) is other for other in scopes):
                scopes.append(vars(value))
    return found
