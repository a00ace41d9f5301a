"""The planner for a class, findings or measurements of whole images: a ResNet that sees each image at one size."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bundle_trainer.autoconfig.cohort import THICK, Cohort
from bundle_trainer.autoconfig.effort import STEPPING, UNIT, Length, choose_length
from bundle_trainer.autoconfig.intensities import scaling_in_short
from bundle_trainer.autoconfig.planner import choose_frame
from bundle_trainer.autoconfig.recipe import Budget, Choice, choose_precision
from bundle_trainer.autoconfig.resnets import IMAGENET, ResNetLayout
from bundle_trainer.data.case import ColumnProfile
from bundle_trainer.data.checks.facts import ImageFacts
from bundle_trainer.data.labels import LabelKind
from bundle_trainer.wording import first_few, plural, times

# Without a time limit: the units of work, and the most passes through the cases.
_UNLIMITED, _PASSES, _FINE_TUNING_PASSES = {"cpu": 0.5, "mps": 2, "cuda": 30}, 100, 30
_LEAST_STEPS, _EPOCHS = 300, 20
# The typical side of what the network gets, in 2D and in 3D. The largest that leaves enough passes is taken.
_SIDES, _ENOUGH_PASSES = {2: (320, 224, 160, 128, 96, 64), 3: (128, 96, 64, 48, 32)}, 20
# The first layers bring an image down to about this side, and a network from ImageNet needs at least that one.
_AFTER_STEM, _LEAST_FOR_IMAGENET = {2: 40, 3: 20}, 128
_WIDTHS = {0: (24, 48, 96, 128), 3: (32, 64, 128, 256), 27: (64, 128, 256, 512)}
_RARE = 3


@dataclass(frozen=True)
class Targets:
    """What is to be learned. `counts` has the training cases of each class, and `columns` sums up any other label.

    Measurements have the `largest` extent of any case, which the network must see whole.
    """

    kind: LabelKind
    names: tuple[str, ...]
    counts: tuple[int, ...] = ()
    columns: tuple[ColumnProfile, ...] = ()
    largest: tuple[float, ...] = ()


def plan_whole_images(
    cohort: Cohort, images: Collection[ImageFacts], targets: Targets, budget: Budget, imagenet: ResNetLayout | None
) -> tuple[Choice, ...]:
    cases, channels = len(cohort.extents), 3 if imagenet else len(cohort.channels)
    work = STEPPING * budget.seconds * budget.pace if budget.seconds else UNIT * _UNLIMITED[budget.device]
    # torch 2.13 gives wrong gradients in bfloat16 on the CPU once a volume has shrunk to a side of 2.
    bfloat16 = budget.bfloat16 and not (budget.device == "cpu" and cohort.rank == 3)
    for side in _SIDES[cohort.rank]:
        size, sizing = _size(cohort, side, targets.largest, _LEAST_FOR_IMAGENET if imagenet else 0)
        layout = imagenet or _layout(size, work / UNIT)
        if work / layout.work(size, channels) >= _ENOUGH_PASSES * cases:
            break
    batch = max(2, min(32 if cohort.rank == 2 else 8, cases // 4))
    step_work = batch * layout.work(size, channels)
    steps = min(work / step_work, max(_LEAST_STEPS, (_FINE_TUNING_PASSES if imagenet else _PASSES) * cases / batch))
    scaling = _scaling(cohort, images)
    return (
        _targets(targets),
        scaling,
        *choose_frame(replace(cohort, can_trim=False)),  # What is measured may be a share of the whole image.
        sizing,
        _network(layout, bool(imagenet), "window" in scaling.values),
        choose_precision(replace(budget, bfloat16=bfloat16)),
        _augmentation(cohort, size, targets.kind == "measurements"),
        _length(budget, choose_length(budget, step_work, batch, batch, cases, steps, _EPOCHS), batch, bool(imagenet)),
    )


def _targets(targets: Targets) -> Choice:
    names, values = first_few(targets.names), dict[str, Any](num_outputs=len(targets.names))
    if targets.kind == "findings":
        reason = f"{names}, each by itself. Blank cells stay out of the loss and the AUC."
        return Choice("Findings", reason, values, names)
    if targets.kind == "measurements":
        values["offset"] = [float(f"{column.mean:.4g}") for column in targets.columns]
        values["scale"] = [float(f"{column.deviation or 1:.4g}") for column in targets.columns]
        reason = f"{names}, in the units of the labels. If those numbers stand for classes, pass --task classification."
        return Choice("Measurements", reason, values)
    are_numbers = all(re.fullmatch(r"class_\d+", name) for name in targets.names)
    hint = ". If the labels are measurements, pass --task measurement" * are_numbers
    reason = f"One of {names}, under cross-entropy{hint}."
    present = list(filter(None, targets.counts))
    if is_uneven := max(present) > _RARE * min(present):
        reason += (
            f" The rarest has {plural(min(present), 'case')} and the commonest {max(present):,}, so each class is "
            "drawn as often as another. The probabilities are corrected to the classes' true shares."
        )
    return Choice("Classes", reason, values | {"balanced": is_uneven}, names + hint)


def _scaling(cohort: Cohort, images: Collection[ImageFacts]) -> Choice:
    """Brightness may be what tells the label, so it is kept wherever it means the same in every image."""
    count = {"in_channels": len(cohort.channels)}
    low, high = min(image.low for image in images), max(image.high for image in images)
    if 0 <= low < high <= 1:
        reason = "Values lie between 0 and 1, so all keep one scale."
        return Choice("Intensities", reason, count | {"window": [0, 1]}, "window [0, 1]")
    if low >= 0 and (high == 255 or (high < 255 and all(image.picture for image in images))):
        reason = "Values have 8 bits, so all keep one scale."
        return Choice("Intensities", reason, count | {"window": [0, 255]}, "window [0, 255]")
    rules = [{"low": -1000, "high": 1000} if channel.kind == "ct" else {} for channel in cohort.channels]
    if not any(rules):
        reason = "Values are not CT's and so have no fixed scale: each image is standardised by its own body."
        return Choice("Intensities", reason, count | {"channel_rules": rules}, scaling_in_short(rules))
    if all(rules):
        reason = "Values look like CT's, so they get the window [-1000, 1000]. A narrower one may show more."
        return Choice("Intensities", reason, count | {"window": [-1000, 1000]}, scaling_in_short(rules))
    reason = "CT gets the window [-1000, 1000], and each other channel is standardised by itself."
    return Choice("Intensities", reason, count | {"channel_rules": rules}, scaling_in_short(rules))


def _size(cohort: Cohort, side: int, largest: Sequence[float], least_side: int) -> tuple[list[int], Choice]:
    """Voxels are as near to cubes as the scans' own allow. Only for a network from ImageNet are they made smaller."""
    extent = np.array(largest or cohort.extent)
    wanted = extent.prod() ** (1 / cohort.rank) / side
    finest = np.minimum(cohort.spacing, extent.prod() ** (1 / cohort.rank) / least_side if least_side else np.inf)
    size = np.ceil(extent / np.maximum(wanted, finest) - 1e-6).astype(int).tolist()
    values: dict[str, Any] = {"image_size": size}
    if not largest or (not cohort.has_spacing and len(set(cohort.extents) | {tuple(largest)}) == 1):
        alike = " No header or column tells the size of a pixel, so all count as equal." if largest else ""
        return size, Choice(
            "Size", f"Each image is resized to {times(size)}.{alike}", values, f"{times(size)}{alike and '.'}{alike}"
        )
    values["spacing"] = spacing = [float(f"{each:.4g}") for each in extent / size]
    reason = (
        f"Images are resampled to {times(spacing)} {'mm' if cohort.has_spacing else 'pixels'}, so that sizes stay "
        f"true, and padded to {times(size)}, which holds the largest."
    )
    return size, Choice("Size", reason, values, f"{times(size)}, at a spacing of {times(spacing)}")


