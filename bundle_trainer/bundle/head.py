"""Find where a config sizes its network's two ends, and how its outputs are to be read."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import class_names, data_format

OUTPUTS = ("out_channels", "num_classes", "n_classes", "out_classes")
INPUTS = ("in_channels", "n_input_channels")


def size_id(config: Config, network: str, names: Sequence[str]) -> str | None:
    """Return the id of the outermost argument with one of these names."""
    return next((f"{id}#{name}" for id in config.components(network) for name in names if name in config[id]), None)


def size(config: Config, network: str, names: Sequence[str]) -> int | None:
    value = config.value(found) if (found := size_id(config, network, names)) else None
    return value if isinstance(value, int) else None


def definition(config: Config, network: str) -> str | None:
    """Return the component that builds the network, inside any wrapper for several GPUs."""
    return next((id for id in config.components(network) if not str(config.kind(id)).endswith("DataParallel")), None)


def described(metadata: Mapping[str, Any], side: str) -> dict[str, Any]:
    """Return what the metadata says of the first of the network's `inputs` or `outputs`."""
    return next(iter(data_format(metadata, side).values()), {})


def regions(metadata: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """Return the label values of each output, where `--regions` has made them."""
    listed = described(metadata, "outputs").get("label_regions")
    is_sound = isinstance(listed, list) and all(isinstance(each, list) for each in listed)
    return [tuple(each) for each in listed or ()] if is_sound else []


def label_names(metadata: Mapping[str, Any]) -> dict[int, str]:
    """Return the name of each label value, which an export of regions states beside its outputs."""
    named = described(metadata, "outputs").get("label_names")
    return {int(key): str(name) for key, name in named.items() if key.isdecimal()} if isinstance(named, dict) else {}


def output_names(metadata: Mapping[str, Any], count: int | None) -> tuple[str, ...]:
    """Return a distinct name for each of `count` outputs. Those of the metadata count only if they are as many."""
    names = class_names(metadata)
    if count is not None and len(names) != count:
        names = [f"class_{number}" for number in range(count)]
    return distinct(names)


def channel_def(names: Sequence[str]) -> dict[str, str]:
    return {str(place): code.metadata_text(name) for place, name in enumerate(names)}


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name if name not in names[:place] else f"{name} ({place})" for place, name in enumerate(names))
