"""Keep what the masks leave open out of an engine's loss and metrics.

Loading makes unknown voxels background, and marks them in a field of their own, which moves with the label.
A class that a case leaves undrawn counts as its background, in the outputs too.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine
from ignite.metrics import Metric
from monai.losses import DeepSupervisionLoss
from torch.nn import functional

from bundle_trainer.compat.ignite import convert_metric_input, handlers_of
from bundle_trainer.compat.torch import leaves_of, map_leaves
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.data.undrawn import UNDRAWN
from bundle_trainer.errors import InputError
from bundle_trainer.scores.dice import without_outputs
from bundle_trainer.tensors import bare
from bundle_trainer.wording import times

Loss = Callable[[Any, torch.Tensor], torch.Tensor]
# Where a label is interpolated, a voxel is ignored if an ignored one has more than a rounding error's part in it.
_LEAST_PART = 1e-3
_TRIAL_SIDE = 16
_IMPOSSIBLE = -1e4
_MEASURES_SHAPES = re.compile("Hausdorff|Surface|Panoptic|SSIM")


def leave_out(trainer: Engine, evaluator: Engine | None = None) -> None:
    trainer.loss_function = KeptVoxelsLoss(trainer.loss_function, trainer)
    for engine in filter(None, (trainer, evaluator)):
        score_kept_voxels(engine)


def ignored_in(batch: Any) -> torch.Tensor | None:
    """Return a batch's ignored voxels, a case to a row and without channels."""
    marks = _field(batch, IGNORED)
    return None if marks is None else marks.squeeze(1) > _LEAST_PART


def undrawn_in(batch: Any) -> torch.Tensor | None:
    """Return a batch's undrawn outputs, a case to a row, if it has any."""
    marks = _field(batch, UNDRAWN)
    return marks > 0 if marks is not None and marks.any() else None


def _field(batch: Any, key: str) -> torch.Tensor | None:
    """The batch may have been taken apart."""
    first = batch[0] if isinstance(batch, list) and batch else batch
    if not isinstance(first, Mapping) or key not in first:
        return None
    return torch.stack([bare(case[key]) for case in batch]) if isinstance(batch, list) else bare(batch[key])


def merged_logits(undrawn: torch.Tensor, rank: int, logits: torch.Tensor) -> torch.Tensor:
    """Give the background the probability of each undrawn class too: the marginal loss of Shi et al., 2021."""
    axis = logits.ndim - rank - 1
    marks = undrawn.to(logits.device).reshape(len(undrawn), *[1] * (axis - 1), -1, *[1] * rank)
    (background, classes), marks = bare(logits).float().tensor_split([1], axis), marks.tensor_split([1], axis)[1]
    either = torch.cat([background, classes.masked_fill(~marks, _IMPOSSIBLE)], axis).logsumexp(axis, keepdim=True)
    return torch.cat([either, classes.masked_fill(marks, _IMPOSSIBLE)], axis)


