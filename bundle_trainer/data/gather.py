"""Give listed cases their labels and groups, and divide them into training and validation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from bundle_trainer.data import splits
from bundle_trainer.data.case import Case, DicomFacts, Finding, Listing, PredefinedSplit, Split
from bundle_trainer.data.categories import (
    DOUBTFUL_FOLDERS,
    TWO_NAMES,
    check_categories,
    ignored_cases,
    map_category,
    merged_classes,
    number_categories,
    with_whole_classes,
)
from bundle_trainer.data.channels.clues import Tokens, tokens, unified
from bundle_trainer.data.channels.clues import modality as known_modality
from bundle_trainer.data.columns import guess_kind, read_columns
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.finding_lists import in_columns, lists_findings
from bundle_trainer.data.formats.segments import match_segments, number_segments
from bundle_trainer.data.groups import assign_groups, name_apart, patient_field
from bundle_trainer.data.identities import BY_NAMES, PatientIds, identify
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.leaks import (
    ask_of_columns,
    ask_of_largest_group,
    ask_of_names,
    groups_on_both_sides,
    patients_in_test,
)
from bundle_trainer.data.names import main_path, paths, stem
from bundle_trainer.data.patient_names import with_found_patients, with_wider_patients
from bundle_trainer.data.patient_tables import with_column, with_other_ids
from bundle_trainer.data.spacing import check_spacing
from bundle_trainer.data.structures import number_channels
from bundle_trainer.data.unlabelled import (
    count_patients,
    learning_from,
    left_out,
    not_learning_from,
    set_apart,
    unlabelled_places,
    with_more,
)
from bundle_trainer.data.validation_cases import first_sides, has_few_masks, own_fold, seed_of, sides_after
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.wording import plural

# Too broad or too short to order a model's channels by, but enough to tell scans apart.
_OTHERS = {"mr": "mr", "mri": "mr", "pt": "pet", "cbct": "cbct", "spect": "spect"}
IGNORED_CASES = "ignored cases"
_IN_COLUMNS = ("findings", "measurements")


def modality_in(parts: Tokens) -> str | None:
    return known_modality(parts) or next((_OTHERS[part] for part in reversed(parts) if part in _OTHERS), None)


def _without_modality(parts: Iterable[str]) -> Tokens:
    return tuple(part for part in parts if not modality_in((part,)))


def _named_modalities(names: Collection[Tokens]) -> dict[Tokens, str]:
    """`pt_16` is a patient, unless there is a `ct_16` too."""
    named = {name: own for name in names if (own := modality_in(name))}
    numbered = {name for name in named if any(one == "pt" and other.isdecimal() for one, other in pairwise(name))}
    others = {_without_modality(name) for name in named.keys() - numbered}
    patients = {name for name in numbered if _without_modality(name) not in others}
    rest = {name: modality_in(tuple(part for part in name if part != "pt")) for name in patients}
    return {name: found for name, found in (named | rest).items() if found}


def check_pooling(
    cases: Sequence[Case], patients: Mapping[str, str], headers: Mapping[str, DicomFacts], asked: bool
) -> Iterator[Finding]:
    """Refuse it, or warn if a list or `--images` has `asked` for these scans. `patients` go by the image's path."""
    by_patient: dict[object, dict[str, str]] = defaultdict(dict)
    images = [files[0] for case in cases if len(files := paths(case.fields.get("image"))) == 1]
    parts = {image: list(map(tokens, (stem(image), *reversed(image.split("/")[-4:-1])))) for image in images}
    modalities = _named_modalities({name for names in parts.values() for name in names})
    for image, names in parts.items():
        named = next(filter(None, map(modalities.get, names)), None)
        declared = headers[image].modality.lower() if image in headers else ""
        own = _OTHERS.get(declared, declared) if declared not in ("", "mr") else named or declared
        if own:
            rest = _without_modality(part for name in names for part in name)
            by_patient[patients.get(image, rest)].setdefault(own, image)
    mixed = max(by_patient.values(), key=len, default={})
    if len(mixed) < 2:
        return
    shown = ", ".join("/".join(Path(image).parts[-3 if image in headers else -2 :]) for image in mixed.values())
    fact = f"A patient's scans are of different modalities ({', '.join(mixed)}), as in {shown}."
    if asked:
        yield Finding("warning", None, f"{fact} Each is a case, and all reach the network as one channel.", "pooled")
        return
    first, second = (_selector(own, image) for own, image in list(mixed.items())[:2])
    raise InputError(
        f"{fact} They are not pooled as one channel unasked. Choose one with --images {first}, or take several as "
        f"channels with --images {first} --images {second}. To pool them, pass --images '*'."
    )


