"""The settings that each command takes, on the command line and in Python alike."""

from collections.abc import Mapping
from typing import Any

from bundle_trainer.errors import InputError, did_you_mean
from bundle_trainer.settings.groups import FLAGS, RESUMABLE

_READING = ("images", "labels", "label_map", "ignore_label", "undrawn", "align_labels", "align_images")
_CASES = ("group_by", "per_slice", *_READING)
_SIDES = ("val_data", "val_split", "fold", "folds", "split_seed", "group_by")
SETTINGS_OF: dict[str, tuple[str, ...]] = {
    "train": tuple(FLAGS),
    "resume": RESUMABLE,
    "sweep": tuple(name for name in FLAGS if name not in ("nodes", "node_rank", "rendezvous")),
    "check": (
        *("data", *_SIDES, "limit", *_READING, "unlabelled", "skip_bad"),
        *("config", "set", "task", "id", "classes", "regions", "channels", "seed"),
    ),
    "new": (
        *("data", *_SIDES, *_READING, "unlabelled", "check", "skip_bad", "time_limit", "gpu_memory"),
        *("task", "classes", "regions", "weights", "device", "gpus", "seed"),
    ),
    "predict": ("images", "align_images", "config", "set", "task", "weights", "callback", "device", "speed"),
    "evaluate": (
        *("data", "out", *_CASES, "check", "skip_bad"),
        *("classes", "regions", "config", "set", "task", "weights", "device", "speed"),
    ),
    "compare": ("data", *_CASES, "skip_bad", "classes", "regions", "task", "device", "speed"),
    "load": ("weights", "config", "set", "task", "align_images", "speed"),
    "export": (),
    "inspect": ("config", "set", "task", "id"),
}


def refuse_others(command: str, options: Mapping[str, Any], *arguments: str) -> None:
    """Refuse the options of other commands, which this one would ignore. `arguments` are further ones of its own."""
    own = (*SETTINGS_OF[command], *arguments)
    if others := [name for name, value in options.items() if name not in own and value is not None]:
        remedy = did_you_mean(others[0], own) or f"Of the settings, it takes {', '.join(own) or 'none'}."
        raise InputError(f"{command} has no option {' or '.join(others)}. {remedy}")
