"""Try a bundle's loss on made-up outputs, to see whether it allows `--regions` and `--ignore-label`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from bundle_trainer.bundle import head
from bundle_trainer.components.ignoring import KeptVoxelsLoss, Loss
from bundle_trainer.components.losses import LossSum
from bundle_trainer.data.case import Split
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.rewriting.draft import unknown_by
from bundle_trainer.settings import Settings
from bundle_trainer.verification.harness import built, trial

_SIDE = 16
# What a network may give: its outputs, or with deep supervision a list or a stack of them.
_FORMS: tuple[Callable[[torch.Tensor], Any], ...] = (lambda x: x, lambda x: [x], lambda x: x[:, None])


def try_loss(model: Model, split: Split, settings: Settings) -> None:
    """Refuse a loss that does not allow the settings."""
    bundle, ignores = model.bundle, unknown_by(settings, split) and model.labels.are_masks
    if not bundle or not (settings.regions or ignores):
        return
    id, grid = f"{bundle.ids.trainer}#loss_function", (_SIDE,) * _dimensions(model)
    refusal = None
    with trial(model, "The loss"):
        loss = built(bundle.config, id, model)
        loss = loss.on_label_alone if isinstance(loss, LossSum) else loss
        outputs = torch.randn(2, len(model.classes) or 2, *grid, generator=torch.Generator().manual_seed(0))
        outputs = outputs.sigmoid() if model.task.activated else 2 * outputs
        if settings.regions and (fault := _fault_with_regions(loss, outputs)):
            refusal = (
                f"`{bundle.config.source(id)}` cannot learn overlapping regions: {fault}. Choose a loss that takes "
                "each output by itself, such as DiceFocalLoss with sigmoid: true, with --set."
            )
        elif ignores:
            refusal = _fault_with_ignoring(loss, outputs, len(outputs[0]) if model.labels.overlap else 1)
    if refusal:
        raise InputError(refusal)


def _dimensions(model: Model) -> int:
    assert model.bundle
    return head.size(model.bundle.config, model.bundle.ids.network, ["spatial_dims"]) or 3


def _fault_with_regions(loss: Loss, outputs: torch.Tensor) -> str | None:
    """Where all regions lie, training must raise every output, and elsewhere lower every one."""
    outputs, label = outputs.clone().requires_grad_(), torch.zeros_like(outputs)
    label[:, :, : _SIDE // 2] = 1
    errors = []
    for form in _FORMS:
        try:
            (gradient,) = torch.autograd.grad(loss(form(outputs), label).mean(), outputs)
        except Exception as error:
            errors.append(f"it fails on a label with a channel for each ({type(error).__name__}: {error})")
            continue
        progress = (gradient * (1 - 2 * label)).movedim(1, 0).flatten(1)
        if (progress < -1e-3 * progress.abs().max()).any():
            return "where regions overlap, it lowers one output as it raises another"
        return None if (progress > 0).any(1).all() else "it leaves an output out"
    return errors[0]


def _fault_with_ignoring(loss: Loss, outputs: torch.Tensor, channels: int) -> str | None:
    """A loss that takes another form than this is tried at the first step, on what the network really gives."""
    label, takes_it = torch.zeros_like(outputs[:, :channels]), False
    with suppress(Exception):
        takes_it = loss(outputs, label) is not None
    try:
        if takes_it:
            KeptVoxelsLoss(loss).without(outputs, label, label[:, 0] > 0)
    except InputError as error:
        return str(error)
    return None
