"""The settings that each command on a trained model takes, on the command line and in Python alike."""

from collections.abc import Mapping
from typing import Any

from bundle_trainer.errors import InputError, did_you_mean

_CASES = ("group_by", "per_slice", "images", "labels", "label_map", "ignore_label", "align_labels", "align_images")
SETTINGS_OF = {
    "predict": ("images", "align_images", "config", "set", "task", "weights", "callback", "device", "speed"),
    "evaluate": (
        *("data", "out", *_CASES, "check", "skip_bad"),
        *("classes", "regions", "config", "set", "task", "weights", "device", "speed"),
    ),
    "compare": ("data", *_CASES, "skip_bad", "classes", "regions", "device", "speed"),
    "load": ("weights", "config", "set", "task", "align_images"),
    "inspect": ("config", "set", "task", "id"),
}


def refuse_others(command: str, options: Mapping[str, Any], *arguments: str) -> None:
    """Refuse the options of other commands, which this one would ignore. `arguments` are further ones of its own."""
    own = (*SETTINGS_OF[command], *arguments)
    if others := [name for name, value in options.items() if name not in own and value is not None]:
        remedy = did_you_mean(others[0], own) or f"Of the settings, it takes {', '.join(own)}."
        raise InputError(f"{command} has no option {' or '.join(others)}. {remedy}")
