"""Rows of scores: with the further columns of their cases, such as a site, and as CSV in which text stays text."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bundle_trainer.data.case import Case
from bundle_trainer.data.names import main_path, paths, plain
from bundle_trainer.errors import InputError, suggest

_MOST_SUBGROUPS = 50


def own_columns(cases: Sequence[Case], patients: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Return the cells for each row of scores. A patient's row has those in which all its slices agree."""
    members = defaultdict(list)
    for case in cases:
        members[patients.get(main_path(case.fields) or case.name) or case.name].append(_cells(case))
    return {
        name: {column: cell for column, cell in rows[0].items() if all(row.get(column) == cell for row in rows)}
        for name, rows in members.items()
    }


def require_one_value(wanted: str, cases: Sequence[Case], patients: Mapping[str, str]) -> None:
    """A volume whose slices differ in the column of `--by` belongs to no subgroup."""
    first: dict[tuple[str, str], Any] = {}
    for case in cases if patients else ():
        patient = patients[main_path(case.fields) or case.name]
        for name, cell in _cells(case).items():
            if plain(name) == plain(wanted) and (other := first.setdefault((patient, name), cell)) != cell:
                raise InputError(
                    f"--by: {name} is both {other!r} and {cell!r} in {patient}, whose images are scored as one volume. "
                    "To score each image by itself, pass --per-slice."
                )


def _cells(case: Case) -> dict[str, Any]:
    plain_cells = ((name, cell) for name, cell in case.fields.items() if isinstance(cell, str | int | float))
    return {
        name: cell for name, cell in plain_cells if name != "label" and not name.startswith("bt_") and not paths(cell)
    }


def column_named(wanted: str, cells: Mapping[str, Mapping[str, Any]]) -> str:
    names = {plain(name): name for row in cells.values() for name in row}
    if (name := names.get(plain(wanted))) is None:
        remedy = suggest(wanted, list(names.values())) if names else "Give a table or a JSON list that has it."
        raise InputError(f"--by: the cases have no column {wanted!r}. {remedy}")
    if (count := len({row.get(name) for row in cells.values()})) > _MOST_SUBGROUPS:
        raise InputError(
            f"--by: {name} has {count} values, and at most {_MOST_SUBGROUPS} make subgroups. Bin them first."
        )
    return name


def flatten(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give each class of a metric a column, such as `dice_liver`. The case's own `columns` come last."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        if key != "columns":
            flat |= {f"{key}_{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return flat | {f"own_{name}" if name in flat else name: cell for name, cell in row.get("columns", {}).items()}


def as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it from that."""
    is_risky = isinstance(cell, str) and (cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_risky else cell


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(errors="replace")
