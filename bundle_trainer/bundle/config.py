"""Read and edit a MONAI config as a graph of ids, without evaluating any of it."""

import ast
import copy
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

_REFERENCE = re.compile(r"@(\w+(?:(?:#|::)\w+)*)")
_COMMON_KEY = re.compile(r"(?:.*\.)?CommonKeys\.(\w+)")
_CUDA_DEVICE = re.compile(r"""torch\.device\(\s*['"]cuda(:\d+)?['"]\s*\)""")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.FloorDiv: operator.floordiv, ast.Div: operator.truediv}


class NotStatic(Exception):
    """A value that only running the bundle's code would tell."""


def normal_id(id: str) -> str:
    """Spell an id with `#`, as `bt` does throughout. MONAI also accepts `::`."""
    return id.replace("::", "#")


def literal(text: str) -> str:
    """Return a config value that MONAI reads back as exactly `text`.

    MONAI rewrites `#` and relative ids in every string, and takes a leading `$`, `@` or `%` for syntax.
    """
    if "#" not in text and "::" not in text and not text.startswith(("$", "@", "%")):
        return text
    return "$" + repr(text).replace("#", r"\x23").replace("@", r"\x40").replace("%", r"\x25")


def references(value: Any) -> list[str]:
    """Return the ids that one string refers to."""
    if not isinstance(value, str) or not (value.startswith("$") or _REFERENCE.fullmatch(value)):
        return []
    return [normal_id(id) for id in _REFERENCE.findall(value)]


def with_references(node: Any, rename: Callable[[str], str]) -> Any:
    """Return a copy of a part of a config in which each reference leads to `rename(id)`."""
    if isinstance(node, dict):
        return {key: with_references(item, rename) for key, item in node.items()}
    if isinstance(node, list):
        return [with_references(item, rename) for item in node]
    return _REFERENCE.sub(lambda match: f"@{rename(normal_id(match[1]))}", node) if references(node) else node


def alias(value: Any) -> str | None:
    """Return X if `value` is just `@X` or `$@X`."""
    match = _REFERENCE.fullmatch(value.removeprefix("$").strip()) if isinstance(value, str) else None
    return normal_id(match[1]) if match else None


def is_import(value: Any) -> bool:
    """Tell whether `value` is an import statement, which MONAI runs wherever it stands."""
    return isinstance(value, str) and bool(re.match(r"\$(import|from)\s", value))


def off_cuda(value: Any, device: str) -> Any:
    """Return an expression with a reference to the id `device` wherever it names CUDA."""
    # MONAI cannot parse an expression that holds both a reference and the word "import".
    if not isinstance(value, str) or not value.startswith("$") or "import" in value:
        return value
    return _CUDA_DEVICE.sub(f"@{device}", value).replace(".cuda()", f".to(@{device})")


def is_valid_code(value: str, unresolved: str) -> bool:
    """Tell whether MONAI can evaluate `value` with one reference left as it is written, as inside quotes."""
    if not value.startswith("$"):
        return True
    try:
        ast.parse(
            _REFERENCE.sub(lambda match: match[0] if normal_id(match[1]) == unresolved else "_", value[1:]).strip()
        )
    except SyntaxError:
        return False
    return True


class Config:
    """A merged config, addressed by ids such as `train#dataset#data`."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = copy.deepcopy(content)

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
            self[id] = value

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

        def descend(id: str, node: Any) -> Iterator[tuple[str, Any]]:
            yield id, node
            children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
            for key, child in children:
                yield from descend(f"{id}#{key}" if id else str(key), child)

        return descend(id, self.get(id))

    def source(self, id: str) -> str:
        """Follow plain references from `id` to where its value is written."""
        seen = {id}
        while (target := alias(self.get(id))) and target in self and target not in seen:
            seen.add(id := target)
        return id

    def reachable(self, *ids: str, stop: Iterable[str] = ()) -> list[str]:
        """Return, in order of discovery, every id that MONAI builds for `ids`, not looking inside `stop`."""
        found: dict[str, None] = {}
        closed = set(stop)
        pending = list(reversed(ids))
        while pending:
            id = pending.pop()
            if id in found or id in closed or id not in self:
                continue
            found[id] = None
            node = self[id]
            keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
            pending.extend(reversed([f"{id}#{key}" for key in keys] or references(node)))
        return list(found)

    def kind(self, id: str) -> str | None:
        """Return the class or function name of the component at `id`, without its module."""
        node = self.get(id)
        return str(node["_target_"]).rpartition(".")[2] if isinstance(node, dict) and "_target_" in node else None

    def components(self, *ids: str, stop: Iterable[str] = ()) -> list[str]:
        """Return the reachable ids that name a `_target_`."""
        return [id for id in self.reachable(*ids, stop=stop) if self.kind(id)]

    def steps(self, id: str) -> list[str]:
        """Return the ids of the statements in `initialize`, `run` or `finalize`, which may be a list or just one."""
        node = self.get(id)
        return [] if node is None else [f"{id}#{i}" for i in range(len(node))] if isinstance(node, list) else [id]

    def value(self, id: str, default: Any = None) -> Any:
        """Return the value at `id` if it follows from literals, references and arithmetic, else `default`."""
        try:
            return self._value(self[id])
        except (NotStatic, LookupError, TypeError, ValueError, SyntaxError, ArithmeticError, RecursionError):
            return default

    def _value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._value(item) for item in node]
        if isinstance(node, dict):
            if "_target_" in node:
                raise NotStatic
            return {key: self._value(item) for key, item in node.items()}
        if target := alias(node):
            return self._value(self[target])
        if not (isinstance(node, str) and node.startswith("$")):
            return node
        code = _REFERENCE.sub(lambda match: f"__ref__({normal_id(match[1])!r})", node[1:])
        return self._expression(ast.parse(code.strip(), mode="eval").body)

    def _expression(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name("__ref__"), args=[ast.Constant(str(id))]):
                return self._value(self[id])
            case ast.Call(func=ast.Name("len"), args=[argument]):
                return len(self._expression(argument))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._expression(left), self._expression(right))
            case ast.UnaryOp(ast.Not(), operand):
                return not self._expression(operand)
            case ast.IfExp(test, body, otherwise):
                return self._expression(body if self._expression(test) else otherwise)
            case ast.List(items) | ast.Tuple(items):
                return [self._expression(item) for item in items]
            case ast.Subscript(value, index):
                return self._expression(value)[self._expression(index)]
            case ast.Attribute() if key := _COMMON_KEY.fullmatch(ast.unparse(node)):
                return key[1].lower()
        return ast.literal_eval(node)
