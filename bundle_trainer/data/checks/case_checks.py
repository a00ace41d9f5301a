"""Judge one case against what the bundle takes."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.checks.facts import Facts, ImageFacts, MaskFacts
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.wording import listed, plural, times

_FAR_SPACING = 4.5
_WORLD_AXES = {"L": 0, "R": 0, "P": 1, "A": 1, "I": 2, "S": 2}


def finding(case: Case, kind: str, message: str, *, error: bool) -> Finding:
    text = f"{case.origin}: {message}" if case.origin and error else message[0].upper() + message[1:]
    return Finding("error" if error else "warning", case.name, text, kind)


def as_taken(image: ImageFacts, expected: Expectations, case: Case | None = None) -> ImageFacts:
    """Return an image's facts as the bundle will see it, after the loader has dropped what carries nothing."""
    if case and expected.takes_pixel_sizes and len(listed_spacing := spacing_of(case.fields)) >= len(image.shape):
        image = image.model_copy(update={"spacing": listed_spacing[: len(image.shape)]})
    if image.picture:
        fits = (expected.channels == 1 and image.grey) or (expected.channels == 3 and image.channels >= 3)
        return image.model_copy(update={"channels": expected.channels}) if fits else image
    if image.shape[2:] == (1,) and (expected.dimensions == 2 or expected.no_bundle):
        spacing, axes = image.spacing and image.spacing[:2], image.axes and image.axes[:2]
        return image.model_copy(update={"shape": image.shape[:2], "spacing": spacing, "axes": axes})
    axis = expected.channel_axis
    if axis in (0, -1) and image.channels == 1 and len(image.shape) - 1 == expected.dimensions:
        kept = slice(1, None) if axis == 0 else slice(-1)
        changes = {"channels": image.shape[axis], "shape": image.shape[kept], "spacing": None, "axes": None}
        return image.model_copy(update=changes)
    return image


def label_counts(case: Case, mask: MaskFacts | None, label_map: Mapping[int, int], has_classes: bool) -> Counter[int]:
    """Return the voxels of each value after `--label-map`. A classification case counts once for its class.

    A label such as 2.0 is a class only if the bundle `has_classes`, since it may be a measurement.
    """
    counts = LabelMap(label_map).counts(mask.counts if mask else {})
    label = case.fields.get("label")
    if isinstance(label, int) or (has_classes and isinstance(label, float) and label.is_integer()):
        counts[int(label)] = 1
    return counts


def check_fields(case: Case, expected: Expectations, usual: Iterable[str]) -> Iterator[Finding]:
    for key in dict.fromkeys((*expected.fields, *usual)):
        value = case.fields.get(key)
        if value in (None, "", []):
            who = "the bundle needs" if key in expected.fields else "other cases have"
            message = f"it has no {key}, which {who}; its fields are {', '.join(case.fields)}. Add it to the case"
            hint = ", or point to the labels with --labels." if key == "label" else " in a JSON list or table."
            yield finding(case, f"field {key}", message + hint, error=True)
        elif key == "label" and _is_not_finite(value):
            message = f"its label is {str(value)[:80]}, but NaN and infinity would corrupt the weights."
            yield finding(case, "not finite", f"{message} Correct it, or leave the case out.", error=True)


def check_unlabelled(case: Case, facts: Facts) -> Iterator[Finding]:
    image = facts.images.get("image")
    if image and image.sampled and all(channel.like_mask for channel in image.sampled):
        message = "it has no mask, and looks like one itself. Name it as the other masks are, or move it away."
        yield finding(case, "unnamed masks", message, error=True)


def _is_not_finite(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_not_finite, value))
    return isinstance(value, float) and not math.isfinite(value)


def file_notes(case: Case, facts: Facts) -> Iterator[Finding]:
    """Tell what the readers decided about a case's files, once for each kind."""
    told = set()
    for key, file in (*facts.images.items(), ("label", facts.mask)):
        for kind, note in file.file_notes.items() if file else ():
            if kind not in told:
                told.add(kind)
                yield finding(case, kind, f"the {key} {note}", error=False)


