"""Judge the cases against each other, and the two sides of the split."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np

from bundle_trainer.data.case import Case, Finding, Split, marks_of
from bundle_trainer.data.checks.case_checks import far, finding
from bundle_trainer.data.checks.class_checks import Drawn
from bundle_trainer.data.checks.facts import ImageFacts
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.layouts.pairing import SETTLE
from bundle_trainer.data.legends import Legend
from bundle_trainer.data.names import main_path, paths, stem
from bundle_trainer.data.unlabelled import unlike, with_only
from bundle_trainer.wording import first_few, listed, plural, times

_FAR_SPACING, _OTHER_UNIT = 4, 6
_FAR_INTENSITY = 8
RENUMBERED = "names"
_INTENSITY_GAP = 2
_Seen = list[tuple[Case, ImageFacts]]


def check_repeats(
    split: Split, images: Mapping[str, ImageFacts], counts: Mapping[str, Counter[int]]
) -> Iterator[Finding]:
    """Find the same scan twice, by its voxels, whatever its name, format, number type, flips or order of axes."""
    first: dict[str, Case] = {}
    trained = {case.name for case in split.train}
    pairs, flipped = [], set()
    for case in (case for case in (*split.train, *split.val) if case.name in images):
        same, unoriented = [first.setdefault(mark, case) for mark in marks_of(images[case.name].content)] or [case] * 2
        if same is not case:
            pairs.append((same, case))
        elif unoriented is not case and (case.group is None or case.group != unoriented.group):
            pairs.append((unoriented, case))
            flipped.add(case.name)
    clashing = {case.name for earlier, case in pairs if case.name not in flipped and _contradict(earlier, case, counts)}
    # Where a patient's slices were drawn twice, the two versions differ at the ends of a structure.
    if 2 * len(clashing) < len(pairs) and paths(pairs[0][0].fields.get("label")):
        clashing = set()
    for earlier, case in pairs:
        found = f"its image has the same voxels as that of {earlier.name}"
        found += ", flipped or rotated" * (case.name in flipped)
        if earlier.name in trained and case.name not in trained:
            remedy = "Remove one, or keep them together with --group-by."
            message = f"{found}, but that is a training and this a validation case (data leakage). {remedy}"
            yield finding(case, "leak", message, error=True)
        elif case.name in clashing:
            for one, other in ((earlier, case), (case, earlier)):
                message = f"its image has the same voxels as that of {other.name}, but another label."
                remedy = "Remove the one that is wrong."
                remedy += " If both hold, list them in one row, as in A|B." * bool(
                    one.category or split.label_kind == "findings"
                )
                yield finding(one, "contradiction", f"{message} {remedy}", error=True)
        elif not _share_a_file(earlier, case):
            yield finding(case, "repeat", f"{found}, so it counts twice. Remove one.", error=False)


def without_copies(split: Split, images: Mapping[str, ImageFacts]) -> Split:
    """Leave out each unlabelled scan whose voxels are those of a labelled case, and say how many remain."""
    contents = {name: image.content for name, image in images.items()}
    kept = unlike(split.unlabelled, (*split.train, *split.val), lambda case: contents.get(case.name))
    split = with_only(split, kept, "with the voxels of a case that has one")
    note = f"Training also learns from {plural(len(kept), 'scan')} without a mask. --unlabelled none turns that off."
    return replace(split, notes=(*split.notes, note)) if kept else split


def _contradict(one: Case, other: Case, counts: Mapping[str, Counter[int]]) -> bool:
    """Two annotators' masks differ a little. Cases of one file may each be about another point or prompt."""
    labels = [case.fields.get("label") for case in (one, other)]
    rest = [
        {
            key: value
            for key, value in case.fields.items()
            if key != "label" and (paths(value) or isinstance(value, list | dict))
        }
        for case in (one, other)
    ]
    if rest[0] != rest[1] and main_path(one.fields) == main_path(other.fields):
        return False
    if paths(labels):
        own, theirs = counts[one.name], counts[other.name]
        return any(max(own[value], theirs[value]) > 3 * min(own[value], theirs[value]) + 8 for value in {*own, *theirs})
    if isinstance(labels[0], list) and isinstance(labels[1], list) and not one.is_measured:
        return any(pair in ((0, 1), (1, 0)) for pair in zip(*labels, strict=False))
    if one.is_measured and None not in labels:
        return not np.allclose(np.array(labels[0]), np.array(labels[1]), rtol=0.1)
    return None not in labels and labels[0] != labels[1]


