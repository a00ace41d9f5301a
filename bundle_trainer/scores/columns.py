"""Carry the further columns of a list, such as a site, from its cases to their scores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
