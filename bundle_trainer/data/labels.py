"""`--label-map`: from the values in the user's files to those that a bundle takes, and back."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# The field of a loaded case that marks the voxels of `--ignore-label`.
IGNORED = "bt_ignored"


@dataclass(frozen=True)
class LabelMap:
    """A value that `pairs` does not name stays as it is."""

    pairs: Mapping[int, int]

    def __call__(self, value: int) -> int:
        return self.pairs.get(value, value)

    def __str__(self) -> str:
        return ",".join(f"{old}={new}" for old, new in self.pairs.items())

    def apply(self, mask: Any) -> None:
        """Change an array or a tensor in place. All places are found first, so that `1=2,2=1` swaps."""
        for places, new in [(mask == old, new) for old, new in self.pairs.items()]:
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
        background = {0: names[0]} if 0 in names and self(0) == 0 else {}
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