def check_image(case: Case, key: str, image: ImageFacts, expected: Expectations) -> Iterator[Finding]:
    if image.not_finite:
        message = f"the {key} has {plural(image.not_finite, 'NaN or infinite voxel')}, which would corrupt the weights."
        yield finding(case, "not finite", f"{message} Replace them, or leave the case out.", error=True)
    if key != "image":
        return
    if expected.dimensions not in (None, len(image.shape)):
        message = (
            f"the image is {len(image.shape)}D ({times(image.shape)}) but the bundle takes {expected.dimensions}D."
        )
        yield finding(case, "dimensions", f"{message} Choose a bundle that fits, or convert the image.", error=True)
        return
    if expected.channels not in (None, image.channels):
        message = f"the image has {plural(image.channels, 'channel')} but the bundle takes {expected.channels}."
        remedy = "Give one file for each modality that the bundle takes, or adapt it with --channels auto."
        yield finding(case, "channels", f"{message} {remedy}", error=True)
    if image.low == image.high and not image.not_finite:
        message = f"every voxel of the image is {image.low:g}, so it shows nothing. Export it again, or leave it out."
        yield finding(case, "blank", message, error=expected.crops_foreground)  # Nothing would be left of it.
    elif miss := misses_window(image, expected):
        remedy = f"Give unscaled scans, pass --adapt, or {' '.join(_setting(id, 'N') for id in expected.window_ids)}."
        yield finding(case, "window", f"{miss}. {remedy}", error=False)
    if miss := misses_spacing(image, expected):
        remedy = f"Check the header's units, pass --adapt, or {_setting(expected.spacing_id, '[...]')}."
        yield finding(case, "spacing", f"{miss}. {remedy}", error=False)
    shape, spacing = _oriented(image, expected)
    wanted = expected.spacing
    # A bundle that pads has allowed for small images, so only one that would be mostly padding deserves a word.
    if expected.patch and is_small(image, expected, 0.5 if expected.patch.padded else 1):
        size = times(round(length) for length in _resampled(shape, spacing, wanted))
        if wanted:
            size += " after resampling"
        message = f"the image is {size} but the patch is {times(expected.patch.size)}"
        remedy = f"A smaller patch trains faster: {_setting(expected.patch.id, '[...]')}."
        yield finding(case, "small", f"{message}, so it is padded. {remedy}", error=False)


def _setting(id: str, value: str) -> str:
    return f"--set '{id}={value}'"


def misses_window(image: ImageFacts, expected: Expectations) -> str | None:
    """An image within a sliver of the window was scaled before. One with nothing below 0 is not in HU."""
    if not expected.window:
        return None
    low, high = expected.window
    if min(image.high, high) - max(image.low, low) >= 0.05 * (high - low) and not low < 0 <= image.low:
        return None
    own = f"its intensities run from {image.low:.4g} to {image.high:.4g}"
    return f"{own}, but the bundle scales those from {low:g} to {high:g}"


def misses_spacing(image: ImageFacts, expected: Expectations) -> str | None:
    spacing, wanted = _oriented(image, expected)[1], expected.spacing

    def is_far(usual: tuple[float, ...]) -> bool:
        return any(far(own, other, _FAR_SPACING) for own, other in zip(spacing or (), usual, strict=False))

    if spacing and wanted and is_far(wanted) and is_far(expected.planned_spacing or wanted):
        return f"its voxels are {times(spacing)} mm but the bundle resamples to {times(wanted)} mm"
    return None


def extent_of(image: ImageFacts, expected: Expectations) -> tuple[float, ...]:
    """Return the sides of the field of view along the axes that the network sees, in mm or else in pixels."""
    shape, spacing = _oriented(image, expected)
    return tuple(count * size for count, size in zip(shape, spacing or [1.0] * len(shape), strict=False) if count > 1)


def size_in(image: ImageFacts, voxels: int) -> float:
    """Return the size of so many voxels in mm³ or mm², or else as a share of the image."""
    return voxels * math.prod(image.spacing) if image.spacing else voxels / math.prod(image.shape)


def is_small(image: ImageFacts, expected: Expectations, share: float = 1, margin: float = -0.5) -> bool:
    """Tell whether an image, as it reaches the crop, is shorter than a share of the patch along any axis."""
    size = _resampled(*_oriented(image, expected), expected.spacing)
    patch = expected.patch.size if expected.patch else ()
    return any(own < share * wanted + margin for own, wanted in zip(size, patch, strict=False))


