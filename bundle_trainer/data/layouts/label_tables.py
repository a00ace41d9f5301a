"""Notice a table whose labels contradict the folders that would be the classes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote

from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.categories import DOUBTFUL_FOLDERS, category_key
from bundle_trainer.data.layouts.tables import read_table
from bundle_trainer.data.names import main_path, plain
from bundle_trainer.data.patient_tables import columns_in, tables_beside
from bundle_trainer.data.side_tables import key_of, read_side_tables
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few

_LABEL = re.compile(r"(image|class|true)?(labels?|class|category|target|groundtruth|gt)(name|id)?")
# Such a column may also only divide the folders' classes further, or join them.
_MAYBE_LABEL = re.compile(r"diagnos[ie]s|dx|findings?(labels?)?|pathology|disease|grade|outcome")


def contradicting_tables(root: Path, cases: Sequence[Case]) -> Iterator[Finding]:
    """Folders for sites or views look like those for classes, and only the table beside them tells."""
    folders = {str(main_path(case.fields)): case.category for case in cases if case.category}
    names = sorted(set(folders.values()))
    for file in tables_beside(root) if folders else ():
        columns = columns_in([file], root, folders, _may_hold_labels)
        if columns and not any(_agrees(title, cells, folders) for title, cells in columns.items()):
            title = max(columns, key=lambda title: bool(_LABEL.fullmatch(plain(title))))
            message = (
                f"The classes of {root} may be its folders, {first_few(names)}, but the column {title} of {file.name} "
                f"divides the images otherwise. For the table's labels, {_remedy(file, title, folders)}. "
                f"For the folders, pass --classes {len(names)}."
            )
            yield Finding("error", None, message, DOUBTFUL_FOLDERS)
            return


def _may_hold_labels(title: str) -> bool:
    return bool(_LABEL.fullmatch(plain(title)) or _MAYBE_LABEL.fullmatch(plain(title)))


def _agrees(title: str, cells: Mapping[str, str], folders: Mapping[str, str]) -> bool:
    pairs = {(category_key(folders[image]), category_key(cell)) for image, cell in cells.items()}
    tells_other = [len(set(side)) == len(pairs) for side in zip(*pairs, strict=True)]
    return all(tells_other) if _LABEL.fullmatch(plain(title)) else any(tells_other)


def _remedy(file: Path, title: str, images: Mapping[str, str]) -> str:
    """Name the options only if the table can be read with them."""
    known, table = set(map(key_of, images)), read_side_tables(file)[0]
    named = {own: len(known.intersection(keys.values())) for own, keys in zip(table.titles, table.keys, strict=True)}
    column = max(named, key=named.__getitem__, default="")
    with suppress(InputError):
        if all(main_path(case.fields) in images for case in read_table(file, [column], [title]).cases):
            return f"pass --data {quote(str(file))} --images {quote(column)} --labels {quote(title)}"
    return "give --data a table with each image's path and label"
