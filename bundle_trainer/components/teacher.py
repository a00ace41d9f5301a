"""Let an average of the network fill in what the masks leave open, in a planned bundle.

This is a mean teacher (Tarvainen and Valpola, 2017) with confident pseudo-labels, whose patches exchange boxes as in
Bai et al., "Bidirectional copy-paste for semi-supervised medical image segmentation", 2023.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import RandomSampler, Sampler

from bundle_trainer.components.edges import edge_loss
from bundle_trainer.components.ignoring import ignored_in
from bundle_trainer.components.parts import place
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.data.undrawn import SEEN_EMPTY, UNDRAWN
from bundle_trainer.tensors import bare

_PLACES, _SHOWN = "label_cls_indices", "bt_shown"
# A box's sides, as shares of the patch.
_BOX = (0.3, 0.75)
_RISING_STEPS, _ALONE_WITH_SCRIBBLES = 300, 0.6


class HalfLabelled(Sampler[int]):
    """Draws labelled cases and, once it `mixes`, unlabelled scans: by their share, but at most every other time."""

    def __init__(self, data_source: Any, num_samples: int) -> None:
        is_labelled = ["label" in case for case in data_source.data]
        self._kinds = [[at for at, own in enumerate(is_labelled) if own == kind] for kind in (True, False)]
        self.num_samples, self.mixes, self.has_unlabelled = num_samples, False, not all(is_labelled)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        labelled, others = self._kinds
        share = self.mixes * min(0.5, len(others) / (len(labelled) + len(others)))
        draws = [iter(RandomSampler(own, num_samples=self.num_samples) if own else ()) for own in self._kinds]
        kinds = (int((turn + 1) * share) - int(turn * share) for turn in range(self.num_samples))
        return (self._kinds[kind][next(draws[kind])] for kind in kinds)


class PartialCrops:
    """Wraps a planned bundle's `collate_fn`, and keeps each crop's undrawn classes.

    A scan with nothing drawn is cut where a labelled case of the batch has its classes, from the middle of each.
    Slices that were seen to be empty are few, and so are cut as often as a class.
    """

    def __init__(self, crops: Callable[[Sequence[Mapping[str, Any]]], dict[str, torch.Tensor]]) -> None:
        self.crops = crops

    def __call__(self, cases: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        guides = [case for case in cases if any(map(len, case[_PLACES][1:]))]
        guided = list(cases)
        for at, case in enumerate(cases if guides else ()):
            if not any(map(len, case[_PLACES][1:])) and bare(case[IGNORED]).flatten()[0]:
                guided[at] = {**case, _PLACES: _moved(guides[at // 2 % len(guides)], case["image"].shape[1:])}
        for at, case in enumerate(guided):
            marks = bare(case[IGNORED]).flatten()
            places = torch.randint(len(marks), (64,))
            guided[at] = {**case, _PLACES: [*case[_PLACES], places[marks[places].cpu() == SEEN_EMPTY]]}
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

    Among scribbles or skipped slices, it would mostly confirm what the network wrongly guesses at first, so it teaches
    only if there are scans without a mask. For scribbles, an `edge_weight` adds the edge loss, and it joins late.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        augmentation: Any,
        sampler: HalfLabelled,
        overlap: bool = False,
        edge_weight: float = 0.0,
        alone: float = 0.15,
        decay: float = 0.98,
        sure: float = 0.8,
    ) -> None:
        self._network, self._augmentation, self._sampler, self._overlap = network, augmentation, sampler, overlap
        self.edge_weight, self.decay, self.sure = edge_weight, decay, sure
        self.alone = 1 if not sampler.has_unlabelled else _ALONE_WITH_SCRIBBLES if edge_weight else alone
        self._unvaried = torch.zeros(())
        # The planned network computes in bfloat16 and takes single slices only while it counts as training.
        self.average = copy.deepcopy(network).requires_grad_(False).eval()
        self.average.training = True

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.EPOCH_STARTED, self._begin_epoch)
        trainer.add_event_handler(Events.ITERATION_STARTED, self)
        if self.edge_weight:
            trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._add_edge_loss)

    def _add_edge_loss(self, trainer: Any) -> None:
        output, weight = trainer.state.output, self.edge_weight * min(1, trainer.state.iteration / _RISING_STEPS)
        logits = bare(output["pred"])
        output["loss"] = output["loss"] + weight * edge_loss(logits, self._unvaried.to(logits.device), self._overlap)

    def _begin_epoch(self, trainer: Engine) -> None:
        self._sampler.mixes = trainer.state.epoch > round(self.alone * (trainer.state.max_epochs or 0))

    @torch.no_grad()
    def __call__(self, trainer: Any) -> None:
        if self.alone < 1:
            self._follow(min(self.decay, 1 - 1 / trainer.state.iteration))
        batch = self._augmentation.cut(trainer.state.batch, trainer.state.device)
        batch[IGNORED] *= batch[IGNORED] < (1 + SEEN_EMPTY) / 2
        # Another brightness for each class would paint a scribble, or a wrong guess, into its image.
        batch[_SHOWN] = batch["label"] * ~_spread(batch[IGNORED].flatten(1).any(1), batch["label"])
        if self._sampler.mixes:
            with torch.autocast(trainer.state.device.type, enabled=bool(trainer.amp)):
                if self._fill_in(batch):
                    _exchange_boxes(batch)
        self._unvaried = batch["image"].clone() if self.edge_weight else self._unvaried
        batch["image"] = self._augmentation.vary(batch["image"], batch.pop(_SHOWN))
        trainer.state.batch = batch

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

    def _fill_in(self, batch: dict[str, torch.Tensor]) -> bool:
        """Tell whether there was anything to fill in."""
        label, ignored = batch["label"], ignored_in(batch)
        assert ignored is not None
        ignored, undrawn = ignored[:, None], batch.get(UNDRAWN)
        unknown = ignored
        if undrawn is not None:
            undrawn = _spread(undrawn.to(label.device) > 0, label)
            unknown = ignored | (undrawn.any(1, keepdim=True) & (label == 0))
        is_open = unknown.flatten(1).any(1)
        if self.edge_weight and undrawn is None:
            is_open &= ~label.flatten(1).any(1).bool()
        if not len(rows := is_open.nonzero()[:, 0]):
            return False
        logits = self.average(batch["image"][rows].to(next(self.average.parameters()).device)).to(label.device)
        if self._overlap:
            guess, certainty = logits > 0, logits.abs().amin(1, keepdim=True).sigmoid()
        else:
            if undrawn is not None:  # Beside the drawn classes, there is only the background or an undrawn one.
                logits[:, 1:].masked_fill_(~(ignored | undrawn)[rows, 1:], -torch.inf)
            certainty, guess = logits.softmax(1).max(1, keepdim=True)
        label[rows] = torch.where(unknown[rows], guess, label[rows])
        batch[IGNORED][rows] = (unknown[rows] & (certainty < self.sure)).float()
        batch.pop(UNDRAWN, None)
        return True


def _spread(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def _exchange_boxes(batch: dict[str, torch.Tensor]) -> None:
    """Give each patch a box of the one before it, so that known and guessed voxels share one context."""
    sides = torch.tensor(batch["label"].shape[2:])
    sizes = (sides * torch.empty(len(batch["label"]), len(sides)).uniform_(*_BOX)).long()
    starts = (torch.rand(sizes.shape) * (sides - sizes + 1)).long()
    for key in ("image", "label", IGNORED, _SHOWN):
        before = batch[key].roll(1, 0)
        for patch, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
            along = zip(start, size, sides.tolist(), strict=True)
            box: Any = (patch, slice(None), *(slice(at, at + n) if side > 8 else slice(None) for at, n, side in along))
            batch[key][box] = before[box]
