"""Write files so that a crash leaves either the old content or the new."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete and, if `durable`, on the disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        (durable_rename if durable else Path.replace)(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def durable_rename(source: Path, target: Path) -> None:
    """Rename, and flush the folder so that the new name survives a power cut."""
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def write_json(path: Path, content: Any) -> None:
    """Write ASCII JSON, which MONAI reads correctly in any locale."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def cache_dir() -> Path:
    """Return the folder for what can be computed again. It may not exist yet."""
    chosen = os.environ.get("BT_CACHE_DIR", "").strip()
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("bundle_trainer")
