"""What the fault drill asks of a folder: just after a kill, and at the end."""

import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from drill_tripwire import is_log

# Keys whose values differ between two unbroken runs.
# A run that is killed after saving its weights saves them again, and counts that as a revision.
_VARYING = ("seconds", "created", "revision")


class Broken(Exception):
    """A promise that `bt` did not keep."""


def results(folder: Path) -> dict[str, Path]:
    """Return the files that a user or a later command could take for results, by their names within `folder`."""
    files = {file.relative_to(folder): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {
        str(name): file
        for name, file in files.items()
        if name.parts[0] != "cache" and not is_log(name) and not any(part.startswith(".") for part in name.parts)
    }


def require_tidy(folder: Path) -> None:
    """Nothing of an unfinished write is left outside the cache, and no report or scores are out of date."""
    hidden = (path.relative_to(folder) for path in folder.rglob(".*") if path.name != ".lock")
    if left := sorted(str(path) for path in hidden if path.parts[0] != "cache"):
        raise Broken(f"{', '.join(left[:5])} stayed behind")
    for report in folder.rglob("report.html"):
        if report.stat().st_mtime < max(file.stat().st_mtime for file in report.parent.rglob("metrics.jsonl")):
            raise Broken(f"{report.relative_to(folder)} is out of date")
    for scores in folder.rglob("validation.json"):
        if len({json.loads(file.read_bytes())["revision"] for file in (scores, scores.with_name("run.json"))}) > 1:
            raise Broken(f"{scores.relative_to(folder)} is out of date")


def require_whole(folder: Path) -> None:
    for name, file in results(folder).items():
        try:
            _content(file)
        except (ValueError, zipfile.BadZipFile) as error:
            raise Broken(f"{name} is half written ({error})") from None


def outcome(folder: Path) -> dict[str, Any]:
    """Return all results, without their timings. Of a run's checkpoints, only the newest counts."""
    found = {}
    for name, file in results(folder).items():
        is_checkpoint = file.parent.name == "checkpoints"
        found[name.replace(file.name, "newest") if is_checkpoint else name] = file
    return {name: _content(file) for name, file in found.items()}


def require_same(found: dict[str, Any], expected: dict[str, Any]) -> None:
    if differences := _differences(found, expected):
        raise Broken(f"the result differs in {', '.join(differences[:5])}")


def saved_epochs(folder: Path) -> dict[str, int]:
    """Return the epoch of each run's newest checkpoint, by the run's name."""
    newest = {file.parents[1].name: file for file in results(folder).values() if file.parent.name == "checkpoints"}
    return {run: int(file.stem.rpartition("-")[2]) for run, file in newest.items()}


def _content(file: Path) -> Any:
    if file.suffix == ".pt":
        with zipfile.ZipFile(file) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} has a wrong checksum")
        return _comparable(torch.load(file, weights_only=True))
    if file.suffix == ".json":
        return _comparable(json.loads(file.read_bytes()))
    if file.suffix == ".jsonl":
        return [_comparable(json.loads(line)) for line in file.read_bytes().splitlines()]
    if file.suffix == ".html":  # It shows timings.
        if not file.read_text().rstrip().endswith("</html>"):
            raise ValueError("the page has no end")
        return "a page"
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items() if key not in _VARYING}
    if isinstance(value, list | tuple):
        return [_comparable(each) for each in value]
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.flatten().view(torch.uint8).numpy().tobytes()
    return value.hex() if isinstance(value, float) else value


def _differences(one: Any, other: Any, path: str = "") -> list[str]:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return [] if one == other else [path.lstrip("#")]
    pairs = {key: (one.get(key, ...), other.get(key, ...)) for key in one | other}
    return [found for key, pair in pairs.items() for found in _differences(*pair, f"{path}#{key}")]
