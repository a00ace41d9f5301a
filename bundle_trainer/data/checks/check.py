"""Check every case of a split in one pass, and sum the dataset up in a few numbers."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median_low
from typing import Any

from bundle_trainer.data.case import Case, ChannelProfile, ClassShare, Finding, Profile, Split, Spread
from bundle_trainer.data.checks import case_checks, set_checks
from bundle_trainer.data.checks.anatomy import Anatomy
from bundle_trainer.data.checks.class_checks import (
    IMPLAUSIBLE,
    Drawn,
    check_annotators,
    check_consistent,
    check_plausible,
)
from bundle_trainer.data.checks.facts import ChannelFacts, ImageFacts
from bundle_trainer.data.checks.source_checks import check_numbering
from bundle_trainer.data.checks.survey import Survey, SurveyRequest
from bundle_trainer.data.checks.synonym_checks import check_synonyms, check_unused_synonyms
from bundle_trainer.data.checks.undrawn_checks import check_undrawn, usual_step
from bundle_trainer.data.columns import check_columns, column_profiles
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.object_files import object_files
from bundle_trainer.data.formats.one_hot import are_channels
from bundle_trainer.data.formats.segments import match_segments, names_in_mask
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.legends import Legend, named_by_files
from bundle_trainer.data.names import paths, scan_suffix, structures
from bundle_trainer.data.numbered import ObjectFacts, check_objects, describe_objects
from bundle_trainer.data.undrawn import states_drawn
from bundle_trainer.data.unlabelled import count_patients
from bundle_trainer.settings import Settings
from bundle_trainer.wording import listed


def profile(
    split: Split, by_case: Mapping[str, ImageFacts], counts: Mapping[str, Counter[int]], names: Mapping[int, str]
) -> Profile:
    cases, images = (*split.train, *split.val), list(by_case.values())
    grouped = any(case.group is not None for case in cases)
    has_masks = not any(isinstance(case.fields.get("label"), int | float) for case in cases)
    voxels, present = Counter[int](), Counter[int]()
    examples: dict[int, str] = {}
    sizes: dict[int, list[float]] = defaultdict(list)
    # Those with the most values come last, so that few cases show all of them.
    for name, count in sorted(counts.items(), key=lambda item: len(item[1])):
        examples |= dict.fromkeys(count, name)
        voxels.update(count)
        present.update(count.keys())
        for value in filter(None, count) if has_masks and name in by_case else ():
            sizes[value].append(float(f"{case_checks.size_in(by_case[name], count[value]):.4g}"))
    return Profile(
        train=len(split.train),
        val=len(split.val),
        groups=count_patients(cases) if grouped else None,
        channels=tuple(sorted({image.channels for image in images})),
        shape=_spread([image.shape for image in images]),
        spacing=_spread([image.spacing for image in images if image.spacing]),
        intensity=_spread([(image.low, image.high) for image in images]),
        empty_masks=sum(set(counts.get(case.name, ())) == {0} for case in cases) if has_masks else None,
        classes=tuple(
            ClassShare(
                value,
                names.get(value),
                present[value],
                voxels[value] if has_masks else None,
                examples[value],
                (min(sizes[value]), max(sizes[value])) if sizes[value] else (),
            )
            for value in sorted(present)
        ),
        each_channel=tuple(map(_channel, zip(*(image.sampled for image in images), strict=False))),
        columns=column_profiles(split, cases),
    )


def _channel(images: Sequence[ChannelFacts]) -> ChannelProfile:
    intensity = _spread([(image.low, image.high, image.high - image.low) for image in images])
    assert intensity
    dense, roughness = (round(max(getattr(image, name) for image in images), 3) for name in ("dense", "roughness"))
    return ChannelProfile(intensity, sum(image.like_mask for image in images), dense, roughness)


def _spread(rows: Sequence[Sequence[float]]) -> Spread | None:
    if not rows:
        return None
    length = Counter(map(len, rows)).most_common(1)[0][0]
    axes = list(zip(*(row for row in rows if len(row) == length), strict=True))
    return Spread(tuple(map(min, axes)), tuple(map(median_low, axes)), tuple(map(max, axes)))


@dataclass(frozen=True)
class Check:
    """The outcome of a check. The split carries all findings, errors first. The other facts go by case."""

    split: Split
    images: Mapping[str, ImageFacts] = field(default_factory=dict)
    anatomies: Mapping[str, Anatomy] = field(default_factory=dict)
    objects: Mapping[str, ObjectFacts] = field(default_factory=dict)

    @property
    def profile(self) -> Profile:
        assert self.split.profile
        return self.split.profile

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.split.findings

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    def to_json(self) -> dict[str, Any]:
        return {
            "cases": [dict(case.fields) for case in (*self.split.train, *self.split.val)],
            "unlabelled": [dict(case.fields) for case in self.split.unlabelled],
            "findings": [asdict(finding) for finding in self.findings],
            "profile": asdict(self.profile),
            "grouped_by": self.split.grouped_by,
            "notes": list(self.split.notes),
            "skipped": [asdict(finding) for finding in self.split.skipped],
        }


def check_split(
    split: Split,
    settings: Settings,
    expected: Expectations,
    survey: Survey | None = None,
    studied: Collection[str] = (),
) -> Check:
    """Judge each case by itself, against the bundle and against the others.

    Only what `survey` lacks is read. The cases that are named in `studied` have their anatomy measured too.
    """
    cases, unlabelled = list(split.cases), {case.name for case in split.unlabelled}
    segments = match_segments(split.segments, expected.labels.by_value, settings.label_map)
    in_files = {value: name for name, value in segments.items() if value} or dict(split.classes)
    names = {value: name for value, name in in_files.items() if LabelMap(settings.label_map)(value) == value}
    requests = [_request(case, expected, settings.align_images, case.name in studied) for case in cases]
    usual = [key for key in ("image", "label") if expected.no_bundle and any(key in case.fields for case in cases)]

    has_masks = any(request.mask for request in requests)

    findings = [*split.findings, *_unused(segments)]
    images: dict[str, ImageFacts] = {}
    anatomies: dict[str, Anatomy] = {}
    masks: list[Drawn] = []
    ignored = 0
    counts, seen = {}, set[int]()
    measured = (survey or Survey()).facts_of(requests, segments, settings.align_labels)
    for case, request, facts in zip(cases, requests, measured, strict=True):
        if case.name in unlabelled:
            findings += case_checks.check_unlabelled(case, facts)
        else:
            findings += case_checks.check_fields(case, expected, usual)
        findings += _unread(case, request, expected, has_masks)
        findings += [case_checks.finding(case, "unreadable", fault, error=True) for fault in facts.faults]
        findings += case_checks.file_notes(case, facts)
        for key, image in facts.images.items():
            image = case_checks.as_taken(image, expected, case)
            images.setdefault(case.name, image)
            findings += case_checks.check_image(case, key, image, expected)
        counts[case.name] = case_checks.label_counts(case, facts.mask, settings.label_map, bool(expected.values))
        if facts.anatomy and request.with_anatomy:
            anatomies[case.name] = facts.anatomy
        if facts.mask:
            masks.append(Drawn(case, facts.mask, counts[case.name]))
            seen |= facts.mask.counts.keys()
            findings += case_checks.check_mask(case, facts.mask, counts[case.name], expected)
        if settings.ignore_label is not None:
            ignored += counts[case.name].pop(settings.ignore_label, 0)
        if not facts.mask or facts.mask.fraction is None:
            findings += case_checks.check_values(case, counts[case.name], expected, names)
    split = set_checks.without_copies(split, images)
    findings += set_checks.check_repeats(split, images, counts)
    findings += set_checks.check_alike(cases, images, expected)
    findings += set_checks.check_palettes([(mask.case, mask.facts.palette) for mask in masks])
    empty, notes = set_checks.check_empty(split, masks, images, expected)
    if settings.ignore_label in (expected.values or ()):  # Planning refuses that, and says why.
        empty = []
    findings += empty
    objects = {mask.case.name: mask.facts.objects for mask in masks}
    if expected.labels.numbered:
        findings += check_objects(objects)
        notes.append(describe_objects(objects))
    else:
        findings += _check_object_folders(masks) or _check_mask_values(masks, names, settings, expected)
        if settings.classes in (None, "auto") and not settings.regions:
            findings += check_annotators(masks, segments, LabelMap(settings.label_map))
            if (expected.no_bundle or expected.any_classes or settings.classes) and not are_channels(segments):
                by_look = "classes" not in settings.undrawn and not any(states_drawn(case.fields) for case in cases)
                findings += check_synonyms(masks, segments, LabelMap(settings.label_map), by_look)
        findings += check_unused_synonyms(masks, segments)
        if expected.no_bundle or expected.any_classes or expected.labels.are_masks:
            findings += check_undrawn(masks, {**expected.labels.by_value, **names}, settings)
    findings += set_checks.check_uncertain(cases, expected)
    findings += check_columns(split)
    findings += set_checks.check_regions(counts, expected)
    renumbered = [*set_checks.check_names(in_files, settings.label_map, expected)]
    if not in_files:
        named = named_by_files(cases, seen, Legend.of(expected.labels))
        by_files = set_checks.check_names(named, settings.label_map, expected)
        renumbered = [Finding("error", None, f"By the masks' names, {one.message}", "mask names") for one in by_files]
    if renumbered:  # It knows the better map.
        findings = [*(finding for finding in findings if finding.kind != "values"), *renumbered]
    if not any(finding.kind in (IMPLAUSIBLE, "classes") for finding in findings):  # More cases would be no remedy.
        findings += set_checks.check_classes(split, counts, expected, names)
    if seen and (idle := LabelMap(settings.label_map).idle(seen)):
        message = f"--label-map maps {listed(idle, {})}, but the masks hold {listed(seen, {})}."
        findings.append(Finding("warning", None, f"{message} Check the map."))
    if seen and settings.ignore_label is not None and not ignored:
        message = f"The label {settings.ignore_label} is to be ignored, but the masks hold {listed(seen, {})}."
        findings.append(Finding("warning", None, f"{message} Check that value."))

    # Resampling rounds, so an image within a voxel of the patch may or may not fit.
    margin = 1 if expected.spacing else 0
    fits = len(images) == len(cases) and not any(
        case_checks.is_small(one, expected, 1, margin) for one in images.values()
    )
    ordered = tuple(sorted(findings, key=lambda finding: finding.severity != "error"))
    summary = profile(split, images, counts, {**expected.labels.by_value, **names})
    extent = _spread([case_checks.extent_of(image, expected) for image in images.values()])
    palette = {colour: value for mask in masks for value, colour in mask.facts.palette.items()}
    if segments and settings.label_map:
        summary = replace(summary, segment_values=_only_in_segments(masks, seen))
    summary = replace(summary, raw_values=tuple(sorted(seen)), extent=extent, palette=tuple(sorted(palette.items())))
    contents, of_unlabelled = (
        tuple(filter(None, (images[case.name].content for case in side if case.name in images)))
        for side in (split.train, split.unlabelled)
    )
    checked = replace(split, findings=ordered, fits_patch=fits, profile=summary, trained_contents=contents)
    checked = replace(checked, slice_step=usual_step(masks), unlabelled_contents=of_unlabelled)
    validated = {case.name: images[case.name].content for case in split.val if case.name in images}
    checked = replace(checked, notes=(*split.notes, *notes), validated_contents=validated)
    return Check(checked, images, anatomies, objects)


def _check_object_folders(masks: Sequence[Drawn]) -> list[Finding]:
    """The place of a file in its folder is no class."""
    values = set[int]().union(*(mask.values for mask in masks))
    labels = (file for mask in masks for file in paths(mask.case.fields["label"]))
    if len(values) < 2 or not (folder := next((file for file in labels if object_files(Path(file))), None)):
        return []
    most = max(max(mask.facts.counts, default=0) for mask in masks)
    remedy = f"To tell objects apart, pass --task instances. To learn all as one class, pass --label-map 1..{most}=1."
    return [Finding("error", None, f"{folder} is read as a mask for each object. {remedy}", IMPLAUSIBLE)]


def _check_mask_values(
    masks: Sequence[Drawn], names: Mapping[int, str], settings: Settings, expected: Expectations
) -> list[Finding]:
    mapped, are_open = LabelMap(settings.label_map), expected.no_bundle or expected.any_classes
    masks = [one for one in masks if one.facts.fraction is None and one.facts.channels == 1 and not one.facts.mismatch]
    are_stated = settings.classes not in (None, "auto") or settings.regions or names
    if (are_open or settings.classes == "auto") and not are_stated and (doubts := list(check_plausible(masks, mapped))):
        return doubts
    if not (are_open or expected.labels.are_masks):
        return []
    renumbered = list(check_numbering(masks, settings)) if settings.classes in (None, "auto") else []
    return renumbered or list(check_consistent(masks, mapped))


def _only_in_segments(masks: Sequence[Drawn], seen: set[int]) -> tuple[int, ...]:
    def is_plain(label: Any) -> bool:
        return not structures(label) and all(names_in_mask(Path(file)) is None for file in paths(label))

    plain = {value for mask in masks if is_plain(mask.case.fields["label"]) for value in mask.facts.counts}
    return tuple(sorted(seen - plain)) if plain else ()


def _request(case: Case, expected: Expectations, align_images: bool, with_anatomy: bool) -> SurveyRequest:
    """Choose what to read: the fields that the bundle loads, as far as their format is one of ours."""
    fields = {}
    for key in sorted(expected.loaded or case.fields, key=lambda key: key != "image"):
        files = paths(case.fields.get(key))
        named = key in ("image", "label") or expected.loaded
        # A TIFF that the bundle's own code opens may be a whole slide.
        if expected.loaded == () and any(scan_suffix(file).startswith(".tif") for file in files):
            continue
        if files and all(scan_suffix(file) or (named and _is_series(Path(file))) for file in files):
            fields[key] = files
    mask = fields.pop("label", []) if expected.label_is_mask else []
    label = mask and (dict(structures(case.fields["label"])) or mask)
    return SurveyRequest(fields, label, align_images, with_anatomy, expected.labels.numbered)


def _is_series(path: Path) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and is_dicom(path))  # noqa: PTH112, PTH113


def _unread(case: Case, request: SurveyRequest, expected: Expectations, has_masks: bool) -> Iterator[Finding]:
    """Report the files that should be read and were not."""
    read = {*request.images, "label"} if request.mask else set(request.images)
    loaded = expected.loaded or (("image", "label") if has_masks else ("image",))
    for key in [key for key in dict.fromkeys((*(expected.loaded or ()), "image", "label")) if key not in read]:
        value = case.fields.get(key)
        files, needed = paths(value), key in loaded
        if missing := [file for file in files if not os.path.exists(file)]:  # noqa: PTH110
            message = f"{missing[0]} is missing. Restore it, or correct its path."
            yield case_checks.finding(case, "unreadable", message, error=True)
        elif files and needed:
            message = f"its {key}, {Path(files[0]).name}, is not checked: a bundle must read that format itself."
            yield case_checks.finding(case, "unchecked", message, error=False)
        elif needed and value not in (None, "", []) and (key in expected.fields or expected.no_bundle):
            message = f"its {key} is {str(value)[:80]!r}, but a file is needed. Give the path of one."
            yield case_checks.finding(case, "no file", message, error=True)
        elif key == "label" and key in expected.fields and not needed and isinstance(value, str) and value:
            message = f"its label is {value!r}, but the bundle takes the number of a class."
            message += " Give that, without quotes, or another bundle."
            yield case_checks.finding(case, "no class", message, error=True)


def _unused(segments: dict[str, int]) -> Iterator[Finding]:
    if unused := [name for name, value in segments.items() if not value]:
        message = f"No class is named like these segments, so they count as background: {', '.join(unused)}."
        yield Finding("warning", None, f"{message} Rename any that should count.")
