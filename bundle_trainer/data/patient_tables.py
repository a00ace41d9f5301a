"""Read the patients from tables and headers that lie beside the scans."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Case
from bundle_trainer.data.groups import NO_GROUPS, PATIENT_TITLE
from bundle_trainer.data.names import is_junk, main_path, plain, scan_suffix, stem, visible_files, words
from bundle_trainer.data.side_tables import (
    PART_OF_A_PATIENT,
    TABLES,
    Key,
    SideTable,
    key_of,
    read_any_json,
    read_side_tables,
)

# The cell of each image, under each title.
Columns = dict[str, dict[str, str]]

_ID = re.compile(r".*(id|mpi|no|nr|number|code)|case|record")
_MOST_TABLES = 100


def ids_in_tables(source: Path, images: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the patient of each image of a folder or list, and its lesion or study, where most of them have one."""
    columns = _columns_beside(source, images, _is_known)
    patients, parts = (
        max((ids for title, ids in columns.items() if pattern.fullmatch(plain(title))), key=len, default={})
        for pattern in (PATIENT_TITLE, PART_OF_A_PATIENT)
    )
    return patients or _patients_in_headers(images), parts


def with_column(cases: Sequence[Case], sources: Sequence[Path], title: str | None) -> list[Case]:
    """Give the cases the column that `--group-by` names, if only a table beside them has it."""
    if not title or title == NO_GROUPS or any(plain(key) == plain(title) for case in cases for key in case.fields):
        return list(cases)
    is_title = re.fullmatch(r"[\w -]+", title)
    return _with(cases, _columns(cases, sources, lambda own: plain(own) == plain(title)) if is_title else {})


def with_other_ids(cases: Sequence[Case], sources: Sequence[Path]) -> list[Case]:
    """Give the cases the columns beside them that may tell patients under another title, such as `Anon ID`."""
    columns = _columns(cases, sources, lambda title: bool(_ID.fullmatch(plain(title))) and not _is_known(title))
    return _with(cases, {title: ids for title, ids in columns.items() if _may_be_patients(title, ids.values())})


def _is_known(title: str) -> bool:
    return bool(PATIENT_TITLE.fullmatch(plain(title)) or PART_OF_A_PATIENT.fullmatch(plain(title)))


def _may_be_patients(title: str, cells: Collection[str]) -> bool:
    """A `Series number` or an `ICD code` is short, and a `Protocol ID` has few values."""
    is_short = re.search("(no|nr|number|code)$", plain(title)) and not all(re.search(r"\d{5}", own) for own in cells)
    return len(set(cells)) ** 2 >= len(cells) and (not is_short or plain(title).startswith("case"))


def _with(cases: Sequence[Case], columns: Columns) -> list[Case]:
    cells = [{title: ids.get(main_path(case.fields) or "", "") for title, ids in columns.items()} for case in cases]
    return [
        replace(case, fields={**own, **case.fields}) if own else case for case, own in zip(cases, cells, strict=True)
    ]


def _columns(cases: Sequence[Case], sources: Sequence[Path], is_wanted: Callable[[str], bool]) -> Columns:
    columns: Columns = defaultdict(dict)
    for source in sources:
        for title, ids in _columns_beside(source, images_of(cases, source), is_wanted).items():
            columns["_".join(words(title))] |= ids
    return columns


def images_of(cases: Sequence[Case], source: Path) -> set[str]:
    """A list's images may lie anywhere."""
    start, is_list = f"{source if source.is_dir() else source.parent}{os.sep}", not source.is_dir()
    return {
        image
        for case in cases
        if (image := main_path(case.fields))
        and (image.startswith(start) or (is_list and (case.origin or source.name).startswith(source.name)))
    }


def _columns_beside(source: Path, images: Collection[str], is_wanted: Callable[[str], bool]) -> Columns:
    """A table beside the source or its images names each image, its folder or its start. Most must have a cell."""
    if not images:
        return {}
    root = source if source.is_dir() else source.parent
    files = tables_beside(source)
    if not all(image.startswith(f"{root}{os.sep}") for image in images):
        root = Path(os.path.commonpath([image.rpartition(os.sep)[0] or os.sep for image in images]))
        files += _tables_in(root, also_above=True)
    return columns_in([file for file in dict.fromkeys(files) if file != source], root, images, is_wanted)