def check_empty(
    split: Split, masks: Sequence[Drawn], images: Mapping[str, ImageFacts], expected: Expectations
) -> tuple[list[Finding], list[str]]:
    """Return the findings and the notes on masks that show nothing. Most slices of a patient may well be so."""
    blank = {
        mask.case.name
        for mask in masks
        if not mask.values and mask.facts.fraction is None and not mask.facts.not_finite
    }
    empty = [mask.case for mask in masks if mask.case.name in blank]
    findings = []
    if split.train and (expected.no_bundle or expected.any_classes or expected.labels.are_masks):
        for side, cases, verb in (("training", split.train, "learned"), ("validation", split.val, "scored")):
            if cases and all(case.name in blank for case in cases):
                message = f"The mask of every {side} case is empty or ignored, so nothing can be {verb}."
                remedy = "Check the masks and --label-map, or split them otherwise."
                findings.append(Finding("error", None, f"{message} {remedy}", "nothing drawn"))
    volumes = [case for case in empty if case.name in images and images[case.name].shape[2:] not in ((), (1,))]
    if empty and (not volumes or len(volumes) > max(3, len(masks) / 10)):
        return findings, [f"{len(empty):,} of {plural(len(masks), 'mask')} are empty, and count as negatives."]
    message = "the label is empty, so the case is kept as a negative. Check that it should show nothing."
    return [*findings, *(finding(case, "empty", message, error=False) for case in empty)], []


def _share_a_file(one: Case, other: Case) -> bool:
    """Cases of one image that differ in another field, such as a prompt, repeat it on purpose."""
    return main_path(one.fields) == main_path(other.fields) and one.fields != other.fields


def check_alike(cases: list[Case], images: Mapping[str, ImageFacts], expected: Expectations) -> Iterator[Finding]:
    seen = [(case, images[case.name]) for case in cases if case.name in images]
    if unnamed := _unnamed_masks(seen):
        yield unnamed  # The cases differ because of that, so no other remedy would be right.
    elif seen:
        rank, channels = Counter((len(image.shape), image.channels) for _, image in seen).most_common(1)[0][0]
        yield from _odd_layouts(seen, rank, channels, expected)
        yield from _odd_spacings(seen, rank)
        if unlike_ct := list(_not_in_hounsfield_units(seen)):
            yield from unlike_ct
        elif not expected.scales_each_image:
            yield from _odd_intensities(seen, expected)


def _unnamed_masks(seen: _Seen) -> Finding | None:
    """Notice masks among cases without labels, where their names did not give them away."""
    masks = [case.name for case, image in seen if image.sampled and all(one.like_mask for one in image.sampled)]
    if not len(seen) / 4 <= len(masks) < len(seen):
        return None
    if any("label" in case.fields for case, _ in seen):
        return _class_of_masks(seen, set(masks))
    found = f"No case has a label, but {len(masks):,} of the {len(seen):,} images look like masks"
    return Finding("warning", None, f"{found}: {first_few(masks, 3)}. {SETTLE}", "unnamed masks")


def _class_of_masks(seen: _Seen, masks: Collection[str]) -> Finding | None:
    """A folder of masks under an unknown name would be a class, which is easily learnt and means nothing."""
    folders = defaultdict(list)
    for case, _ in seen:
        folders[case.category if not case.origin else None].append(case)
    for name, cases in folders.items():
        others = {stem(main_path(case.fields) or "") for case, _ in seen if case.category != name}
        are_twins = sum(
            case.name in masks and stem(main_path(case.fields) or "").startswith(tuple(others)) for case in cases[:50]
        )
        if name and are_twins > len(cases[:50]) / 2:
            return Finding(
                "error", None, f"The files in {name} look like the masks of the others. {SETTLE}", "unnamed masks"
            )
    return None


def _odd_layouts(seen: _Seen, rank: int, channels: int, expected: Expectations) -> Iterator[Finding]:
    for case, image in seen:
        rank_differs = len(image.shape) != rank and expected.dimensions is None
        if rank_differs or (image.channels != channels and expected.channels is None and not image.grey):
            message = (
                f"the image is {len(image.shape)}D with {plural(image.channels, 'channel')}, but most are {rank}D "
                f"with {channels}. Convert it, or leave it out."
            )
            yield finding(case, "unlike", message, error=expected.no_bundle and not image.picture)


