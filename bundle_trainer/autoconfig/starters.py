"""Copy a starter bundle."""

import shutil
from pathlib import Path

from bundle_trainer.errors import InputError, suggest
from bundle_trainer.files import require_empty, staged_folder

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the starters inside the package; a checkout has them beside it.
STARTERS = _PACKAGE / "starters" if (_PACKAGE / "starters").is_dir() else _PACKAGE.parent / "bundles"
# The name that asks for a planned bundle in place of a starter.
AUTO = "auto"


def new(starter: str, folder: Path | str) -> Path:
    """Copy a starter into `folder`, which must be new or empty, and return that folder."""
    names = sorted(path.parent.name for path in STARTERS.glob("*/configs"))
    if starter not in names:
        raise InputError(f"There is no starter named {starter}. {suggest(starter, [AUTO, *names])}")
    target = Path(folder).expanduser()
    require_empty(target)
    with staged_folder(target) as staging:
        for file in (path for path in (STARTERS / starter).rglob("*") if path.is_file() and path.suffix != ".pyc"):
            copy = staging / file.relative_to(STARTERS / starter)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)  # Without the permissions, which may be read-only in an installation.
    return target
