"""Let an average of the network fill in what the masks leave open, in a planned bundle.

This is a mean teacher (Tarvainen and Valpola, 2017) with confident pseudo-labels, whose patches exchange boxes as in
Bai et al., "Bidirectional copy-paste for semi-supervised medical image segmentation", 2023.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from scipy import ndimage
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import RandomSampler, Sampler

from bundle_trainer.components.averaging import floating_weights
from bundle_trainer.components.ignoring import ignored_in
from bundle_trainer.components.parts import place
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.data.undrawn import UNDRAWN, exchanges_boxes

# The field of a batch with the labels by which its intensities may vary.
SHOWN = "bt_shown"
# A box's sides, as shares of the patch.
_BOX = (0.3, 0.75)
# Boxes rob a structure of its surroundings, so the later epochs have none, and nor has a teacher that joins late.
_BOXES_UNTIL = 0.55


class HalfLabelled(Sampler[int]):
    """Draws labelled cases and, once it `mixes`, unlabelled scans: by their share, but at most every other time."""

    def __init__(self, data_source: Any, num_samples: int) -> None:
        is_labelled = ["label" in case for case in data_source.data]
        self._kinds = [[at for at, own in enumerate(is_labelled) if own == kind] for kind in (True, False)]
        self.num_samples, self.mixes = num_samples, False

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        labelled, others = self._kinds
        share = self.mixes * min(0.5, len(others) / (len(labelled) + len(others)))
        draws = [iter(RandomSampler(own, num_samples=self.num_samples) if own else ()) for own in self._kinds]
        kinds = (int((turn + 1) * share) - int(turn * share) for turn in range(self.num_samples))
        return (self._kinds[kind][next(draws[kind])] for kind in kinds)


class Teacher:
    """Between the two shares of the epochs that it `teaches` in, the `sampler` mixes in scans without a mask.

    The teacher then labels the unknown voxels where it is `sure`, and keeps each of the `organs` in one place.
    With `overlap`, each output has a sigmoid. It leaves patches with `scribbles` to the edge loss.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        sampler: HalfLabelled,
        teaches: Sequence[float],
        organs: Sequence[int] = (),
        overlap: bool = False,
        scribbles: bool = False,
        decay: float = 0.98,
        sure: float = 0.8,
    ) -> None:
        self._network, self._sampler, self._overlap, self._scribbles = network, sampler, overlap, scribbles
        self.teaches, self.organs, self.decay, self.sure = teaches, organs, decay, sure
        # The planned network computes in bfloat16 and takes single slices only while it counts as training.
        self.average = copy.deepcopy(network).requires_grad_(False).eval()
        self.average.training = True

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.EPOCH_STARTED, self._begin_epoch)

    def _begin_epoch(self, trainer: Engine) -> None:
        first, last = (round(share * (trainer.state.max_epochs or 0)) for share in self.teaches)
        self._sampler.mixes = first < trainer.state.epoch <= last

    def teach(self, batch: dict[str, torch.Tensor], trainer: Any) -> None:
        self._follow(min(self.decay, 1 - 1 / trainer.state.iteration))
        if self._sampler.mixes:
            is_early = exchanges_boxes(self.teaches) and trainer.state.epoch <= _BOXES_UNTIL * trainer.state.max_epochs
            with torch.autocast(trainer.state.device.type, enabled=bool(trainer.amp)):
                if self._fill_in(batch) and is_early:
                    _exchange_boxes(batch)

    def _follow(self, decay: float) -> None:
        """Every rank takes the statistics of the first, which are those that a checkpoint holds."""
        own, trained = (list(floating_weights(each).values()) for each in (self.average, self._network))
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
            undrawn = undrawn.to(label.device).reshape(*undrawn.shape, *[1] * (label.ndim - 2)) > 0
            unknown = ignored | (undrawn.any(1, keepdim=True) & (label == 0))
        is_open = unknown.flatten(1).any(1)
        if self._scribbles and undrawn is None:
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
            if self.organs:
                strays = torch.from_numpy(np.stack([_strays(mask, self.organs) for mask in guess.cpu().numpy()]))
                guess, certainty = guess * ~(strays := strays.to(guess.device)), certainty.masked_fill(strays, 1)
        label[rows] = torch.where(unknown[rows], guess, label[rows])
        batch[IGNORED][rows] = (unknown[rows] & (certainty < self.sure)).float()
        batch.pop(UNDRAWN, None)
        return True


def _strays(mask: np.ndarray, organs: Sequence[int]) -> np.ndarray:
    """Mark what lies apart from the bulk of each organ. Other classes may join its parts, as within a broken ring."""
    components, count = ndimage.label(ndimage.maximum_filter(mask > 0, 3))
    strays = np.zeros(mask.shape, bool)
    for inside in (mask == organ for organ in organs if count > 1):
        strays |= inside & (components != np.bincount(components[inside], minlength=1).argmax())
    return strays


def _exchange_boxes(batch: dict[str, torch.Tensor]) -> None:
    """Give each patch a box of the one before it, so that known and guessed voxels share one context."""
    sides = torch.tensor(batch["label"].shape[2:])
    sizes = (sides * torch.empty(len(batch["label"]), len(sides)).uniform_(*_BOX)).long()
    starts = (torch.rand(sizes.shape) * (sides - sizes + 1)).long()
    for key in ("image", "label", IGNORED, SHOWN):
        before = batch[key].roll(1, 0)
        for patch, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
            along = zip(start, size, sides.tolist(), strict=True)
            box: Any = (patch, slice(None), *(slice(at, at + n) if side > 8 else slice(None) for at, n, side in along))
            batch[key][box] = before[box]
