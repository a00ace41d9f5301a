"""Measure many cases in parallel, and remember those whose files have not changed."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from bundle_trainer.data.checks.facts import Facts, measure
from bundle_trainer.data.fingerprints import stamp
from bundle_trainer.data.names import case_files
from bundle_trainer.events import emit
from bundle_trainer.machine import cache_dir, usable_cores

_REDRAW_SECONDS = 0.1
_FORMAT = 14  # Raise it when the same files would give other facts.
_MOST_WORKERS = 8
_BATCH_BYTES = 2**20


@dataclass(frozen=True)
class SurveyRequest:
    """The files of a case to read as images, by field, and as its mask."""

    images: Mapping[str, list[str]]
    mask: list[str] | dict[str, str]
    align_images: bool = False
    with_anatomy: bool = False
    numbered: bool = False

    def is_met_by(self, facts: Facts | None) -> bool:
        return facts is not None and (facts.anatomy is not None or not self.with_anatomy)


class Survey:
    """The facts of the cases that one command has measured. Its files are taken not to change meanwhile."""

    def __init__(self) -> None:
        self._facts: dict[bytes, Facts] = {}

    def facts_of(self, requests: Sequence[SurveyRequest], segments: Mapping[str, int], align: bool) -> list[Facts]:
        keys = [_digest([one.images, one.mask, segments, align, one.align_images, one.numbered]) for one in requests]
        # Two cases may have the same files. Then the one that asks for more comes last.
        asked = sorted(zip(keys, requests, strict=True), key=lambda pair: pair[1].with_anatomy)
        new = {key: request for key, request in asked if not request.is_met_by(self._facts.get(key))}
        if new:
            self._facts |= _measured(new, segments, align)
        return [self._facts[key] for key in keys]


def _measured(requests: Mapping[bytes, SurveyRequest], segments: Mapping[str, int], align: bool) -> dict[bytes, Facts]:
    stamps, sizes = {}, {}
    for key, request in requests.items():
        stamps[key], sizes[key] = _stamp(request)
    facts = {key: known for key, known in _recall(stamps) if requests[key].is_met_by(known)}
    fresh: list[bytes] = []
    drawn = 0.0

    def read_one(request: SurveyRequest) -> Facts:
        return measure(
            request.images, request.mask, segments, align, request.align_images, request.with_anatomy, request.numbered
        )

    def read(batch: list[bytes]) -> dict[bytes, Facts]:
        return {key: read_one(requests[key]) for key in batch}

    batches = _batches({key: size for key, size in sizes.items() if key not in facts})
    try:
        with ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS)) as pool:
            for found in pool.map(read, batches):
                facts |= found
                fresh += found
                if len(facts) == len(requests) or time.monotonic() - drawn > _REDRAW_SECONDS:
                    emit("progress", "Checking", done=len(facts), total=len(requests))
                    drawn = time.monotonic()
    finally:
        # A fault may lie outside the file, in its permissions or a network disk, so faults are not remembered.
        _remember([(key, stamps[key], facts[key].model_dump_json()) for key in fresh if not facts[key].faults])
    return facts


def _batches(sizes: Mapping[bytes, int]) -> Iterator[list[bytes]]:
    """Hand out small files several at a time: passing one between threads costs as much as reading it."""
    batch, size = [], 0
    for key, own in sizes.items():
        batch.append(key)
        size += own + _BATCH_BYTES // 32
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _digest(content: object) -> bytes:
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=16).digest()


def _stamp(request: SurveyRequest) -> tuple[bytes, int]:
    """Return what changes with the files, and their size."""
    stamps = [stamp(file) for file in case_files({"images": request.images, "label": request.mask})]
    return _digest([_FORMAT, stamps]), sum(one.size for one in stamps)


def _store() -> Path:
    return cache_dir() / "checks" / "facts.sqlite"


def _recall(stamps: Mapping[bytes, bytes]) -> Iterator[tuple[bytes, Facts]]:
    with suppress(OSError, sqlite3.Error, ValidationError):
        if _store().is_file():
            with closing(sqlite3.connect(_store())) as store:
                for entry in stamps.items():
                    if row := store.execute("SELECT facts FROM cases WHERE key = ? AND stamp = ?", entry).fetchone():
                        yield entry[0], Facts.model_validate_json(row[0])


def _remember(rows: list[tuple[bytes, bytes, str]]) -> None:
    """Store what was read. A cache that cannot be written costs only time, and a damaged one starts afresh."""
    if not rows:
        return
    with suppress(OSError, sqlite3.OperationalError):
        cache_dir().mkdir(0o700, parents=True, exist_ok=True)
        _store().parent.mkdir(0o700, exist_ok=True)
        for _ in range(2):
            os.close(os.open(_store(), os.O_CREAT | os.O_RDWR, 0o600))
            try:
                with closing(sqlite3.connect(_store())) as store, store:
                    store.execute("CREATE TABLE IF NOT EXISTS cases (key BLOB PRIMARY KEY, stamp BLOB, facts TEXT)")
                    store.executemany("REPLACE INTO cases VALUES (?, ?, ?)", rows)
                return
            except sqlite3.OperationalError:
                raise
            except sqlite3.DatabaseError:
                _store().unlink()