def far(one: float, other: float, factor: float) -> bool:
    return min(one, other) > 0 and max(one, other) >= factor * min(one, other)


def check_mask(case: Case, mask: MaskFacts, counts: Counter[int], expected: Expectations) -> Iterator[Finding]:
    if mask.mismatch:
        yield finding(case, "grid", mask.mismatch, error=True)
    if mask.not_finite:
        message = f"the label has {plural(mask.not_finite, 'NaN or infinite voxel')}. Set them to 0, or to a class."
        yield finding(case, "not finite", message, error=True)
    strict = expected.values_certain or expected.no_bundle
    if mask.fraction is not None:
        message = f"the label has fractional values such as {mask.fraction:.7g}, but classes are whole numbers."
        yield finding(case, "fraction", f"{message} Export it with nearest-neighbour interpolation.", error=strict)
    elif len(mask.counts) > limits.LABEL_VALUES:
        message = f"the label has more than {limits.LABEL_VALUES:,} values, as an image has. Give the mask instead."
        yield finding(case, "many values", message, error=strict)
    if mask.hides_channels and (expected.any_classes or expected.no_bundle):
        message = "its arrays seem to be 2D with channels, which a planned bundle would take for a volume."
        remedy = "Save the image as PNG or TIFF and its label as one map, or train a bundle that takes such arrays."
        yield finding(case, "array channels", f"{message} {remedy}", error=expected.any_classes)
    if mask.channels > 1 and expected.takes_label_map:
        message = f"the label has {mask.channels} channels, but one map of classes is needed. Merge them or, if they"
        message += " are slices, save both files with a third axis (in a TIFF, the axes ZYX)."
        yield finding(case, "mask channels", message, error=True)
    for note in mask.notes:
        yield finding(case, "overlap", note, error=False)


def check_values(
    case: Case, counts: Counter[int], expected: Expectations, names: Mapping[int, str]
) -> Iterator[Finding]:
    """Compare label values with the bundle's classes, or without a bundle with those that the data describes."""
    known = expected.values or (expected.no_bundle and names and {0, *names})
    if expected.labels.by_region or not known or not (outside := counts.keys() - known):
        return
    free = min(set(known) - counts.keys() - {0}, default=0)
    remedy = f"Map it, as in --label-map {min(outside)}={free}"
    remedy += f", leave it out with --ignore-label {min(outside)}" if len(outside) == 1 else ""
    taken = listed(known, expected.labels.by_value)
    have = f"the label has {listed(outside, names)}"
    if expected.values_certain:
        message = f"{have}, but the bundle takes {taken}. {remedy}, or correct the label."
        message += " To learn these classes, pass --classes auto."
    elif expected.values:
        # A map could undo the work of the bundle's own code, so none is advised untried.
        message = f"{have}, but the bundle has {taken}, unless its own code converts them."
        message += " `bt train` tries the labels through its transforms before it starts."
    else:
        message = f"{have}, but the data describes {listed(known, names)}. {remedy}, or correct the description."
    yield finding(case, "values", message, error=expected.values_certain)


def _oriented(image: ImageFacts, expected: Expectations) -> tuple[tuple[int, ...], tuple[float, ...] | None]:
    wanted = [_WORLD_AXES.get(letter, -1) for letter in str(expected.orientation)]
    if not image.axes or not image.spacing or sorted(wanted) != sorted(image.axes):
        return image.shape, image.spacing
    order = [image.axes.index(axis) for axis in wanted]
    return tuple(image.shape[axis] for axis in order), tuple(image.spacing[axis] for axis in order)


def _resampled(
    shape: tuple[int, ...], spacing: tuple[float, ...] | None, wanted: tuple[float, ...] | None
) -> list[float]:
    """MONAI's Spacing keeps the distance between the outer voxels' centres."""
    steps = zip(shape, spacing or [1.0] * len(shape), [*(wanted or ()), *[0.0] * len(shape)], strict=False)
    return [(size - 1) * own / target + 1 if target > 0 else size for size, own, target in steps]
