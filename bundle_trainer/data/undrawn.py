"""What a mask leaves open: the slices that were skipped, and the classes that were not drawn."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.names import stem, structures
from bundle_trainer.errors import InputError, suggest

# The field of a case that names the classes which were drawn in it.
DRAWN = "drawn"
# The field of a loaded case that tells of each output whether its class was left undrawn.
UNDRAWN = "bt_undrawn"
# Where unknown voxels are marked with 1, this marks a slice that no score counts, but that a teacher takes for empty.
SEEN_EMPTY = 2
# The id in a run's config of what augments patches with unknown voxels.
PATCHES = "bt_patches"
# The shares of the epochs between which a teacher labels scans, where the masks alone take long to learn.
LATE_SPAN = (0.4, 0.8)


def exchanges_boxes(span: Sequence[float]) -> bool:
    """Tell whether a teacher with this span starts early enough for its patches to exchange boxes."""
    return span[0] < LATE_SPAN[0]


def drawn_slices(drawn: np.ndarray) -> list[np.ndarray]:
    """Return the places of the slices that hold anything, along each axis of a volume."""
    plane = np.asarray(drawn.any(2))
    return [np.flatnonzero(each) for each in (plane.any(1), plane.any(0), drawn.any((0, 1)))]


def share_alone(places: np.ndarray) -> float:
    """Return the share of these slices whose neighbours are both empty."""
    is_apart = np.diff(places, prepend=-2, append=np.inf) > 1
    return float((is_apart[1:] & is_apart[:-1]).mean()) if len(places) else 0


def steady_step(places: np.ndarray) -> int:
    """Return the distance between these slices if it is always the same, and otherwise 0."""
    return int(steps[0]) if len(steps := np.unique(np.diff(places))) == 1 else 0


def empty_slices(drawn: np.ndarray, spacing: Sequence[float] | None, step: int = 0) -> np.ndarray:
    """Mark the slices that hold nothing with 1. Their axis is that along which most stand alone, or else the thickest.

    Whoever has drawn at a steady `step`, until the structure tapered, has also seen the slices that continue that step.
    """
    if drawn.ndim != 3 or 1 in drawn.shape:
        return np.full(drawn.shape, not drawn.any(), np.uint8)
    along, sizes = drawn_slices(drawn), np.round([*(spacing or ()), 1, 1, 1], 2)
    axis = max(range(3), key=lambda axis: (max(share_alone(along[axis]), 0.49), sizes[axis], axis))
    empty, places = np.ones_like(drawn, np.uint8), along[axis]
    slices = np.moveaxis(empty, axis, 0)
    if step and steady_step(places) == step:
        areas = np.moveaxis(drawn, axis, 0)[places].sum((1, 2))
        slices[places[0] % step :: step] = SEEN_EMPTY if min(areas[0], areas[-1]) < areas.max() / 2 else 1
    slices[places] = 0
    return empty


def unknown_voxels(mask: np.ndarray, labels: LabelSchema, spacing: Sequence[float] | None) -> np.ndarray | None:
    """Read a mask in place as `labels` does, and mark the voxels that tell nothing. Its channels come first."""
    skipped = empty_slices((mask != 0).any(0), spacing)[None] > 0 if "slices" in labels.undrawn else None
    ignored = labels.as_read(mask)
    return ignored if skipped is None else skipped if ignored is None else ignored | skipped


def states_drawn(fields: Mapping[Any, Any]) -> bool:
    """An empty cell says nothing, but an empty list says that no class was drawn."""
    return fields.get(DRAWN) not in (None, "")


def lists_drawn(cases: Sequence[Case]) -> bool:
    return any(states_drawn(case.fields) for case in cases)


def leave_classes_open(cases: Sequence[Case], undrawn: Collection[str]) -> bool:
    return "classes" in undrawn or lists_drawn(cases)


def require_drawn_classes(cases: Sequence[Case], labels: LabelSchema) -> None:
    for case in cases:
        try:
            drawn_values(case.fields.get(DRAWN) or "", labels)
        except InputError as error:
            raise InputError(f"{case.origin or case.name}: {error}") from None


def undrawn_in_mask(case: Case, mask: np.ndarray, labels: LabelSchema) -> list[bool]:
    """Return `undrawn_outputs` for a mask that has been read, or nothing if the case leaves no class open."""
    if not (states_drawn(case.fields) or "classes" in labels.undrawn):
        return []
    if labels.overlap:
        raise InputError("undrawn classes cannot be told where classes overlap. Score the classes without regions.")
    return undrawn_outputs(case.fields, [value for value in labels.values if (mask == value).any()], labels)


def undrawn_outputs(fields: Mapping[Any, Any], present: Collection[float], labels: LabelSchema) -> list[bool]:
    """Tell of each output whether a case leaves its class open. `present` are its mask's values, as mapped."""
    if states_drawn(fields):
        drawn = drawn_values(fields[DRAWN], labels)
    elif "classes" in labels.undrawn:  # An empty file for a structure says that it was looked for.
        filed = set(map(segment_key, structures(fields.get("label"))))
        drawn = {value for value, name in labels.by_value.items() if segment_key(name) in filed}
    else:
        drawn = set(labels.values)
    return [value not in {0, *drawn, *present} for value in labels.values]


def drawn_values(cell: Any, labels: LabelSchema) -> set[int]:
    """Return the classes that a cell lists, by their names or by their values in the masks."""
    known = {segment_key(name): value for value, name in labels.by_value.items()}
    items = list(map(str, cell)) if isinstance(cell, list) else [str(cell)]
    for separator in (r"[,;|]", r"[\s+/]+"):
        items = [
            part for item in items for part in ([item] if segment_key(item) in known else re.split(separator, item))
        ]
    values = set()
    for item in filter(None, (stem(item.strip(" '\"[]")) for item in items)):
        number = labels.label_map(int(float(item))) if re.fullmatch(r"\d+(\.0+)?", item) else None
        if segment_key(item) in known or number in labels.values:
            values.add(known.get(segment_key(item), number or 0))
        elif item.lower() == "all":
            values.update(labels.values)
        elif item.lower() != "none":
            raise InputError(
                f"`{DRAWN}` lists the classes that were drawn in a case, but {item!r} is none of them. "
                f"{suggest(item, labels.names[1:])} Give their names or values, and name them with --classes."
            )
    return values
