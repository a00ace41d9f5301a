"""Tell the user's own code from that of installed libraries, and identify each."""

import sys
from pathlib import Path
from typing import Any

from bundle_trainer.data.fingerprints import code_files, fingerprint

# The key of every entry holds their versions or their code.
_ALWAYS_KEYED = ("monai", "torch", "numpy", "bundle_trainer")
_INSTALLED = ("site-packages", "dist-packages")


def is_installed(path: str) -> bool:
    return any(name in path for name in _INSTALLED)


def _is_keyed(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _ALWAYS_KEYED or top in sys.stdlib_module_names


def _file(module: str) -> str:
    # Not `getattr`, which would set off a module that is imported lazily.
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""


def is_editable(module: str | None) -> bool:
    """Tell code that changes without a new version. A config's expressions have no module, and are such code."""
    return not module or not (_is_keyed(module) or is_installed(_file(module)))


def editable_files() -> list[str]:
    """Return the files of all such modules that are loaded, but for the program that called `bt`."""
    names = [name for name in list(sys.modules) if name not in ("__main__", "__mp_main__")]
    return [file for name in names if is_editable(name) and (file := _file(name))]


def source_key(module: str | None) -> Any:
    """Identify a module's code, with the rest of its package if that is editable."""
    if not module or _is_keyed(module) or not (file := _file(module)):
        return None
    folders = getattr(sys.modules.get(module.partition(".")[0]), "__path__", None)
    if folders and not is_installed(file):
        return [fingerprint(each) for folder in folders for each in code_files(Path(folder))]
    return fingerprint(Path(file))


def installed_packages() -> list[str]:
    """Return the name and version of every package, any of which the user's code may call."""
    return sorted(each.name for folder in filter(is_installed, sys.path) for each in Path(folder).glob("*.dist-info"))
