"""Predict with a model or an ensemble that stays loaded: for an image of any kind, or for a series of cases."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from bundle_trainer import failures
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.checks.facts import ImageFacts, image_facts
from bundle_trainer.data.grid import InMemory, Scan
from bundle_trainer.data.modalities import read_modalities
from bundle_trainer.data.names import case_files, paths
from bundle_trainer.errors import InputError, TrainingError
from bundle_trainer.inference.backend import Backend
from bundle_trainer.inference.images import InputCase, as_case
from bundle_trainer.model import Model
from bundle_trainer.model.pipeline import Fields, Pipeline
from bundle_trainer.optimizations.windows import OtherShape
from bundle_trainer.settings import Speed
from bundle_trainer.tasks.values import (
    ConfidenceMeter,
    EnsembleDisagreement,
    Loaded,
    Maps,
    Prediction,
    Result,
    ResultContext,
)

# A larger case waits its turn. Reading it is the peak of the memory, to which the network would add.
_MOST_BYTES_AHEAD = 100e6
_UNLIKE = 0.7


def joint_model(models: Sequence[Model]) -> Model:
    """Return the first of an ensemble's models, with the task that decides on their mean."""
    return models[0].replace(task=models[0].task.in_ensemble([model.task for model in models]))


@dataclass(frozen=True)
class Extras:
    """The parts of a prediction that cost time, and that can be left out."""

    maps: Maps = None
    disagreement: bool = False
    confidence: bool = True
    chances: bool = False


@dataclass(frozen=True)
class Outcome:
    """A case has either a prediction, with what was `noticed` in its image, or the reason for its `failure`."""

    case: Case
    prediction: Prediction | None = None
    noticed: Sequence[Finding] = ()
    failure: str = ""


# A loaded case, with the facts of its image if they were seen on the way.
Read = tuple[Loaded, ImageFacts | None]
_PLAIN = Extras(confidence=False)


