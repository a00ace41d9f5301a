"""Spell a callback as text, `file.py:Class(name=value)`, which is how it reaches other ranks and a resume."""

import ast
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

_SPEC = re.compile(r"([^\n]+?)\s*::?\s*(\w+)\s*(\(.*\))?|([\w.]+)\.(?!py\b)(\w+)\s*(\(.*\))?", re.DOTALL)
_OBJECT = re.compile(r"<.+>")
_FORM = "write file.py:Class or module:Class, with any arguments as in 'file.py:Class(every=2, name=\"a\")'"


@dataclass(frozen=True)
class Spec:
    """`source` is a Python file or the name of a module."""

    source: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, given: str | Mapping[str, Any]) -> Self:
        """Read the text, or a mapping: `_target_` beside the arguments, or the text as the key above them."""
        more: Any = {}
        if isinstance(given, Mapping):
            if "_target_" in given:
                given, more = given["_target_"], {key: value for key, value in given.items() if key != "_target_"}
            elif len(given) == 1:
                ((given, more),) = given.items()
        match = _SPEC.fullmatch(given.strip()) if isinstance(given, str) else None
        if not match or not isinstance(more or {}, Mapping):
            raise ValueError(_FORM)
        source, name, call = match.groups()[:3] if match[1] else match.groups()[3:]
        if not source.lower().endswith(".py") and not all(part.isidentifier() for part in source.split(".")):
            raise ValueError(_FORM)
        return cls(source, name, _arguments(call or "()") | {key: _data(value) for key, value in (more or {}).items()})

    @property
    def file(self) -> Path | None:
        return Path(self.source) if self.source.lower().endswith(".py") else None

    def below(self, folder: Path) -> Self:
        """Return the same callback with its file as seen from `folder`."""
        return replace(self, source=os.path.normpath(folder / self.file.expanduser())) if self.file else self

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return f"{self.source}:{self.name}" + (f"({arguments})" if arguments else "")


class _BareWords(ast.NodeTransformer):
    """A shell takes the quotes from `name="a"`."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        from bundle_trainer.settings.file import read_scalar  # It imports this module.

        return ast.Constant(read_scalar(node.id))


def _arguments(call: str) -> dict[str, Any]:
    try:
        node = ast.parse(f"_{call}", mode="eval").body
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.args:
            values = {each.arg: ast.literal_eval(_BareWords().visit(each.value)) for each in node.keywords if each.arg}
            if len(values) == len(node.keywords):
                return {name: _data(value) for name, value in values.items()}
    except (SyntaxError, ValueError, TypeError):
        pass
    raise ValueError('give each argument once, by name, with text in straight quotes: (every=2, file="logs/a.txt")')


def _data(value: Any) -> Any:
    """Return `value` if its `repr` reads back as itself."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        raise ValueError("an argument must be a finite number, text, a truth value, a list or a mapping") from None
    return value


def is_spec(given: Any) -> bool:
    return isinstance(given, str | Mapping | os.PathLike)


def stand_in(callback: object) -> str:
    """Return what the settings hold for an object that only the calling process has."""
    return f"<{type(callback).__name__}>"


def is_stand_in(text: str) -> bool:
    return bool(_OBJECT.fullmatch(text))


def spelled(given: Any, folder: Path | None = None) -> str:
    """Return the one spelling of a callback, with its file's whole path."""
    if not is_spec(given):
        raise ValueError(f"only train, prepare, plan, resume and predict take an object, as callback=. Here, {_FORM}")
    given = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(given, str) and is_stand_in(given):
        return given
    text = str(Spec.read(given).below(folder or Path.cwd()))
    Spec.read(text)  # The name of an argument in a mapping may be none that Python allows.
    return text


def named(texts: tuple[str, ...]) -> list[Spec]:
    return [Spec.read(text) for text in texts if not is_stand_in(text)]
