"""The weights that a bundle of the model zoo lists in `large_files.yml`, and that its repository does not hold."""

import shlex
from contextlib import suppress
from pathlib import Path

import yaml


def absent_weights(root: Path) -> list[str]:
    """The list only helps to give advice, so one that cannot be read counts as empty."""
    listed: list[str] = []
    for file in root.glob("large_files.*"):
        with suppress(yaml.YAMLError, OSError, LookupError, TypeError):
            listed += [str(entry["path"]) for entry in yaml.safe_load(file.read_bytes())["large_files"]]
    return [path for path in listed if path.endswith((".pt", ".pth")) and not (root / path).exists()]


def how_to_get(root: Path) -> str:
    """Return a sentence if the bundle lacks weights that it lists."""
    if not (absent := absent_weights(root)):
        return ""
    command = shlex.join(["bt", "get", root.name, "DIR"])
    return f"The bundle lists {' and '.join(absent[:3])}, which it lacks. To fetch it with its weights: {command}"