def _selector(own: str, image: str) -> str:
    """Return the word that stands for a modality in a scan's path. Without one, DICOM's header is read for it."""
    parts = [part for name in image.split("/")[-4:] for part in tokens(name)]
    return next((part for part in reversed(parts) if _OTHERS.get(part, unified([part])[0]) == own), own)


def gather_split(
    given: Listing,
    apart: Listing,
    settings: Settings,
    expected: Expectations,
    *,
    validate: bool,
    known: Mapping[int, str] | None,
    without: Collection[str],
    scored: bool,
    more: Sequence[Case] = (),
    tested: Sequence[Case] = (),
    earlier: Split | None = None,
    needs_score: bool = False,
) -> Split:
    """Return the cases of `--data` and `--val-data` on their sides, less those named in `without`.

    `scored` cases have been listed for the channels of a trained model. `more` are the scans of `--unlabelled`, and
    `tested` the test cases that scans without a mask must stay apart from. The cases of an `earlier` run keep their
    sides. Unless the command `needs_score`, few masks among many scans all train.
    """
    classes, findings = merged_classes([given.classes, apart.classes])
    read = _read_labels(
        [*given.cases, *apart.cases], given.columns or apart.columns, classes, known, settings, expected
    )
    cases, categories, label_kind = list(read.train), dict(read.classes), read.label_kind
    findings += read.findings
    sources = (*settings.data, *settings.val_data)
    every = with_column([*name_apart(cases), *given.tested], sources, settings.group_by)
    given = replace(given, tested=tuple(every[len(cases) :]))
    cases, ungrouped = assign_groups(every[: len(cases)], settings.group_by)
    if ignored := ignored_cases(cases, None if label_kind == "findings" else settings.ignore_label):
        if len(ignored) == len(cases):
            raise InputError(f"Every case has the label {settings.ignore_label}, which is ignored. Give other cases.")
        message = f"Left out: {len(ignored)} of {len(cases)} cases, whose label {settings.ignore_label} is ignored."
        findings.append(Finding("warning", None, message, IGNORED_CASES))
        without = {*without, *ignored}
    findings += [*given.findings, *apart.findings]
    if settings.classes not in (None, "auto"):  # The user has said what the classes are.
        findings = [finding for finding in findings if finding.kind not in (TWO_NAMES, DOUBTFUL_FOLDERS)]
    elif not (expected.whole_classes or expected.no_bundle):
        findings = [finding for finding in findings if finding.kind != DOUBTFUL_FOLDERS]
    findings += [one for one in ungrouped if one.case not in without and (settings.group_by or not scored)]

    headers = {**given.headers, **apart.headers}
    identities = identify(cases, sources, headers)
    asked = bool(settings.images or scored or any(case.origin for case in cases))
    findings += check_pooling(cases, identities.patients, headers, asked)
    field = patient_field(cases)
    grouped_by = f"the field {field}" if field and not settings.group_by else None
    finds_patients = not (settings.group_by or field)
    freely = not (scored or given.held_out or given.folds or apart.cases)
    if finds_patients:
        cases, grouped_by = _with_patients(cases, identities, unlabelled_places(cases, expected), freely)
    elif grouped_by:
        cases, grouped_by = with_wider_patients(cases, identities, grouped_by)

    count = len(given.cases)
    given, apart = _kept(given, cases[:count], without), _kept(apart, cases[count:], without)
    if not categories and label_kind not in ("classes", "findings"):  # Those go by no distance.
        findings += check_spacing([*given.cases, *apart.cases])
    given, scans, reserved = set_apart(given, unlabelled_places(given.cases, expected), own_fold(given, settings))
    apart, unscored, _ = set_apart(apart, unlabelled_places(apart.cases, expected), None)
    cases = [*given.cases, *apart.cases]
    learns = (expected.no_bundle or expected.takes_unlabelled) and not scored and settings.unlabelled != "none"
    scans = with_more(scans, [case for case in more if case.name not in without], cases)
    notes = [f"Left out: {plural(given.tests, 'test image')}, for `bt evaluate --split test`."] if given.tests else []
    notes += [*given.notes, *apart.notes]
    segments = number_segments(cases, classes, expected.labels.names, earlier.classes if earlier else {})
    segments = match_segments(segments, {}, settings.label_map)
    segments = segments or (number_channels(cases) if expected.takes_label_map else {})
    classes = {value: name for name, value in segments.items() if value} | (categories or classes)
    classes = {value: name for value, name in classes.items() if not _is_ignored(value, settings)}

    if not validate:
        train, val = given.cases, tuple[Case, ...]()
    elif earlier:
        train, val = sides_after(earlier, given, apart, settings, notes, grouped_by)
    elif learns and scans and not needs_score and has_few_masks(given, settings):
        train, val = given.cases, ()
        notes.append(
            f"The masks are of {plural(count_patients(train), 'patient')}, too few to spare any for a score that could "
            "rank epochs. All train, and the last epoch is kept. For a rough score, pass --val-split 0.2."
        )
    else:
        train, val = first_sides(given, apart, settings, findings)
    findings += groups_on_both_sides(train, val, settings)
    if validate:
        findings += patients_in_test(train, given.tested, settings, grouped_by)
    if finds_patients:
        every, start, end = with_other_ids([*train, *val, *given.tested], sources), len(train), len(train) + len(val)
        asked_of = partial(ask_of_columns, every[:start], only_wider=identities.is_certain)
        findings += [*asked_of(every[start:end], "validation")] or asked_of(every[end:], "test")
        findings += ask_of_names(train, val, identities, freely and not grouped_by)
        findings += ask_of_largest_group((*train, *val)) if val and freely and grouped_by == BY_NAMES else []
    if settings.limit:
        seed, kept = seed_of(settings), min(settings.limit / max(len(train), 1), 1)
        val = splits.sample(val, min(settings.limit, max(1, round(len(val) * kept))), seed)
        train = splits.sample(train, settings.limit, seed)
    split = replace(read, train=_sorted(train), val=_sorted(val), findings=tuple(findings), notes=tuple(notes))
    split = replace(split, classes=classes, segments=segments, grouped_by=grouped_by)
    if learns and scans:
        held = (*val, *reserved, *unscored, *tested, *(earlier.val if earlier else ()))
        split = learning_from(split, scans, held, more, settings, seed_of(settings))
    else:
        split = not_learning_from(split, scans, settings, blames_bundle=not (scored or expected.any_classes))
    split = left_out(split, unscored, "They cannot validate.") if unscored and not scans else split
    return replace(split, notes=()) if scored else split


