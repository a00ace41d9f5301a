"""Score a model's predictions against labels on each image's own grid."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.grid import Scan, lps_affine, mismatch
from bundle_trainer.data.names import main_path, paths
from bundle_trainer.data.scans import read_image, read_mask
from bundle_trainer.data.segments import match_segments
from bundle_trainer.data.slices import slice_order
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.errors import InputError
from bundle_trainer.inference.predictor import Predictor, plain
from bundle_trainer.inference.validation import can_validate, label_converters, validate
from bundle_trainer.runs.events import emit
from bundle_trainer.runs.record import Best
from bundle_trainer.runtime import failures
from bundle_trainer.scores.patients import stacked
from bundle_trainer.scores.sheet import Sheet
from bundle_trainer.settings import Settings

# Scores that differ by less are the same but for rounding.
_AGREEMENT = 1e-3


class Scorer:
    """Adds a row to the sheet for each case or patient, and notes what sets its scores apart from the bundle's own."""

    def __init__(self, predictor: Predictor, sheet: Sheet, settings: Settings, tolerance: float) -> None:
        self.predictor, self.sheet, self.settings, self.tolerance = predictor, sheet, settings, tolerance
        self.resampled = self.other_pipeline = self.guessed_depth = False
        self.units: dict[str, str] = {}
        self._converters = label_converters(predictor) if predictor.model.task.label_is_mask else []
        self._segments: Mapping[str, int] = {}
        self._patients: Mapping[str, str] = {}
        self._due: Counter[str | None] = Counter()
        self._slices: list[tuple[torch.Tensor, ...]] = []

    def score(self, split: Split, total: int, patients: Mapping[str, str]) -> dict[str, Any]:
        """Score `split.val`, and return the bundle's own metrics and loss on it.

        `patients` names the row of each image that is a slice. They come one by one, so only one volume is held.
        """
        model, self._patients = self.predictor.model, patients
        if patients:
            ordered = sorted(split.val, key=lambda case: (self._patient(case), slice_order(case.name)))
            split, self._due = replace(split, val=tuple(ordered)), Counter(map(self._patient, split.val))
        self._segments = match_segments(split.segments, dict(zip(model.values, model.names, strict=True)))

        def watch(case: Case, known: tuple[torch.Tensor, torch.Tensor] | None) -> None:
            try:
                self._add(case, known)
            except Exception as error:
                raise InputError(f"Cannot score {case.name}: {failures.cause(error)}") from error
            if case.group and not patients:
                self.sheet.rows[-1]["group"] = case.group
            emit("progress", "Evaluating", done=len(self.sheet.rows), total=total)

        if can_validate(model.bundle):
            return validate(self.predictor, split, self.settings, watch)
        for case in split.val:
            watch(case, None)
        return {}

    def _patient(self, case: Case) -> str | None:
        return self._patients.get(main_path(case.fields) or case.name)

    def _add(self, case: Case, known: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        predictor = self.predictor
        prediction = predictor(case.fields, known)
        image = read_image(paths(case.fields[predictor.fields[0]])[0])
        voxels = torch.from_numpy(image.array[:1].astype(np.float32))
        if prediction.probabilities is not None:
            if (label := case.fields.get("label")) not in (values := predictor.model.values):
                raise InputError(f"its class is {label!r}, but the model knows {', '.join(predictor.model.names)}.")
            if self.sheet.overlap:
                raise InputError("`bt` scores only classifiers that choose one of several classes. Use `bt predict`.")
            self.sheet.add_class(case.name, voxels, prediction.probabilities, values.index(label))
            return
        truth = self._truth(case, image)
        self.other_pipeline |= known is None
        self.resampled |= known is not None and sorted(known[0].shape[1:]) != sorted(image.shape)
        predicted = torch.from_numpy(np.ascontiguousarray(prediction.outputs))
        listed = spacing_of(case.fields)
        affine = lps_affine(np.diag(listed), [0] * len(listed)) if listed else image.affine
        if not (patient := self._patient(case)):
            self._add_row(case.name, voxels, predicted, truth, affine)
            return
        if len(image.shape) != 2:
            raise InputError("it is a volume, which cannot be stacked with its patient's others. Pass --per-slice.")
        self._slices.append((voxels, predicted, truth))
        if len(self._slices) == self._due[patient]:
            self.guessed_depth |= image.affine is None and len(listed) < 3
            voxels, predicted, truth = map(stacked, zip(*self._slices, strict=True))
            self._add_row(patient, voxels, predicted, truth, affine)
            self.sheet.rows[-1]["slices"], self._slices = len(self._slices), []

    def _add_row(
        self, name: str, image: torch.Tensor, predicted: torch.Tensor, truth: torch.Tensor, affine: np.ndarray | None
    ) -> None:
        length, size = ("px", "px") if affine is None else ("mm", "ml" if truth.ndim == 4 else "mm²")
        self.units = {"hd95": length, "volume": size, "true_volume": size}
        self.sheet.add_mask(name, image, predicted, truth, affine, self.tolerance)

    def _truth(self, case: Case, image: Scan) -> torch.Tensor:
        if not (files := paths(case.fields.get("label"))):
            raise InputError("it has no mask to compare with. Give labelled cases, or use `bt predict`.")
        mask, _ = read_mask(files, image, segments=self._segments, align=self.settings.align_labels)
        if difference := mismatch(mask, image):
            raise InputError(f"{difference}. Export the label again, or pass --align-labels.")
        values = mask.array.astype(np.float32)
        for old, new in self.settings.label_map.items():
            values[mask.array == old] = new
        data = {"label": torch.from_numpy(values)}
        for convert in self._converters:
            data = convert(data)
        return plain(data["label"])

    def compare(self, best: Best, own: float | None, scores: Mapping[str, Any]) -> str:
        """Say whether these scores of a run's validation cases agree with its best value, and if not, why."""
        name = "dice" if "dice" in scores["mean"] else "accuracy"
        value, claim = scores["mean"][name], f"the run's best {best.metric}, {best.value:.4f}"
        if value is not None and abs(value - best.value) < _AGREEMENT:
            return f"The {name} agrees with {claim}."
        if own is None:
            return (
                f"The {name} is not comparable with {claim}, which comes from an evaluator of the bundle's own making."
            )
        if abs(own - best.value) >= _AGREEMENT:
            why = (
                "Training did not mirror."
                if self.predictor.mirror
                else "The weights, the files, the device or the precision have changed, or its validation is random."
            )
            return f"The bundle's own validation now gives {own:.4f}, not {claim}. {why}"
        if name[:3] not in best.metric.lower():
            return f"The bundle's own validation repeats {claim}. That is another measure than the {name}."
        rows, count = scores["cases"], len(scores["classes"])
        by_entry = name == "accuracy" and abs(own - (1 - 2 * (1 - value) / count)) < _AGREEMENT
        spurious = any(row["volume"][at] and not row["true_volume"][at] for row in rows for at in row.get("volume", ()))
        reasons = {
            "it is scored on each image's own grid, not on the one that the network sees": self.resampled,
            "a class that is predicted but absent scores 0 here, where MONAI leaves it out": spurious,
            "the inference config's inferer is not validation's": self.other_pipeline,
            "it counts cases, where the bundle counts each entry of their one-hot vectors": by_entry,
        }
        why = "; ".join(reason for reason, applies in reasons.items() if applies) or (
            "the inference config's transforms are not validation's, or the bundle averages other classes"
        )
        return f"The bundle's own validation repeats {claim}. The {name} here differs because {why}."
