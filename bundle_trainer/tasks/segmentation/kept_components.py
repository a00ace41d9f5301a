"""The postprocessing that validation can choose: of some classes, only the largest components or none too small."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.ensemble import CHOSEN
from bundle_trainer.bundle.transforms import Step, as_transform
from bundle_trainer.wording import first_few

KEEP_LARGEST = "KeepLargestConnectedComponentd"


@dataclass(frozen=True)
class KeptComponents:
    """First, with `together`, the largest component of all classes as one. Then that of each of `classes`.

    Last, the components of some classes that are below their `least_sizes` are dropped. Those are in the `unit`.
    """

    together: bool = False
    classes: tuple[str, ...] = ()
    least_sizes: Mapping[str, float] = field(default_factory=dict)
    unit: str = ""

    def __bool__(self) -> bool:
        return self.keeps_largest or bool(self.least_sizes)

    @property
    def keeps_largest(self) -> bool:
        return self.together or bool(self.classes)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "KeptComponents":
        return cls(stored["together"], tuple(stored["classes"]), stored.get("least_sizes", {}), stored.get("unit", ""))

    @classmethod
    def of_export(cls, stored: Mapping[str, Any] | None, names: Sequence[str]) -> "KeptComponents":
        """An export's metadata has the classes by their outputs, so that it may rename them."""
        if not stored:
            return cls()
        sizes = {names[output]: size for output, size in stored.get("least_sizes", ())}
        return cls.from_json({**stored, "classes": [names[at] for at in stored["outputs"]], "least_sizes": sizes})

    def to_json(self) -> dict[str, Any]:
        sizes = {"least_sizes": dict(self.least_sizes), "unit": self.unit} if self.least_sizes else {}
        return {"together": self.together, "classes": list(self.classes), **sizes}

    def for_export(self, names: Sequence[str]) -> dict[str, Any]:
        pairs = [[names.index(name), size] for name, size in self.least_sizes.items()]
        sizes = {"least_sizes": pairs, "unit": self.unit} if pairs else {}
        return {"together": self.together, "outputs": list(map(names.index, self.classes)), **sizes}

    def __str__(self) -> str:
        kept = ["all classes together"] if self.together else []
        kept += [first_few(self.classes, 12)] if self.classes else []
        told = [f"the largest connected component of {', and then of '.join(kept)}"] if kept else []
        sizes = [f"{name} of at least {size:,g} {self.unit}" for name, size in self.least_sizes.items()]
        return ", and ".join([*told, *[f"the connected components of {first_few(sizes, 12)}"] * bool(sizes)])

    def added_to(self, steps: Sequence[Step], names: Sequence[str], overlap: bool) -> list[Any]:
        """Return a postprocessing with these steps at the last place where the mask still holds the outputs."""
        decision = next((at for at, step in enumerate(steps) if step.kind == "AsDiscrete" and step.changes("pred")), 0)
        ends = (at for at, step in enumerate(steps) if at > decision and _relabels_or_saves(step))
        place, nodes = next(ends, len(steps)), [as_transform(step) for step in steps]
        keep: dict[str, Any] = {"_target_": KEEP_LARGEST, "_desc_": CHOSEN, "keys": "pred", "is_onehot": overlap}
        foreground = list(range(0 if overlap else 1, len(names)))
        added = [keep | {"applied_labels": foreground, "independent": False}] if self.together else []
        added += [keep | {"applied_labels": list(map(names.index, self.classes))}] if self.classes else []
        masking = {"_target_": "MaskIntensityd", "_desc_": CHOSEN, "keys": "pred", "mask_key": "pred"}
        for name, size in self.least_sizes.items():
            added.append(masking | {"select_fn": code.large_components(names.index(name), size, overlap)})
        return [*nodes[:place], *added, *nodes[place:]]


def _relabels_or_saves(step: Step) -> bool:
    return step.kind in ("Lambda", "MapLabelValue") or step.name.startswith("Save")