def tables_beside(source: Path) -> list[Path]:
    root = source if source.is_dir() else source.parent
    return _tables_in(root, also_above=source.is_dir()) + _tables_below(root, anywhere=source.is_dir())


def columns_in(files: Sequence[Path], root: Path, images: Collection[str], is_wanted: Callable[[str], bool]) -> Columns:
    tables = [table for file in files for table in _tables_of(file, is_wanted)]
    keys = {image: _names_of(Path(os.path.relpath(image, root)).parts) for image in images} if tables else {}
    columns: Columns = {}
    for table in tables:
        for place, title in enumerate(table.titles):
            if is_wanted(title) and len(ids := _ids_in(table, place, keys)) > len(columns.get(title, ())):
                columns[title] = ids
    return {title: ids for title, ids in columns.items() if 2 * len(ids) > len(images)}


def _tables_of(file: Path, is_wanted: Callable[[str], bool]) -> list[SideTable]:
    """Sheets with the same header, as for each site or side, are one table."""
    alike = defaultdict(list)
    for table in read_side_tables(file):
        alike[tuple(table.titles)].append(table)
    return [
        SideTable(titles, [row for table in own for row in table.rows]) if len(own) > 1 else own[0]
        for titles, own in alike.items()
        if any(map(is_wanted, titles))
    ]


def _tables_below(root: Path, anywhere: bool) -> list[Path]:
    """A folder with scans, or a run, has tables of its own. Beside a list, folders may be about anything."""
    tables: list[Path] = []
    with suppress(OSError):
        for folder in sorted(path for path in root.iterdir() if not is_junk(path.name) and path.is_dir()):
            with suppress(OSError):
                is_named = anywhere or re.search("metadata|clinical", plain(folder.name))
                if is_named and not any(scan_suffix(file) or file.name == "run.json" for file in folder.iterdir()):
                    tables += [file for file in visible_files(folder) if file.suffix.lower() in TABLES]
    return tables if len(tables) <= _MOST_TABLES else []


def _tables_in(folder: Path, also_above: bool) -> list[Path]:
    files = []
    with suppress(OSError):  # An earlier run's data may be gone.
        files += visible_files(folder)
        files += [file for file in visible_files(folder.parent) if also_above and plain(file.stem) == "metadata"]
    files = [file for file in files if file.suffix.lower() in (*TABLES, ".json")]
    return files if len(files) <= _MOST_TABLES else [file for file in files if file.suffix.lower() in TABLES]


def _ids_in(table: SideTable, place: int, keys: dict[str, list[Key]]) -> dict[str, str]:
    known = {key for own in keys.values() for key in own}
    naming = (at for at, own in enumerate(table.keys) if at != place and not known.isdisjoint(own.values()))
    ways = sorted((_ids_by(table, at, place, keys) for at in naming), key=len)
    # A row may list a patient's scans in several columns.
    joined = {image: own for way in ways for image, own in way.items()}
    return joined if len(joined) == sum(map(len, ways)) else ways[-1]


def _ids_by(table: SideTable, name: int, place: int, keys: dict[str, list[Key]]) -> dict[str, str]:
    ids: dict[Key, str] = {}
    for _, row in table.rows:
        if row[place] and (own := table.keys[name][row[name]]) and ids.setdefault(own, row[place]) != row[place]:
            return {}
    named = {image: next((key for key in own if key in ids), None) for image, own in keys.items()}
    return {image: ids[key] for image, key in named.items() if key}


def _names_of(parts: Sequence[str]) -> list[Key]:
    own = key_of(parts[-1])
    starts = (own[:end] for end in range(len(own) - 1, 1, -1) if own[end - 1].isdecimal())
    return [own, *map(key_of, parts[-2::-1]), *starts]


def _patients_in_headers(images: Collection[str]) -> dict[str, str]:
    """A converter such as dcm2niix writes the header of each scan beside it."""
    found = {}
    for image in images:
        if not isinstance(header := read_any_json(Path(image).with_name(f"{stem(image)}.json")), dict):
            return {}
        ids = (str(cell) for title, cell in header.items() if cell and PATIENT_TITLE.fullmatch(plain(title)))
        found[image] = next(ids, image)
    return found
