"""Read the patients from tables and headers that lie beside the scans."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from bundle_trainer.data.groups import PATIENT_TITLE
from bundle_trainer.data.names import plain, stem, visible_files
from bundle_trainer.data.side_tables import (
    PART_OF_A_PATIENT,
    TABLES,
    Key,
    SideTable,
    key_of,
    read_any_json,
    read_side_table,
)

_MOST_TABLES = 100


def ids_in_tables(source: Path, images: Collection[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the patient of each image of a folder or list, and its lesion or study, where most of them have one.

    A table beside the source or its images names each image, its folder or its start.
    """
    if not images:
        return {}, {}
    root = source if source.is_dir() else source.parent
    files = _tables_in(root, also_above=source.is_dir())
    if not all(image.startswith(f"{root}{os.sep}") for image in images):
        root = Path(os.path.commonpath([image.rpartition(os.sep)[0] or os.sep for image in images]))
        files += _tables_in(root, also_above=True)
    tables = [table for file in dict.fromkeys(files) if file != source and (table := read_side_table(file)).rows]
    keys = {image: _names_of(Path(os.path.relpath(image, root)).parts) for image in images} if tables else {}
    found = []
    for pattern in (PATIENT_TITLE, PART_OF_A_PATIENT):
        columns = (
            _ids_in(table, place, keys)
            for table in tables
            for place, title in enumerate(table.titles)
            if pattern.fullmatch(plain(title))
        )
        ids = max(columns, key=len, default={})
        found.append(ids if 2 * len(ids) > len(images) else {})
    return found[0] or _patients_in_headers(images), found[1]


def _tables_in(folder: Path, also_above: bool) -> list[Path]:
    files = []
    with suppress(OSError):  # An earlier run's data may be gone.
        files += visible_files(folder)
        files += [file for file in visible_files(folder.parent) if also_above and plain(file.stem) == "metadata"]
    files = [file for file in files if file.suffix.lower() in (*TABLES, ".json")]
    return files if len(files) <= _MOST_TABLES else [file for file in files if file.suffix.lower() in TABLES]


def _ids_in(table: SideTable, place: int, keys: dict[str, list[Key]]) -> dict[str, str]:
    ways = sorted((_ids_by(table, at, place, keys) for at in range(len(table.titles))), key=len)
    # A row may list a patient's scans in several columns.
    joined = {image: own for way in ways for image, own in way.items()}
    return joined if len(joined) == sum(map(len, ways)) else ways[-1]


def _ids_by(table: SideTable, name: int, place: int, keys: dict[str, list[Key]]) -> dict[str, str]:
    ids = defaultdict(set)
    for row in (row for _, row in table.rows if row[place] and key_of(row[name])):
        ids[key_of(row[name])].add(row[place])
    if name == place or any(len(own) > 1 for own in ids.values()):
        return {}
    named = {image: next((key for key in own if key in ids), None) for image, own in keys.items()}
    return {image: min(ids[key]) for image, key in named.items() if key}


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
