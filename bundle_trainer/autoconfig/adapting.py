"""`--adapt`: the ids to set, so that an existing bundle's window, spacing and patch follow a cohort."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bundle_trainer.autoconfig.cohort import Cohort, Vector
from bundle_trainer.autoconfig.geometry import coarser, coarsest, context_held, own_spacing, rounded, sides_for
from bundle_trainer.autoconfig.intensities import window_of
from bundle_trainer.autoconfig.recipe import Choice
from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.transforms import Step, loader_steps, numbers, patch_of
from bundle_trainer.wording import times

_DETAIL = 8
_SIZES = ("spatial_size", "roi_size")


def fit_bundle(bundle: Bundle, cohort_along: Callable[[str | None], Cohort]) -> Iterator[Choice]:
    """`cohort_along` sums up the cases along the axes of an orientation. What the user has set stays."""
    config, ids = bundle.config, bundle.ids
    trained = loader_steps(config, ids.train_loader)
    every = (*trained, *loader_steps(config, ids.val_loader))
    steps = list({step.id: step for step in every if step.changes("image")}.values())
    orientation = next((step.argument("axcodes") for step in trained if step.kind == "Orientation"), None)
    cohort = cohort_along(orientation)
    for choice in (_window(steps, cohort), *_grid(bundle, trained, steps, cohort_along, orientation)):
        if any(_touches(id, chosen) for id in choice.values for chosen in bundle.overridden):
            yield Choice(choice.topic, "it stays as your --set has it.", {})
        else:
            yield choice


def _touches(id: str, other: str) -> bool:
    return f"{id}#".startswith(f"{other}#") or other.startswith(f"{id}#")


def _edits(steps: Sequence[Step], values: Mapping[str, Any]) -> dict[str, Any]:
    """Set each argument where it is written, so that whatever shares its variable follows."""
    return {step.source(name): value for step in steps for name, value in values.items()}


def _window(steps: Sequence[Step], cohort: Cohort) -> Choice:
    windows = [step for step in steps if step.kind == "ScaleIntensityRange" and step.keys == ("image",)]
    if not windows:
        return Choice("Window", "the bundle has no ScaleIntensityRanged for the image, so nothing changes.", {})
    wanted = [window_of(channel) for channel in cohort.channels]
    if wanted[0] and all(each == wanted[0] for each in wanted):
        old, (low, high) = windows[0], wanted[0]
        was = f"{old.argument('a_min')} to {old.argument('a_max')}"
        reason = f"{low:g} to {high:g} in place of {was}, which holds 99% of the labelled voxels."
        return Choice("Window", reason, _edits(windows, {"a_min": low, "a_max": high}))
    by_percentiles = {"_target_": "ScaleIntensityRangePercentilesd", "lower": 0.5, "upper": 99.5, "channel_wise": True}
    edits = {}
    for step in windows:
        kept = {name: value for name, value in step.node.items() if name not in ("a_min", "a_max")}
        edits[step.id] = {"b_min": None, "b_max": None} | kept | by_percentiles
    return Choice("Window", "these scans share no scale, so each is scaled between its own percentiles.", edits)


def _grid(
    bundle: Bundle,
    trained: list[Step],
    steps: Sequence[Step],
    cohort_along: Callable[[str | None], Cohort],
    orientation: str | None,
) -> Iterator[Choice]:
    """The patch keeps its voxels at most, so that a step costs no more than the bundle's author allowed for."""
    cohort = cohort_along(orientation)
    patch = next((found.size for step in trained if (found := patch_of(step, trained, cohort.rank))), None)
    patch = patch if patch and len(patch) == cohort.rank and min(patch) > 1 else None
    resampling = [step for step in steps if step.kind == "Spacing"]
    spacing = own_spacing(cohort) if resampling else cohort.spacing
    multiples = _multiples(bundle, patch) if patch else None

    def patch_at(spacing: Vector) -> Sequence[int]:
        assert patch
        voxels = math.prod(patch)
        return rounded(sides_for(voxels, spacing, cohort.extent), multiples, voxels) if multiples else patch

    chosen = [step for step in resampling if any(_touches(step.source("pixdim"), id) for id in bundle.overridden)]
    if chosen:
        own = numbers(chosen[0].argument("pixdim"), cohort.rank) or spacing
        spacing = tuple(size if size > 0 else usual for size, usual in zip(own, cohort.spacing, strict=False))
        yield Choice("Spacing", "it stays as your --set has it.", {})
    elif resampling and cohort.has_spacing:
        while patch and context_held(cohort, patch_at(spacing), spacing, range(cohort.rank)) < 0.9:
            if min(coarser(spacing)) > coarsest(cohort, _DETAIL):
                break
            spacing = coarser(spacing)
        pixdim = [float(f"{size:.3g}") for size in spacing]
        was = times(numbers(resampling[0].argument("pixdim"), cohort.rank) or ()) or "the bundle's"
        reason = f"{times(pixdim)} mm in place of {was}, for scans of typically {times(cohort.spacing)} mm."
        kinds = [step.kind for step in trained]
        if "Spacing" in kinds and orientation and kinds.index("Spacing") < kinds.index("Orientation"):
            stored = own_spacing(cohort_along(None))
            pixdim = [float(f"{max(size, min(spacing)):.3g}") for size in stored]
        yield Choice("Spacing", reason, _edits(resampling, {"pixdim": pixdim}))
    else:
        yield Choice("Spacing", "the bundle does not resample, or the images have no spacing, so nothing changes.", {})

    if not patch or not multiples:
        yield Choice("Patch", "the bundle crops no patches, or its network takes only one size.", {})
    elif (new := list(patch_at(spacing))) == list(patch):
        yield Choice("Patch", f"{times(patch)} suits these scans.", {})
    else:
        reason = f"{times(new)} in place of {times(patch)}, after the shape of the scans."
        yield Choice("Patch", reason, dict.fromkeys(_patch_ids(bundle, steps, patch), new))


def _patch_ids(bundle: Bundle, steps: Sequence[Step], patch: tuple[int, ...]) -> list[str]:
    """Return each size that equals the patch, and the window of validation whatever its size."""
    config = bundle.config
    sizes = [f"{step.id}#{name}" for step in steps for name in _SIZES]
    same = [id for id in sizes if id in config and numbers(config.value(id), len(patch)) == patch]
    inferers = config.components(f"{bundle.ids.evaluator}#inferer")
    windows = [f"{id}#roi_size" for id in inferers if config.kind(id) == "SlidingWindowInferer"]
    return list(dict.fromkeys(map(config.source, (*same, *windows))))


def _multiples(bundle: Bundle, patch: tuple[int, ...]) -> list[int] | None:
    """Return what each side must be a multiple of. None: the network is built for one size."""
    config = bundle.config
    parts = config.components(bundle.ids.network)
    if not parts or any(name in config[id] for id in parts for name in ("img_size", "in_shape", "image_size")):
        return None
    strides = config.value(f"{parts[0]}#strides")
    levels = [numbers(level, len(patch)) for level in strides] if isinstance(strides, list) else []
    if levels and all(level and len(level) == len(patch) for level in levels):
        return [int(math.prod(axis)) for axis in zip(*filter(None, levels), strict=True)]
    return [math.gcd(side, 64) for side in patch]
