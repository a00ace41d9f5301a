"""Read the split and the folds from lists and tables that lie beside the scans, and name them without a path."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import yaml

from bundle_trainer.data.case import Case, Listing, PredefinedSplit
from bundle_trainer.data.formats.sheets import guess_delimiter, read_text, text_rows
from bundle_trainer.data.names import form_of, is_junk, naming_path, plain, scan_suffix, visible_files
from bundle_trainer.data.side_tables import (
    FOLD_TITLE,
    SPLIT_COLUMNS,
    TABLES,
    Key,
    SideTable,
    key_of,
    read_any_json,
    read_side_tables,
    unreadable,
)
from bundle_trainer.data.sides import (
    SPLIT_TITLES,
    flagged_side,
    open_fold,
    parts_of,
    side_of,
    side_within,
    sides_in_fields,
)
from bundle_trainer.errors import InputError

# A row's cells, of which one may name a scan, and its side.
Listed = tuple[list[str], str]
# The folders and the name of each scan.
Names = Sequence[Sequence[str]]

_PLAIN, _MAPPINGS = (".txt", ".list", ".lst"), (".json", ".yaml", ".yml")
_PICKLES = (".pkl", ".pickle")
_NAME_LISTS = {"list", "ids", "names", "patients", "subjects"}
_LISTS = {*_NAME_LISTS, "id", "vol", "volumes", "slices"}
_ONLY_DIVIDES = re.compile(r"(cv|k|data|traintest|trainval|trainvaltest)?(split|fold)s?(final)?")
_ID_TITLE = re.compile(r"(id|no|nr)$|num|case|patient|subject|image|img|scan|name|file|study|exam")
_FOLD = re.compile(r"(?i)(?:fold[ _-]?)?(\d\d?)(?:\.0*)?")
_CASE = re.compile(r"(?i)(?:case|patient|subject)[ _-]?(\d+)")
_ORDER = ("train", "val", "test")
# More files than this, with a side among other words in their names, each belong to a scan.
_MOST_LISTS = 12
# A folder with more entries than this is no part of one dataset.
_MOST_NEAR = 64


def lists_a_side(name: str) -> bool:
    """Tell whether a file's name says nothing else, as `test_ids.txt` and `splits.json` do."""
    title, _, suffix = name.lower().rpartition(".")
    if suffix in ("csv", "json") and plain(title).removesuffix("s") in SPLIT_TITLES:
        return True
    is_array = suffix == "npy" and any(word in title for word in _NAME_LISTS)  # `test.npy` may hold the images.
    return (is_array or f".{suffix}" in (*_PLAIN, ".csv")) and _side_of_list(name) is not None


def may_list_a_side(name: str) -> bool:
    """Any table may have a column for the split, and `busi_test.txt` may be a list or a note."""
    title = name.rpartition(".")[0]
    is_named = side_within(title) is not None or "split" in plain(title) or _ONLY_DIVIDES.fullmatch(plain(title))
    if name.lower().endswith(_PICKLES):
        return plain(title).removesuffix("s") in SPLIT_TITLES or plain(title) in ("testids", "testlist")
    is_list = bool(is_named and name.lower().endswith((*_PLAIN, *_MAPPINGS)))
    return is_list or name.lower().endswith(TABLES) or lists_a_side(name)


def sides_in_lists(root: Path, lists: Sequence[str], names: Names, has_tests: bool = False) -> list[str | None]:
    """Return the side of each file, given its folders and its name, by lists that name it, its folder or its start.

    Where the data `has_tests` of its own, a list may name just those.
    """
    certain = sorted(file for file in lists if lists_a_side(Path(file).name))
    listed = {file: _listed_in(Path(file), names) for file in certain}
    rows = [row for own in listed.values() for row in own]
    if any(found := _sides_by(rows, names)) or (not has_tests and any(found := _sides_by_number(rows, names))):
        return found
    for file in (file for file in certain if not has_tests and any(side == "test" for _, side in listed[file])):
        raise InputError(
            f"{file} states a split, but names none of the scans beside it. Write their names, or move it away."
        )
    found = _sides_in_likely_lists(sorted(set(lists) - set(certain)), names)
    found = found if any(found) else _sides_near(root, names)
    return found if has_tests else _unless_pickled(found, lists)