def _read_labels(
    cases: list[Case],
    columns: tuple[str, ...],
    classes: Mapping[int, str],
    known: Mapping[int, str] | None,
    settings: Settings,
    expected: Expectations,
) -> Split:
    """Return all cases as one side, with numbers for the labels that are no masks."""
    label_kind, outputs = expected.labels.listed_kind, expected.columns
    whole_classes = expected.whole_classes or expected.no_bundle  # Then a label of 1.0 becomes 1.
    if len(columns) > 1 and label_kind not in _IN_COLUMNS:  # Their cells are still text.
        label_kind = guess_kind(cases, columns, settings.ignore_label)
    if label_kind == "findings" and lists_findings(cases):
        cases, columns = in_columns(cases, outputs)
    if label_kind and label_kind in _IN_COLUMNS:
        cases, columns, findings = read_columns(cases, label_kind, columns or list(classes.values()), outputs, settings)
    else:
        findings = _taken_for_classes(cases, columns, settings) if whole_classes else []
        findings += check_categories(cases, settings, known or classes) if whole_classes else []
        columns = ()
    cases, categories, respelled = number_categories(cases, known or classes)
    cases = with_whole_classes(cases) if whole_classes and label_kind not in _IN_COLUMNS else cases
    return Split(
        tuple(map_category(case, settings.label_map) for case in cases),
        findings=(*findings, *respelled),
        classes=categories,
        label_kind=label_kind,
        columns=columns,
        has_named_labels=not all(map(str.isdecimal, categories.values())),
    )


