"""The folder of `bt predict`, in which a case's files and its row change together, whoever else writes there.

Its hidden `.bt` records what each case was predicted from, so that the same command again does only what is missing.
"""

import csv
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from bundle_trainer.data.case import Case
from bundle_trainer.data.fingerprints import fingerprint
from bundle_trainer.data.groups import named_after_patients
from bundle_trainer.data.layouts.images import RECORDS
from bundle_trainer.data.legends import Legend
from bundle_trainer.data.names import case_files, main_path
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import atomic_write, durable_rename, write_json
from bundle_trainer.scores.rows import as_csv, as_text
from bundle_trainer.tasks.values import OBJECT_PARTS, Prediction, Writer, object_part
from bundle_trainer.wording import first_few, plural

# A large table is written again only for several cases at once, so that this takes no more of the time.
_SHARE_OF_TIME = 0.03
_LEGEND = "legend.json"
Row = dict[str, Any]


def digest(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, default=str).encode(), digest_size=12).hexdigest()


def legend_of(folder: Path) -> Legend:
    """Return what the values of the masks mean that `bt predict` has written here, if it has."""
    if not (file := folder / RECORDS / _LEGEND).is_file():
        return Legend()
    try:
        return TypeAdapter(Legend).validate_json(file.read_bytes())
    except ValidationError:
        raise InputError(f"{file} is damaged. Remove it.") from None


def runs_behind(folder: Path) -> dict[str, tuple[Path, ...]]:
    """Return the runs that have predicted each file in or below a folder, as far as that is recorded."""
    return {
        str(file.parent.parent / name): tuple(map(Path, record.get("runs", ())))
        for file in folder.rglob(f"{RECORDS}/*.csv.json")
        for record in _records_in(file).values()
        for name in record["files"]
    }


def _records_in(file: Path) -> dict[str, dict[str, Any]]:
    try:
        return dict(json.loads(file.read_bytes()))
    except ValueError:
        raise InputError(f"{file} is damaged. Remove it.") from None


def _source(case: Case) -> str:
    return main_path(case.fields) or case.name


@dataclass
class _State:
    """`records` has each case's `model`, `runs`, `source`, `image` and `files`. One without a row was cut off."""

    columns: list[str]
    rows: dict[str, Row] = field(default_factory=dict)
    records: dict[str, dict[str, Any]] = field(default_factory=dict)

    def row_of(self, name: str) -> Row | None:
        return self.rows.get(as_text(name))


