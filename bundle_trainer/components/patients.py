"""Score each patient's slices as one volume."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine
from ignite.metrics import Metric

# Configs may still name the sampler by this module.
from bundle_trainer.components.sampling import PatientSampler as PatientSampler
from bundle_trainer.data.groups import with_patients
from bundle_trainer.data.names import main_path
from bundle_trainer.data.stacking import patients_by_image
from bundle_trainer.errors import InputError
from bundle_trainer.runs import Run
from bundle_trainer.scores.dice import DiceCounts, region
from bundle_trainer.tensors import bare


class PatientDice(Metric):
    """MONAI's `MeanDice` over patients instead of slices, however the slices are spread over batches and ranks.

    `group_by` is a field, a regex, or the patient of each image's path. As in `bt evaluate`, a class that a patient
    lacks scores 0 if it is predicted, and is otherwise left out. After an epoch, `patients` holds each one's
    Dice for each class.
    """

    def __init__(
        self,
        group_by: str | Mapping[str, str] | None = None,
        include_background: bool = True,
        num_classes: int | None = None,
        output_transform: Callable[[Any], Any] = lambda output: output,
    ) -> None:
        self.group_by, self.include_background, self.num_classes = group_by, include_background, num_classes
        self.patients: dict[str, list[float]] = {}
        self._groups = group_by if isinstance(group_by, Mapping) else None
        super().__init__(output_transform)

    def reset(self) -> None:
        self._counts = DiceCounts()

    def iteration_completed(self, engine: Engine) -> None:
        if self._groups is None:
            cases = with_patients(engine.state.dataloader.dataset.data, self.group_by)  # type: ignore[arg-type]
            self._groups = {str(main_path(case.fields)): str(case.group) for case in cases}
        images = [image if image in self._groups else str(Path(image).absolute()) for image in _images(engine)]
        if unknown := [image for image in images if image not in self._groups]:
            raise InputError(
                f"PatientDice knows no patient for {unknown[0]}. Let each case's `image` be a path as text."
            )
        predictions, truths = self._output_transform(engine.state.output)
        self.update((predictions, truths, [self._groups[image] for image in images]))

    def update(self, output: tuple[Sequence[torch.Tensor], Sequence[torch.Tensor], Sequence[str]]) -> None:
        """Add predicted masks, true masks and the patient of each."""
        predictions, truths, patients = output
        if len(predictions) != len(patients):
            raise InputError(
                f"Validation makes {len(predictions)} predictions of {len(patients)} slices, so they cannot be scored "
                "by patient. Validate on whole slices, or pass --per-slice."
            )
        for predicted, truth, patient in zip(predictions, truths, patients, strict=True):
            count = self.num_classes or len(predicted)
            classes = range(1 if count > 1 and not self.include_background else 0, count)
            masks = [bare(mask) for mask in (predicted, truth)]
            found, true = ([region(mask, each, count, overlap=False) for each in classes] for mask in masks)
            self._counts.add(patient, zip(found, true, strict=True))

    def compute(self) -> float:
        shares = [self._counts] * idist.get_world_size()
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, self._counts)
        pooled = DiceCounts()
        for share in shares:
            pooled.absorb(share)
        self.patients = {
            patient: [math.nan if value is None else value for value in pooled.dice(patient)]
            for patient in sorted(pooled.counts)
        }
        mean = pooled.mean()
        return math.nan if mean is None else mean


def _images(engine: Engine) -> list[str]:
    """Name the files of the current batch. `bt`'s loaders know them even where a transform drops the metadata."""
    if current := getattr(engine.state.dataloader, "current_cases", None):
        return list(current())
    batch = engine.state.batch
    try:
        if isinstance(batch, Mapping):
            return list(batch["image"].meta["filename_or_obj"])
        return [item["image"].meta["filename_or_obj"] for item in batch]
    except (AttributeError, KeyError):
        raise InputError("PatientDice needs each image's file name. Keep the field `image` a MetaTensor.") from None


def patients_of_run(folder: str) -> dict[str, str]:
    """Return the patient behind each validation image of a run, whose cases the planner found to be slices."""
    return patients_by_image(Run(Path(folder)).split.val, dimensions=2)
