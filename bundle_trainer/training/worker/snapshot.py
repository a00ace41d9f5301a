"""Tell whether a dataset has changed since loader workers got their copies of it."""

import os
import sys
import types
from collections import deque
from typing import Any

from ignite.engine import Engine
from monai.data import CacheDataset

from bundle_trainer.compat.monai import CACHED_ITEMS
from bundle_trainer.compat.torch import edits_of, leaves_of
from bundle_trainer.training.cache.keys import GENERATORS, Unkeyable, Walk, digest, named_in, nested_code
from bundle_trainer.training.cache.origins import is_editable

# The modules of locks, streams and the bookkeeping of classes.
_STATELESS = ("_thread", "_io", "_abc", "typing")


def snapshot(value: Any) -> object:
    """Return something that stays equal within this process for as long as `value` acts alike, but for its draws."""
    try:
        return digest(_Snapshot(strict=False, mentioned=set()).describe(value))
    except Exception:
        return object()


class _Snapshot(Walk):
    """Files, devices and generators are the same to a copy of the value in another process. An engine is not."""

    def _device(self, name: str) -> str:
        return name

    def _text(self, text: str) -> Any:
        return text, os.environ.get(text) if text.isidentifier() else None

    def _refuse_random(self, value: Any) -> None:
        pass

    def _object(self, value: Any) -> Any:
        is_field = isinstance(value, types.GetSetDescriptorType | types.MemberDescriptorType)
        if is_field or isinstance(value, GENERATORS) or type(value).__module__ in _STATELESS:
            return None
        if isinstance(value, types.GenericAlias | types.UnionType):
            return repr(value)
        if isinstance(value, Engine):
            return value.state.iteration, value.state.epoch
        if isinstance(value, deque):
            return self.describe(list(value))
        if isinstance(value, CacheDataset):  # Its items are too large to read.
            items = [(id(each), edits_of(each)) for each in leaves_of(getattr(value, CACHED_ITEMS))]
            return items, self.describe([type(value), vars(value) | {CACHED_ITEMS: None}])
        if not isinstance(value, type) and getattr(type(value), "__slots__", None):
            raise Unkeyable("it has slots")
        return super()._object(value)

    def _function(self, function: types.FunctionType) -> Any:
        """A function may also keep its state in its own attributes, or in a module that it imports as it runs."""
        names = sorted({name for code in nested_code(function.__code__) for name in code.co_names})
        imported = [vars(sys.modules[name]) for name in names if name in sys.modules and is_editable(name)]
        further = [vars(function), *(named_in(scope, names) for scope in imported)]
        return super()._function(function), self.describe(further)

    def _used_by_code(self, value: Any) -> Any:
        """What cannot be described may have changed."""
        return self.describe(value)
