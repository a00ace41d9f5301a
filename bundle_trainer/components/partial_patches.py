"""Cut and vary the patches of a planned bundle whose masks leave something open."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents

from bundle_trainer.components.edges import edge_loss
from bundle_trainer.components.teacher import SHOWN, Teacher
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.data.undrawn import SEEN_EMPTY, UNDRAWN
from bundle_trainer.tensors import bare

_PLACES = "label_cls_indices"
_RISING_STEPS = 300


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


class PartialAugmentation:
    """A trainer's handler, in the place of the bundle's `augmentation`.

    A `teacher` labels the unknown voxels of each patch before its intensities vary. For scribbles, an `edge_weight`
    adds the edge loss, which also sees the patch as it was before. With `overlap`, each output has a sigmoid.
    """

    changes_batch = True

    def __init__(
        self, augmentation: Any, teacher: Teacher | None = None, overlap: bool = False, edge_weight: float = 0.0
    ) -> None:
        self._augmentation, self._teacher, self._overlap, self.edge_weight = augmentation, teacher, overlap, edge_weight
        self._unvaried = torch.zeros(())

    def attach(self, trainer: Engine) -> None:
        if self._teacher:
            self._teacher.attach(trainer)
        trainer.add_event_handler(Events.ITERATION_STARTED, self)
        if self.edge_weight:
            trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._add_edge_loss)

    @torch.no_grad()
    def __call__(self, trainer: Any) -> None:
        batch = self._augmentation.cut(trainer.state.batch, trainer.state.device)
        batch[IGNORED] *= batch[IGNORED] < (1 + SEEN_EMPTY) / 2
        # Another brightness for each class would paint a scribble, or a wrong guess, into its image.
        batch[SHOWN] = batch["label"].clone()
        batch[SHOWN][batch[IGNORED].flatten(1).any(1).bool()] = 0
        if self._teacher:
            self._teacher.teach(batch, trainer)
        self._unvaried = batch["image"].clone() if self.edge_weight else self._unvaried
        batch["image"] = self._augmentation.vary(batch["image"], batch.pop(SHOWN))
        trainer.state.batch = batch

    def _add_edge_loss(self, trainer: Any) -> None:
        output, weight = trainer.state.output, self.edge_weight * min(1, trainer.state.iteration / _RISING_STEPS)
        logits = bare(output["pred"])
        output["loss"] = output["loss"] + weight * edge_loss(logits, self._unvaried.to(logits.device), self._overlap)
