"""Compute the outputs of a model's network, or of an ensemble's, from preprocessed images."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from monai.inferers import SimpleInferer, SlidingWindowInferer
from monai.utils import fall_back_tuple

from bundle_trainer.bundle.config import Config
from bundle_trainer.compat.torch import cpu_has_bfloat16
from bundle_trainer.components.steps import RouteOutputs
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit, without_repeats
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_inferer, build_network
from bundle_trainer.optimizations.proved_network import proved
from bundle_trainer.optimizations.windows import OtherShape, can_stream, slabs
from bundle_trainer.settings import Speed
from bundle_trainer.tasks.values import EnsembleDisagreement
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times

_PLAIN_INFERERS = (SimpleInferer, SlidingWindowInferer)


def _mean_of(outputs: Iterator[torch.Tensor]) -> torch.Tensor:
    """Add them up as they come, since each may be as large as the memory allows."""
    total, count = next(outputs), 1
    for output in outputs:
        total, count = total + output, count + 1
    return total if count == 1 else total / count


class Backend:
    """Averages the logits of models that differ only in their weights, and with `mirror` those of training's flips.

    Unless `speed` is off, the CPU takes `bt`'s own ways to them, which are proved on the first case.
    """

    def __init__(self, models: Sequence[Model], device: torch.device, mirror: bool, speed: Speed) -> None:
        self.model, self.device, self.quick = models[0], device, speed != "off"
        self.in_bfloat16 = (
            speed == "max" and device.type == "cpu" and self.model.labels.are_masks and cpu_has_bfloat16()
        )
        self._folded: Sequence[Callable[..., Any]] = ()
        self._mirror_axes = self.model.mirror_axes if mirror else ()
        self.mirror = bool(self._mirror_axes)
        if mirror and not self.mirror:
            emit(
                "warning",
                "--mirror has no effect: no flip is known from training, and any other may swap left and right.",
            )
        self.networks = [build_network(model, device) for model in models]
        self.inferer = build_inferer(self.model, device)
        inference = self.model.inference
        self._amp = device.type == "cuda" and Config(inference.config).value(f"{inference.parts.evaluator}#amp") is True
        self.stitches_on_cpu = False

    def _callable(self, inputs: torch.Tensor) -> Sequence[Callable[..., Any]]:
        """Return the networks as they are called. They are folded on first use, after a callback's turn with them."""
        # Another inferer may want the module itself.
        if not self.quick or self.device.type != "cpu" or type(self.inferer) not in _PLAIN_INFERERS:
            return self.networks
        if not self._folded:
            sides = inputs.shape[2:]
            window = fall_back_tuple(self.inferer.roi_size, sides) if can_stream(self.inferer, inputs[0]) else sides
            with without_repeats():
                found = [proved(each, inputs, window, self.in_bfloat16) for each in self.networks]
            self._folded = () if None in found else [each for each in found if each is not None]
        return self._folded or self.networks

    def can_stream(self, image: torch.Tensor) -> bool:
        needs_whole = self.mirror or self.stitches_on_cpu or self.model.routes.outputs
        return not needs_whole and can_stream(self.inferer, bare(image))

    def slabs(self, image: torch.Tensor, tally: EnsembleDisagreement | None) -> Iterator[torch.Tensor]:
        """Yield the outputs for one image, each slab as soon as the windows have passed it."""
        count, outputs = len(self.networks), max(1, len(self.model.classes))
        networks = self._callable(bare(image)[None])
        if not tally:
            yield from slabs(self.inferer, bare(image), partial(self._mean, networks), self.device, outputs)
            return
        side_by_side = partial(self._side_by_side, networks)
        for slab in slabs(self.inferer, bare(image), side_by_side, self.device, count * outputs):
            members = slab.unflatten(0, (count, -1))
            tally.add(list(map(tally.vote, members)), tally.vote(mean := members.mean(0)))
            yield mean

    def _side_by_side(self, networks: Sequence[Any], windows: torch.Tensor) -> torch.Tensor:
        return torch.cat(self._each(networks, windows), 1)

    def _each(self, networks: Sequence[Any], windows: torch.Tensor) -> list[torch.Tensor]:
        outputs = [self._computed(partial(network, windows)) for network in networks]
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

    def _mean(self, networks: Sequence[Any], windows: torch.Tensor) -> torch.Tensor:
        outputs = self._each(networks, windows)
        return outputs[0] if len(outputs) == 1 else torch.stack(outputs).float().mean(0)

    def logits(
        self, inputs: Any, inferer: Callable[..., Any] | None = None, tally: EnsembleDisagreement | None = None
    ) -> torch.Tensor:
        """Return the outputs for a batch, by the model's own inferer by default. `tally` hears of its first case."""
        inferer = inferer or self.inferer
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
            for network in self._callable(inputs):
                output = _mean_of(self._over_flips(inputs, infer, network))
                votes.extend([tally.vote(bare(output)[0])] if tally else [])
                yield output

        mean = _mean_of(members())
        if tally:
            tally.add(votes, tally.vote(bare(mean)[0]))
        return mean

    def _over_flips(self, inputs: torch.Tensor, infer: Callable[..., Any], network: Any) -> Iterator[torch.Tensor]:
        task, rank = self.model.task, inputs.ndim - 2
        axes = sorted({2 + axis % rank for axis in self._mirror_axes if axis < rank})
        for flip in (flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)):
            output = self._computed(partial(infer, inputs.flip(flip) if flip else inputs, network))
            if not isinstance(output, torch.Tensor) or not task.fits(output, inputs):
                given = times(output.shape) if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
                raise InputError(f"The network gives {given} for {times(inputs.shape)}, which is no {task.name}.")
            yield (task.unflip(output, flip) if flip else output).float()
