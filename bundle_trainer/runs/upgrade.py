"""Read a run that any version of `bt` wrote. All of it happens in memory: reading never writes."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bundle_trainer import __version__
from bundle_trainer.bundle import statement
from bundle_trainer.errors import InputError
from bundle_trainer.runs.record import FORMAT, OWN_BUNDLE, Record
from bundle_trainer.settings import Settings

Content = dict[str, Any]
# The way to a value in nested content, such as ("settings", "lr").
Key = tuple[str, ...]


def _from_format_1(content: Content) -> Content:
    # A kill may fall between the row of an epoch and the first checkpoint, but no later.
    first_checkpoint = content["settings"].get("checkpoint_every") or 1
    checkpointed = content["status"] == "finished" or content.get("epochs_done", 0) > first_checkpoint
    return content | {"stores_model": False, "checkpointed": checkpointed}


# STEPS[n] turns the content of format n into that of format n + 1. Whoever raises FORMAT adds a step here.
STEPS: dict[int, Callable[[Content], Content]] = {1: _from_format_1}


def upgrade(content: Content) -> Content:
    """Return content of the present or an earlier format in the present one."""
    for number in range(content["format"], FORMAT):
        content = STEPS[number](content) | {"format": number + 1}
    return content


def stated(metadata: Content, record: Record) -> Content:
    """Return the metadata of a run's bundle. One that 0.1.0 planned has the roles that its scripts had then."""
    roles = {
        "scripts.network.UNet": "network",
        "scripts.resnet.ResNet": "network",
        "scripts.transforms.ScaleChannelIntensityd": "intensity",
        "scripts.sampling.Crops": "crops",
        "scripts.augmentation.Augmentation": "augmentation",
        "scripts.transforms.KeepLargestConnectedComponentd": "postprocessing",
    }
    return {statement.KEY: {"roles": roles}} | metadata if record.has_own_bundle else metadata


def refuse_later_format(content: Any, folder: Path) -> None:
    """Refuse the content of a `run.json`, or of a group's file, that names a format beyond ours."""
    number = content.get("format") if isinstance(content, dict) else None
    if isinstance(number, int) and number > FORMAT:
        raise InputError(
            f"{folder} has format {number}, from a later version of `bt`. "
            f"This one, {__version__}, reads up to format {FORMAT}. Upgrade `bt`."
        )


def read_record(content: Any, folder: Path) -> Record:
    """Return the record in the content of a `run.json`, without the keys that this version does not know."""
    refuse_later_format(content, folder)
    try:
        present = upgrade(content)
        # The record's other parts skip unknown keys by themselves. Settings are strict, to catch a user's typo.
        settings = {name: value for name, value in present["settings"].items() if name in Settings.model_fields}
        places = {"folder": folder} | ({"bundle": folder / OWN_BUNDLE} if present.get("has_own_bundle") else {})
        return Record.model_validate(present | places | {"settings": settings})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        if later := later_version(content):
            raise InputError(
                f"{folder} was written by a later version of `bt`, {later}, and this one, {__version__}, "
                f"cannot read it. Upgrade `bt`.\n{error}"
            ) from None
        raise InputError(f"{folder / 'run.json'} is damaged. Restore it from a backup.\n{error}") from None


def later_version(content: Any) -> str | None:
    """Return the version of `bt` that began the run, if that is later than this one."""
    try:
        version = str(content["versions"]["bundle_trainer"])
    except (LookupError, TypeError):
        return None
    return version if _release(version) > _release(__version__) else None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def unknown_values(stored: Content, known: Content) -> dict[Key, Any]:
    """Return what `stored` holds, at any depth, under keys that `known` lacks."""
    found: dict[Key, Any] = {}
    for name, value in stored.items():
        if name not in known:
            found[(name,)] = value
        elif isinstance(value, dict) and isinstance(known[name], dict):
            found |= {(name, *key): inner for key, inner in unknown_values(value, known[name]).items()}
    return found


def put_back(content: Content, values: dict[Key, Any]) -> None:
    """Add what `unknown_values` found to `content`, wherever the part that held it still exists."""
    for (*parents, name), value in values.items():
        part: Any = content
        for parent in parents:
            part = part.get(parent) if isinstance(part, dict) else None
        if isinstance(part, dict):
            part[name] = value
