"""The postprocessing that a cross-validation can choose: only the largest connected component of some classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bundle_trainer.bundle.ensemble import CHOSEN
from bundle_trainer.bundle.transforms import Step, as_transform
from bundle_trainer.wording import first_few

KEEP_LARGEST = "KeepLargestConnectedComponentd"


@dataclass(frozen=True)
class KeepLargestComponents:
    """First, with `together`, the largest component of all classes as one. Then that of each of `classes`."""

    together: bool = False
    classes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.together or bool(self.classes)

    @classmethod
    def of_export(cls, stored: Mapping[str, Any] | None, names: Sequence[str]) -> "KeepLargestComponents":
        """An export's metadata has the classes by their outputs, so that it may rename them."""
        return cls(stored["together"], tuple(names[output] for output in stored["outputs"])) if stored else cls()

    def to_json(self) -> dict[str, Any]:
        return {"together": self.together, "classes": list(self.classes)}

    def __str__(self) -> str:
        kept = ["all classes together"] if self.together else []
        kept += [first_few(self.classes, 12)] if self.classes else []
        return f"the largest connected component of {', and then of '.join(kept)}"

    def added_to(self, steps: Sequence[Step], names: Sequence[str], overlap: bool) -> list[Any]:
        """Return a postprocessing with these steps at the last place where the mask still holds the outputs."""
        decision = next((at for at, step in enumerate(steps) if step.kind == "AsDiscrete" and step.changes("pred")), 0)
        ends = (at for at, step in enumerate(steps) if at > decision and _relabels_or_saves(step))
        place, nodes = next(ends, len(steps)), [as_transform(step) for step in steps]
        keep: dict[str, Any] = {"_target_": KEEP_LARGEST, "_desc_": CHOSEN, "keys": "pred", "is_onehot": overlap}
        foreground = list(range(0 if overlap else 1, len(names)))
        added = [keep | {"applied_labels": foreground, "independent": False}] if self.together else []
        added += [keep | {"applied_labels": list(map(names.index, self.classes))}] if self.classes else []
        return [*nodes[:place], *added, *nodes[place:]]


def _relabels_or_saves(step: Step) -> bool:
    return step.kind in ("Lambda", "MapLabelValue") or step.name.startswith("Save")
