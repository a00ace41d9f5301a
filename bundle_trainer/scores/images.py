"""What the tables of whole images share: a picture of a case, plots, and scores by patient."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeAlias

from bundle_trainer.scores.overlays import Slice, plane_of
from bundle_trainer.scores.table import Row, ScoreTable, patients_in

if TYPE_CHECKING:
    import torch

# Few cases are shown, so an image may be left to be read when it is wanted.
Image: TypeAlias = "torch.Tensor | Callable[[], torch.Tensor]"


class ImageTable(ScoreTable):
    """Each row has the `truth` of its case."""

    def summary(self, intervals: bool) -> dict[str, Any]:
        document = super().summary(intervals) | {"plots": self._plots()}
        patients = [[self.rows[place] for place in places] for places in patients_in(self.rows)]
        alike = [rows for rows in patients if all(row["truth"] == rows[0]["truth"] for row in rows)]
        if len(patients) == len(self.rows) or not alike:
            return document
        merged = [{"case": rows[0].get("group") or rows[0]["case"], **self._merged(rows)} for rows in alike]
        by_patient = self.summary_of(merged, intervals) | {"with_mixed_truth": len(patients) - len(alike)}
        return document | {"by_patient": by_patient}

    @abstractmethod
    def _plots(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _merged(self, rows: Sequence[Row]) -> Row:
        """Return what the mean prediction for one patient's cases comes to."""

    def _mean_of(self, rows: Sequence[Row], key: str) -> list[float]:
        return [fmean(row[key][name] for row in rows) for name in self.names]

    def _offer(self, case: str, image: Image, score: float, caption: str = "") -> None:
        """Of a volume, the middle slice is shown."""

        def cut() -> Slice:
            voxels = image() if callable(image) else image
            return Slice(plane_of(voxels[0], voxels.shape[-1] // 2, flip=False))

        self.gallery.offer(case, score, cut, caption)
