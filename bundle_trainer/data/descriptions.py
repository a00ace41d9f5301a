"""Turn what nnU-Net's `dataset.json` says of its labels into `--ignore-label` and `--regions`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.layouts.datalist import IGNORE, class_names, read_json
from bundle_trainer.data.names import DESCRIPTION
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.settings.values import Region, read_regions, spell_regions


def described_ignore(settings: Settings) -> int | None:
    """Return `--ignore-label`, or else the data's own value for it, after `--label-map`."""
    descriptions, mapped, chosen = _descriptions(settings), LabelMap(settings.label_map), settings.ignore_label
    classes = {mapped(value): file for file, each in descriptions.items() for value in _class_values(file, each)}
    for file, description in descriptions.items():
        if IGNORE not in description["labels"]:
            continue
        own, *others = _values(file, IGNORE, description["labels"][IGNORE])
        if others:
            raise InputError(f"{file} gives `{IGNORE}` several values, but nnU-Net allows one. Correct it.")
        value = mapped(own)
        if value != own and value != chosen and value in (0, *classes):
            continue  # The user has made a class of it.
        if chosen is None and value in classes:
            raise InputError(
                f"{file} ignores the label {value}, but that is a class in {classes[value]}. Make their values agree."
            )
        if chosen not in (None, value):
            raise InputError(
                f"{file} ignores the label {value}, but {chosen} is ignored already, and only one value can be. "
                f"To ignore both, pass --label-map {own}={chosen}."
            )
        chosen = value
    return chosen


def described_regions(settings: Settings) -> str | None:
    """Return `--regions`, or else the data's own, unless an option asks for other classes."""
    if settings.regions or settings.classes not in (None, "auto") or settings.task == "exclusive-segmentation":
        return settings.regions
    mapped = LabelMap(settings.label_map)
    found = {text: file for file, each in _descriptions(settings).items() if (text := _regions(file, each, mapped))}
    if len(found) > 1:
        listing = " but ".join(f"{text} in {file}" for text, file in found.items())
        raise InputError(f"The regions are {listing}. Choose with --regions.")
    return next(iter(found), None)


def described_by_region(sources: Sequence[Path]) -> dict[str, tuple[int, ...]]:
    """Return the values in the files of each region that the sources describe."""
    text = described_regions(Settings().replace(data=tuple(sources)))
    return {region.name: region.values for region in read_regions(text)} if text else {}


def _descriptions(settings: Settings) -> dict[Path, dict[str, Any]]:
    found = {}
    for path in (*settings.data, *settings.val_data):
        file = path / DESCRIPTION if path.is_dir() else path
        with suppress(InputError, OSError):  # Reading the cases names a faulty file.
            content = read_json(file) if file.suffix.lower() == ".json" else None
            if isinstance(content, dict) and isinstance(content.get("labels"), dict):
                found[file] = content
    return found


def _has_regions(description: dict[str, Any]) -> bool:
    return any(isinstance(value, list) and len(value) > 1 for value in description["labels"].values())


def _class_values(file: Path, description: dict[str, Any]) -> list[int]:
    if not _has_regions(description):
        return list(class_names(description))
    labels = description["labels"]
    return [value for name in labels if name != IGNORE for value in _values(file, name, labels[name])]


def _values(file: Path, name: str, written: Any) -> list[int]:
    items = written if isinstance(written, list) else [written]
    if not items or not all(re.fullmatch(r"-?\d+", str(item)) for item in items):
        raise InputError(f"{file} gives `{name}` as {written!r}, but label values are whole numbers. Correct it.")
    return [int(item) for item in items]


def _regions(file: Path, description: dict[str, Any], mapped: LabelMap) -> str | None:
    if not _has_regions(description):
        return None
    labels = {name: _values(file, name, written) for name, written in description["labels"].items() if name != IGNORE}
    labels = {name: values for name, values in labels.items() if any(values)}
    order: list[int | None] = [None] * len(labels)
    if (written := description.get("regions_class_order")) is not None:
        order = [mapped(value) for value in _values(file, "regions_class_order", written)]
    if len(order) != len(labels):
        raise InputError(f"{file} has {len(labels)} regions but {len(order)} in regions_class_order. Correct it.")
    regions = (
        Region(re.sub("[,=]", " ", name), tuple(map(mapped, values)), painted)
        for (name, values), painted in zip(labels.items(), order, strict=True)
    )
    text = spell_regions(regions)
    try:
        return spell_regions(read_regions(text))
    except ValueError as error:
        raise InputError(f"The regions of {file} come to {text}. Name them with --regions, and {error}.") from None
