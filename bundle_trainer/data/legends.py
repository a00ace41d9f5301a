"""Match the label values of two parties, such as a model and other data, by what each says that they mean."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.names import paths, stem, words


@dataclass(frozen=True)
class Legend:
    """The `names` of label values, and the values of named `regions`. Either may be empty."""

    names: Mapping[int, str] = field(default_factory=dict)
    regions: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: LabelSchema) -> "Legend":
        return cls(labels.by_value or labels.named, labels.by_region)

    def moves_to(self, other: "Legend") -> dict[int, int]:
        """Return the other's value for each that both describe, and number differently."""
        own, theirs = self.names, other.names
        if {segment_key(own[value]) for value in own if value}.isdisjoint(map(segment_key, theirs.values())):
            shared = set(map(segment_key, self.regions)) & set(map(segment_key, other.regions))
            # With fewer regions in common than either has, some values could not be told apart.
            if len(shared) < max(len(self.regions), len(other.regions)):
                return {}
            own, theirs = self.by_regions, other.by_regions
        values = {segment_key(name): value for value, name in theirs.items()}
        return {
            value: values[key]
            for value, name in own.items()
            if (key := segment_key(name)) in values and key != segment_key(theirs.get(value, ""))
        }

    def name_of(self, value: int) -> str:
        return self.names.get(value) or self.by_regions.get(value, f"label {value}")

    @property
    def values(self) -> Collection[int]:
        return {*self.names, *self.by_regions}

    @property
    def by_regions(self) -> dict[int, str]:
        """A name for each value, after the regions that it is part of."""
        regions = sorted(self.regions, key=segment_key)
        values = sorted({value for own in self.regions.values() for value in own})
        return {value: " and ".join(name for name in regions if value in self.regions[name]) for value in values}


def is_reordered(one: Sequence[str], other: Sequence[str]) -> bool:
    """Tell whether some name has another place in each."""
    return bool(Legend(dict(enumerate(one))).moves_to(Legend(dict(enumerate(other)))))


def named_by_files(cases: Sequence[Case], values: Collection[int], known: Legend) -> dict[int, str]:
    """Return the class of masks that hold one of these `values` alone, if all are named after it, as `liver.nii` is."""
    drawn, names = set(values) - {0}, [name for value, name in known.names.items() if value]
    found = [name for name in names if all(_tells(case, "label", name) > _tells(case, "image", name) for case in cases)]
    return {drawn.pop(): found[0]} if len(drawn) == len(found) == 1 else {}


def _tells(case: Case, key: str, name: str) -> bool:
    wanted = " ".join(words(name))
    return any(f" {wanted} " in f" {' '.join(words(stem(file)))} " for file in paths(case.fields.get(key)))
