"""Read cases from a table as people save it: find the header, then the image and label columns."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.channels.ordering import choose_columns, label_columns
from bundle_trainer.data.formats.sheets import Row, excel_sheets, guess_delimiter, read_text, text_rows
from bundle_trainer.data.layouts.datalist import divided
from bundle_trainer.data.layouts.pairing import find_masks
from bundle_trainer.data.layouts.structure_files import label_field
from bundle_trainer.data.layouts.tree import find_scans
from bundle_trainer.data.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    locate,
    new_case,
    paths,
    plain,
    resolve,
    scan_suffix,
    words,
)
from bundle_trainer.data.spacing_columns import names_pixel_size
from bundle_trainer.errors import InputError, suggest

TABLES = (".csv", ".tsv", ".xlsx", ".txt")
_FILE_WORDS = {"path", "paths", "file", "files", "filename", "filepath", "name", "dir", "folder"}
_CLASS_WORDS = MASK_WORDS | {"class", "category"}
_NUMBER = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d{1,2})?")
_WITH_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d{1,2})?")
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})")
# Such as the grade 4a, or the findings 0|1.
_CODE = re.compile(r"\d[A-Da-d]|\d+([|;+]\d+)+")
_PER_YEAR = {"Y": 1, "M": 12, "W": 365.25 / 7, "D": 365.25}
_NO_VALUE = {"", "na", "n/a", "#n/a", "nan", "null", "-"}


class NoHeader(InputError):
    """The table has no image column, so it may be about something else."""


class UnclearImageColumn(InputError):
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        super().__init__(
            f"It is unclear which column of {path} holds the images: {', '.join(columns)}. "
            "Name it with --images COLUMN (once for each modality), and the masks with --labels COLUMN."
        )
        self.columns = columns


def read_table(
    path: Path,
    image_columns: Sequence[str] = (),
    labels: Sequence[str] = (),
    channels: Channels | None = None,
    test: bool = False,
    searches: bool = True,
) -> Listing:
    """Read a table. Unless the columns are named, a model's `channels` choose them, or else their headers do.

    The test rows are read with `test`, and then only those. If it `searches`, bare names are found in any folder below.
    """
    hints = (*channels.images, *channels.names) if channels else ()
    names, records, has_decimal_commas = _records(path, image_columns or hints)
    if not records:
        raise InputError(f"{path} has a header but no cases. Add a row for each.")
    if channels:
        first = {name: next((row[name] for row in records.values() if row[name]), "") for name in names if name}
        image_columns = image_columns or choose_columns(first, channels)
        labels = labels or label_columns(first, channels)
    files = [name for name in names if name and any(scan_suffix(record[name]) for record in records.values())]
    images = [_column(path, name, names) for name in image_columns] or [_image_column(path, names, files)]
    others = [name for name in names if name and name not in images]
    as_typed = tuple(labels)
    labels = [_column(path, name, names) for name in labels] or [*filter(None, [_label_column(path, others, files)])]
    if has_decimal_commas:
        for name in {*labels, *filter(names_pixel_size, others)}:
            _with_decimal_points(records.values(), name, path)

    for name in labels:
        _with_ages_in_years(records.values(), name)
        if "+" in (cells := {record[name] for record in records.values()}) and ("-" in cells or "++" not in cells):
            for record in records.values():
                record[name] = {"+": "positive", "-": "negative"}.get(record[name], record[name])

    folder, named = path.parent, next(iter(records.values()))[images[0]][:1000]
    if named.startswith(f"{folder.name}/") and not os.path.exists(folder / named):  # noqa: PTH110
        folder = folder.parent  # As in CheXpert, whose paths start with the table's own folder.
    if searches and len(images) == 1:
        _with_found_images(records.values(), images[0], folder)
    cases, findings = [], []
    for number, record in records.items():
        origin = f"{path.name} row {number}"
        if empty := [name for name in images if not record[name]]:
            findings.append(
                Finding("error", origin, f"Its {empty[0]} cell is empty. Fill it, or remove the row.", "row")
            )
        elif images[0] in files and _is_remark(record, images[0], labels, folder):
            message = f"{record[images[0]]!r} is no scan and has no label, so the row is left out. Remove it."
            findings.append(Finding("warning", origin, message, "remark"))
        else:
            cases.append(_case(record, images, labels, folder, origin))
    listing = divided(cases, test, path, for_model=bool(channels))
    if not listing.cases:
        if test:
            return listing
        raise InputError(f"{path} has a header but no cases to train on. Add a row for each.")
    cases = _typed_labels(listing.cases)
    return replace(listing, cases=tuple(cases), findings=tuple(findings), columns=as_typed or tuple(labels))


def _records(path: Path, wanted: Sequence[str]) -> tuple[list[str], dict[int, dict[str, str]], bool]:
    """Return the names of the columns, each row's cells under its number, and whether a comma may be a decimal one."""
    header, rows, delimiter = _table(path, wanted)
    limits.limit_cases(len(rows), path)
    names = list(map(_as_field, header))
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    for number, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path} row {number} has {len(cells)} cells but the header has {len(names)}. "
                "Put quotes around a value that holds the separator."
            )
    records = {number: dict(zip(names, cells + [""] * len(names), strict=False)) for number, cells in rows}
    # Spreadsheets separate by semicolons just where the comma is the decimal sign. Elsewhere, 1,234 may be either.
    return (
        names,
        records,
        delimiter == ";"
        or any(_DECIMAL_COMMA.fullmatch(cell) for _, cells in rows for cell in cells if delimiter == "\t"),
    )


