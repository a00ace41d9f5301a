"""What each JSON file of a run must hold, so that a damaged one is named before any code trips over it."""

from functools import cache
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictFloat, StrictInt, TypeAdapter, ValidationError

from bundle_trainer.data.case import Finding, Profile


class _Split(BaseModel):
    train: list[dict[str, Any]]
    val: list[dict[str, Any]]


class _Case(BaseModel):
    name: str
    group: str | None


class _Findings(BaseModel):
    findings: list[Finding]
    profile: Profile | None
    classes: dict[int, str]
    segments: dict[str, int]
    fits_patch: bool
    trained_contents: list[str] = []
    train: list[_Case]
    val: list[_Case]


class _Config(BaseModel):
    run: Any


class _Scores(BaseModel):
    epoch: int | None
    mean: dict[str, Any]
    classes: dict[str, dict[str, Any]]
    cases: list[dict[str, Any]]


class _Evaluation(_Scores):
    data: list[str]


class _Row(BaseModel):
    epoch: StrictInt
    seconds: StrictFloat


class _Request(BaseModel):
    options: dict[str, Any]
    force: bool


class _Group(BaseModel):
    min_metric: float | None
    request: _Request | None = None


class _Sweep(_Group):
    vary: dict[str, str | list[str]]
    count: int
    search: bool
    chosen: list[dict[str, str]]
    settings: dict[str, Any]
    errors: dict[str, str]


class _Postprocessing(BaseModel):
    together: bool
    classes: list[str]
    folds: list[dict[str, int]]


# `run.json` and `model.json` have types of their own. The shape of `metrics.jsonl` is that of one line.
_SHAPES: dict[str, Any] = {
    "split.json": _Split,
    "findings.json": _Findings,
    "config.json": _Config,
    "metadata.json": dict[str, Any],
    "sources.json": Annotated[dict[str, str | None], Field(min_length=1)],
    "before.json": _Scores,
    "validation.json": _Scores,
    "scores.json": _Evaluation,
    "examples.json": list[dict[str, Any]],
    "metrics.jsonl": _Row,
    "folds.json": _Group,
    "sweep.json": _Sweep,
    "postprocessing.json": _Postprocessing,
}


def require_shape(name: str, content: Any) -> None:
    """Raise a ValueError that tells the first way in which `content` is not that of the file `name`."""
    try:
        _adapter(PurePath(name).name).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            raise ValueError(f"it lacks `{place}`") from None
        raise ValueError(f"`{place}` has a wrong value" if place else "it holds something else") from None


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_SHAPES.get(name, Any))
