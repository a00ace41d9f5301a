"""Predict for one case at a time, with one model or an ensemble."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from monai.inferers import SimpleInferer, SlidingWindowInferer

from bundle_trainer.bundle.config import Config
from bundle_trainer.components.steps import RouteOutputs
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_network
from bundle_trainer.model.pipeline import Pipeline
from bundle_trainer.optimizations.folding import for_inference
from bundle_trainer.optimizations.windows import OtherShape, can_stream, slabs
from bundle_trainer.tasks.values import EnsembleDisagreement, Loaded, Prediction
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times


def joint_model(models: Sequence[Model]) -> Model:
    """Return the first of an ensemble's models, with the task that decides on their mean."""
    return models[0].replace(task=models[0].task.in_ensemble([model.task for model in models]))


def _mean_of(outputs: Iterator[torch.Tensor]) -> torch.Tensor:
    """Add them up as they come, since each may be as large as the memory allows."""
    total, count = next(outputs), 1
    for output in outputs:
        total, count = total + output, count + 1
    return total if count == 1 else total / count


class Predictor:
    """Averages the logits of several models that share a pipeline, and with `mirror` those of every flip.

    A `quick` one gives the same masks up to ties, by `bt`'s own ways where it knows the bundle's.
    """

    def __init__(self, models: Sequence[Model], device: torch.device, mirror: bool, quick: bool = False) -> None:
        self.model, self.device, self.mirror = joint_model(models), device, mirror
        self.pipeline = Pipeline(self.model, device, quick)
        self.networks = [build_network(model, device) for model in models]
        inference = self.model.inference
        self._amp = device.type == "cuda" and Config(inference.config).value(f"{inference.parts.evaluator}#amp") is True
        self.stitches_on_cpu = False
        self.gives_maps = self.gives_disagreement = False
        # Hears each case as the network got it, and its logits as a batch of one.
        self.watch: Callable[[Any, torch.Tensor], None] | None = None

    @cached_property
    def _callable(self) -> Sequence[Callable[..., Any]]:
        """The networks as they are called. They are folded on first use, when a callback has had its turn with them."""
        folds = self.pipeline.quick and self.device.type == "cpu" and torch.backends.mkldnn.is_available()
        # Another inferer may want the module itself, and a callback may change it between cases.
        folds = folds and type(self.pipeline.inferer) in (SimpleInferer, SlidingWindowInferer) and not self.watch
        return [for_inference(each) if folds else each for each in self.networks]

    def __call__(self, fields: Mapping[str, Any]) -> Prediction:
        return self.predict(self.pipeline.load(fields), self.pipeline)

    def predict(self, loaded: Loaded, pipeline: Pipeline) -> Prediction:
        """`pipeline` is the one that has loaded the case."""
        tally = self._tally()
        if (prediction := self._streamed(loaded, pipeline, tally)) is None:
            tally = self._tally()  # The streaming may have been given up halfway.
            prediction = self.decode(self.logits(loaded.image[None], tally=tally)[0], loaded, pipeline)
        return replace(prediction, disagreement=tally.disagreement) if tally else prediction

    def _tally(self) -> EnsembleDisagreement | None:
        return self.model.task.tally(len(self.model.classes)) if self.gives_disagreement else None

    def _streamed(self, loaded: Loaded, pipeline: Pipeline, tally: EnsembleDisagreement | None) -> Prediction | None:
        """Decide each slab as soon as the windows have passed it."""
        inferer, image = self.pipeline.inferer, bare(loaded.image)
        needs_whole = self.watch or self.mirror or self.stitches_on_cpu or self.gives_maps
        if needs_whole or self.model.routes.outputs or not can_stream(inferer, image):
            return None
        count, outputs = len(self.networks), max(1, len(self.model.classes))

        def mean_slabs() -> Iterator[torch.Tensor]:
            if not tally:
                yield from slabs(inferer, image, self._mean, self.device, outputs)
                return
            for slab in slabs(
                inferer, image, lambda part: torch.cat(self._each(part), 1), self.device, count * outputs
            ):
                members = slab.unflatten(0, (count, -1))
                tally.add(list(map(tally.vote, members)), tally.vote(mean := members.mean(0)))
                yield mean

        with suppress(OtherShape, torch.OutOfMemoryError):  # The plain way explains both, or copes.
            return pipeline.decode_slabs(mean_slabs, loaded)
        return None

    def _each(self, windows: torch.Tensor) -> list[torch.Tensor]:
        outputs = [self._computed(partial(network, windows)) for network in self._callable]
        if not all(isinstance(output, torch.Tensor) for output in outputs):
            raise OtherShape
        return list(map(bare, outputs))

    @torch.no_grad()
    def _computed(self, call: Callable[[], Any]) -> Any:
        """float16 ends at 65,504. Where the network goes beyond that, it computes again in float32."""
        if self._amp:
            with torch.autocast("cuda"):
                output = call()
            if not isinstance(output, torch.Tensor) or bare(output).sum(dtype=torch.float32).isfinite():
                return output
        with torch.autocast("cuda", enabled=False):
            return call()

    def _mean(self, windows: torch.Tensor) -> torch.Tensor:
        outputs = self._each(windows)
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs).float().mean(0)

    def logits(
        self, inputs: Any, inferer: Callable[..., Any] | None = None, tally: EnsembleDisagreement | None = None
    ) -> torch.Tensor:
        """Return the outputs for a batch, by the model's own inferer by default. `tally` hears of its first case."""
        inferer = inferer or self.pipeline.inferer
        try:
            return self._logits(inputs, inferer, tally)
        except torch.OutOfMemoryError:
            if self.stitches_on_cpu or not isinstance(inferer, SlidingWindowInferer):
                raise InputError("The GPU ran out of memory. Pass --device cpu, or use a larger GPU.") from None
        emit("warning", "The GPU ran out of memory, so the windows are now stitched on the CPU, which is slower.")
        self.stitches_on_cpu = True
        return self.logits(inputs, inferer, tally)

    def _logits(self, inputs: Any, inferer: Callable[..., Any], tally: EnsembleDisagreement | None) -> torch.Tensor:
        device = self.device
        if self.stitches_on_cpu and isinstance(inferer, SlidingWindowInferer):
            device, inferer.device, inferer.sw_device = torch.device("cpu"), "cpu", self.device
        inputs, votes = bare(inputs).to(device), list[torch.Tensor]()
        # Inside the inferer, as in training: a sliding window would put named outputs into another order.
        infer = RouteOutputs(self.model.routes.outputs[:1] or None, inferer)

        def members() -> Iterator[torch.Tensor]:
            for network in self._callable:
                output = _mean_of(self._over_flips(inputs, infer, network))
                votes.extend([tally.vote(bare(output)[0])] if tally else [])
                yield output

        mean = _mean_of(members())
        if tally:
            tally.add(votes, tally.vote(bare(mean)[0]))
        return mean

    def _over_flips(self, inputs: torch.Tensor, infer: Callable[..., Any], network: Any) -> Iterator[torch.Tensor]:
        task, axes = self.model.task, range(2, inputs.ndim if self.mirror else 2)
        for flip in (flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)):
            output = self._computed(partial(infer, inputs.flip(flip) if flip else inputs, network))
            if not isinstance(output, torch.Tensor) or not task.fits(output, inputs):
                given = times(output.shape) if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
                raise InputError(f"The network gives {given} for {times(inputs.shape)}, which is no {task.name}.")
            yield (task.unflip(output, flip) if flip else output).float()

    def decode(self, logits: torch.Tensor, loaded: Loaded, pipeline: Pipeline | None = None) -> Prediction:
        logits = logits.cpu()
        if self.watch:
            self.watch(loaded.data, logits[None])
        pipeline = pipeline or self.pipeline
        maps = pipeline.probability_maps(logits, loaded) if self.gives_maps else None
        return replace(pipeline.decode(logits, loaded), maps=maps)
