"""The values that describe data: a case, a finding about one, and a split."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Case:
    """One item of a dataset. `fields` is the JSON object that the bundle receives, with absolute paths."""

    name: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class Finding:
    """Something that the user should know about the data. `case` is None where it concerns no single case."""

    severity: Literal["error", "warning"]
    case: str | None
    message: str


@dataclass(frozen=True)
class Split:
    """The cases on each side, with what was noticed while reading and dividing them."""

    train: tuple[Case, ...] = ()
    val: tuple[Case, ...] = ()
    findings: tuple[Finding, ...] = ()