class ResultsFolder:
    """`model` identifies all that decides a prediction but its image. Without `reuses`, no earlier one is equal."""

    def __init__(self, folder: Path, writer: Writer, model: str, overwrite: bool, reuses: bool) -> None:
        self._folder, self._writer, self._overwrite = folder, writer, overwrite
        self._model = model if reuses else digest(model, time.time())
        self._own = folder / RECORDS
        self._record_file = self._own / f"{writer.table}.json"
        self._images: dict[str, str] = {}
        self._staged: list[tuple[Case, Row | None]] = []
        self._inputs: set[Path] = set()
        self._due = 0.0
        self.done: list[Case] = []
        self.runs: dict[str, list[str]] = {}  # Those that predict each case, by which leakage is found later.

    @property
    def table(self) -> Path:
        return self._folder / self._writer.table

    @property
    def _objects(self) -> Path:
        return self._folder / "objects.csv"

    def join_objects(self) -> list[Path]:
        """Write `objects.csv` from the part that each case has, if any has one, and return it."""
        if not (self._folder / OBJECT_PARTS).is_dir():
            return []
        with FileLock(self._own / "lock"):
            state = self._read()
            files = {case: self._folder / object_part(case) for case in sorted(state.records) if state.row_of(case)}
            listed = {case for case in files if object_part(case) in state.records[case]["files"]}
            lacking = [case for case, file in files.items() if case not in listed or not file.is_file()]
            parts = [file.read_bytes().partition(b"\n") for case, file in files.items() if case not in lacking]
            if parts and lacking:
                emit("warning", f"objects.csv leaves out {first_few(lacking)}. Predict those again with --objects.")
            if parts:
                with atomic_write(self._objects) as table:
                    table.write(b"".join([*parts[0][:2], *(rows for _, _, rows in parts)]))
        return [self._objects] * bool(parts)

    def named(self, cases: Sequence[Case]) -> list[Case]:
        """An image keeps the name that it has here already, and `P02/CT` does not take that of `P01/CT`."""
        records = self._read().records
        known = {record["source"]: name for name, record in records.items()}
        named = []
        for case, longer in zip(cases, named_after_patients(cases), strict=True):
            source = _source(case)
            # If that other image is gone, it has more likely been moved here.
            is_taken = case.name in records and Path(records[case.name]["source"]).exists()
            named.append(replace(case, name=known[source]) if source in known else longer if is_taken else case)
        return named if len({case.name for case in named}) == len(named) else list(cases)

    def missing(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases that are still to be predicted. Refuse now what would replace something unasked."""
        sources = {case.name: case_files({**case.fields, "label": None}) for case in cases}
        self._inputs = {file.resolve() for case in cases for file in case_files(case.fields)}
        for case in cases:
            self._images[case.name] = digest(list(map(fingerprint, sources[case.name])), case.fields.get("spacing"))
        state = self._read()
        missing = [case for case in cases if not self._is_done(case, state)]
        due = {case.name for case in missing}
        if edited := [case.name for case in cases if case.name not in due and self._is_edited(case, state)]:
            kept = f"The masks of {first_few(edited)} have been changed, and are kept."
            emit("warning", f"{kept} Their rows in {self._writer.table} describe the model's.")
        for case in missing:
            self._require_free(case, state)
        own, stored = self._writer.legend, legend_of(self._folder)
        if own and state.records.keys() - sources.keys() and (moved := stored.moves_to(own)):
            value, new = next(iter(moved.items()))
            raise InputError(
                f"The masks in {self._folder} have {stored.name_of(value)} as {value}, but this model writes it as "
                f"{new}. Choose another --out."
            )
        return missing

    @contextmanager
    def open(self) -> Iterator[None]:
        """Whatever ends the block, the cases that are ready by then are kept."""
        self._own.mkdir(exist_ok=True)
        with FileLock(self._own / "lock"):
            self._remove_abandoned()
            self._staging = Path(mkdtemp(".partial", "", self._own))
            (in_use := FileLock(self._staging / ".in_use")).acquire()
        try:
            yield
        finally:
            try:
                self._commit()
            finally:
                shutil.rmtree(self._staging, ignore_errors=True)
                in_use.release()

    def add(self, case: Case, prediction: Prediction) -> str | None:
        """Return why this one case cannot be written, if so."""
        try:
            self._staged.append((case, self._writer.write(case, prediction, self._staging)))
        except InputError as error:
            return str(error)
        if (start := time.monotonic()) >= self._due:
            self._commit()
            self._due = start + (time.monotonic() - start) / _SHARE_OF_TIME
        return None

    def drop(self, case: Case) -> None:
        """A case has failed. Under `--overwrite`, another model's result must not pass for the new one."""
        if self._overwrite and case.name in self._images:
            self._staged.append((case, None))

    def rows_of(self, names: Collection[str]) -> dict[str, Row]:
        state = self._read()
        return {name: row for name in sorted(names) if (row := state.row_of(name))}

    def warn_of_others(self) -> None:
        state = self._read()
        if others := [
            name for name, record in state.records.items() if record["model"] != self._model and state.row_of(name)
        ]:
            shown = f"{plural(len(others), 'case')} of another model or other options: {first_few(others)}"
            emit("warning", f"{self._folder} also holds {shown}. Use a folder for each model.")

    def _is_ours(self, case: Case, state: _State) -> bool:
        record = state.records.get(case.name, {})
        return (record.get("model"), record.get("image")) == (self._model, self._images[case.name])

    def _is_done(self, case: Case, state: _State) -> bool:
        """A mask that somebody has corrected since is kept, unless `--overwrite` asks for the model's."""
        if not (self._is_ours(case, state) and state.row_of(case.name)):
            return False
        known = state.records[case.name]["files"]
        now = {name: fingerprint(self._folder / name) for name in self._writer.files(case)}
        return all(
            name in known and mark and (mark == known[name] or not self._overwrite) for name, mark in now.items()
        )

    def _is_edited(self, case: Case, state: _State) -> bool:
        known = state.records[case.name]["files"]
        return any(fingerprint(self._folder / name) != known[name] for name in self._writer.files(case)[:1])

    def _require_free(self, case: Case, state: _State) -> None:
        is_ours = self._is_ours(case, state)
        known = state.records[case.name]["files"] if is_ours else {}
        for name in (*self._writer.files(case), self._writer.table):
            if not (file := self._folder / name).exists():
                continue
            if file.resolve() in self._inputs:
                raise InputError(f"A prediction would replace your own file {file}. Choose another --out.")
            is_replaceable = name in known and (not state.row_of(case.name) or fingerprint(file) == known[name])
            if name != self._writer.table and not (self._overwrite or is_replaceable):
                raise InputError(f"{file} exists already. Choose another --out, or pass --overwrite.")
        lists_objects = object_part(case.name) in self._writer.files(case)
        is_foreign = lists_objects and self._objects.exists() and not (self._folder / OBJECT_PARTS).is_dir()
        if is_foreign and (not self._overwrite or self._objects.resolve() in self._inputs):
            raise InputError(
                f"{self._objects} exists, and `bt` has not written it. Choose another --out, or --overwrite."
            )
        if state.row_of(case.name) and not (is_ours or self._overwrite):
            raise InputError(
                f"{self.table} has a row for {case.name} already, from another model or image. "
                "Choose another --out, or pass --overwrite."
            )

    def _read(self) -> _State:
        first = list(self._writer.first_columns)
        text = self.table.read_text("utf-8-sig", errors="replace") if self.table.exists() else ""
        reader, state = csv.DictReader(io.StringIO(text)), _State(first)
        if list(reader.fieldnames or first)[:2] == first:
            # An earlier release could leave half a row behind.
            state.rows = {row["case"]: row for row in reader if None not in row.values()}
            state.columns = list(reader.fieldnames or first)
        elif not self._overwrite or self.table.resolve() in self._inputs:
            raise InputError(f"{self.table} exists, and `bt` has not written it. Choose another --out, or --overwrite.")
        if self._record_file.exists():
            state.records = _records_in(self._record_file)
        return state

    def _commit(self) -> None:
        """A row leaves before its files change and returns after them, so that no kill lets it describe other files."""
        staged, self._staged = self._staged, []
        if not staged:
            return
        with FileLock(self._own / "lock"):
            state = self._read()
            staged = [(case, row) for case, row in staged if row or not self._is_ours(case, state)]
            for case in (case for case, row in staged if row):
                self._require_free(case, state)  # Another command may have come between.
            stale = [file for case, _ in staged for file in self._stale_files(case, state)]
            changing = {as_text(case.name) for case, _ in staged} & state.rows.keys()
            without = {name: row for name, row in state.rows.items() if name not in changing}
            for case, row in staged:
                self._enter(case, row, state)
            # All that needs room on the disk is written before anything changes.
            tables = [self._stage_table("without", state.columns, without)] if changing else []
            table = self._stage_table("with", state.columns, state.rows)
            write_json(records := self._staging / ".records", state.records)
            if self._writer.legend and not self.done:
                write_json(self._own / _LEGEND, asdict(self._writer.legend))
            for file in tables:
                durable_rename(file, self.table)
            for file in [*stale, *[self._objects] * (self._folder / OBJECT_PARTS).is_dir()]:
                file.unlink(missing_ok=True)
            durable_rename(records, self._record_file)
            for name in (name for case, row in staged if row for name in self._writer.files(case)):
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                durable_rename(self._staging / name, self._folder / name)
            if state.rows or self.table.exists():
                durable_rename(table, self.table)
        self.done += [case for case, row in staged if row]

    def _stale_files(self, case: Case, state: _State) -> list[Path]:
        """Return what another model or image has left of a case. A file that somebody has changed since stays."""
        if self._is_ours(case, state) or not self._overwrite:
            return []
        known: Mapping[str, str] = state.records.get(case.name, {}).get("files", {})
        names = [name for name, mark in known.items() if fingerprint(self._folder / name) == mark]
        if state.row_of(case.name) and not known and not state.row_of(f"{case.name}_probabilities"):
            names += self._writer.companions(case)
        files = (self._folder / name for name in names if ".." not in Path(name).parts and not os.path.isabs(name))  # noqa: PTH117
        return [file for file in files if file.resolve() not in self._inputs]

    def _enter(self, case: Case, row: Row | None, state: _State) -> None:
        if row is None:
            state.rows.pop(as_text(case.name), None)
            state.records.pop(case.name, None)
            return
        kept = state.records[case.name]["files"] if self._is_ours(case, state) else {}
        files = kept | {name: fingerprint(self._staging / name) for name in self._writer.files(case)}
        state.records[case.name] = {
            "model": self._model,
            "runs": self.runs.get(case.name, []),
            "source": _source(case),
            "image": self._images[case.name],
            "files": files,
        }
        cells = {as_text(column): as_text(cell) for column, cell in row.items()}
        state.rows[as_text(case.name)] = cells
        state.columns += [column for column in cells if column not in state.columns]

    def _stage_table(self, name: str, columns: Sequence[str], rows: Mapping[str, Row]) -> Path:
        used = [column for at, column in enumerate(columns) if at < 2 or any(column in row for row in rows.values())]
        with atomic_write(file := self._staging / f".{name}") as table:
            table.write(as_csv([used, *([row.get(column) for column in used] for row in rows.values())]))
        return file

    def _remove_abandoned(self) -> None:
        for folder in self._own.glob("*.partial"):
            try:
                with FileLock(folder / ".in_use", timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)
            except (Timeout, OSError):
                continue
