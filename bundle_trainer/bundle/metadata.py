"""Read a bundle's `metadata.json`, which may be absent, or hold anything in any place."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bundle_trainer.bundle.merge import read_mapping


def read_metadata(root: Path) -> dict[str, Any]:
    file = root / "configs" / "metadata.json"
    return read_mapping(file) if file.exists() else {}


def data_format(metadata: Mapping[str, Any], side: str) -> dict[str, dict[str, Any]]:
    """Return what the metadata says of each of the network's `inputs` or `outputs`."""
    formats = metadata.get("network_data_format")
    described = formats.get(side) if isinstance(formats, dict) else None
    items = described.items() if isinstance(described, dict) else ()
    return {name: item for name, item in items if isinstance(item, dict)}


def class_names(metadata: Mapping[str, Any]) -> list[str]:
    """Return the names of the first output's channels."""
    first = next(iter(data_format(metadata, "outputs").values()), {})
    names = first.get("channel_def")
    return [str(name).strip() for name in names.values()] if isinstance(names, dict) else []


def listed_packages(metadata: Mapping[str, Any]) -> set[str]:
    lists = [metadata.get(f"{kind}_packages_version") for kind in ("required", "optional")]
    return {name for packages in lists if isinstance(packages, dict) for name in packages}
