"""Read the file that names the values of one mask: 3D Slicer's colour table, or labelme's `label_names.txt`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from bundle_trainer.data.formats.sheets import read_text, text_rows
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import LABEL_NAMES, legend_file, with_signs
from bundle_trainer.errors import InputError

# What Slicer calls the values that a table skips.
_UNUSED = ("", "(none)", "invalid")


def read_legend(mask: Path) -> dict[int, str]:
    """Return the name of each value but the background's."""
    if not (file := legend_file(mask)):
        return {}
    text = read_text(file)
    if file.name == LABEL_NAMES:
        names = dict(enumerate(text.splitlines()))
    elif file.suffix == ".csv":
        rows = (cells for _, cells in text_rows(text, ",", file))
        names = {int(cells[0]): cells[1] for cells in rows if len(cells) > 1 and cells[0].isdecimal()}
    else:
        names = {int(value): name for value, name in re.findall(r"(?m)^[ \t]*(\d+)[ \t]+(\S+)", text)}
    return {value: name.strip() for value, name in names.items() if value and name.strip() not in _UNUSED}


def renumbered(mask: Scan, legend: Mapping[int, str], segments: Mapping[str, int]) -> Scan:
    """Give a mask the values that its names have in all cases. A value without a name stays, if it is free."""
    values = {with_signs(name): value for name, value in segments.items()}
    moves = {}
    for value in filter(None, np.unique(mask.array).tolist()):
        if value in legend and with_signs(legend[value]) not in values:
            raise InputError(
                f"it has a class {legend[value]!r}, but the known ones are {', '.join(segments)}. Rename it."
            )
        if value not in legend and value in values.values():
            raise InputError(f"it has the value {value}, which its list of names lacks. Add that name.")
        if value in legend:
            moves[int(value)] = values[with_signs(legend[value])]
    array = mask.array.astype(np.result_type(mask.array, np.min_scalar_type(max(values.values()))))
    LabelMap(moves).apply(array)
    return replace(mask, array=array, palette={})
