"""Read the split and the patients from lists and tables that lie beside the scans, and name them without a path."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import yaml

from bundle_trainer.data import limits
from bundle_trainer.data.formats.sheets import Row, excel_sheets, guess_delimiter, read_text, text_rows
from bundle_trainer.data.groups import PATIENT_TITLE
from bundle_trainer.data.names import plain, stem, visible_files, words
from bundle_trainer.data.sides import IDLE_WORDS, SPLIT_TITLES, parts_of, side_of, side_within
from bundle_trainer.errors import InputError

Key = tuple[str, ...]
Listed = tuple[list[str], str]

_PLAIN, _TABLES, _MAPPINGS = (".txt", ".list", ".lst"), (".csv", ".tsv", ".xlsx"), (".json", ".yaml", ".yml")
_LISTS = {"list", "id", "ids", "names", "patients", "subjects", "vol", "volumes", "slices"}
_SPLIT_COLUMNS = (*SPLIT_TITLES, "set", "subset")
_PART_OF_A_PATIENT = re.compile("(lesion|study|exam|slide)(id|uid|instanceuid)")
_MOST_TABLES = 100
_ORDER = ("train", "val", "test")
# More files than this, with a side among other words in their names, each belong to a scan.
_MOST_LISTS = 12


def lists_a_side(name: str) -> bool:
    """Tell whether a file's name says nothing else, as `test_ids.txt` and `splits.json` do."""
    is_split = plain(name.rpartition(".")[0]).removesuffix("s") in SPLIT_TITLES and name.lower().endswith(
        (".csv", ".json")
    )
    return is_split or (name.lower().endswith((*_PLAIN, ".csv")) and _side_of_list(name) is not None)


def may_list_a_side(name: str) -> bool:
    """Any table may have a column for the split, and `busi_test.txt` may be a list or a note."""
    title = name.rpartition(".")[0]
    is_named = side_within(title) is not None or "split" in plain(title)
    return name.lower().endswith(_TABLES) or (is_named and name.lower().endswith((*_PLAIN, *_MAPPINGS)))


def sides_in_lists(lists: Sequence[str], names: Sequence[Sequence[str]]) -> list[str | None]:
    """Return the side of each file, given its folders and its name, by lists that name it, its folder or its start."""
    certain = [file for file in lists if lists_a_side(Path(file).name)]
    rows = [row for file in certain for row in _listed_in(Path(file))]
    found = _sides_by(rows, names)
    if any(side == "test" for _, side in rows) and not any(found):
        raise InputError(
            f"{certain[0]} states a split, but names none of the scans beside it. Write their names, or move it away."
        )
    return found if any(found) else _sides_in_likely_lists(sorted(set(lists) - set(certain)), names)


def sides_within_training(
    lists: Sequence[str], names: Sequence[Sequence[str]], taken: Collection[str | None]
) -> list[str | None]:
    """Lists may divide the cases of a folder such as `imagesTr` further, into the sides that are not `taken`."""
    with suppress(InputError):
        return [None if side in taken else side for side in sides_in_lists(sorted(lists), names)]
    return [None] * len(names)


def sides_beside(table: Path, images: Sequence[str]) -> list[str | None]:
    """Return the side of each of a table's images, by plain lists that lie beside it."""
    lists = [
        file for file in visible_files(table.parent) if file.suffix.lower() in _PLAIN and may_list_a_side(file.name)
    ]
    return _sides_in_likely_lists(list(map(str, lists)), [image.split(os.sep)[-3:] for image in images])  # noqa: PTH206


def _sides_in_likely_lists(lists: Sequence[str], names: Sequence[Sequence[str]]) -> list[str | None]:
    """Such files may be of something else, and then name no scan. Those of several folds contradict each other."""
    rows: list[Listed] = []
    for file in map(Path, lists if len(lists) <= _MOST_LISTS else ()):
        with suppress(InputError):
            rows += _listed_in(file)
    found = _sides_by(rows, names)
    trained = _sides_by([row for row in rows if row[1] == "train"], names)
    are_folds = any(one == "train" and side == "test" for one, side in zip(trained, found, strict=True))
    return [None] * len(names) if are_folds or set(found) == {"test"} else found


def _sides_by(rows: Collection[Listed], names: Sequence[Sequence[str]]) -> list[str | None]:
    if not rows:
        return [None] * len(names)
    rows = sorted(rows, key=lambda row: _ORDER.index(row[1]))
    keys = list(map(_keys_of, names))
    known = {key for own in keys for key in own}
    # The column that names most of them counts. One of numbers may only count the rows.
    width = max(len(cells) for cells, _ in rows)
    columns = ({_key(cells[at]): side for cells, side in rows if len(cells) > at} for at in range(width))
    sides = max(columns, key=lambda own: sum(2 - key[0].isdecimal() for key in own.keys() & known))
    return [next((sides[key] for key in own if key in sides), None) for own in keys]


def _keys_of(parts: Sequence[str]) -> list[Key]:
    own = _key(parts[-1])
    number = tuple(word for word in own if word.isdecimal())[:1]
    return list(filter(None, (*(own[:end] for end in range(len(own), 0, -1)), *map(_key, parts[-2::-1]), number)))


def _key(name: str) -> Key:
    return tuple(word.lstrip("0") or "0" for word in words(stem(name.replace("\\", os.sep))) if word not in IDLE_WORDS)


