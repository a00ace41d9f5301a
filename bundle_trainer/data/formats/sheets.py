"""Turn a CSV, TSV or Excel file into rows of text."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bundle_trainer.data import limits
from bundle_trainer.errors import InputError
from bundle_trainer.extras import extra

Row = tuple[int, list[str]]


def text_rows(text: str, delimiter: str, path: Path, strict: bool = False) -> Iterator[Row]:
    """Yield the rows that are not empty, each with the number that a spreadsheet shows for it.

    Unless `strict`, a quote that is never closed swallows the rows below it.
    """
    number = 0
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
        for number, cells in enumerate(reader, 1):
            if any(row := [cell.strip() for cell in cells]):
                yield number, row
    except csv.Error as error:
        raise InputError(f"{path} row {number + 1} is not valid CSV ({error}). Close its quotes.") from None


def guess_delimiter(text: str, path: Path, count_columns: Callable[[Iterator[Row]], int]) -> str:
    """Return the delimiter under which the caller recognises the most columns. A tie goes to the comma.

    `csv.Sniffer` would be misled by a title above the header, and by a table of one column.
    """
    return max(",;\t|", key=lambda delimiter: count_columns(text_rows(text, delimiter, path)))


def read_text(path: Path) -> str:
    try:
        text = limits.read_list(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".')
    return text


def excel_sheets(path: Path) -> dict[str, list[Row]]:
    calamine = extra("python_calamine", "Excel files")
    content = io.BytesIO(limits.read_list(path))
    try:
        _limit_cells(zipfile.ZipFile(content), path)
        content.seek(0)
        book = calamine.CalamineWorkbook.from_filelike(content)
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (zipfile.BadZipFile, calamine.CalamineError) as error:
        raise InputError(f"{path} is not a readable .xlsx file ({error}). Save it again, or as CSV.") from None
    return {
        name: [(number, row) for number, cells in enumerate(rows, 1) if any(row := [_text(cell) for cell in cells])]
        for name, rows in sheets.items()
    }


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def _limit_cells(archive: zipfile.ZipFile, path: Path) -> None:
    """A sheet is read as a full rectangle, so one far cell in a small file could take all memory."""
    if sum(member.file_size for member in archive.infolist()) > limits.LIST_BYTES:
        raise InputError(f"{path} unpacks to more than {limits.LIST_BYTES // 2**20} MiB. Save its cases as CSV.")
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".xml"):
            rows = columns = 0
            for cell in re.finditer(rb'[<:]c [^>]*?r="([A-Z]+)(\d+)"[^>]*(?<!/)>', archive.read(name)):
                column = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(cell[1])))
                rows, columns = max(rows, int(cell[2])), max(columns, column)
            if rows * columns > limits.SHEET_CELLS:
                raise InputError(
                    f"{path} has a sheet of {rows:,} rows by {columns:,} columns, but the limit is "
                    f"{limits.SHEET_CELLS:,} cells. Delete the far cells, or save the cases as CSV."
                )
