"""Read a table that lies beside the scans, and find the scans that its cells name without a path."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path

from bundle_trainer.data import limits
from bundle_trainer.data.fingerprints import Stamp, stamp
from bundle_trainer.data.formats.sheets import Row, excel_sheets, guess_delimiter, read_text, text_rows
from bundle_trainer.data.groups import PATIENT_TITLE
from bundle_trainer.data.names import plain, stem, words
from bundle_trainer.data.sides import IDLE_WORDS, SPLIT_TITLES, flagged_side, side_of
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra

Key = tuple[str, ...]

_has_letter = re.compile("[A-Za-z]").search
_MEASURED = re.compile(r"-?\d+\.\d{3,}(e-?\d+)?")
TABLES = (".csv", ".tsv", ".xlsx")
SPLIT_COLUMNS = (*SPLIT_TITLES, "set", "subset")
FOLD_TITLE = re.compile(r"(?:k|cv)?fold(?:id|no|number)?|(?:fold|split)(\d\d?)")
PART_OF_A_PATIENT = re.compile("(lesion|study|exam|slide|scan|mri|session)(id|uid|instanceuid)")


@dataclass(frozen=True)
class SideTable:
    """The `rows` below a header, each with its number and as many cells as there are `titles`.

    A `sheet` of a workbook may be a bare list, which only `every_row` holds.
    """

    titles: Sequence[str] = ()
    rows: Sequence[Row] = ()
    sheet: str = ""
    every_row: Sequence[Row] = ()

    @cached_property
    def keys(self) -> list[dict[str, Key]]:
        """The key of each cell, by column. Measurements name no scans, and a table may have thousands of them."""
        return [
            {}
            if all(_MEASURED.fullmatch(row[at]) for _, row in self.rows[:9])
            else {cell: key_of(cell) for cell in {row[at] for _, row in self.rows}}
            for at in range(len(self.titles))
        ]


def read_side_tables(file: Path) -> list[SideTable]:
    """Return a table, a JSON list of records, or each sheet of a workbook."""
    with suppress(OSError):
        return _read(file, stamp(file))
    return _read(file, None)


def forget_side_tables() -> None:
    """They serve for the split, the patients and further columns, and then only take memory."""
    _read.cache_clear()


@lru_cache(maxsize=16)
def _read(file: Path, version: Stamp | None) -> list[SideTable]:
    try:
        sheets = excel_sheets(file) if file.suffix.lower() == ".xlsx" else {"": list(_rows(file))}
        return [_as_table(name, rows) for name, rows in sheets.items()] or [SideTable()]
    except InputError as error:
        if isinstance(error, MissingExtra) or _has_telling_title(file):
            raise unreadable(file, error) from None
        return [SideTable()]


def _as_table(sheet: str, every_row: Sequence[Row]) -> SideTable:
    titles, rows = _below_header(iter(every_row))
    padded = [(number, (cells + [""] * len(titles))[: len(titles)]) for number, cells in rows]
    return SideTable(titles, padded, sheet, every_row)


def unreadable(file: Path, error: InputError) -> InputError:
    return InputError(f"{error} If {file.name} tells neither the split nor the patients, move it away.")


def read_any_json(file: Path) -> object:
    with suppress(InputError, ValueError, RecursionError):
        return json.loads(limits.read_list(file))
    return None


def _rows(file: Path) -> Iterator[Row]:
    if file.suffix.lower() != ".json":
        text = read_text(file)
        return text_rows(text, guess_delimiter(text, file, lambda own: len(_below_header(own)[0])), file)
    content = read_any_json(file)
    listed = content.get("training") if isinstance(content, dict) else content
    records = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    titles = list(records[0]) if records else []
    cells = (["" if each.get(title) is None else str(each[title]) for title in titles] for each in records)
    return enumerate([titles, *cells])


def _below_header(rows: Iterator[Row]) -> tuple[list[str], Iterator[Row]]:
    """The header has a telling title, or else is the first of the longest rows up to the name of a side."""
    top = [row for row in islice(rows, limits.HEADER_ROWS) if sum(map(bool, row[1])) > 1]
    headers = [at for at, (_, cells) in enumerate(top) if any(map(_tells, filter(_has_letter, cells)))]
    if not headers or any(map(side_of, top[headers[0]][1])):  # Such a word may be a cell of any column.
        end = next((at for at, (_, cells) in enumerate(top, 1) if any(map(side_of, cells))), len(top))
        headers = sorted(range(end), key=lambda at: -len(top[at][1]))
    return (top[headers[0]][1], chain(top[headers[0] + 1 :], rows)) if headers else ([], iter(()))


def _tells(title: str) -> bool:
    patterns = (PATIENT_TITLE, PART_OF_A_PATIENT, FOLD_TITLE)
    is_known = plain(title) in SPLIT_COLUMNS or any(pattern.fullmatch(plain(title)) for pattern in patterns)
    return is_known or bool(flagged_side(title))


def _has_telling_title(file: Path) -> bool:
    """Such titles are ASCII, and so show in a text of any encoding. A file that does not open may have any."""
    with suppress(OSError), file.open("rb") as stream:
        start = stream.read(4096).replace(b"\0", b"")
        return any(_tells(title.decode()) for title in re.findall(rb"[\w -]+", start))
    return True


@lru_cache(maxsize=4096)
def key_of(name: str) -> Key:
    """Return what a scan's name shares with every way to write it in a cell."""
    own = stem(name.replace("\\", os.sep))
    own = own[:-2] if own.endswith(".0") and own[:-2].isdecimal() else own  # As pandas writes a column with gaps.
    return tuple(word.lstrip("0") or "0" for word in words(own) if word not in IDLE_WORDS)
