"""Decide which transforms may be cached, and name an entry after all that decides its content.

Only known code can be described: MONAI's, `bt`'s, and the scripts of a planned bundle as `bt` wrote them. What such
code does follows from its attributes. Any other may read a file, a variable or a random generator unseen.
"""

import hashlib
import logging
import os
import random
import re
import sys
import threading
import types
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import monai.transforms as mt
import numpy as np
import torch
from monai.data import CacheDataset, Dataset, PersistentDataset, get_track_meta

import bundle_trainer
from bundle_trainer.bundle.code import is_label_function, normal_id
from bundle_trainer.bundle.config import Config
from bundle_trainer.compat.monai import READER_NOTES, may_be_lazy
from bundle_trainer.data.fingerprints import Stamp, code_files, digest, fingerprint, stamp, tables_of_code
from bundle_trainer.data.names import case_files, texts
from bundle_trainer.runs.record import installed_version

PLAIN_DATASETS = (Dataset, CacheDataset, PersistentDataset)
_PACKAGE = Path(bundle_trainer.__file__).parent
_LIBRARIES = (
    *("monai", "torch", "numpy", "scipy", "scikit-image", "nibabel", "pillow", "itk", "SimpleITK", "pydicom"),
    *("pynrrd", "highdicom", "tifffile", "imagecodecs", "h5py"),
)
_STOCK = ("monai.", "bundle_trainer.", "torch.utils.data.")
# The fingerprint of each version of the template's scripts that a loader runs. Stored runs and exports hold old ones.
_RELEASED_SCRIPTS = (
    "79beb6c9c5ea3eeb6c2d8076851e9dc2",  # sampling.py
    "64e069c36ab37f94842e39436d22a4d7",  # sampling.py
    "91e98a9bc4e00a740693dc6a9b510392",  # transforms.py
    "b8bb5d795f692a69262a0bc2d0a62c3a",  # transforms.py
    "5c99ecc9c627578061324cf11959c043",  # transforms.py
    "75b4efe9a11d12710248a426a7021fa6",  # transforms.py
)
_RANDOM = (np.random.RandomState, np.random.Generator, torch.Generator, random.Random)
# These are called for what they do, not for what they return.
_EFFECTS = (mt.SaveImaged, mt.SaveImage, mt.DataStatsd, mt.DataStats, mt.WriteFileMappingd, mt.ToCupyd)
_WRAPPERS = re.compile("Lambda|TorchVision|TorchIO|CuCIM")
_GPU = re.compile(r"(cuda|mps)(:\d+)?")

# The text of each function that `bt` has written into a config, by the `id` of the built function.
Functions = Mapping[int, str]


class Unkeyable(Exception):
    """Something whose effect on the result cannot be told from the outside."""


def code_key(bundle: Path) -> str:
    """Identify `bt` itself, the libraries, and the bundle's scripts with their tables, since those may patch MONAI.

    All of `bt` counts, so that no code that decides an entry can be left out, wherever it moves.
    """
    files = [fingerprint(file) for file in (*code_files(bundle), *tables_of_code(bundle))]
    return digest(files, _installed_code(_PACKAGE), get_track_meta())


@cache  # A process keeps the code that it has imported.
def _installed_code(package: Path) -> str:
    files = [fingerprint(file) for file in code_files(package)]
    return digest(files, bundle_trainer.__version__, [installed_version(name) for name in _LIBRARIES])


def stamps(description: Any) -> list[Stamp]:
    """Identify the existing files that the texts of a description name."""
    named = [os.path.abspath(text) for text in texts(description) if re.search(r"[^./][./]|/[^./]", text)]  # noqa: PTH100
    try:
        return [stamp(file, shared=True) for file in case_files({"": named})]
    except OSError as error:
        raise Unkeyable(str(error)) from None


def label_functions(config: Config, built: Mapping[str, Any]) -> Functions:
    written = ((part, config.get(normal_id(name))) for name, part in built.items() if callable(part))
    return {id(part): text for part, text in written if is_label_function(text)}


@cache
def _planned_scripts() -> set[str | None]:
    return {*map(fingerprint, code_files(_PACKAGE / "autoconfig" / "template")), *_RELEASED_SCRIPTS} - {None}


def known_code(module: str | None) -> str | None:
    """Identify a stock module by its name and a planned bundle's script by its content. None for any other."""
    if module and module.startswith(_STOCK):
        return module
    # Not `getattr`, which would set off a module that is imported lazily.
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__")
    return content if file and (content := fingerprint(Path(file))) in _planned_scripts() else None


def describe(value: Any, functions: Functions | None = None, may_draw: bool = False) -> Any:
    """Return plain data that differs whenever `value` may act differently, or raise `Unkeyable`.

    With `may_draw`, random transforms pass, and the state of their generators is left out.
    """
    try:
        return _Description(functions or {}, may_draw).of(value)
    except RecursionError:
        raise Unkeyable("it is nested too deeply") from None


