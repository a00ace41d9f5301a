"""Turn cells that list their findings, as in `Effusion|Nodule`, into a column for each."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from bundle_trainer.data.case import Case
from bundle_trainer.data.names import plain
from bundle_trainer.errors import InputError

_NOTHING = {"nofinding", "nofindings", "none", "normal", "healthy", "negative", ""}
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "present", "absent", "positive", "negative"}
# A name may hold these too, as in `carcinoma, ductal`.
_WEAK = r",|\s[+&/]\s|(?<=\w)[+&/](?=\w)"


def _split(cell: str, separator: str) -> list[str]:
    return [name for part in re.split(separator, cell) if (name := part.strip(" \t'\"[]"))]


def separator_in(cells: Collection[str]) -> str | None:
    """Return what parts the findings of a cell, if any cell has several."""
    if any(len(_split(cell, "[|;]")) > 1 for cell in cells):
        return "[|;]"
    lists = [tuple(map(plain, _split(cell, _WEAK))) for cell in cells]
    known = set(lists)
    several = (
        names for names in known if len(set(names)) > 1 and not any(map(str.isdecimal, names))
    )  # Gleason's 3+4 is not 4+3.
    return _WEAK if any(names[::-1] in known or all((one,) in known for one in names) for names in several) else None


def may_list_findings(cells: Collection[str]) -> str | None:
    """Return a cell with a comma, one of whose parts is also a cell by itself."""
    alone = set(map(plain, cells))
    return next(
        (cell for cell in sorted(cells) if "," in cell and not alone.isdisjoint(map(plain, cell.split(",")))), None
    )


def lists_findings(cases: Sequence[Case]) -> bool:
    """Tell the names of findings from the answers for one."""
    return any(plain(cell) not in _ANSWERS and not cell.isdecimal() for cell in _cells(cases))


def _cells(cases: Sequence[Case]) -> set[str]:
    return {case.category for case in cases if case.category is not None}


def in_columns(cases: Sequence[Case], outputs: Sequence[str]) -> tuple[list[Case], tuple[str, ...]]:
    """Return the cases with a 1 or 0 for each finding, and the findings: a network's `outputs`, if it names them."""
    cells, known = _cells(cases), {name.casefold() for name in outputs if name}
    separator = separator_in(cells | set(outputs)) or "[|;,]"
    listed = {cell: [cell] if cell.casefold() in known else _split(cell, separator) for cell in cells}
    named = {name.casefold() for own in listed.values() for name in own}
    listed = {cell: [each for name in own for each in _findings_in(name, known, named)] for cell, own in listed.items()}
    spelled = {
        name.casefold(): name for name in sorted({name for own in listed.values() for name in own}, reverse=True)
    }
    names = tuple(spelled[key] for key in sorted(spelled))
    if not known.isdisjoint(spelled) or (known and not spelled):
        if unknown := sorted(spelled.keys() - known):
            raise InputError(
                f"The labels name {spelled[unknown[0]]}, but the network's findings are {', '.join(outputs)}. "
                "Rename it, or train without a bundle."
            )
        names = tuple(outputs)
    rows = {cell: [int(name.casefold() in map(str.casefold, own)) for name in names] for cell, own in listed.items()}
    for case in cases:
        if case.category is None:
            raise InputError(
                f"{case.origin or case.name}: its list of findings is blank, which may mean none or unknown. "
                "Write `none`, or remove the row."
            )
    return [
        replace(case, fields={**case.fields, "label": rows[str(case.category)]}, category=None) for case in cases
    ], names


def _findings_in(name: str, known: Collection[str], named: set[str]) -> list[str]:
    """Another source may have another separator, which shows in parts that are all `named` elsewhere."""
    if name.casefold() in known:
        return [name]
    parts = _split(name, _WEAK)
    return [
        part for part in (parts if named >= set(map(str.casefold, parts)) else [name]) if plain(part) not in _NOTHING
    ]
