"""Let an average of the network fill in what the masks leave open, in a planned bundle.

This is a mean teacher (Tarvainen and Valpola, 2017) with confident pseudo-labels, whose patches exchange boxes as in
Bai et al., "Bidirectional copy-paste for semi-supervised medical image segmentation", 2023.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import RandomSampler, Sampler

from bundle_trainer.components.ignoring import ignored_in
from bundle_trainer.components.parts import place
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.data.undrawn import UNDRAWN
from bundle_trainer.tensors import bare

_PLACES = "label_cls_indices"
# A box's sides, as shares of the patch.
_BOX = (0.3, 0.75)


class HalfLabelled(Sampler[int]):
    """Draws labelled cases and, once it `mixes`, an unlabelled scan after each."""

    def __init__(self, data_source: Any, num_samples: int) -> None:
        is_labelled = ["label" in case for case in data_source.data]
        self._kinds = [[at for at, own in enumerate(is_labelled) if own == kind] for kind in (True, False)]
        self.num_samples, self.mixes = num_samples, False

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        kinds = list(filter(None, self._kinds[: 1 + self.mixes]))
        draws = [[own[at] for at in RandomSampler(own, num_samples=self.num_samples)] for own in kinds]
        return (draws[turn % len(kinds)][turn // len(kinds)] for turn in range(self.num_samples))


class PartialCrops:
    """Wraps a planned bundle's `collate_fn`, and keeps each crop's undrawn classes.

    A scan with nothing drawn is cut where a labelled case of the batch has its classes, from the middle of each.
    """

    def __init__(self, crops: Callable[[Sequence[Mapping[str, Any]]], dict[str, torch.Tensor]]) -> None:
        self.crops = crops

    def __call__(self, cases: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        guides = [case for case in cases if any(map(len, case[_PLACES][1:]))]
        guided = list(cases)
        for at, case in enumerate(cases if guides else ()):
            if not any(map(len, case[_PLACES][1:])) and bare(case[IGNORED]).flatten()[0]:
                guided[at] = {**case, _PLACES: _moved(guides[at // 2 % len(guides)], case["image"].shape[1:])}
        undrawn = [bare(case[UNDRAWN]) for case in cases if UNDRAWN in case]
        return self.crops(guided) | ({UNDRAWN: torch.stack(undrawn)} if undrawn else {})


def _moved(guide: Mapping[str, Any], shape: torch.Size) -> list[torch.Tensor]:
    own, sides = guide["image"].shape[1:], torch.tensor(shape)[:, None]
    strides = torch.tensor(torch.empty(shape, device="meta").stride())[:, None]
    moved = []
    for places in guide[_PLACES]:
        voxels = torch.stack(torch.unravel_index(bare(places)[:: 1 + len(places) // 64].long().cpu(), own))
        moved.append(((voxels + (sides - torch.tensor(own)[:, None]) // 2) % sides * strides).sum(0))
    return moved


class Teacher:
    """A trainer's handler, in the place of the bundle's `augmentation`.

    For the first share `alone` of the epochs, training has only the masks. From then on the teacher labels the unknown
    voxels of each patch, where it is `sure`, before their intensities vary. With `overlap`, each output has a sigmoid.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        augmentation: Any,
        sampler: HalfLabelled,
        overlap: bool = False,
        alone: float = 0.15,
        decay: float = 0.98,
        sure: float = 0.8,
    ) -> None:
        self._network, self._augmentation, self._sampler, self._overlap = network, augmentation, sampler, overlap
        self.alone, self.decay, self.sure = alone, decay, sure
        # The planned network computes in bfloat16 and takes single slices only while it counts as training.
        self.average = copy.deepcopy(network).requires_grad_(False).eval()
        self.average.training = True

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.EPOCH_STARTED, self._begin_epoch)
        trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def _begin_epoch(self, trainer: Engine) -> None:
        self._sampler.mixes = trainer.state.epoch > round(self.alone * (trainer.state.max_epochs or 0))

    @torch.no_grad()
    def __call__(self, trainer: Any) -> None:
        self._follow(min(self.decay, 1 - 1 / trainer.state.iteration))
        batch = self._augmentation.cut(trainer.state.batch, trainer.state.device)
        if self._sampler.mixes:
            with torch.autocast(trainer.state.device.type, enabled=bool(trainer.amp)):
                self._fill_in(batch)
            _exchange_boxes(batch)
            shown = batch["label"]
        else:  # Another brightness for each class would paint a scribble into its image.
            shown = batch["label"] * ~_spread(batch[IGNORED].flatten(1).any(1), batch["label"])
        trainer.state.batch = batch | {"image": self._augmentation.vary(batch["image"], shown)}

    def _follow(self, decay: float) -> None:
        """Every rank takes the statistics of the first, which are those that a checkpoint holds."""
        own, trained = (
            [each for each in (*network.parameters(), *network.buffers()) if each.is_floating_point()]
            for network in (self.average, self._network)
        )
        get_ema_multi_avg_fn(decay)(own, trained, None)
        statistics = [each for each in self.average.buffers() if each.is_floating_point()]
        if place()[1] > 1 and statistics:
            torch.distributed.broadcast(shared := torch.cat(statistics), 0)
            for each, values in zip(statistics, shared.split(list(map(len, statistics))), strict=True):
                each.copy_(values)

    def _fill_in(self, batch: dict[str, torch.Tensor]) -> None:
        label, ignored = batch["label"], ignored_in(batch)
        assert ignored is not None
        ignored, undrawn = ignored[:, None], batch.pop(UNDRAWN, None)
        unknown = ignored
        if undrawn is not None:
            undrawn = _spread(undrawn.to(label.device) > 0, label)
            unknown = ignored | (undrawn.any(1, keepdim=True) & (label == 0))
        if not len(rows := unknown.flatten(1).any(1).nonzero()[:, 0]):
            return
        logits = self.average(batch["image"][rows].to(next(self.average.parameters()).device)).to(label.device)
        if self._overlap:
            guess, certainty = logits > 0, logits.abs().amin(1, keepdim=True).sigmoid()
        else:
            if undrawn is not None:  # Beside the drawn classes, there is only the background or an undrawn one.
                logits[:, 1:].masked_fill_(~(ignored | undrawn)[rows, 1:], -torch.inf)
            certainty, guess = logits.softmax(1).max(1, keepdim=True)
        label[rows] = torch.where(unknown[rows], guess, label[rows])
        batch[IGNORED][rows] = (unknown[rows] & (certainty < self.sure)).float()


def _spread(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def _exchange_boxes(batch: dict[str, torch.Tensor]) -> None:
    """Give each patch a box of the one before it, so that known and guessed voxels share one context."""
    sides = torch.tensor(batch["label"].shape[2:])
    sizes = (sides * torch.empty(len(batch["label"]), len(sides)).uniform_(*_BOX)).long()
    starts = (torch.rand(sizes.shape) * (sides - sizes + 1)).long()
    for key in ("image", "label", IGNORED):
        before = batch[key].roll(1, 0)
        for patch, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
            along = zip(start, size, sides.tolist(), strict=True)
            box: Any = (patch, slice(None), *(slice(at, at + n) if side > 8 else slice(None) for at, n, side in along))
            batch[key][box] = before[box]
