"""What a predicted mask comes to: its classes' regions and volumes, for a file and for a caller in Python alike."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from bundle_trainer.data.grid import Scan, lps_affine, voxel_size
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.values import Prediction, Result, ResultContext


@dataclass(frozen=True, kw_only=True, eq=False)
class SegmentationResult(Result):
    mask: np.ndarray = field(repr=False)
    volumes: dict[str, float]
    unit: str
    classes: tuple[str, ...]
    _maps: Callable[[], np.ndarray] = field(repr=False)

    @classmethod
    def of(cls, prediction: Prediction, context: ResultContext, **own: Any) -> Self:
        """`own` are the fields of a subclass, or those that it fills otherwise."""
        assert prediction.mask
        known, compute, in_own_axes = prediction.maps, context.maps, context.in_own_axes

        def maps() -> np.ndarray:
            scan = known or compute()
            assert isinstance(scan, Scan)
            return in_own_axes(scan.array)

        volumes, unit = volumes_of(prediction, context.labels, context.fields)
        own = {"mask": mask_for(prediction, context), **context.common(prediction)} | own
        result = cls(volumes=volumes, unit=unit, classes=context.labels.names, _maps=maps, **own)
        if known:
            _ = result.probabilities
        return result

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Those of a whole CT can take gigabytes, so they are computed only when they are asked for."""
        return self._maps()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": _left_behind}


def mask_for(prediction: Prediction, context: ResultContext) -> np.ndarray:
    assert prediction.mask
    return np.ascontiguousarray(context.in_own_axes(compact(prediction.mask.array))[0])


def _left_behind() -> np.ndarray:
    raise InputError("This result was copied without its probabilities. Predict with probabilities=True.")


def compact(mask: np.ndarray) -> np.ndarray:
    return mask.astype(np.result_type(np.min_scalar_type(mask.min()), np.min_scalar_type(mask.max())))


def regions_of(prediction: Prediction, labels: LabelSchema) -> Iterator[np.ndarray]:
    """Yield the voxels of each structure as the mask has them. If its values tell no class, the outputs do."""
    assert prediction.mask and prediction.outputs is not None
    mask, outputs, values = prediction.mask.array[0], prediction.outputs, labels.written_values
    is_told = (
        bool(values)
        and np.isin(mask[mask != labels.written_background], [each for own in values for each in own]).all()
    )
    for output in labels.structures:
        if is_told:
            yield mask == values[output][0] if len(values[output]) == 1 else np.isin(mask, values[output])
        elif len(outputs) == len(labels.names):
            yield outputs[output] > 0
        else:
            yield outputs[0] == output + labels.overlap


def sizing_affine(scan: Scan, fields: Mapping[str, Any]) -> np.ndarray | None:
    """A case's own `spacing` serves an image that has none."""
    listed = spacing_of(fields)
    return lps_affine(np.diag(listed), [0] * len(listed)) if listed else scan.affine


def volumes_of(prediction: Prediction, labels: LabelSchema, fields: Mapping[str, Any]) -> tuple[dict[str, float], str]:
    """Return each structure's volume, and the unit."""
    assert prediction.mask
    size, unit = voxel_size(sizing_affine(prediction.mask, fields), len(prediction.mask.shape))
    sizes = (size * int(np.count_nonzero(voxels)) for voxels in regions_of(prediction, labels))
    return dict(zip(labels.structures.values(), sizes, strict=True)), unit