def _odd_spacings(seen: _Seen, rank: int) -> Iterator[Finding]:
    spacings = [(case, image.spacing) for case, image in seen if image.spacing and len(image.spacing) == rank]
    usual = [median(axis) for axis in zip(*(sorted(spacing) for _, spacing in spacings), strict=True)]
    unplaced = {case.name for case, image in seen if image.unplaced}
    placed = [spacing for case, spacing in spacings if case.name not in unplaced]
    is_lost = bool(placed) and not any(np.allclose(spacing, 1, atol=0.02) for spacing in placed)
    for case, image in seen if spacings and rank == 3 else ():
        if not image.spacing and len(image.shape) == 3:
            message = (
                f"its file gives no voxel size, but others have such as {times(spacings[0][1])} mm. Save it like them."
            )
            yield finding(case, "lost header", message, error=True)
    for case, spacing in spacings:
        pairs = list(zip(sorted(spacing), usual, strict=True))
        if is_lost and case.name in unplaced:
            message = (
                "its header has the position and the 1 mm that programs write when they know none, but others have"
            )
            yield finding(
                case, "lost header", f"{message} voxels such as {times(placed[0])} mm. Restore it.", error=True
            )
        elif len(spacings) > 2 and not (is_lost and unplaced) and any(far(*pair, _FAR_SPACING) for pair in pairs):
            is_other_unit = all(far(*pair, _OTHER_UNIT) for pair in pairs)
            message = (
                f"its voxels are {times(spacing)} mm but the median is {times(usual)} mm. Check its header's units."
            )
            yield finding(case, "odd spacing", message, error=is_other_unit)


def _not_in_hounsfield_units(seen: _Seen) -> Iterator[Finding]:
    """Where most scans have air at about -1000, one without any value below 0 was saved on another scale."""
    with_air = sum(-1100 < image.sampled[0].low < -700 for _, image in seen if image.sampled)
    for case, image in seen if with_air >= max(2, len(seen) / 2) else ():
        if -10 < image.low < image.high:
            message = f"its intensities run from {image.low:.4g} to {image.high:.4g}, but {with_air:,} other cases are"
            yield finding(case, "odd intensity", f"{message} in Hounsfield units. Export it like those.", error=True)