def _unless_pickled(sides: list[str | None], lists: Sequence[str]) -> list[str | None]:
    for file in (file for file in lists if not any(sides) and file.lower().endswith(_PICKLES)):
        raise InputError(
            f"{file} may state a split, but a pickle can run code and is never opened. "
            'Save it as splits.json, as in {"train": [...], "test": [...]}, or move it away.'
        )
    return sides


def sides_within_training(
    root: Path, lists: Sequence[str], names: Names, taken: Collection[str | None], has_tests: bool
) -> list[str | None]:
    """Lists may divide the cases of a folder such as `imagesTr` further, into the sides that are not `taken`."""
    return [None if side in taken else side for side in sides_in_lists(root, lists, names, has_tests)]


def lists_near(root: Path) -> list[Path]:
    """Return the lists of sides just above a dataset's folder, or in a folder of lists beside it."""
    return [
        file
        for file in (_files_near(root) if side_within(root.name) in (None, "train") else ())
        if lists_a_side(file.name) or (may_list_a_side(file.name) and _is_only_a_list(file))
    ]


def _sides_near(root: Path, names: Names) -> list[str | None]:
    """Those lists may be of other data, and then name none of these scans, or give them all one side."""
    lists = []
    for file in lists_near(root):
        with suppress(InputError):
            lists += [str(file)] * any(_sides_by(_listed_in(file, names), names))
    sides = _sides_in_likely_lists(lists, names)
    return sides if len(set(sides)) > 1 else [None] * len(names)


def _files_near(root: Path) -> Iterator[Path]:
    """A folder with scans or a run has lists of its own."""
    with suppress(OSError):
        beside = list(islice(root.parent.iterdir(), _MOST_NEAR + 1))
        for path in sorted(beside) if len(beside) <= _MOST_NEAR else ():
            below = list(islice(path.rglob("*"), _MOST_NEAR + 1)) if path != root and not is_junk(path.name) else []
            others = (file for file in below if not lists_a_side(file.name))
            if len(below) <= _MOST_NEAR and not any(scan_suffix(file) or file.name == "run.json" for file in others):
                yield from filter(Path.is_file, [path, *sorted(below)])


def sides_beside(table: Path, cases: Sequence[Case]) -> list[str | None]:
    """Return the side of each of a table's cases, by the lists that lie beside it."""
    lists = list(map(str, _lists_for(table)))
    return _unless_pickled(_sides_in_likely_lists(lists, _names_of(cases)), lists)


def with_folds_beside(listing: Listing, source: Path) -> Listing:
    """Give cases without folds those of a table or list beside them. One that it does not name always trains."""
    names, found = _names_of(listing.cases), {}
    for file in () if listing.folds else _lists_for(source):
        sides = {number: _sides_by(rows, names) for number, rows in _folds_in(file).items()}
        if len(sides) > 1 and 2 * sum(map(any, zip(*sides.values(), strict=True))) > len(names):
            found[file.name] = {number: _as_fold(own) for number, own in sides.items()}
    if not found:
        return listing
    (name, folds), *others = found.items()
    for other in (other for other, own in others if own != folds):
        raise InputError(f"{name} and {other} in {source} give different folds. Move one of them away.")
    return replace(listing, folds=folds, notes=(*listing.notes, f"The data has {len(folds)} folds, in {name}."))


def _as_fold(sides: Sequence[str | None]) -> PredefinedSplit:
    """Some call the cases that a fold scores its test cases."""
    scored = "val" if "val" in sides else "test"
    train = tuple(place for place, side in enumerate(sides) if side in ("train", None))
    return PredefinedSplit(train, tuple(place for place, side in enumerate(sides) if side == scored))


