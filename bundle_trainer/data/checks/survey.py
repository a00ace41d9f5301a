"""Measure many cases in parallel, and remember those whose files have not changed."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from bundle_trainer.data.checks.facts import Facts, measure
from bundle_trainer.data.fingerprints import stamp
from bundle_trainer.data.names import case_files
from bundle_trainer.machine import cache_dir, usable_cores

Progress = Callable[[int, int], None]
_FORMAT = 5  # Raise it when the same files would give other facts.
_MOST_WORKERS = 8
_BATCH_BYTES = 2**20


@dataclass(frozen=True)
class SurveyRequest:
    """The files of a case to read as images, by field, and as its mask."""

    images: Mapping[str, list[str]]
    mask: list[str] | dict[str, str]
    align_images: bool = False
    with_anatomy: bool = False


def survey(
    requests: Sequence[SurveyRequest], segments: Mapping[str, int], align: bool, progress: Progress | None = None
) -> list[Facts]:
    """Return the facts of each case. `progress` hears how many are done, and of how many."""
    keys = [_digest([request.images, request.mask, segments, align, request.align_images]) for request in requests]
    stamps, sizes = zip(*map(_stamp, requests), strict=True) if requests else ((), ())
    facts = {at: known for at, known in _recall(keys, stamps) if known.anatomy or not requests[at].with_anatomy}
    fresh: list[int] = []

    def read_one(request: SurveyRequest) -> Facts:
        return measure(request.images, request.mask, segments, align, request.align_images, request.with_anatomy)

    def read(batch: list[int]) -> dict[int, Facts]:
        return {place: read_one(requests[place]) for place in batch}

    batches = _batches([place for place in range(len(requests)) if place not in facts], sizes)
    workers = min(usable_cores(), _MOST_WORKERS)
    try:
        with ThreadPoolExecutor(workers) as pool:
            for found in pool.map(read, batches):
                facts |= found
                fresh += found
                if progress:
                    progress(len(facts), len(requests))
    finally:
        # A fault may lie outside the file, in its permissions or a network disk, so faults are not remembered.
        _remember([(keys[at], stamps[at], facts[at].model_dump_json()) for at in fresh if not facts[at].faults])
    return [facts[place] for place in range(len(requests))]


def _batches(places: list[int], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Hand out small files several at a time: passing one between threads costs as much as reading it."""
    batch, size = [], 0
    for place in places:
        batch.append(place)
        size += sizes[place] + _BATCH_BYTES // 32
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _digest(content: object) -> bytes:
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=16).digest()


def _stamp(request: SurveyRequest) -> tuple[bytes, int]:
    """Return what changes with the files, and their size."""
    stamps = [stamp(file) for file in case_files({"images": request.images, "mask": request.mask})]
    return _digest([_FORMAT, stamps]), sum(one.size for one in stamps)


def _store() -> Path:
    return cache_dir() / "checks" / "facts.sqlite"


def _recall(keys: Sequence[bytes], stamps: Sequence[bytes]) -> Iterator[tuple[int, Facts]]:
    with suppress(OSError, sqlite3.Error, ValidationError):
        if _store().is_file():
            with closing(sqlite3.connect(_store())) as store:
                for place, entry in enumerate(zip(keys, stamps, strict=True)):
                    if row := store.execute("SELECT facts FROM cases WHERE key = ? AND stamp = ?", entry).fetchone():
                        yield place, Facts.model_validate_json(row[0])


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
