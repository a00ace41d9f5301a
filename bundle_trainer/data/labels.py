"""What labels mean: the classes, their values in the user's files, and the way between those and a network's outputs.

An exported bundle holds the transforms that are written here, so none of them may name `bundle_trainer`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from bundle_trainer.bundle import code

if TYPE_CHECKING:
    import numpy as np


# What a label is, where it is no file but stands in the list of cases.
LabelKind = Literal["classes", "findings", "measurements"]
BACKGROUND = "background"
# The field of a loaded case that marks the voxels of which nothing is known, such as those of `--ignore-label`.
IGNORED = "bt_ignored"
# For each label value, after `--label-map`: the classes that the bundle's transforms make of it.
LabelTable = Mapping[int, tuple[int, ...]]


@dataclass(frozen=True)
class LabelMap:
    """`--label-map`. A value that `pairs` does not name stays as it is."""

    pairs: Mapping[int, int]

    def __call__(self, value: int) -> int:
        return self.pairs.get(value, value)

    def __str__(self) -> str:
        return ",".join(
            f"{first}={new}" if first == last else f"{first}..{last}={new}" for first, last, new in self._runs
        )

    @cached_property
    def _runs(self) -> list[tuple[int, int, int]]:
        """The first and the last of each range of values that become the same, with that value."""
        runs: list[tuple[int, int, int]] = []
        for old, new in self.pairs.items():
            goes_on = runs and runs[-1][1:] == (old - 1, new) and old > 0
            runs.append((runs.pop()[0] if goes_on else old, old, new))
        return runs

    def idle(self, present: Collection[int]) -> set[int]:
        """Return the values that are mapped to no purpose. Of a range, any one will do."""
        runs = (range(first, last + 1) for first, last, _ in self._runs)
        return {old for run in runs if not any(value in run for value in present) for old in run}

    def apply(self, mask: Any) -> None:
        """Change an array or a tensor in place. All places are found first, so that `1=2,2=1` swaps."""
        found = [
            (mask == first if first == last else _between(mask, first, last), new) for first, last, new in self._runs
        ]
        for places, new in found:
            mask[places] = new

    def counts(self, counts: Mapping[int, int]) -> Counter[int]:
        mapped = Counter[int]()
        for value, count in counts.items():
            mapped[self(value)] += count
        return mapped

    def names(self, names: Mapping[int, str]) -> dict[int, str]:
        """Return the name of each value after the map. Merged classes join their names."""
        merged: dict[int, list[str]] = {}
        for value, name in sorted(names.items()):
            merged.setdefault(self(value), []).append(name)
        background = {0: names[0]} if self(0) == 0 and names.get(0, "").lower() in ("background", "bg") else {}
        return {value: " + ".join(parts) for value, parts in merged.items()} | background

    def undo(self, values: Iterable[int], in_files: Collection[int]) -> dict[int, int]:
        """Return what to write for each mapped value, so that the map would turn it into that value again.

        A class with one origin in the files gets it back. A merged class keeps its new value, unless the files mean
        something else by that.
        """
        values = list(values)
        unused = max([*values, *in_files, *self.pairs, 0]) + 1
        written = {}
        for value in values:
            origins = [old for old in in_files if self(old) == value]
            if len(origins) != 1 and self(value) == value:
                origins = [value]
            origins = origins or [old for old, new in self.pairs.items() if new == value]
            written[value] = min(origins, default=unused)
            unused += not origins
        return written


def _between(mask: Any, first: int, last: int) -> Any:
    wide = mask if isinstance(mask, np.ndarray) else mask.float()  # torch would wrap 256 around for a mask of bytes.
    return (wide >= first) & (wide <= last)


def table_of(regions: Sequence[Sequence[int]]) -> LabelTable:
    """Return the regions that each label value is part of."""
    values = sorted({value for region in regions for value in region})
    return {value: tuple(place for place, region in enumerate(regions) if value in region) for value in values}


def mapping(key: str, values: Mapping[int, int]) -> dict[str, Any]:
    return {
        "_target_": "MapLabelValued",
        "keys": key,
        "orig_labels": list(values),
        "target_labels": list(values.values()),
        "dtype": code.FLOAT32,
    }


@dataclass(frozen=True)
class LabelSchema:
    """The classes of a network, in the order of its outputs.

    `kind` is None where a label is not what is to be predicted, or where nobody knows. `values` has the label value of
    each class, after `label_map`. Unless the classes `overlap`, the first one of a mask is its background.
    With `regions`, each class is a union of label values, and `values` has the one that is painted for it.
    `conversion` is what the bundle's own transforms were seen to make of each value, and `in_files` are the values
    that the masks hold before `label_map`, though `segment_values` only by `bt`'s numbering of named segments.
    Voxels of the value `ignored` count for no class.
    Where the classes are regions, the label values may still be `named`. `undrawn` is `--undrawn`.
    In a mask that is `numbered`, each value but 0 is another object of the one class.
    """

    kind: LabelKind | Literal["masks"] | None = None
    names: tuple[str, ...] = ()
    values: tuple[int, ...] = ()
    overlap: bool = False
    regions: tuple[tuple[int, ...], ...] = ()
    painted_in_order: bool = False
    conversion: LabelTable = field(default_factory=dict)
    label_map: LabelMap = field(default_factory=lambda: LabelMap({}))
    in_files: tuple[int, ...] = ()
    segment_values: tuple[int, ...] = ()
    ignored: int | None = None
    named: Mapping[int, str] = field(default_factory=dict)
    undrawn: tuple[str, ...] = ()
    numbered: bool = False

    @property
    def are_masks(self) -> bool:
        return self.kind == "masks"

    @property
    def can_be_stacked(self) -> bool:
        """Tell whether a patient's slices make one volume. An object's number holds only within its own slice."""
        return self.are_masks and not self.numbered

    @property
    def are_classes(self) -> bool:
        return self.kind == "classes"

    @property
    def are_columns(self) -> bool:
        """Tell whether each output has a column of the labels, and so its name."""
        return self.kind in ("findings", "measurements")

    @property
    def may_be_unknown(self) -> bool:
        """Tell whether a blank cell is a label, which says that nobody knows."""
        return self.kind == "findings"

    @property
    def listed_kind(self) -> LabelKind | None:
        """What a label is, where it stands in the list of cases and is no file."""
        return None if self.kind == "masks" else self.kind

    @property
    def by_value(self) -> dict[int, str]:
        """The name of each label value. A region has several values, and so names none."""
        return {} if self.regions else dict(zip(self.values, self.names, strict=True))

    @property
    def structures(self) -> dict[int, str]:
        """The name of each output of a mask but the background."""
        return dict(list(enumerate(self.names))[0 if self.overlap else 1 :])

    @property
    def by_region(self) -> dict[str, tuple[int, ...]]:
        return dict(zip(self.names, self.regions, strict=False))

    @property
    def table(self) -> LabelTable:
        """The classes that each label value becomes, as far as that is known."""
        return table_of(self.regions) or self.conversion

    @cached_property
    def restored(self) -> dict[int, int]:
        """The value in the user's files for each that a prediction may hold."""
        painted = [value for value, row in self.table.items() if row and self.overlap]
        own = set(self.in_files).difference(self.segment_values)
        return self.label_map.undo(dict.fromkeys((0, *self.values, *painted)), own)

    @property
    def written_background(self) -> int:
        """The value of a predicted mask's background."""
        return self.restored[0 if self.overlap or not self.values else self.values[0]]

    @property
    def painted(self) -> LabelTable | None:
        """The overlapping classes that each value of a prediction stands for, if it is a value of the labels."""
        table = self.table or {value: (output,) for output, value in enumerate(self.values)}
        if not self.overlap or not set(self.values) <= table.keys():
            return None
        return {written: table[value] for value, written in self.restored.items() if value in table}

    @property
    def written_values(self) -> list[list[int]]:
        """The values in a predicted mask that stand for each class. There are none where that is not known."""
        if not self.overlap:
            return [[self.restored[value]] for value in self.values]
        painted = self.painted or {}
        return [[value for value, row in painted.items() if at in row] for at in range(len(self.names)) if painted]

    def as_read(self, mask: np.ndarray) -> np.ndarray | None:
        """Apply `label_map` to a file's values in place, and make the ignored voxels background. Return those."""
        self.label_map.apply(mask)
        if self.ignored is None:
            return None
        ignored = mask == self.ignored
        mask[ignored] = 0
        return ignored

    def encode(self, mask: np.ndarray) -> np.ndarray:
        """Return a mask of label values as a network gives it: with a channel for each class if they overlap."""
        if self.numbered:
            return mask
        if self.overlap:
            return np.concatenate([np.isin(mask, own) for own in self.regions or self.values]).view(np.uint8)
        outputs = np.zeros(mask.shape, np.int16)
        for output, value in enumerate(self.values):
            outputs[mask == value] = output
        return outputs

    @property
    def encoder(self) -> dict[str, Any] | None:
        """The transform that does the same in a config, unless the values are the outputs' numbers already."""
        if self.regions:
            func = code.encode_regions(self.regions)
        elif self.overlap:
            func = code.encode_overlapping(self.values)
        elif self.values == tuple(range(len(self.values))):
            return None
        elif self.are_masks:
            return mapping("label", {value: place for place, value in enumerate(self.values)})
        else:
            func = code.encode_class(self.values)
        return {"_target_": "Lambdad", "keys": "label", "func": func, "track_meta": False}

    @property
    def decoder(self) -> dict[str, Any] | None:
        """The transform from decided outputs back to one mask of label values, unless they are that already."""
        if self.overlap:
            return {"_target_": "Lambdad", "keys": "pred", "func": self._painting()}
        changed = {output: value for output, value in enumerate(self.values) if output != value}
        return mapping("pred", changed) if changed else None

    def _painting(self) -> str:
        """A value that stands for more of the outputs wins. In order, as in nnU-Net, the later output does."""
        values = self.values
        if self.painted_in_order:
            return code.paint_layers(values, [[output] for output in range(len(values))])
        rows = {row: value for value, row in sorted(self.table.items(), reverse=True) if row}
        rows |= {(output,): value for output, value in enumerate(values) if not any(output in row for row in rows)}
        layers = sorted(rows, key=lambda row: (len(row), rows[row]))

        def lies_within(inner: int, outer: int) -> bool:
            holding = [{row for row in rows if output in row} for output in (inner, outer)]
            return holding[0] < holding[1]

        # Where regions are nested, the innermost is enough to tell the value.
        needed = [[output for output in row if not any(lies_within(other, output) for other in row)] for row in layers]
        return code.paint_layers([rows[row] for row in layers], needed)


NUMBERED = LabelSchema("masks", (BACKGROUND, "object"), (0, 1), numbered=True)