def _lists_for(source: Path) -> list[Path]:
    """Another table beside a table of cases is a list of its own, unless its name says that it only divides."""
    files = [file for file in visible_files(source if source.is_dir() else source.parent) if file != source]
    return [file for file in files if may_list_a_side(file.name) and (source.is_dir() or _is_only_a_list(file))]


def _is_only_a_list(file: Path) -> bool:
    return file.suffix.lower() in (*_PLAIN, ".npy") or bool(_ONLY_DIVIDES.fullmatch(plain(file.stem)))


def _names_of(cases: Sequence[Case]) -> Names:
    return [(naming_path(case.fields) or case.name).split(os.sep)[-3:] for case in cases]  # noqa: PTH206


def _sides_in_likely_lists(lists: Sequence[str], names: Names) -> list[str | None]:
    """Such files may be of something else, and then name no scan. Those of several folds contradict each other."""
    rows = [row for file in (lists if len(lists) <= _MOST_LISTS else ()) for row in _listed_in(Path(file), names)]
    found = _sides_by(rows, names)
    trained = _sides_by([row for row in rows if row[1] == "train"], names)
    are_folds = any(one == "train" and side == "test" for one, side in zip(trained, found, strict=True))
    return [None] * len(names) if are_folds or set(found) == {"test"} else found


def _sides_by(rows: Collection[Listed], names: Names) -> list[str | None]:
    if not any(cells for cells, _ in rows):
        return [None] * len(names)
    keys = list(map(_keys_of, names))
    rows = sorted(_naming_column(rows, keys), key=lambda row: _ORDER.index(row[1]))
    sides = {key_of(cell): side for (cell,), side in rows}
    return [next((sides[key] for key in own if key in sides), None) for own in keys]


def _sides_by_number(rows: Collection[Listed], names: Names) -> list[str | None]:
    """`case0001` and `case0001_slice7` name `img0001`, if the lists name just the scans that there are."""
    numbered = [([found[1]], side) for cells, side in rows if (found := _CASE.match(cells[0]))]
    listed = {key_of(cell) for (cell,), _ in numbered}
    are_same = len(numbered) == len(rows) and listed == {key_of(parts[-1]) for parts in names}
    return _sides_by(numbered if are_same else (), names)


def _naming_column(rows: Collection[Listed], keys: Iterable[list[Key]]) -> list[Listed]:
    """Keep the column that names most scans. One of numbers may only count the rows."""
    known = {key for own in keys for key in own}

    def worth(at: int) -> int:
        return sum(2 - key[0].isdecimal() for key in known & {key_of(own[at]) for own, _ in rows if len(own) > at})

    best = max(range(max((len(cells) for cells, _ in rows), default=0)), key=worth, default=0)
    return [([cells[best]], side) for cells, side in rows if len(cells) > best]


def _keys_of(parts: Sequence[str]) -> list[Key]:
    own = key_of(parts[-1])
    number = tuple(word for word in own if word.isdecimal())[:1]
    return list(filter(None, (*(own[:end] for end in range(len(own), 0, -1)), *map(key_of, parts[-2::-1]), number)))


def _listed_in(file: Path, names: Names) -> list[Listed]:
    """Return each row with its side, from a list of one side, a table of names and sides, or a mapping of lists."""
    is_certain, suffix = lists_a_side(file.name), file.suffix.lower()
    own = _side_of_list(file.name) if is_certain else side_within(file.stem)
    if suffix in _PICKLES:
        return []
    if suffix == ".npy":
        return [([name], str(own)) for name in _in_array(file)]
    if suffix in TABLES and not is_certain:
        return _in_sheets(read_side_tables(file), file, names)
    try:
        text = read_text(file)
    except InputError as error:
        raise unreadable(file, error) from None
    listed = list(_in_mapping(file, text) if suffix in _MAPPINGS else _in_lines(file, text, own))
    if own or suffix not in (".csv", ".json"):
        return listed
    (table,) = read_side_tables(file)
    return _in_table(table, file, names) if any(map(_divides, table.titles)) or not listed else listed


