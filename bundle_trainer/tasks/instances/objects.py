"""What a prediction of numbered objects comes to, in files and for a caller in Python."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bundle_trainer.data.case import Case
from bundle_trainer.errors import InputError
from bundle_trainer.scores.objects import Objects
from bundle_trainer.tasks.segmentation.decoding import removal_flags
from bundle_trainer.tasks.segmentation.object_table import PredictedObject, measured
from bundle_trainer.tasks.segmentation.result import SegmentationResult, mask_for
from bundle_trainer.tasks.segmentation.trust import ExpectedDice
from bundle_trainer.tasks.segmentation.writing import MaskWriter
from bundle_trainer.tasks.values import ChancesOf, Loaded, OutputOptions, Prediction, ResultContext
from bundle_trainer.tensors import bare


def of_foreground(logits: torch.Tensor) -> torch.Tensor:
    """Return the logits of the background, and of cores and rims together."""
    return torch.stack([logits[0], logits[1:].logsumexp(0)])


def as_one_class(prediction: Prediction) -> Prediction:
    assert prediction.mask
    foreground = (prediction.mask.array > 0).view(np.uint8)
    return replace(prediction, mask=replace(prediction.mask, array=foreground), outputs=foreground)


def noting_dropped(loaded: Loaded, flags: list[str]) -> Loaded:
    """Have the step that tells the objects apart add to `flags` if it drops much of the foreground."""

    def separate(step: Any, data: dict[str, Any]) -> Any:
        foreground = int(of_foreground(bare(data["pred"]).float()).argmax(0).count_nonzero())
        data = step(data)
        flags.extend(removal_flags(1 - int(data["pred"].count_nonzero()) / foreground if foreground else 0))
        return data

    steps = loaded.postprocessing()
    watched = [partial(separate, step) if type(step).__name__ == "SeparateObjectsd" else step for step in steps]
    return replace(loaded, postprocessing=lambda: watched)


def with_chances(prediction: Prediction, chances: ChancesOf | None) -> Prediction:
    """Keep the probabilities within the objects as plain data, which may go to another thread or process."""
    assert prediction.mask
    if not chances:
        return prediction
    values, inside = np.zeros(prediction.mask.shape, np.float32), np.nonzero(prediction.mask.array[0])
    values[inside] = chances(1, inside)
    return replace(prediction, chances=partial(_values_at, values))


def _values_at(values: np.ndarray, output: int, voxels: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.asarray(values[voxels])


def _objects_of(prediction: Prediction, fields: Mapping[str, Any]) -> Iterator[PredictedObject]:
    assert prediction.mask
    mask = prediction.mask.array[0]
    objects = measured(Objects.numbered(mask), "object", 1, prediction, fields)
    return (
        replace(one, number=number) for one, number in zip(objects, np.unique(mask[mask > 0]).tolist(), strict=True)
    )


class ExpectedForeground(ExpectedDice):
    def add(self, outputs: torch.Tensor) -> None:
        super().add(of_foreground(outputs))


class InstanceWriter(MaskWriter):
    """Its values name no classes, and its objects are always listed."""

    def __init__(self, writing: OutputOptions) -> None:
        if writing.format not in (None, "nifti"):
            raise InputError(f"--format {writing.format} holds classes, not numbered objects. Use nifti, or drop it.")
        super().__init__(replace(writing, objects=True))
        self.legend = None

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]:
        assert prediction.mask
        mask = prediction.mask.array
        if mask.max() >= 2**16 and self.files(case)[0].endswith(".png"):
            raise InputError(f"It has {mask.max():,} objects, which a PNG cannot number. Pass --format nifti.")
        row = super().write(case, prediction, folder)
        return {name: row[name] for name in self.first_columns} | {"objects": len(np.unique(mask[mask > 0]))} | row

    def _volumes(self, case: Case, prediction: Prediction) -> tuple[dict[str, float], str]:
        return super()._volumes(case, as_one_class(prediction))

    def _objects(self, case: Case, prediction: Prediction) -> Iterator[PredictedObject]:
        return _objects_of(prediction, case.fields)


@dataclass(frozen=True, kw_only=True, eq=False)
class InstancesResult(SegmentationResult):
    objects: list[PredictedObject] = field(repr=False)
    count: int


def result_of(prediction: Prediction, context: ResultContext) -> InstancesResult:
    """An object's centre follows the axes of the caller's own array, as the mask does."""
    mask = mask_for(prediction, context)
    centres = (tuple(float(along.mean()) for along in own) for own in Objects.numbered(mask).voxels())
    pairs = zip(_objects_of(prediction, context.fields), centres, strict=True)
    objects = [replace(one, centre=centre) for one, centre in pairs]
    return InstancesResult.of(as_one_class(prediction), context, mask=mask, objects=objects, count=len(objects))
