"""Give pictures and arrays, which have no header, the size of their pixels from a column, a file or a calibration."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.formats.pickles import read_pickle
from bundle_trainer.data.formats.readers import MILLIMETRES
from bundle_trainer.data.formats.sheets import Row, guess_delimiter, read_text, text_rows
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.layouts.datalist import read_json
from bundle_trainer.data.names import (
    BARE_DICOM,
    BARE_STACK,
    IMAGE_WORDS,
    PICTURES,
    WITHOUT_POSITION,
    file_format,
    main_path,
    paths,
    plain,
    stem,
    words,
)
from bundle_trainer.data.sides import side_of
from bundle_trainer.data.spacing_columns import size_columns, sizes_in
from bundle_trainer.errors import InputError

SPACING_FILES = ("spacing.json", "spacing.csv", "spacing.pkl")
_XYZ = ({"x", "dx"}, {"y", "dy"}, {"z", "dz", "thickness"})
_ROWS_FIRST = ({"row", "rows"}, {"column", "columns"}, _XYZ[2])
_NAME_WORDS = {"name", "file", "filename", "image", "case", "slice", "patient", "subject", "id"}


def spacing_of(fields: Mapping[Any, Any]) -> tuple[float, ...]:
    """Return a case's field `spacing`, along MONAI's axes, if that holds numbers and no header tells better."""
    value, image = fields.get("spacing", ()), fields.get("image")
    files = paths(image) or paths(getattr(image, "meta", {}).get("filename_or_obj"))
    return tuple(value) if _is_spacing(value) and all(map(_lacks_header, files)) else ()


def with_pixel_sizes(scan: Scan, fields: Mapping[Any, Any]) -> Scan:
    """Give an image without a header the spacing that its case lists."""
    sizes = spacing_of(fields)[: len(scan.shape)]
    return replace(scan, affine=np.diag([*sizes, 1.0, 1.0][:4])) if len(sizes) == len(scan.shape) else scan


def with_spacing(cases: Sequence[Case], root: Path, file: Path | None = None, insist: bool = True) -> list[Case]:
    """Add the field `spacing` from `file`, or else from the spacing file nearest to each image below `root`.

    A case's own columns come first, and a TIFF's calibration last. Unless it is to `insist`, a case that the file
    lacks goes without.
    """
    nearest: dict[Path, Path | None] = {}
    tables: dict[Path, tuple[dict[str, list[float]], bool]] = {}
    spaced = []
    for case in map(_with_own_spacing, cases):
        image = main_path(case.fields) or ""
        if (folder := Path(image).parent) not in nearest:
            nearest[folder] = file or _nearest(folder, root)
        source = nearest[folder]
        if source and _lacks_header(image) and "spacing" not in case.fields:
            if source not in tables:
                tables[source] = read_spacing(source)
            table, rows_first = tables[source]
            if not (values := list(_look_up(table, Path(image), source))) and insist:
                raise InputError(
                    f"{source} has no spacing for {Path(image).name}. "
                    f"Add an entry for {stem(image)}, or for its patient."
                )
            if rows_first and file_format(image) in (*PICTURES, BARE_STACK, BARE_DICOM):
                values[:2] = values[1::-1]  # MONAI loads a picture with its width first.
            case = replace(case, fields={**case.fields, "spacing": values}) if values else case
        if "spacing" not in case.fields and (values := _calibration(image)):
            case = replace(case, fields={**case.fields, "spacing": values})
        spaced.append(case)
    return spaced


def _with_own_spacing(case: Case) -> Case:
    if not (keys := size_columns(case.fields)) or not _lacks_header(main_path(case.fields) or ""):
        return case
    if _is_spacing(sizes := sizes_in(case.fields, keys)):
        return replace(case, fields={**case.fields, "spacing": sizes})
    cell = case.fields[keys[0]]
    raise InputError(f"{case.origin or case.name}: its {keys[0]} is {cell!r}. Give one size above 0, in mm.")


def _calibration(image: str) -> list[float]:
    if file_format(image) not in (".tif", ".tiff"):
        return []
    from bundle_trainer.data.formats.stacks import pixel_sizes

    return sizes if _is_spacing(sizes := pixel_sizes(image)) else []


def check_spacing(cases: Sequence[Case]) -> Iterator[Finding]:
    """Distances in mm and in pixels cannot share a batch or a mean."""
    by_count = {len(spacing_of(case.fields)): case for case in cases if _lacks_header(main_path(case.fields) or "")}
    if len(by_count) > 1:
        less, more = min(by_count), max(by_count)
        message = f"Its spacing has {less or 'no'} sizes, but that of {by_count[more].name} has {more}."
        yield Finding("error", by_count[less].name, f"{message} Give all cases a spacing file of one kind.", "spacing")


def read_spacing(path: Path) -> tuple[dict[str, list[float]], bool]:
    """Return the sizes by name, and whether they start with the distance between rows, not with x."""
    suffix, rows_first = path.suffix.lower(), True
    if suffix == ".csv":
        entries, rows_first = _read_csv(path)
    elif suffix in (".json", ".pkl"):
        content = read_json(path) if suffix == ".json" else read_pickle(path)
        entries = list(content.items()) if isinstance(content, dict) else []
    else:
        raise InputError(f"{path} is no spacing file. Give one that ends in .json, .csv or .pkl.")
    if not entries:
        raise InputError(f'{path} lists no spacings. Give the sizes by name, as in {{"patient1": [0.8, 0.8, 5]}}.')
    table: dict[str, list[float]] = {}
    for name, values in entries:
        if not _is_spacing(values):
            raise InputError(
                f"{path} gives {name} the spacing {values!r:.80}. Give 2 or 3 sizes above 0, in mm, as plain numbers."
            )
        if len(values) != len(entries[0][1]):
            raise InputError(
                f"{path} gives {name} {len(values)} sizes but {entries[0][0]} {len(entries[0][1])}. Make them alike."
            )
        sizes = [float(value) for value in values]
        if table.setdefault(_key(str(name)), sizes) != sizes:
            raise InputError(f"{path} gives {name} two different spacings. Keep one of them.")
    return table, rows_first


def _is_spacing(value: Any) -> bool:
    sized = isinstance(value, list | tuple) and len(value) in (2, 3)
    return sized and all(type(each) in (int, float) and 0 < each < math.inf for each in value)


def _lacks_header(file: str) -> bool:
    return file_format(file) in WITHOUT_POSITION


def _key(name: str) -> str:
    return stem(name.strip().replace("\\", "/"))


def _nearest(folder: Path, root: Path) -> Path | None:
    """A folder such as `train` or `images` may share the file that lies beside it."""
    top = next(
        place for place in (root, *root.parents) if not (side_of(place.name) or plain(place.name) in IMAGE_WORDS)
    )
    for place in (place for place in (folder, *folder.parents) if place.is_relative_to(top)):
        if found := [place / name for name in SPACING_FILES if (place / name).is_file()]:
            return found[0]
    return None


def _look_up(table: Mapping[str, list[float]], image: Path, source: Path) -> list[float]:
    """Take the slice's own entry, else that of its patient: the longest start of its name, or a folder."""
    name = stem(image)
    starts = [name[: gap.start()] for gap in re.finditer(r"[\W_]", name)]
    folders = [unicodedata.normalize("NFC", part) for part in image.parent.parts[len(source.parent.parts) :]]
    # In 001/img/002.png, the entry 002 is that of the patient in the next folder.
    beside = [place.parent for place in image.parents if place.name in folders and place.name in table]
    own = [key for key in (name, *reversed(starts)) if not any((each / key).is_dir() for each in beside)]
    for key in (*own, *reversed(folders)):
        if key in table:
            return table[key]
    return []