def _in_array(file: Path) -> list[str]:
    """A memory map takes no more than the file holds, and unpickles nothing."""
    with suppress(OSError, ValueError):
        if (array := np.lib.format.open_memmap(file, "r")).squeeze().ndim < 2:
            return list(array.ravel().astype(str).tolist())
    raise unreadable(file, InputError(f"{file} is no plain array of names. Save them as text, one on each line."))


def _in_mapping(file: Path, text: str) -> Iterator[Listed]:
    with suppress(yaml.YAMLError):
        content = read_any_json(file) if file.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
        yield from _in_sections(content if isinstance(content, dict) else {file.stem: content})


def _in_sections(sections: dict[str, object]) -> Iterator[Listed]:
    for title, names in sections.items():
        if isinstance(names, list) and (side := side_within(title)):
            yield from (([str(name)], side) for name in names if isinstance(name, str | int))


def _in_lines(file: Path, text: str, own: str | None) -> Iterator[Listed]:
    """A line may also part its cells by spaces."""
    delimiter = guess_delimiter(text, file, lambda rows: sum(len(cells) > 1 for _, cells in rows))
    rows = [cells for _, cells in text_rows(text, delimiter, file)]
    if rows and len(sides := list(map(side_of, rows[0]))) > 1 and all(sides):  # A column for each side.
        yield from (([cell], str(side)) for row in rows[1:] for cell, side in zip(row, sides, strict=False) if cell)
        return
    for row in rows:
        cells = [*row, *row[0].split()]
        if side := own or next(filter(None, map(side_of, cells[1:])), None):
            yield cells, side


def _in_sheets(tables: Sequence[SideTable], file: Path, names: Names) -> list[Listed]:
    """A column for the split goes before the sheets' names. Sheets that divide the same scans again are folds."""
    if len(tables) == 1:
        return _in_table(tables[0], file, names)
    listed: list[Listed] = []
    for table in tables:
        rows = _naming_column(_in_table(table, file, names), map(_keys_of, names))
        if not any(map(all, zip(_sides_by(listed, names), _sides_by(rows, names), strict=True))):
            listed += rows
    return listed or _by_sheet_names(tables, file, names)


def _by_sheet_names(tables: Sequence[SideTable], file: Path, names: Names) -> list[Listed]:
    """Without a sheet for training, one called `Blood tests` or `Validation` is about something else."""
    sides = [side_within(table.sheet) or flagged_side(table.sheet) for table in tables]
    if "train" not in sides:
        sides = ["test" if side_of(own.sheet) == "test" and plain(own.sheet) != "tests" else None for own in tables]
    rows = [(cells, side) for table, side in zip(tables, sides, strict=True) if side for _, cells in table.every_row]
    listed = _naming_column(rows, map(_keys_of, names))
    found, trained = _sides_by(listed, names), _sides_by([row for row in listed if row[1] == "train"], names)
    texts = [([cell * any(map(str.isalpha, cell)) for cell in cells], side) for cells, side in rows if side == "test"]
    if ("train", "test") in zip(trained, found, strict=True) or ("test" not in found and any(_sides_by(texts, names))):
        raise InputError(
            f"The sheets of {file} leave open which scans are test cases. "
            "Name each scan on one sheet, in the same column on all, or move the file away."
        )
    return listed