class Predictor:
    """A model that stays loaded, as `bundle_trainer.load` gives it. Several threads may call `predict` at once.

    Each of them reads and preprocesses its own image, and they take turns at the network.
    """

    def __init__(
        self, models: Sequence[Model], device: torch.device, mirror: bool = False, speed: Speed = "safe"
    ) -> None:
        self._know(models, device)
        self.pipeline = Pipeline(self.model, device, speed != "off")
        self.backend = Backend(models, device, mirror, speed)
        self._watch: Callable[[Any, torch.Tensor], None] | None = None

    def _know(self, models: Sequence[Model], device: torch.device) -> None:
        self.model, self.device, self._is_ensemble = joint_model(models), device, len(models) > 1
        self._distribution = self.model.distribution
        self._turns: dict[int, threading.Lock] = {}
        # What is doubtful about the model itself, and so about each of its results.
        self.doubts: list[str] = []
        # Whether to predict for an image even where the result would be wrong.
        self.force = False

    @property
    def _turn(self) -> threading.Lock:
        """A fork gets a lock of its own, since the thread that holds its parent's does not exist there."""
        return self._turns.setdefault(os.getpid(), threading.Lock())

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the network's outputs: its classes, findings or measurements."""
        return self.model.classes

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the network's inputs, in order, if they have any."""
        return self.model.channels

    def __repr__(self) -> str:
        return f"<Predictor of {self.model.run or self.model.root} on {self.device}: {self.model.task}>"

    def predict(self, image: Any, *, affine: Any = None, spacing: Any = None, probabilities: bool = False) -> Result:
        """Return what `bt predict` would write for one image, and write nothing.

        `image` is a path, a nibabel or SimpleITK image, an array or a tensor, or a mapping of channel names to those.
        An array takes an `affine` from its indices to RAS millimetres, or the `spacing` along each of its axes.
        A mask's `probabilities` are computed when they are first read, unless they are asked for here.
        """
        given = as_case(image, self.model, affine, spacing, self.force)
        outcome = self._outcome_of(given, Extras("exact" if probabilities else None, self._is_ensemble))
        assert outcome.prediction
        flags = [*self.doubts, *given.flags]

        def maps() -> Scan | None:
            given.require_unchanged()
            prediction = self._outcome_of(given, Extras(maps="exact", confidence=False)).prediction
            return prediction.maps if prediction and isinstance(prediction.maps, Scan) else None

        model = self.model
        context = ResultContext(model.labels, given.case.fields, flags, given.in_own_axes, maps, model.one_class_each)
        return model.task.result(outcome.prediction, context)

    def _outcome_of(self, given: InputCase, extras: Extras) -> Outcome:
        outcome = self.outcome(given.case, extras)
        if outcome.prediction is None:
            raise InputError(f"Cannot predict for {given.case.name}: {outcome.failure}")
        return outcome

    def outcome(self, case: Case, extras: Extras, read: Callable[[], Read] | None = None) -> Outcome:
        try:
            loaded, facts = read() if read else self._read(case)
            facts = facts or self._facts(case.fields)
            noticed = list(self._noticed(case, facts)) if facts else []
            self._refuse(noticed)
            prediction = self._predict(loaded, extras)
            prediction = self._judged(prediction, noticed, facts) if extras.confidence else prediction
            return Outcome(case, prediction, [replace(one, severity="warning") for one in noticed])
        except TrainingError:  # A callback failed, which is not this image's fault.
            raise
        except Exception as error:
            if (cause := failures.cause(error)) == failures.HOST_MEMORY:
                return Outcome(case, failure="The machine ran out of memory. Crop the image, or use a larger machine.")
            return Outcome(case, failure=self._misfit(case) or cause)

    def outcomes(self, cases: Sequence[Case], extras: Extras) -> Iterator[Outcome]:
        """Read the next case while the network works on this one."""
        reads_ahead = self.pipeline.quick and self.pipeline.loads_plainly and not self._watch and len(cases) > 1
        with ExitStack() as stack:
            if reads_ahead:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
            reader = stack.enter_context(ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)))
            ahead: dict[int, Future[Read]] = {}

            def take(number: int) -> Read:
                try:
                    return ahead.pop(number).result() if number in ahead else self._read(cases[number])
                finally:
                    if reads_ahead and number + 1 < len(cases) and _is_small(cases[number + 1]):
                        ahead[number + 1] = reader.submit(self._read, cases[number + 1])

            for number, case in enumerate(cases):
                yield self.outcome(case, extras, partial(take, number))

    def predict_fields(self, fields: Fields) -> Prediction:
        return self._predict(self.pipeline.load(fields), _PLAIN)

    def watch(self, listener: Callable[[Any, torch.Tensor], None]) -> None:
        """Tell `listener` of each case as the network got it, and of its logits as a batch of one.

        It may change the networks between cases, so they are no longer folded.
        """
        self._watch, self.backend.quick = listener, False

    def decode(self, logits: torch.Tensor, loaded: Loaded, extras: Extras = _PLAIN) -> Prediction:
        logits = logits.cpu()
        if self._watch:
            self._watch(loaded.data, logits[None])
        prediction = self.pipeline.decode(logits, loaded, extras.maps)
        return replace(prediction, chances=self.model.task.chances(logits, loaded)) if extras.chances else prediction

    def flagged(self, case: Case, prediction: Prediction, logits: torch.Tensor) -> Prediction:
        """Return what `decode` has made of these logits, with the flags that `bt predict` would give it."""
        if meter := self.model.task.meter():
            meter.add(logits)
            prediction = replace(prediction, confidence=meter.confidence)
        facts = self._facts(case.fields)
        return self._judged(prediction, list(self._noticed(case, facts)) if facts else [], facts)

    def _predict(self, loaded: Loaded, extras: Extras) -> Prediction:
        with self._turn:
            prediction = None
            if not (extras.chances or self._watch) and self.backend.can_stream(loaded.image):
                tally, meter = self._gauges(extras)
                with suppress(OtherShape, torch.OutOfMemoryError):  # The plain way explains both, or copes.
                    slabs = partial(self._slabs, loaded, tally, meter)
                    prediction = self.pipeline.decode_slabs(slabs, loaded, extras.maps)
            if prediction is None:
                tally, meter = self._gauges(extras)
                logits = self.backend.logits(loaded.image[None], tally=tally)[0]
                if meter:
                    meter.add(logits)
                prediction = self.decode(logits, loaded, extras)
        prediction = replace(prediction, confidence=meter.confidence) if meter else prediction
        return replace(prediction, disagreement=tally.disagreement) if tally else prediction

    def _judged(self, prediction: Prediction, noticed: Sequence[Finding], facts: ImageFacts | None) -> Prediction:
        """A network's own opinion is worth less on an image that is unlike all that it knows."""
        judged = self.model.task.judged(prediction, self.model.labels, self._distribution, facts)
        confidence = judged.confidence and judged.confidence * (_UNLIKE if noticed else 1)
        return replace(judged, confidence=confidence, flags=(*(one.message for one in noticed), *judged.flags))

    def _gauges(self, extras: Extras) -> tuple[EnsembleDisagreement | None, ConfidenceMeter | None]:
        task, count = self.model.task, len(self.model.classes)
        return task.tally(count) if extras.disagreement else None, task.meter() if extras.confidence else None

    def _slabs(
        self, loaded: Loaded, tally: EnsembleDisagreement | None, meter: ConfidenceMeter | None
    ) -> Iterator[torch.Tensor]:
        for slab in self.backend.slabs(loaded.image, tally):
            if meter:
                meter.add(slab)
            yield slab

    def _read(self, case: Case) -> Read:
        """Look at the image as the pipeline reads it, so that it is read again only if the bundle has its own way."""
        image, seen = case.fields.get("image"), list[ImageFacts]()
        files = [image.name] if isinstance(image, InMemory) else paths(image)

        def look(scan: Scan) -> None:
            seen.append(image_facts(scan, files, order="K"))
            self._refuse(self._noticed(case, seen[0]))  # Resampling a scan in other units may take all the memory.

        if isinstance(image, InMemory):
            look(image.scan)
        return self.pipeline.load(case.fields, None if seen else look), next(iter(seen), None)

    def _refuse(self, noticed: Iterable[Finding]) -> None:
        if not self.force and (wrong := next((one for one in noticed if one.severity == "error"), None)):
            raise InputError(f"{wrong.message} To predict regardless, pass --force.")

    def _facts(self, fields: Fields) -> ImageFacts | None:
        if isinstance(image := fields.get("image"), InMemory):
            return image_facts(image.scan, [image.name], order="K")
        files = paths(image)
        try:
            return image_facts(read_modalities(files, self.model.align_images), files) if files else None
        except InputError:
            return None  # A format that only the bundle reads, or a fault that prediction names.

    def _noticed(self, case: Case, facts: ImageFacts) -> Iterator[Finding]:
        yield from self._distribution.compare(case, facts)
        if self.model.image_format == ".npy" and facts.spacing:
            message = "The model was trained on arrays, whose axes may lie otherwise than those of this image."
            yield Finding("warning", case.name, f"{message} Give it as they were saved.", "unlike axes")

    def _misfit(self, case: Case) -> str | None:
        """Explain a failed case by its channels or dimensions, unless the transforms make those fit the network."""
        if (facts := self._facts(case.fields)) is None:
            return None
        if wrong := self._distribution.wrong_dimensions(facts):
            return wrong
        if wrong := self._distribution.wrong_channels(facts):
            with suppress(Exception):
                if len(self.pipeline.load(case.fields).image) == self.model.network_channels:
                    return None
        if facts.not_finite:
            return wrong or "the image has NaN or infinite voxels. Replace them."
        is_blank = facts.low == facts.high
        if facts.high <= 0 and not (wrong or is_blank) and self.pipeline.crops_to_positive:
            return "it has no value above 0, and the model crops an image to those. Check its modality and scale."
        return wrong or (f"every voxel is {facts.low:g}, so it shows nothing. Export it again." if is_blank else None)


def _is_small(case: Case) -> bool:
    return sum(file.stat().st_size for file in case_files(case.fields) if file.is_file()) <= _MOST_BYTES_AHEAD