class _Header(NamedTuple):
    """`columns` are the places of the name and of each axis."""

    cells: list[str]
    columns: list[int]
    rows_first: bool


def _read_csv(path: Path) -> tuple[list[tuple[str, Any]], bool]:
    def count_columns(rows: Iterator[Row]) -> int:
        header = _find_header(rows, path)
        return len(header.columns) if header else 0

    text = read_text(path)
    rows = text_rows(text, guess_delimiter(text, path, count_columns), path)
    header = _find_header(rows, path)
    if header is None:
        raise InputError(f"{path} has no header that names its columns. Start it with `name,x,y` or `name,x,y,z`.")
    titles = (words(header.cells[at]) for at in header.columns[1:])
    units = [next((MILLIMETRES[word] for word in title if word in MILLIMETRES), 1) for title in titles]
    entries = _entries(rows, header.cells, header.columns, path)
    return [
        (name, [size * unit for size, unit in zip(sizes, units, strict=False)]) for name, sizes in entries
    ], header.rows_first


def _find_header(rows: Iterator[Row], path: Path) -> _Header | None:
    """Take rows up to the header, so that those below it remain."""
    for _, cells in islice(rows, limits.HEADER_ROWS):
        for axes in (_XYZ, _ROWS_FIRST):
            if columns := _columns(cells, axes, path):
                return _Header(cells, columns, rows_first=axes is _ROWS_FIRST)
    return None


def _columns(header: Sequence[str], axes: Sequence[set[str]], path: Path) -> list[int]:
    """Return the places of the name and of each axis, or nothing if this row is no header."""
    found = [[at for at, cell in enumerate(header) if axis.intersection(words(cell))] for axis in axes]
    sizes = [at for places in found for at in places]
    others = [at for at, cell in enumerate(header) if cell and at not in sizes]
    if not (found[0] and found[1] and found[0] != found[1] and others):
        return []
    if twice := next((places for places in found if len(places) > 1), None):
        raise InputError(f"{path} has the columns {header[twice[0]]} and {header[twice[1]]} for one axis. Keep one.")
    return [next((at for at in others if _NAME_WORDS.intersection(words(header[at]))), others[0]), *sizes]


def _entries(rows: Iterator[Row], header: list[str], columns: list[int], path: Path) -> Iterator[tuple[str, Any]]:
    for number, cells in (row for row in rows if row[1] != header):
        if any(cells[len(header) :]):
            raise InputError(f"{path} row {number} has more cells than the header. Write decimals with a point.")
        name, *sizes = (cells[at] if at < len(cells) else "" for at in columns)
        if not name:
            raise InputError(f"{path} row {number} has no name. Give that of a slice or a patient.")
        try:
            # No pixel measures a metre, so a comma can only be the decimal one.
            yield name, [float(size.replace(",", ".")) for size in sizes]
        except ValueError:
            raise InputError(f"{path} row {number} has the sizes {sizes}. Give a number in mm for each.") from None