def _with_decimal_points(records: Collection[dict[str, str]], name: str, path: Path) -> None:
    """Turn 1.234,5 into 1234.5. A point marks thousands only in a table that shows a decimal comma."""
    cells = [record[name] for record in records if record[name].lower() not in _NO_VALUE]
    if not all(map(_WITH_COMMA.fullmatch, cells)):
        return
    pointed = [cell for cell in cells if "." in cell]
    if not pointed or any(
        "," in cell and _WITH_COMMA.fullmatch(cell) for record in records for cell in record.values()
    ):
        for record in records:
            record[name] = record[name].replace(".", "").replace(",", ".")
    elif any(cell.isdecimal() and int(cell) >= 100 for cell in cells):
        raise InputError(
            f"In {path}, the {name} {pointed[0]} may have a decimal point or mark thousands. Save it without marks."
        )


def _with_ages_in_years(records: Collection[dict[str, str]], name: str) -> None:
    """DICOM writes an age as 020Y or 006M."""
    for record in records:
        if age := re.fullmatch(r"(\d{3})([DWMY])", record[name]):
            record[name] = f"{int(age[1]) / _PER_YEAR[age[2]]:g}"


def _with_found_images(records: Collection[dict[str, str]], name: str, folder: Path) -> None:
    """Where no cell is a path, each may be the name of one image below the table, with or without its ending."""
    cells = {record[name] for record in records} - {""}
    if any(re.search(r"[/\\]", cell) or os.path.exists(locate(cell, folder)) for cell in cells):  # noqa: PTH110
        return
    found = defaultdict(list)
    with suppress(InputError):  # The folder holds too much to search, so the files are reported as missing.
        entries = find_scans(folder)
        for entry in set(entries) - find_masks(entries):
            for spelling in cells & {entry.stem, Path(entry.path).name}:
                found[spelling].append(entry.relative)
    for record in records:
        if len(own := sorted(found[record[name]])) > 1:
            raise InputError(f"In {folder}, {record[name]} may be {own[0]} or {own[1]}. Write each path in the table.")
        record[name] = own[0] if own else record[name]


def _is_remark(record: dict[str, str], image: str, labels: Sequence[str], folder: Path) -> bool:
    """Tell a line such as `Total` below the cases from a case whose file is missing."""
    text = record[image]
    return (
        not any(record[name] for name in labels)
        and bool(re.fullmatch(r"[^./\\]+", text))
        and not (folder / text[:200]).exists()
    )


def _case(record: dict[str, str], images: list[str], labels: Sequence[str], folder: Path, origin: str) -> Case:
    files = [resolve("image", record[name], folder) for name in images]
    fields: dict[str, Any] = {"image": files if len(files) > 1 else files[0]}
    cells = [None if record[name].lower() in _NO_VALUE else resolve("label", record[name], folder) for name in labels]
    if label := label_field(labels, cells, origin):
        fields["label"] = label
    for name, text in record.items():
        if name == "fold" or (plain(name) in ("kfold", "cvfold") and "fold" not in record):
            fields["fold"] = int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else text or None
        elif name and name not in (*images, *labels):
            fields[f"{name}_column" if name in ("image", "label") else name] = resolve(name, text, folder)
    return new_case(fields, origin)


def _typed_labels(cases: Sequence[Case]) -> list[Case]:
    """Labels that are no files are classes, unless some are fractions: then all are measurements."""
    labels = {case.origin: case.fields.get("label") for case in cases}
    texts = {origin: label for origin, label in labels.items() if isinstance(label, str) and not paths(label)}
    numbers = {origin: text for origin, text in texts.items() if _NUMBER.fullmatch(text)}
    masks = sum("label" in case.fields for case in cases) - len(texts)
    for origin, text in texts.items():
        if re.fullmatch(r"-?\d+,\d+", text):
            raise InputError(f"{origin}: the label {text!r} may be one number or two. Write decimals with a point.")
        if masks or (origin not in numbers and 2 * len(numbers) > len(texts) and not _CODE.fullmatch(text)):
            raise InputError(
                f"{origin}: the label is {text!r}, but others are {'files' if masks else 'numbers'}. Make them alike."
            )
    numeric = len(numbers) == len(texts)
    # Many lists write -1 for a class that is uncertain.
    whole = numeric and all(float(text).is_integer() and float(text) >= -1 for text in numbers.values())

    def typed(case: Case, text: str) -> Case:
        if not numeric:
            return new_case(case.fields, case.origin, category=text)
        return new_case({**case.fields, "label": int(float(text)) if whole else float(text)}, case.origin)

    return [typed(case, texts[case.origin]) if case.origin in texts else case for case in cases]