class KeptVoxelsLoss(torch.nn.Module):
    """Gives a loss only the voxels that count, in a row. A batch without ignored voxels gets the loss as it is."""

    def __init__(self, loss: Loss, engine: Engine | None = None) -> None:
        super().__init__()
        self.loss, self._engine = loss, engine
        self._pooling: str | None = None

    def forward(self, outputs: Any, label: torch.Tensor) -> torch.Tensor:
        batch = self._engine.state.batch if self._engine else None
        return self.without(outputs, label, ignored_in(batch), undrawn_in(batch))

    def without(
        self, outputs: Any, label: torch.Tensor, ignored: torch.Tensor | None, undrawn: torch.Tensor | None = None
    ) -> torch.Tensor:
        loss: Any = self.loss
        if undrawn is not None:
            outputs = map_leaves(torch.Tensor, partial(merged_logits, undrawn, label.ndim - 2), outputs)
        if ignored is None:
            return loss(outputs, label)
        label, ignored = bare(label), ignored.to(label.device)
        if type(loss) is not DeepSupervisionLoss:
            return self._level(loss, outputs, label, ignored)
        levels = outputs if isinstance(outputs, list | tuple) else [outputs]
        terms = []
        for weight, output in zip(loss.get_weights(len(levels)), levels, strict=True):
            shrink = partial(functional.interpolate, size=output.shape[2:], mode=loss.interp_mode)
            is_whole = output.shape[2:] == label.shape[2:]
            truth = label if is_whole else shrink(label)
            marks = ignored if is_whole else shrink(ignored[:, None].float())[:, 0] > _LEAST_PART
            terms.append(weight * self._level(loss.loss, output.float(), truth, marks).mean())
        return torch.stack(terms).sum()

    def _level(self, loss: Loss, outputs: Any, label: torch.Tensor, ignored: torch.Tensor) -> torch.Tensor:
        _require_one_grid((outputs, label), ignored.shape[1:], "the loss")
        self._pooling = self._pooling or _try_loss(loss, outputs, label, rank=ignored.ndim - 1)
        if not ignored.any():
            return loss(outputs, label)
        return _of_kept(loss, outputs, label, ~ignored, self._pooling)


def _of_kept(loss: Loss, outputs: Any, label: torch.Tensor, kept: torch.Tensor, pooling: str) -> torch.Tensor:
    """`pooling` tells how the loss treats a batch: as one `whole`, or as the `mean` or the `sum` of its cases."""
    cases = [case for case in range(len(kept)) if kept[case].any()]
    if not cases:  # Every output stays in the graph, which several ranks rely on.
        return torch.stack([bare(each)[..., :0].sum() for each in _tensors(outputs)]).sum()

    def gathered(group: Sequence[int], values: torch.Tensor) -> torch.Tensor:
        rows = [_in_a_row(bare(values)[case], kept[case]) for case in group]
        return torch.cat(rows, -(kept.ndim - 1))[None]

    groups = [cases] if pooling == "whole" else [[case] for case in cases]
    pairs = (map_leaves(torch.Tensor, partial(gathered, group), (outputs, label)) for group in groups)
    losses = torch.stack([loss(*pair).mean() for pair in pairs])
    return losses.sum() if pooling == "sum" else losses.mean()