def _listed_in(file: Path) -> Iterator[Listed]:
    """Yield each row with its side, from a list of one side, a table of names and sides, or a mapping of lists."""
    is_certain = lists_a_side(file.name)
    own = _side_of_list(file.name) if is_certain else side_within(file.stem)
    if file.suffix.lower() in _MAPPINGS:
        with suppress(yaml.YAMLError, ValueError):
            text = read_text(file)
            content = json.loads(text) if file.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
            for title, names in (content if isinstance(content, dict) else {file.stem: content}).items():
                if isinstance(names, list) and (side := side_within(title)):
                    yield from (([str(name)], side) for name in names if isinstance(name, str | int))
    elif is_certain or file.suffix.lower() in _PLAIN:
        first, *lines = read_text(file).splitlines() or [""]
        if len(sides := list(map(side_of, re.split("[,;\t]", first)))) > 1 and all(sides):  # A column for each side.
            for line in lines:
                yield from (
                    ([cell], str(side)) for cell, side in zip(re.split("[,;\t]", line), sides, strict=False) if cell
                )
            return
        for cells in (re.findall(r'[^\s,;"]+', line) for line in (first, *lines)):
            if cells and (side := own or next(filter(None, map(side_of, cells[1:])), None)):
                yield cells, side
    else:
        header, *rows = _rows(file)
        for at in (at for at, title in enumerate(header) if plain(title) in _SPLIT_COLUMNS):
            yield from ((row[:at] + row[at + 1 :], side) for row in rows if (side := side_within(row[at])))


def _side_of_list(name: str) -> str | None:
    return side_of("_".join(part for part in parts_of(name.rpartition(".")[0]) if part not in _LISTS))


def _rows(file: Path) -> list[list[str]]:
    """Return a table's header and the rows below it, all of one length, if it has a column for a split or a patient."""
    if file.suffix.lower() == ".xlsx":
        rows = iter(next(iter(excel_sheets(file).values()), []))
    elif file.suffix.lower() == ".json":
        records = _json(file)
        records = [each for each in records if isinstance(each, dict)] if isinstance(records, list) else []
        titles = list(records[0]) if records else []
        rows = enumerate([titles, *([str(each.get(title) or "") for title in titles] for each in records)])
    else:
        text = limits.read_list(file).decode("utf-8-sig", "replace")  # Only ids are taken from it.
        rows = text_rows(text, guess_delimiter(text, file, lambda own: len(_header(own))), file)
    header = _header(rows)
    return [header, *((cells + [""] * len(header))[: len(header)] for _, cells in (rows if header else ()))]


def _json(file: Path) -> object:
    with suppress(InputError, ValueError, RecursionError):
        return json.loads(limits.read_list(file))
    return None


def _header(rows: Iterator[Row]) -> list[str]:
    """Take rows up to the header, so that those below it remain."""
    for _, cells in islice(rows, limits.HEADER_ROWS):
        if len(cells) > 1 and any(plain(cell) in _SPLIT_COLUMNS or _rank_of(cell) for cell in cells):
            return cells
    return []


def _rank_of(title: str) -> int:
    """Without a column for patients, one for their lesions or studies is the next best."""
    return 2 if PATIENT_TITLE.fullmatch(plain(title)) else int(bool(_PART_OF_A_PATIENT.fullmatch(plain(title))))


def patients_in_tables(source: Path, images: Collection[str]) -> dict[str, str]:
    """Return the patient of each image of a folder or list, by a table there that names it, its folder or its start."""
    root = source if source.is_dir() else source.parent
    files = []
    with suppress(OSError):  # An earlier run's data may be gone.
        files += [file for file in visible_files(root) if file.suffix.lower() in (*_TABLES, ".json") and file != source]
        files += [file for file in visible_files(root.parent) if source.is_dir() and plain(file.stem) == "metadata"]
    found: dict[str, str] = {}
    for file in files if len(files) <= _MOST_TABLES else [file for file in files if file.suffix.lower() in _TABLES]:
        with suppress(InputError):  # Listing the folder has warned of it.
            header, *rows = _rows(file)
            best = max(map(_rank_of, header), default=0)
            for place in (at for at, title in enumerate(header) if best and _rank_of(title) == best):
                own = {image: _names_of(Path(os.path.relpath(image, root)).parts) for image in images}
                ways = sorted((_patients_by(rows, at, place, own) for at in range(len(header))), key=len)
                # A row may list a patient's scans in several columns.
                joined = {image: patient for way in ways for image, patient in way.items()}
                found = max(found, joined if len(joined) == sum(map(len, ways)) else ways[-1], key=len)
    return found if 2 * len(found) > len(images) else _patients_in_headers(images)


def _names_of(parts: Sequence[str]) -> list[Key]:
    own = _key(parts[-1])
    starts = (own[:end] for end in range(len(own) - 1, 1, -1) if own[end - 1].isdecimal())
    return [own, *map(_key, parts[-2::-1]), *starts]


def _patients_in_headers(images: Collection[str]) -> dict[str, str]:
    """A converter such as dcm2niix writes the header of each scan beside it."""
    found = {}
    for image in images:
        if not isinstance(header := _json(Path(image).with_name(f"{stem(image)}.json")), dict):
            return {}
        ids = (str(cell) for title, cell in header.items() if cell and _rank_of(title) == 2)
        found[image] = next(ids, image)
    return found


def _patients_by(rows: Sequence[list[str]], name: int, patient: int, keys: dict[str, list[Key]]) -> dict[str, str]:
    patients = defaultdict(set)
    for row in (row for row in rows if row[patient] and _key(row[name])):
        patients[_key(row[name])].add(row[patient])
    if name == patient or any(len(own) > 1 for own in patients.values()):
        return {}
    named = {image: next((key for key in own if key in patients), None) for image, own in keys.items()}
    return {image: min(patients[key]) for image, key in named.items() if key}