def _layout(size: Sequence[int], units: float) -> ResNetLayout:
    widths = _WIDTHS[max(least for least in _WIDTHS if least <= units)]
    target = _AFTER_STEM[len(size)]
    layout = ResNetLayout((2 if units >= 3 else 1,) * 4, widths, conv1_t_size=3, conv1_t_stride=1, no_max_pool=True)
    if max(size) <= target:
        return layout
    strides = tuple(2 if side > target else 1 for side in size)
    kernel = 7 if len(size) == 2 else 3
    return replace(layout, conv1_t_size=kernel, conv1_t_stride=strides, no_max_pool=min(size) <= 2 * target)


def _network(layout: ResNetLayout, from_imagenet: bool, has_window: bool) -> Choice:
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(layout).items()}
    reason = f"MONAI's ResNet with {sum(layout.layers)} blocks, as wide as the time allows."
    if from_imagenet:
        reason = "MONAI's ResNet, laid out as the one of --weights. It gets upright pictures in three channels."
        values |= {"like_imagenet": True} | (IMAGENET if has_window else {})
    return Choice("Network", reason, values, f"ResNet of {sum(layout.layers)} blocks")


def _augmentation(cohort: Cohort, size: Sequence[int], measures: bool) -> Choice:
    voxel = np.divide(cohort.extent, size)
    axes = [axis for axis in range(cohort.rank) if voxel[axis] < THICK * voxel.min()]
    axes = axes if len(axes) > 1 else sorted(np.argsort(voxel)[:2].tolist())
    reason = "Most images are slightly rotated, shifted and scaled, and all vary in contrast."
    if measures:
        reason = "Most images are slightly rotated and shifted. None is scaled, since a size may be what is measured."
    reason += " None is mirrored, as laterality may decide the label. If it does not, --set mirror_axes=[0] may help."
    values = {
        "voxel_size": [float(f"{each:.3g}") for each in voxel],
        "turning_axes": axes,
        "mirror_axes": [],
        "warped": 0.8,
        "rotation": 0.25 if len(axes) == 2 else 0.15,
        "zoom": 0.0 if measures else 0.2,
        "shift": 0.08,
        "contrast": 0.05 if measures else 0.2,
    }
    return Choice("Augmentation", reason, values, f"rotated, shifted{', scaled' * (not measures)}; not mirrored")


def _length(budget: Budget, length: Length, batch: int, fine_tunes: bool) -> Choice:
    step = f"{'AdamW' if fine_tunes else 'Muon'}, each on {batch} images"
    values = {
        "batch_size": batch,
        "learning_rate": 0.004,
        "val_interval": "$max(1, round(@train#trainer#max_epochs / 4.6))",
    }
    return Choice("Length", length.reason(budget, f"{step},"), length.values | values, length.summary(step))
