"""Tell whether a file is still the one that it was.

A fingerprint survives copying, so runs store it, and its form is part of their format. A stamp reads no content and
misses no edit, so caches use it.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

_HASHED_WHOLE = 4 * 2**20
_ENDS = 2**16


class Stamp(NamedTuple):
    """`changed` cannot be set back, so it also tells of a file that was swapped with its dates kept."""

    path: str
    size: int
    modified: int
    changed: int
    inode: int | None


def stamp(path: Path, *, shared: bool = False) -> Stamp:
    """A `shared` stamp leaves out the inode, which may differ between the machines that mount one disk."""
    stat = path.stat()
    return Stamp(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, None if shared else stat.st_ino)


def fingerprint(path: Path) -> str | None:
    """Identify a file by its content where that is cheap, so that copying it changes nothing. None if it is gone."""
    try:
        stat = path.stat()
        if stat.st_size <= _HASHED_WHOLE:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
        if path.suffix != ".gz":
            return f"{stat.st_size}@{stat.st_mtime_ns}"
        with path.open("rb") as file:  # The end of a gzip file holds a checksum of all its content.
            file.seek(-_ENDS, os.SEEK_END)
            return f"{stat.st_size}:{hashlib.sha256(file.read()).hexdigest()[:32]}"
    except OSError:
        return None


def fingerprints(paths: Iterable[Path]) -> dict[str, str | None]:
    return {str(path): fingerprint(path) for path in paths}


def changes(saved: Mapping[str, str | None]) -> list[str]:
    """Describe each file that is no longer as it was."""
    now = fingerprints(map(Path, saved))
    return [f"{path} {'has changed' if now[path] else 'is gone'}" for path in saved if now[path] != saved[path]]


def code_files(root: Path) -> list[Path]:
    return [file for file in bundle_files(root) if file.suffix == ".py"]


def tables_of_code(root: Path) -> list[Path]:
    """Return the small files among a bundle's scripts that these name, and may read once as they are imported."""
    files = bundle_files(root)
    scripts = [file for file in files if file.suffix == ".py"]
    code = "".join(file.read_text(encoding="utf-8", errors="replace") for file in scripts if os.access(file, os.R_OK))
    folders = {file.parent for file in scripts} - {root}
    tables = (file for file in files if file.parent in folders and file.suffix != ".py" and file.name in code)
    return [file for file in tables if file.is_file() and file.stat().st_size <= _HASHED_WHOLE]


def bundle_files(root: Path) -> list[Path]:
    """Return a bundle's files, leaving out hidden folders, environments and runs."""
    found, seen = [], set()
    for folder, children, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen or {"run.json", "split.json"} <= set(files):
            children.clear()
            continue
        seen.add(real)
        children[:] = [name for name in children if name[0] != "." and not Path(folder, name, "pyvenv.cfg").exists()]
        found += [Path(folder, name) for name in files]
    return sorted(found)


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=20).hexdigest()
