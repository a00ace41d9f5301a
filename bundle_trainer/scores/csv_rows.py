"""Write rows as CSV in which text stays text."""

import csv
from collections.abc import Iterable, Mapping
from typing import Any, TextIO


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


def write_row(file: TextIO, cells: Iterable[Any]) -> None:
    csv.writer(file).writerow(map(as_text, cells))