def _in_a_row(values: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """Return one case's kept voxels along the first of its spatial axes. The others stay, with a length of 1."""
    row = values.flatten(-kept.ndim)[..., kept.flatten()]
    return row.reshape(*row.shape, *[1] * (kept.ndim - 1))


def _try_loss(loss: Loss, outputs: Any, label: torch.Tensor, rank: int) -> str:
    """Return how a loss pools a batch, after proving that it does not mind where a voxel lies.

    The trial is on made-up values, so that every rank and every resume comes to the same answer.
    """
    random, grid = torch.Generator().manual_seed(0), (_TRIAL_SIDE,) * rank

    def made_up(like: torch.Tensor) -> torch.Tensor:
        values = 0.05 + 0.9 * torch.rand(2, *like.shape[1:-rank], *grid, generator=random)
        return values.to(like.device).requires_grad_()

    boxes = torch.zeros(2, *grid)
    boxes[0][(slice(2, 7),) * rank] = 1
    boxes[1][(slice(1, 14),) * rank] = 1
    if label.ndim > rank + 1:
        channels = label.shape[1]
        boxes = boxes[:, None] if channels == 1 else functional.one_hot(boxes.long(), channels).movedim(-1, 1)
    truth, kept = boxes.to(label), torch.ones(2, *grid, dtype=torch.bool, device=label.device)
    devices = [label.device] if label.is_cuda else []
    with torch.enable_grad(), torch.autocast(label.device.type, enabled=False), torch.random.fork_rng(devices):
        given = map_leaves(torch.Tensor, made_up, outputs)

        def outcome(value: torch.Tensor) -> torch.Tensor:
            gradients = torch.autograd.grad(value, _tensors(given), materialize_grads=True)
            return torch.cat([each.flatten() for each in gradients])

        try:
            own = outcome(loss(given, truth).mean())
            ways = ("whole", "mean", "sum")
            gaps = {way: float((outcome(_of_kept(loss, given, truth, kept, way)) - own).norm()) for way in ways}
            pooling = min(gaps, key=gaps.__getitem__)
            # One case at a time, since class weights make a batch's loss only nearly that of its cases.
            first = map_leaves(torch.Tensor, lambda each: each[:1], given)
            own = outcome(loss(first, truth[:1]).mean())
            gap = float((outcome(_of_kept(loss, first, truth[:1], kept[:1], pooling)) - own).norm())
        except Exception as error:
            raise _unfit(loss, f"it fails on voxels in a row ({type(error).__name__}: {error})") from error
    if not gap <= 1e-4 * float(own.norm()):
        raise _unfit(loss, "its gradient depends on where the voxels lie, so a gap in a mask would act on it")
    return pooling


def _unfit(loss: Loss, why: str) -> InputError:
    return InputError(
        f"The loss {getattr(loss, '__name__', type(loss).__name__)} cannot leave out the ignored label: {why}. "
        "Choose one that takes each voxel by itself, such as DiceCELoss, with --set."
    )


def score_kept_voxels(engine: Engine) -> None:
    for metric in handlers_of(engine):
        if isinstance(metric, Metric):
            is_known = type(metric).__module__.startswith(("monai.", "ignite.", "bundle_trainer."))
            name = type(getattr(metric, "metric_fn", metric)).__name__
            counts_voxels = is_known and not _MEASURES_SHAPES.search(name) and name != "LossMetric"
            convert_metric_input(metric, partial(_scored, engine, counts_voxels))


def _scored(engine: Engine, counts_voxels: bool, given: Any) -> Any:
    """Drop the ignored voxels from a prediction and its truth. Where shapes matter, empty them in both."""
    ignored, undrawn = ignored_in(engine.state.batch), undrawn_in(engine.state.batch)
    if undrawn is not None and any(each.ndim > 1 for each in _tensors(given)):
        given = _each_batch(given, partial(_without_undrawn, undrawn))
    if ignored is None or not ignored.any() or not any(each.ndim > 1 for each in _tensors(given)):
        return given
    _require_one_grid(given, ignored.shape[1:], "a metric")

    def of_case(values: Any, marks: torch.Tensor) -> torch.Tensor:
        marks = marks.to(values.device)
        return _in_a_row(bare(values), ~marks) if counts_voxels else values.masked_fill(marks, 0)

    def of_batch(batch: Any) -> Any:
        cases = [of_case(values, marks) for values, marks in zip(batch, ignored, strict=True)]
        return cases if counts_voxels or isinstance(batch, list) else torch.stack(cases)

    return _each_batch(given, of_batch)


def _each_batch(given: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(given, Mapping):
        return {key: change(batch) for key, batch in given.items()}
    return tuple(map(change, given))


def _without_undrawn(undrawn: torch.Tensor, batch: Any) -> Any:
    cases = [without_outputs(mask, marks.tolist()) for mask, marks in zip(batch, undrawn, strict=True)]
    return cases if isinstance(batch, list) else torch.stack(cases)


def _require_one_grid(given: Any, grid: Sequence[int], user: str) -> None:
    for each in _tensors(given):
        if tuple(each.shape[-len(grid) :]) != tuple(grid):
            raise InputError(
                f"The ignored label cannot be left out of {user}, which gets {times(each.shape)} for a label of "
                f"{times(grid)}. Keep the outputs on the label's grid, or give smaller ones to a DeepSupervisionLoss."
            )


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [each for each in leaves_of(nested) if isinstance(each, torch.Tensor)]
