"""The cache's folder: its size, its limit, and who may read it."""

import os
import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from bundle_trainer.errors import InputError
from bundle_trainer.machine import cache_dir

DEFAULT_LIMIT = 100 * 2**30
# The cache must never be what leaves a checkpoint without room.
_KEEP_FREE = 2 * 2**30
_ABANDONED_AFTER = 3600
_MOST_WRITERS = 256
_OURS = re.compile(r"[0-9a-f]{40}\.case|\.[0-9a-f]{40}\.case\..*\.partial")


@dataclass(frozen=True)
class CacheUse:
    """The cache of transformed cases. Sizes are in bytes."""

    folder: Path
    entries: int
    size: int
    limit: int


def cache_use(clear: bool) -> CacheUse:
    store = Store.default()
    if clear:
        store.clear()
        for file in (*cache_dir().glob("checks/facts.sqlite*"), *cache_dir().glob("paces/*.json")):
            file.unlink(missing_ok=True)
    sizes = [stat.st_size for stat in store.entries().values()]
    return CacheUse(cache_dir(), len(sizes), sum(sizes), store.limit)


def size_limit() -> int:
    text = os.environ.get("BT_CACHE_LIMIT", "").strip()
    try:
        return int(TypeAdapter(ByteSize).validate_python(text)) if text else DEFAULT_LIMIT
    except ValidationError:
        raise InputError(f"BT_CACHE_LIMIT cannot be {text!r}. Give a size such as 50GB, or 0 for no cache.") from None


@dataclass
class Store:
    """A folder of entries, of which the longest unused give way when it is full."""

    folder: Path
    limit: int
    _room: int = 0

    @classmethod
    def default(cls) -> "Store":
        return cls(cache_dir() / "cases", size_limit())

    def create(self) -> None:
        """Make the folder, for this user alone: it holds patient data."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        if self.folder.stat().st_uid != os.getuid():
            raise PermissionError(1, "It belongs to another user")
        if self.folder.stat().st_mode & 0o077:
            self.folder.chmod(0o700)

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.case"

    def claim(self, key: str) -> bool:
        """Tell whether an entry exists, and mark it as recently used."""
        try:
            os.utime(self.path(key))
        except OSError:
            return os.access(self.path(key), os.R_OK)
        return True

    def entries(self) -> dict[Path, os.stat_result]:
        found = {}
        for path in self.folder.iterdir() if self.folder.is_dir() else ():
            with suppress(FileNotFoundError):  # Another run may be evicting it.
                if _OURS.fullmatch(path.name):
                    found[path] = path.stat()
        return found

    def capacity(self) -> int:
        """Return the bytes that one run's entries may take, once all others have given way."""
        try:
            disk = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
            room = shutil.disk_usage(disk).free - _KEEP_FREE + sum(stat.st_size for stat in self.entries().values())
        except OSError:
            return 0
        return max(0, min(self.limit, room))

    def make_room(self, size: int, needed: Collection[str]) -> bool:
        """Evict until `size` more bytes fit, sparing the `needed` keys. Return False if they cannot fit."""
        if size <= self._room:
            self._room -= size
            return True
        entries = self.entries()
        used = sum(stat.st_size for stat in entries.values())
        room = min(self.limit - used, shutil.disk_usage(self.folder).free - _KEEP_FREE)
        spare = [
            (path, stat.st_size)
            for path, stat in sorted(entries.items(), key=lambda entry: entry[1].st_mtime)
            if path.stem not in needed and (path.suffix == ".case" or time.time() - stat.st_mtime > _ABANDONED_AFTER)
        ]
        if room + sum(freed for _, freed in spare) < size:
            return False
        for path, freed in spare:
            if room >= size + self.limit // 100:
                break
            if room < size or freed < self.limit // 100:
                path.unlink(missing_ok=True)
                room += freed
        # Other processes write too, so only a part of the room is taken for granted before counting again.
        self._room = (room - size) // _MOST_WRITERS
        return True

    def clear(self) -> None:
        # Earlier releases listed the paths of files in ledgers, and those may name patients.
        for path in (*self.entries(), *self.folder.glob("*.ledger")):
            path.unlink(missing_ok=True)