def _table(path: Path, wanted: Sequence[str]) -> tuple[list[str], list[Row], str]:
    """Return the header and the rows below it, from the sheet or by the separator that has one, and that separator."""
    delimiter = ""
    if path.suffix.lower() == ".xlsx":
        sheets = {name: (top, rows) for name, rows in excel_sheets(path).items() if (top := _header(rows, wanted))}
        if len(sheets) > 1:
            raise InputError(f"{path} lists scans on the sheets {', '.join(sheets)}. Save each in a file of its own.")
        header, rows = next(iter(sheets.values()), (None, []))
    else:
        text = read_text(path)
        delimiter = guess_delimiter(text, path, lambda rows: _count_columns(rows, wanted))
        rows = list(islice(text_rows(text, delimiter, path, strict=True), limits.CASES + limits.HEADER_ROWS))
        header = _header(rows, wanted)
    if header is None:
        raise NoHeader(
            f"{path} has no header with an image column in its first {limits.HEADER_ROWS} rows. "
            "Start it with the line `image,label`, or name the columns with --images and --labels."
        )
    return header[1], [row for row in rows if row[0] > header[0] and row[1] != header[1]], delimiter


def _header(rows: Iterable[Row], wanted: Sequence[str]) -> Row | None:
    """Return the fullest row that names an image column, else the row above the first scan."""
    above, scans = [], False
    for row in islice(rows, limits.HEADER_ROWS):
        if scans := any(scan_suffix(cell) for cell in row[1]):
            break
        above.append(row)
    names = {plain(name) for name in wanted}
    named = [row for row in above if any(plain(cell) in names or _names(cell, IMAGE_WORDS) for cell in row[1])]
    fullest = max(named or (above[-1:] if scans else []), key=_weight, default=None)
    return named[-1] if named and fullest and _weight(fullest) == 1 else fullest  # One column, perhaps with a title.


def _count_columns(rows: Iterable[Row], wanted: Sequence[str]) -> int:
    """Count the columns that the header shares with the next row. Commas in a title make none."""
    top = list(islice(rows, limits.HEADER_ROWS + 1))
    header = _header(top, wanted)
    if header is None:
        return 0
    below = next((row for row in top if row[0] > header[0]), header)
    return min(len(header[1]), len(below[1]))


def _weight(row: Row) -> int:
    return sum(map(bool, row[1]))


def _names(column: str, roles: set[str]) -> bool:
    """Tell whether a column is called `Image`, `image path` or the like."""
    parts = set(words(column)) - _FILE_WORDS
    return bool(parts) and parts <= roles


def _as_field(title: str) -> str:
    return "_".join(title.lower().split())


def _column(path: Path, wanted: str, names: list[str]) -> str:
    if (exact := _as_field(wanted)) and exact in names:
        return exact
    found = [name for name in names if name and plain(name) == plain(wanted)]
    if len(found) > 1:
        raise InputError(f"In {path}, {wanted!r} may mean {' or '.join(found)}. Write it as the header does.")
    if found:
        return found[0]
    raise InputError(f"{path} has no column {wanted!r}. {suggest(wanted, filter(None, names))}")


def _image_column(path: Path, names: list[str], files: list[str]) -> str:
    found = [name for name in files if MASK_WORDS.isdisjoint(words(name))]
    found = ["image"] if "image" in names else found or [name for name in names if _names(name, IMAGE_WORDS)]
    if len(found) != 1:
        raise UnclearImageColumn(path, found or [name for name in names if name])
    return found[0]


def _label_column(path: Path, names: list[str], files: list[str]) -> str | None:
    masks = [name for name in names if name in files and not MASK_WORDS.isdisjoint(words(name))]
    found = [name for name in names if name in masks or _names(name, _CLASS_WORDS)]
    if "label" in found and ("label" in masks or not masks):
        return "label"
    if "label" not in found and len(masks) == 1:
        return masks[0]
    if len(found) > 1:
        raise InputError(f"The labels of {path} may be in {' or '.join(found)}. Name the column with --labels COLUMN.")
    return found[0] if found else None
