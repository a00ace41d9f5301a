"""Make a bundle's own code importable, for as long as that bundle is in use."""

import pkgutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from bundle_trainer.bundle.requirements import is_local


def import_from(root: str) -> None:
    """Make the bundle's `scripts` importable, without a `__pycache__` appearing in it."""
    sys.dont_write_bytecode = True
    if sys.path[0] != root:
        sys.path.insert(0, root)
        # Stock MONAI has tried the config's imports by now, and may have found the working folder's `scripts`.
        for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
            del sys.modules[name]


@contextmanager
def one_bundle(root: Path) -> Iterator[None]:
    """Leave nothing of the bundle behind: the next one calls its package `scripts` too."""
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "scripts"}
    path, bytecode, modules = list(sys.path), sys.dont_write_bytecode, set(sys.modules)
    try:
        yield
    finally:
        new = set(sys.modules) - modules
        own = {top for top in new if "." not in top and is_local(root, top)}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]
        sys.modules.update(hidden)
        sys.path[:], sys.dont_write_bytecode = path, bytecode


def import_apart(root: Path, targets: Iterable[str]) -> dict[str, Any]:
    """Return what each `scripts.…` target names, from a copy of that package which nothing else can see."""
    package, bytecode = f"scripts_{uuid.uuid4().hex}", sys.dont_write_bytecode
    sys.modules[package], sys.dont_write_bytecode = ModuleType(package), True
    sys.modules[package].__path__ = [str(root / "scripts")]
    try:
        return {target: pkgutil.resolve_name(package + target.removeprefix("scripts")) for target in targets}
    finally:
        sys.dont_write_bytecode = bytecode
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
            del sys.modules[name]
