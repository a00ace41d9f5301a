"""Write rows as CSV in which text stays text."""

import csv
from collections.abc import Iterable, Mapping
from typing import Any, TextIO


def flatten(row: Mapping[str, Any]) -> dict[str, Any]:
    """Give each class of a metric a column, such as `dice_liver`."""
    flat: dict[str, Any] = {}
    for key, value in row.items():
        flat |= {f"{key}_{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def write_row(file: TextIO, cells: Iterable[Any]) -> None:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it from that."""
    risky = ("=", "+", "-", "@")
    csv.writer(file).writerow(
        f"'{cell}" if isinstance(cell, str) and (cell.lstrip().startswith(risky) or cell[:1] in ("\t", "\r")) else cell
        for cell in cells
    )
