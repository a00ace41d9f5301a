"""The scans that weights have seen, told by their voxels alone, so that neither a new name nor an export hides them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from bundle_trainer.data.case import Case, Split, marks_of
from bundle_trainer.data.names import main_path
from bundle_trainer.errors import InputError
from bundle_trainer.files import write_json

# An export has it beside its weights.
SEEN_SCANS = "seen_scans.json"


def hashes_of(contents: Iterable[str | None]) -> frozenset[str]:
    """A content tells an image's size and range. Its hashes tell nothing, and only the image gives them again."""
    marks = (mark for content in contents for mark in marks_of(content))
    return frozenset(hashlib.sha256(mark.encode()).hexdigest()[:16] for mark in marks)


class SeenScans(BaseModel, frozen=True):
    """The hashes on each side. An ensemble has its first fold's, and what the `other_folds` trained on."""

    train: frozenset[str] = frozenset()
    val: frozenset[str] = frozenset()
    unlabelled: frozenset[str] = frozenset()
    other_folds: frozenset[str] = frozenset()

    @classmethod
    def of(cls, split: Split) -> "SeenScans":
        train, val = hashes_of(split.trained_contents), hashes_of(split.validated_contents.values())
        return cls(train=train, val=val, unlabelled=hashes_of(split.unlabelled_contents))

    @classmethod
    def beside(cls, weights: Path | None) -> "SeenScans":
        if not (weights and (file := weights.with_name(SEEN_SCANS)).is_file()):
            return cls()
        try:
            return cls.model_validate_json(file.read_bytes())
        except ValidationError:
            raise InputError(f"{file} is damaged. Restore it, or remove it.") from None

    def write_beside(self, weights: Path) -> None:
        write_json(weights.with_name(SEEN_SCANS), {side: sorted(marks) for side, marks in self if marks})

    def __bool__(self) -> bool:
        return bool(self.train or self.val)

    def found_again(self, earlier: Split, cases: Sequence[Case], contents: Sequence[str | None]) -> Split:
        """Return an earlier split with these cases on the sides that their voxels had."""
        sides: dict[str, list[Case]] = {"train": [], "val": [], "unlabelled": []}
        files = {side: {main_path(case.fields) for case in getattr(earlier, side)} for side in sides}
        for case, content in zip(cases, contents, strict=True):
            side = next((side for side in sides if hashes_of([content]) & getattr(self, side)), None)
            if side and main_path(case.fields) not in files[side]:
                sides[side].append(case)
        # The name or the file of a case that has moved may have been another's.
        taken = {key for own in sides.values() for case in own for key in (case.name, main_path(case.fields))}
        train, val, unlabelled = (
            (*own, *(case for case in getattr(earlier, side) if taken.isdisjoint((case.name, main_path(case.fields)))))
            for side, own in sides.items()
        )
        return replace(earlier, train=train, val=val, unlabelled=unlabelled)
