"""Read and edit a MONAI config as a graph of ids, without evaluating any of it."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bundle_trainer.bundle import code

_ABSENT = object()


class Config:
    """A merged config, addressed by ids such as `train#dataset#data`."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = copy.deepcopy(content)
        # Each id that `--set` wrote, and where that value stands now. `update` may move it.
        self.overridden: dict[str, str] = {}

    def copy(self) -> "Config":
        duplicate = Config(self.content)
        duplicate.overridden = dict(self.overridden)
        return duplicate

    def __getitem__(self, id: str) -> Any:
        node: Any = self.content
        for key in id.split("#") if id else ():
            if isinstance(node, dict) and key in node:
                node = node[key]
            elif isinstance(node, list) and key.isdecimal() and int(key) < len(node):
                node = node[int(key)]
            else:
                raise KeyError(id)
        return node

    def __setitem__(self, id: str, value: Any) -> None:
        parent, _, key = id.rpartition("#")
        node = self[parent]
        node[int(key) if isinstance(node, list) else key] = copy.deepcopy(value)

    def update(self, edits: Mapping[str, Any]) -> None:
        for id, value in edits.items():
            self.overridden = {given: self._place_after(now, id, value) for given, now in self.overridden.items()}
            self[id] = value

    def _place_after(self, id: str, edited: str, value: Any) -> str:
        """Return where the value at `id` will stand once `edited` is set to `value`.

        An edit that inserts into a list, or wraps a component, holds the very objects that were there before.
        """
        if id != edited and not id.startswith(f"{edited}#"):
            return id
        keys = id.split("#")
        for depth in range(edited.count("#") + 1, len(keys) + 1):
            holder = "#".join(keys[:depth])
            node = self.get(holder)
            if not isinstance(node, dict | list | str):  # Equal numbers are one object, wherever they come from.
                break
            places = [place for place, each in _descend(edited, value) if each is node]
            if places:
                return id if holder in places else "#".join([places[0], *keys[depth:]])
        return id

    def __contains__(self, id: str) -> bool:
        try:
            self[id]
        except KeyError:
            return False
        return True

    def get(self, id: str, default: Any = None) -> Any:
        try:
            return self[id]
        except KeyError:
            return default

    def free_id(self, wanted: str) -> str:
        """Return `wanted`, or a name like it if the config has that id already."""
        names = (f"trained_{wanted}{number or ''}" for number in itertools.count())
        return wanted if wanted not in self else next(name for name in names if name not in self)

    def walk(self, id: str = "") -> Iterator[tuple[str, Any]]:
        """Yield an id and all that is written inside it."""
        return _descend(id, self.get(id))

    def source(self, id: str) -> str:
        """Follow plain references from `id` to where its value is written."""
        seen = {id}
        while (target := code.alias(self.get(id))) and target in self and target not in seen:
            seen.add(target)
            id = target
        return id

    def reachable(self, *ids: str, stop: Iterable[str] = ()) -> list[str]:
        """Return, in order of discovery, every id that MONAI builds for `ids`, not looking inside `stop`."""
        found: dict[str, None] = {}
        closed = set(stop)
        pending = list(reversed(ids))
        while pending:
            id = pending.pop()
            if id in found or id in closed or (node := self.get(id, _ABSENT)) is _ABSENT:
                continue
            found[id] = None
            inside = [f"{id}#{key}" for key, _ in _children(node)]
            pending.extend(reversed(inside or code.references(node)))
        return list(found)

    def kind(self, id: str) -> str | None:
        """Return the class or function name of the component at `id`, without its module."""
        node = self.get(id)
        return str(node["_target_"]).rpartition(".")[2] if isinstance(node, dict) and "_target_" in node else None

    def is_disabled(self, id: str) -> bool:
        """Tell whether reading the config shows that MONAI skips the component at `id`."""
        return str(self.value(f"{id}#_disabled_")).lower() == "true"

    def components(self, *ids: str, stop: Iterable[str] = ()) -> list[str]:
        """Return the reachable ids that name a `_target_`."""
        return [id for id in self.reachable(*ids, stop=stop) if self.kind(id)]

    def steps(self, id: str) -> list[str]:
        """Return the ids of the statements in `initialize`, `run` or `finalize`, which may be a list or just one."""
        node = self.get(id)
        if isinstance(node, list):
            return [f"{id}#{place}" for place in range(len(node))]
        return [] if node is None else [id]

    def value(self, id: str, default: Any = None) -> Any:
        """Return the value at `id` if it follows from literals, references and arithmetic, else `default`."""
        try:
            return self._value(self[id])
        except (LookupError, TypeError, ValueError, SyntaxError, ArithmeticError, RecursionError):
            return default

    def _value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._value(item) for item in node]
        if isinstance(node, dict):
            if "_target_" in node:
                raise ValueError("Only building a component tells its value.")
            return {key: self._value(item) for key, item in node.items()}
        if target := code.alias(node):
            return self._value(self[target])
        if code.is_expression(node):
            return code.static_value(node, lambda id: self._value(self[id]))
        return node


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list) else ()


def _descend(id: str, node: Any) -> Iterator[tuple[str, Any]]:
    yield id, node
    for key, child in _children(node):
        yield from _descend(f"{id}#{key}" if id else str(key), child)