class _Description:
    def __init__(self, functions: Functions, may_draw: bool) -> None:
        self._functions, self._may_draw = functions, may_draw
        # Each is kept beside its number, so that no other can get its address.
        self._seen: dict[int, tuple[int, Any]] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return repr(value)
        if isinstance(value, str | torch.device):
            if _GPU.fullmatch(str(value)):
                raise Unkeyable("it works on a GPU")
            return str(value)
        if value is None or value is ... or isinstance(value, bool | int | float | complex | bytes | np.generic):
            return value
        if isinstance(value, Mapping):
            return "map", [(self.of(key), self.of(each)) for key, each in value.items()]
        if isinstance(value, list | tuple):
            return [self.of(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(each)) for each in value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, np.dtype | torch.dtype | torch.memory_format | slice | range | re.Pattern):
            return repr(value)
        if isinstance(value, np.ndarray | torch.Tensor):
            array = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
            if array.dtype.hasobject:
                return self.of(array.tolist())
            facts = self.of(getattr(value, "meta", None))
            return array.dtype.str, array.shape, hashlib.blake2b(array.tobytes()).hexdigest(), facts
        if isinstance(value, (mt.RandomizableTrait, *_RANDOM)) and type(value) is not mt.Compose and not self._may_draw:
            raise Unkeyable(f"it holds a {type(value).__name__}, which is random")
        if isinstance(value, (logging.Logger, threading.local, *_RANDOM)):
            return None
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        return self._code(value)

    def _code(self, value: Any) -> Any:
        if id(value) in self._functions:
            return self._functions[id(value)]
        if isinstance(value, partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.of([value.__func__, value.__self__])
        if isinstance(value, types.FunctionType):
            source = _known(value.__globals__.get("__name__"))  # A decorator may have replaced `__module__`.
            held = [[cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__]
            return source, value.__code__.co_qualname, value.__code__.co_firstlineno, self.of(held)
        if isinstance(value, type):
            is_dtype = issubclass(value, np.generic) or value in (bool, int, float)
            return None if is_dtype else _known(value.__module__), value.__qualname__
        if isinstance(value, CacheDataset) or not hasattr(value, "__dict__"):
            raise Unkeyable(f"it holds a {type(value).__name__}")
        # A plain Compose has a generator only to seed the transforms within it.
        ignored = READER_NOTES | {"R"} if type(value) is mt.Compose else READER_NOTES
        parts = {name: part for name, part in vars(value).items() if not isinstance(part, threading.local)}
        return self.of([type(value), {name: part for name, part in parts.items() if name not in ignored}])


def _known(module: str | None) -> str:
    if source := known_code(module):
        return source
    raise Unkeyable(f"it uses {module or 'code in a config'}")


@dataclass(frozen=True)
class Prefix:
    """The transforms to cache, and the rest. `stops_early`: the bundle's own cache reaches further."""

    fixed: list[Any]
    rest: list[Any]
    key: str
    stops_early: bool


def fixed_prefix(dataset: Any, functions: Functions | None = None) -> Prefix:
    """Split a dataset's transforms before the first random or unknown one, or raise `Unkeyable`."""
    if type(dataset) not in PLAIN_DATASETS or not isinstance(dataset.data, list | tuple):
        raise Unkeyable(f"the dataset is a {type(dataset).__name__}")
    steps = _flattened(dataset.transform) if type(dataset.transform) is mt.Compose else []
    # MONAI's caches stop at a nested Compose too.
    own = list(takewhile(_is_fixed, dataset.transform.transforms)) if steps and _caches_itself(dataset) else []
    if any(map(_sends_to_gpu, own)):
        raise Unkeyable("the bundle keeps its cases on the GPU")
    described = []
    with suppress(Unkeyable):
        for step in takewhile(lambda step: _is_fixed(step) and not isinstance(step, _EFFECTS), steps):
            described.append(describe(step, functions))
    if not (count := len(described)):
        raise Unkeyable("no transform comes before the first random or unknown one")
    stops_early = count < len(own)
    rest = list(dataset.transform.transforms if stops_early else steps)[count:]
    return Prefix(steps[:count], rest, digest(described, stamps(described)), stops_early)


def _flattened(compose: mt.Compose) -> list[Any]:
    """MONAI's own `flatten` would reseed the transforms."""
    if may_be_lazy(compose) or compose.unpack_items or compose.map_items != 1:
        raise Unkeyable("its transforms are lazy, or treat lists in their own way")
    return [step for each in compose.transforms for step in (_flattened(each) if type(each) is mt.Compose else [each])]


def _is_fixed(transform: Any) -> bool:
    return isinstance(transform, mt.Transform) and not isinstance(transform, mt.RandomizableTrait)


def _caches_itself(dataset: Any) -> bool:
    return bool(getattr(dataset, "cache_num", 0) or getattr(dataset, "cache_dir", None))


def steps_within(transform: Any) -> list[Any]:
    """Return the transforms of a chain, also those that it only may choose."""
    if isinstance(transform, mt.Compose):
        return [step for each in transform.transforms for step in steps_within(each)]
    return [] if transform is None else [transform]


def is_monais_own(step: Any) -> bool:
    """Tell a transform that runs no code but MONAI's."""
    return type(step).__module__.startswith("monai.") and not _WRAPPERS.search(type(step).__name__)


def works_on_gpu(dataset: Any) -> bool:
    return any(map(_sends_to_gpu, steps_within(getattr(dataset, "transform", None))))


def _sends_to_gpu(step: Any) -> bool:
    is_sender = isinstance(step, mt.ToDeviced | mt.EnsureTyped | mt.ToTensord)
    return is_sender and str(step.converter.device) not in ("None", "cpu")