def _odd_intensities(seen: _Seen, expected: Expectations) -> Iterator[Finding]:
    spans = sorted(image.high - image.low for _, image in seen)
    usual = median(spans)
    odd = [(case, image) for case, image in seen if far(image.high - image.low, usual, _FAR_INTENSITY)]
    # MRI has no unit. Where many cases differ, or others lead up to them, that is not the fault of a file.
    if len(seen) > 2 and len(odd) <= max(1, len(seen) // 8):
        gaps = [pair for pair in pairwise(spans) if far(*pair, _INTENSITY_GAP)]
        least = max((upper for lower, upper in gaps if lower < usual), default=0)
        most = min((lower for lower, upper in gaps if upper > usual), default=spans[-1])
        odd = [(case, image) for case, image in odd if not least <= image.high - image.low <= most]
        low, high = median(image.low for _, image in seen), median(image.high for _, image in seen)
        for case, image in odd:
            message = (
                f"its intensities run from {image.low:.4g} to {image.high:.4g}, but most cases' run from "
                f"{low:.4g} to {high:.4g}. Check that it was exported like the others."
            )
            # A window makes a blank of other units. A picture may just be dark.
            is_lost = bool(expected.window) and not (image.picture and 1 < image.high <= 255)
            yield finding(case, "odd intensity", message, error=is_lost)


def check_palettes(palettes: Sequence[tuple[Case, Mapping[int, str]]]) -> Iterator[Finding]:
    """A program that makes a palette for each file numbers only the colours that the file has."""
    first: dict[str, tuple[Case, int]] = {}
    for case, palette in palettes:
        for value, colour in palette.items():
            earlier, usual = first.setdefault(colour, (case, value))
            if value != usual:
                message = (
                    f"the colour {colour} is {value} in its label's palette, but {usual} in that of {earlier.name}."
                )
                yield finding(case, "palette", f"{message} Save all masks with one palette, or in grey.", error=True)
                break


def check_uncertain(cases: list[Case], expected: Expectations) -> Iterator[Finding]:
    """Beside a class 0, a label of -1 says that the class is not known. Where a bundle lacks it, each case says so."""
    labels = [case.fields.get("label") for case in cases]
    are_classes = expected.no_bundle or (expected.whole_classes if expected.values is None else -1 in expected.values)
    if are_classes and -1 in labels and 0 in labels and all(isinstance(label, int | None) for label in labels):
        first = cases[labels.index(-1)]
        found = f"The label is -1 in {plural(labels.count(-1), 'case')}, as in {first.origin or first.name}"
        remedy = "Give them one, as in --label-map=-1=1, or leave them out with --ignore-label -1."
        yield Finding("error", None, f"{found}, but classes count from 0. {remedy}", "uncertain")


def check_regions(counts: Mapping[str, Counter[int]], expected: Expectations) -> Iterator[Finding]:
    present = set[int]().union(*counts.values())
    if not (expected.labels.by_region and present):
        return
    if others := present.difference([0], *expected.labels.by_region.values()):
        message = f"No region holds {listed(others, {})}, which therefore counts as background."
        yield Finding("warning", None, f"{message} If it should not, add it to one, or pass --ignore-label.", "regions")
    for name, values in expected.labels.by_region.items():
        if present.isdisjoint(values):
            message = f"No case has a value of the region {name}, so it cannot be learned."
            yield Finding("warning", None, f"{message} The masks hold {listed(present, {})}.", "absent")


def check_names(names: Mapping[int, str], label_map: Mapping[int, int], expected: Expectations) -> Iterator[Finding]:
    """Find a class that the data and the bundle both name, but number differently. `names` are those of the files."""
    if expected.converts_labels and not (expected.labels.regions or expected.values_certain):
        return  # Its own code may renumber them, which only trying it can tell.
    mapped, bundle = LabelMap(label_map), Legend.of(expected.labels)
    named = mapped.names(names).items()
    after = Legend({value: name for value, name in named if value or expected.labels.are_classes})
    if moved := after.moves_to(bundle):
        first = next(iter(moved))
        wanted = {value: moved.get(mapped(value), mapped(value)) for value in sorted({*names, *label_map})}
        pairs = ",".join(f"{old}={new}" for old, new in wanted.items() if old != new)
        message = f"{after.names[first]} is {first} in the data{' as mapped' * bool(label_map)} but {moved[first]} in"
        remedy = f"Use --label-map {pairs}." if pairs else "Drop --label-map."
        if merged := [name for value, name in after.names.items() if value not in moved and value in moved.values()]:
            remedy = f"The bundle has no class {merged[0]}. To learn the data's classes, pass --classes auto."
            if not expected.labels.are_classes:
                dropped = (f"{old}=0" for old in wanted if mapped(old) not in moved and mapped(old) in moved.values())
                remedy += f" To take it for background, use --label-map {','.join(dropped)},{pairs}." * (not label_map)
        yield Finding("error", None, f"{message} the bundle. {remedy}", RENUMBERED)


def check_classes(
    split: Split, counts: Mapping[str, Counter[int]], expected: Expectations, names: Mapping[int, str]
) -> Iterator[Finding]:
    sides: dict[str, set[int]] = defaultdict(set)
    for side, cases in (("training", split.train), ("validation", split.val)):
        for case in cases:
            if counts[case.name]:
                sides[side].update(counts[case.name])
    anywhere = set().union(*sides.values())
    described = names if expected.no_bundle and not split.segments else ()  # An empty segment becomes no class.
    wanted = set(expected.labels.by_value if expected.values_certain else described) - {0}
    if sides and (nowhere := wanted - anywhere):
        message = f"No case has class {listed(nowhere, expected.labels.by_value or names)}, so it cannot be learned."
        remedy = "Add cases that have it, check --label-map, or pass --classes auto."
        yield Finding("warning", None, f"{message} {remedy}", "absent")
    for side, present in sides.items():
        if absent := (anywhere - present) & (expected.values or anywhere):
            outcome = "learned" if side == "training" else "scored"
            classes = listed(absent, {**expected.labels.by_value, **names})
            message = f"No {side} case has class {classes}, but the other side has"
            remedy = "Add cases that have it, or split with another --split-seed."
            yield Finding("warning", None, f"{message}, so it cannot be {outcome}. {remedy}", "absent")