def _with_patients(
    cases: list[Case], identities: PatientIds, unlabelled: set[int], freely: bool
) -> tuple[list[Case], str | None]:
    """Scans without a mask may be named otherwise, and must not hide the patients of the others."""
    grouped, sign = with_found_patients(cases, identities, freely)
    if sign or not unlabelled:
        return grouped, sign
    own, sign = with_found_patients([case for at, case in enumerate(cases) if at not in unlabelled], identities, freely)
    return [case if at in unlabelled else own.pop(0) for at, case in enumerate(cases)], sign


def _taken_for_classes(cases: Sequence[Case], columns: Sequence[str], settings: Settings) -> list[Finding]:
    if settings.task or guess_kind(cases, columns, settings.ignore_label) != "measurements":
        return []
    message = "The labels look like measurements, but are taken for classes. If they are, say so with --task "
    return [Finding("warning", None, f"{message}classification. If not, train without a bundle.", "measurements")]


def _is_ignored(value: int, settings: Settings) -> bool:
    return LabelMap(settings.label_map)(value) == settings.ignore_label


def _kept(listing: Listing, cases: Sequence[Case], without: Collection[str]) -> Listing:
    places = (place for place, case in enumerate(cases) if case.name not in without)
    return replace(listing, cases=tuple(cases)).only(places)


def join(listings: Sequence[Listing], skip_bad: bool) -> Listing:
    """Take several sources as one. A source that lacks a fold trains in it."""
    listings = list(map(_without_faults, listings)) if skip_bad else listings
    cases: list[Case] = []
    held_out: set[int] = set()
    folds = {number: PredefinedSplit() for listing in listings for number in listing.folds}
    for listing in listings:
        start = len(cases)
        cases += listing.cases
        held_out.update(start + place for place in listing.held_out)
        for number, sides in folds.items():
            own = listing.folds.get(number) or PredefinedSplit(tuple(range(len(listing.cases))))
            folds[number] = PredefinedSplit(
                sides.train + tuple(start + place for place in own.train),
                sides.val + tuple(start + place for place in own.val),
            )
    classes, findings = merged_classes(listing.classes for listing in listings)
    findings += [finding for listing in listings for finding in listing.findings]
    columns = next((listing.columns for listing in listings if listing.columns), ())
    headers = {image: facts for listing in listings for image, facts in listing.headers.items()}
    tests, tested = sum(listing.tests for listing in listings), tuple(case for each in listings for case in each.tested)
    notes = tuple(note for listing in listings for note in listing.notes)
    joined = Listing(tuple(cases), frozenset(held_out), folds, classes, tuple(findings), tests, columns, headers)
    return replace(joined, tested=tested, notes=notes)


def _without_faults(listing: Listing) -> Listing:
    """Leave out the cases that reading has found at fault. The errors stay, to be listed."""
    faulty = {finding.case for finding in listing.findings if finding.severity == "error" and finding.case}
    named = enumerate(name_apart(listing.cases))
    sound = listing.only(place for place, case in named if faulty.isdisjoint((case.name, case.origin)))
    images = (main_path(case.fields) for case in sound.cases) if sound.headers else ()
    return replace(sound, headers={image: sound.headers[image] for image in images if image and image in sound.headers})


def _sorted(cases: Sequence[Case]) -> splits.Cases:
    return tuple(sorted(cases, key=lambda case: case.name))