def _in_table(table: SideTable, file: Path, names: Names) -> list[Listed]:
    """Its columns count as those of a table of cases do. The sides of one fold among several are not the data's."""
    if not _may_divide(table):
        return []
    cells, folds = _naming_cells(table), _folds_of(table)
    if not any(_sides_by([(own, "train") for own in cells], names)):
        return []
    if _has_sides_by_fold(table) and len(folds) > 1:
        tested = [{tuple(own) for own, side in rows if side == "test"} for rows in folds.values()]
        always = set.intersection(*tested)
        return [(own, "test") for own in cells if tuple(own) in always]
    titles = ["fold" if FOLD_TITLE.fullmatch(plain(title)) else title for title in table.titles]
    rows = [Case(f"{file.name} row {number}", dict(zip(titles, row, strict=True))) for number, row in table.rows]
    sides = sides_in_fields(rows) or [None] * len(rows)
    for row, side in zip(rows, sides, strict=True):
        if not side and (fold := row.fields.get("fold")) and not (_FOLD.fullmatch(fold) or side_within(fold)):
            raise open_fold(row)
    return [(own, side) for own, side in zip(cells, sides, strict=True) if side]


def _may_divide(table: SideTable) -> bool:
    """This spares matching each cell of a large table of measurements with the scans."""
    cells = form_of("\0".join(cell for _, row in table.rows for cell in row)).split("\0")
    return any(_divides(title) or flagged_side(title) for title in table.titles) or any(
        side_within(cell) or plain(cell) == "external" for cell in set(cells)
    )


def _divides(title: str) -> bool:
    return plain(title) in SPLIT_COLUMNS or bool(FOLD_TITLE.fullmatch(plain(title)))


def _naming_cells(table: SideTable) -> list[list[str]]:
    """Without a column for the split, the table may be a log. Then numbers name scans only under such a title."""
    is_split = any(plain(title) in SPLIT_COLUMNS for title in table.titles)
    places = [
        at
        for at, title in enumerate(table.titles)
        if not _divides(title)
        and (
            is_split or _ID_TITLE.search(plain(title)) or any(re.search("[^-.,\\de]", row[at]) for _, row in table.rows)
        )
    ]
    return [[row[at] for at in places] for _, row in table.rows]


def _has_sides_by_fold(table: SideTable) -> bool:
    """Tell whether it has a column for each fold, or a row for each case in each fold."""
    if sum(bool(FOLD_TITLE.fullmatch(plain(title))) for title in table.titles) > 1:
        return True
    cells = list(map(tuple, _naming_cells(table)))
    return sum(map(_divides, table.titles)) > 1 and 2 * len(set(cells)) <= len(cells)


def _folds_in(file: Path) -> dict[int, list[Listed]]:
    content = read_any_json(file) if file.suffix.lower() == ".json" else None
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):  # As nnU-Net writes them.
        folds = {number: list(_in_sections(each)) for number, each in enumerate(content)}
        if all(folds.values()):
            return folds
    tables = read_side_tables(file) if file.suffix.lower() in (*TABLES, ".json") else []
    return next(filter(None, map(_folds_of, tables)), {})


def _folds_of(table: SideTable) -> dict[int, list[Listed]]:
    columns = {at: found[1] for at, title in enumerate(table.titles) if (found := FOLD_TITLE.fullmatch(plain(title)))}
    if not columns:
        return {}
    split = next((at for at, title in enumerate(table.titles) if plain(title) in SPLIT_COLUMNS), None)
    is_by_fold, folds = _has_sides_by_fold(table), defaultdict(list)
    for cells, (_, row) in zip(_naming_cells(table), table.rows, strict=True):
        for at, number in columns.items():
            if number and (side := side_within(row[at])):
                folds[int(number)].append((cells, side))
            elif not number and (found := _FOLD.fullmatch(row[at])):
                side = side_within(row[split]) if is_by_fold and split is not None else None
                folds[int(found[1])].append((cells, side or "val"))
    others = [] if is_by_fold else [(cells, "train") for cells in _naming_cells(table)]
    return {number: [*others, *rows] for number, rows in sorted(folds.items())}


def _side_of_list(name: str) -> str | None:
    return side_of("_".join(part for part in parts_of(name.rpartition(".")[0]) if part not in _LISTS))
