"""Write files and folders so that a crash leaves either the old content or the new."""

import errno
import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from bundle_trainer.errors import InputError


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


@contextmanager
def staged_folder(folder: Path, remedy: str = "Choose another folder.", last: str = "") -> Iterator[Path]:
    """Yield a hidden folder whose content becomes that of `folder`, unless the block fails.

    An empty `folder` that exists may be a mount point, or a shell's own, so it is filled and not replaced. The entry
    named `last` then arrives after all others.
    """
    in_place = folder.is_dir()
    prefix = f".{folder.name[:50]}.{hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:8]}"
    staging = (folder if in_place else folder.parent) / f"{prefix}.{secrets.token_hex(4)}.partial"
    try:
        staging.mkdir(parents=True)
        if in_place and any(entry != staging for entry in folder.iterdir()):  # Another command came first.
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
        yield staging
        if in_place:
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == last):
                durable_rename(entry, folder / entry.name)
        else:
            durable_rename(staging, folder)
            # Their commands were killed, or can only fail now.
            for other in folder.parent.glob(f"{glob.escape(prefix)}.*.partial"):
                shutil.rmtree(other, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. {remedy}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_unfinished(folder: Path) -> None:
    """Remove what killed commands were writing in a folder."""
    for partial in filter(Path.is_file, folder.glob(".*.partial")):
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


def require_empty(folder: Path, remedy: str = "Choose a new one.") -> None:
    """Refuse a place where a new folder would replace something."""
    held = next(folder.iterdir(), None) if folder.is_dir() else None
    if held or (folder.exists() and not folder.is_dir()):
        example = f": it holds {held.name}" if held else ""
        raise InputError(f"{folder} already exists and is not an empty folder{example}. {remedy}")
