"""Keep `volumes.csv`: a row for each predicted case in a folder, whichever command has predicted it."""

import csv
import io
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from bundle_trainer.errors import InputError
from bundle_trainer.files import atomic_write
from bundle_trainer.scores.csv_rows import as_text, write_row

_FIRST = ["case", "unit"]


class VolumeTable:
    """The rows of `cases` are dropped with the first new one, and those of any other cases stay."""

    def __init__(
        self, folder: Path, classes: Sequence[str], cases: Collection[str], overwrite: bool, is_ensemble: bool = False
    ) -> None:
        self._file = folder / "volumes.csv"
        text = self._file.read_text("utf-8-sig", errors="replace") if self._file.exists() else ""
        earlier = csv.DictReader(io.StringIO(text))
        is_ours = not text or list(earlier.fieldnames or ())[:2] == _FIRST
        if not is_ours and not overwrite:
            raise InputError(f"{self._file} exists, and `bt` has not written it. Choose another --out, or --overwrite.")
        replaced = set(map(as_text, cases))
        self._kept = [row for row in earlier if row["case"] not in replaced] if is_ours else []
        others = earlier.fieldnames or () if self._kept else ()
        own = [*(f"volume_{name}" for name in classes), *(["disagreement"] if is_ensemble else [])]
        self._columns = list(dict.fromkeys([*_FIRST, *others, *own]))
        self._begun = False

    def add(self, case: str, unit: str, volumes: Mapping[str, float], disagreement: float | None = None) -> None:
        row = {"case": case, "unit": unit} | {f"volume_{name}": f"{size:.9g}" for name, size in volumes.items()}
        if disagreement is not None:
            row["disagreement"] = f"{disagreement:.4f}"
        if not self._begun:
            with atomic_write(self._file) as file:
                file.write(_lines([self._columns, *([*map(each.get, self._columns)] for each in self._kept)]))
            self._begun = True
        with self._file.open("ab") as file:
            file.write(_lines([[row.get(column) for column in self._columns]]))


def _lines(rows: Sequence[Sequence[object]]) -> bytes:
    text = io.StringIO()
    for row in rows:
        write_row(text, row)
    return text.getvalue().encode(errors="replace")
