"""One cache entry as a file: a checksum, a JSON description and raw arrays. It holds no pickles."""

import json
import mmap
import os
import struct
from collections.abc import Callable, Sequence
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any

import monai.utils.enums
import numpy as np
import torch
from isal.isal_zlib import crc32
from monai.data import MetaTensor

from bundle_trainer.compat.monai import attributes_with_history
from bundle_trainer.tensors import bare

_HEAD = struct.Struct("<8sIQ")
_MAGIC = b"btcase01"
_ALIGN = 64
# Smaller arrays, such as affines, are copied out: each would otherwise keep the whole file mapped.
_MAPPED_FROM = 4096
# Smaller files are read. A mapping holds a file descriptor, and a batch may have hundreds of small cases.
_MAPPED_FILE = 2 * 2**20
# So many descriptions take about 40 MB.
_REMEMBERED = 4096


class Unstorable(Exception):
    """A value of a type that an entry cannot hold."""


class Damaged(Exception):
    """A file that is not the entry that was written."""


def encode(item: Any) -> list[Any]:
    """Return the buffers that make up the file."""
    blocks: list[Any] = []
    end = 0

    def array(value: np.ndarray) -> list[Any]:
        nonlocal end
        if value.dtype.kind not in "biufcSU":
            raise Unstorable(f"an array of {value.dtype}")
        start, data = end, np.frombuffer(np.ascontiguousarray(value).data, np.uint8) if value.size else b""
        blocks.extend([data, bytes(-value.nbytes % _ALIGN)])
        end += value.nbytes + len(blocks[-1])
        return [value.dtype.str, value.shape, start]

    description = json.dumps(_describe(item, array)).encode()
    description += b" " * (-(_HEAD.size + len(description)) % _ALIGN)
    checksum = 0
    for block in (description, *blocks):
        checksum = crc32(block, checksum)
    return [_HEAD.pack(_MAGIC, checksum, len(description)), description, *blocks]


def _describe(value: Any, array: Callable[[np.ndarray], list[Any]]) -> Any:
    # Not a closure: one that calls itself is a cycle, which would hold the case until garbage is next collected.
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is dict:
        # For a field that is no MetaTensor, MONAI keeps the operations in a list beside it.
        kept = {
            key: _without_addresses(each) if str(key).endswith("_transforms") else each for key, each in value.items()
        }
        return ["dict", [[_describe(key, array), _describe(each, array)] for key, each in kept.items()]]
    if kind in (list, tuple, torch.Size):
        return [kind.__name__, [_describe(each, array) for each in value]]
    if isinstance(value, Enum) and getattr(monai.utils.enums, kind.__name__, None) is kind:
        return ["enum", kind.__name__, value.name]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return ["scalar" if isinstance(value, np.generic) else "array", *array(np.asarray(value))]
    if kind in (torch.Tensor, MetaTensor) and value.is_cpu and value.dtype != torch.bfloat16:
        tensor = ["tensor", *array(bare(value).detach().numpy())]
        if kind is torch.Tensor:
            return tensor
        # An operation names its transform by address. Without one, MONAI inverts it by the transform's class.
        facts = attributes_with_history(value, _without_addresses(value.applied_operations))
        return ["meta", tensor, _describe(facts, array)]
    raise Unstorable(f"a {kind.__name__}")


def _without_addresses(value: Any) -> Any:
    if type(value) is list:
        return [_without_addresses(each) for each in value]
    if type(value) is dict:
        return {key: "none" if key == "id" else _without_addresses(each) for key, each in value.items()}
    return value


def read(path: Path, verify: bool, metadata: bool = True) -> Any:
    """Map an entry. The mapping is private, so a transform that writes in place cannot reach the file."""
    with path.open("rb", buffering=0) as file:
        try:
            if (size := os.fstat(file.fileno()).st_size) < _MAPPED_FILE:
                file.readinto(content := bytearray(size))
                return _decode(content, verify, metadata)
            return _decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), verify, metadata)
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise Damaged(str(error)) from None


def decode(buffers: Sequence[Any], metadata: bool = True) -> Any:
    """Return what reading the file would, for an entry that could not be written."""
    return _decode(bytearray().join(buffers), False, metadata)


def _decode(data: Any, verify: bool, metadata: bool) -> Any:
    magic, checksum, length = _HEAD.unpack_from(data)
    if magic != _MAGIC or (verify and crc32(memoryview(data)[_HEAD.size :]) != checksum):
        raise Damaged("its checksum is wrong")

    def array(dtype: str, shape: list[int], start: int) -> np.ndarray:
        if np.dtype(dtype).hasobject:
            raise Damaged("it describes objects")
        view = np.ndarray(shape, dtype, data, _HEAD.size + length + start)
        return view if view.nbytes >= _MAPPED_FROM else view.copy()

    description = bytes(data[_HEAD.size : _HEAD.size + length])
    return _build(json.loads(description) if metadata else _without_metadata(description), array)


@lru_cache(_REMEMBERED)
def _without_metadata(description: bytes) -> Any:
    """Nearly all of a description is metadata, and parsing it would be most of what a small case costs."""
    return _pruned(json.loads(description))


def _pruned(node: Any) -> Any:
    match node:
        case ["meta", tensor, _]:
            return tensor
        case ["dict", pairs]:
            return ["dict", [[key, _pruned(each)] for key, each in pairs]]
        case ["list" | "tuple" as kind, items]:
            return [kind, [_pruned(each) for each in items]]
    return node


def _build(node: Any, array: Callable[..., np.ndarray]) -> Any:
    if type(node) is not list:
        return node
    kind, *rest = node
    match kind:
        case "dict":
            return {_build(key, array): _build(each, array) for key, each in rest[0]}
        case "list" | "tuple" | "Size":
            return {"list": list, "tuple": tuple, "Size": torch.Size}[kind]([_build(each, array) for each in rest[0]])
        case "enum":
            return vars(monai.utils.enums)[rest[0]][rest[1]]
        case "dtype":
            return vars(torch)[rest[0]]
        case "array":
            return array(*rest)
        case "scalar":
            return array(*rest)[()]
        case "tensor":
            return torch.from_numpy(array(*rest))
        case "meta":
            tensor = _build(rest[0], array).as_subclass(MetaTensor)
            tensor.__dict__ = _build(rest[1], array)
            return tensor
    raise Damaged(f"it describes a {kind}")
