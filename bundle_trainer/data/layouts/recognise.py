"""Recognise what a `--data` path is, and read it. That includes nnU-Net's raw data and MONAI Label's datastore."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bundle_trainer.data.case import Finding, Listing, PredefinedSplit
from bundle_trainer.data.categories import merged_classes
from bundle_trainer.data.channels.clues import channel_names
from bundle_trainer.data.channels.naming import Channels, each_label
from bundle_trainer.data.channels.ordering import in_order
from bundle_trainer.data.discarded import without_excluded
from bundle_trainer.data.groups import name_apart
from bundle_trainer.data.layouts.datalist import class_names, lists_cases, read_datalist, read_json
from bundle_trainer.data.layouts.folders import read_folder
from bundle_trainer.data.layouts.label_tables import contradicting_tables
from bundle_trainer.data.layouts.medmnist import only_archive, read_medmnist
from bundle_trainer.data.layouts.tables import TABLES, NoHeader, read_table
from bundle_trainer.data.names import (
    DESCRIPTION,
    SUFFIXES,
    case_files,
    is_junk,
    naming_path,
    new_case,
    paths,
    scan_suffix,
    stem,
    visible_files,
)
from bundle_trainer.data.sidecars import lists_near, may_list_a_side, sides_within_training
from bundle_trainer.data.spacing import SPACING_FILES, with_spacing
from bundle_trainer.data.structures import check_structures
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.settings import Settings

SECTIONS = ("train", "val", "test")
TESTS_LEFT_OUT = "tests left out"


def read_nnunet(root: Path, test: bool = False) -> Listing | None:
    """Return None unless the images carry nnU-Net's channel numbers."""
    side = "Ts" if test else "Tr"
    images, masks = _scans(root / f"images{side}"), _scans(root / f"labels{side}")
    channels = defaultdict(list)
    for name, path in images.items():
        if name in masks or not (match := re.fullmatch(r"(.+)_\d{4}", name)):
            return None
        channels[match[1]].append(path)
    if channels.keys().isdisjoint(masks):
        return None
    description = read_json(root / DESCRIPTION) if (root / DESCRIPTION).is_file() else {}
    described = channel_names(root / DESCRIPTION)
    count = len(described) or max(map(len, channels.values()))

    cases = []
    for name in sorted(channels.keys() | masks.keys()):
        ending = scan_suffix((channels.get(name) or [masks[name]])[0])
        # A file that should be there is named all the same, so that the check reports it as missing.
        files = [
            images.get(f"{name}_{channel:04}", f"{root}/images{side}/{name}_{channel:04}{ending}")
            for channel in range(max(count, len(channels.get(name, ()))))
        ]
        fields = {"image": files if len(files) > 1 else files[0]} | ({"label": masks[name]} if name in masks else {})
        cases.append(replace(new_case(fields), name=name))
    if test:
        return Listing(tuple(cases), classes=class_names(description))
    folds, findings = _nnunet_folds(root, {case.name: place for place, case in enumerate(cases)})
    return Listing(
        tuple(cases),
        folds=folds,
        classes=class_names(description),
        findings=findings,
        tests=len(_scans(root / "labelsTs")),
    )


def _nnunet_folds(root: Path, places: dict[str, int]) -> tuple[dict[int, PredefinedSplit], tuple[Finding, ...]]:
    homes = (root, root.parent.parent / "nnUNet_preprocessed" / root.name)
    file = next((path for home in homes if (path := home / "splits_final.json").is_file()), None)
    if file is None:
        return {}, ()
    try:
        sides = [[list(map(str, fold[side])) for side in ("train", "val")] for fold in read_json(file)]
    except (KeyError, TypeError):
        raise InputError(f'{file} must list folds as {{"train": [...], "val": [...]}}. Correct or remove it.') from None
    findings = tuple(
        Finding("warning", name, f"{file.name} lists it, but imagesTr lacks it. Restore it, or ignore this.", "splits")
        for name in sorted({name for fold in sides for side in fold for name in side} - places.keys())
    )
    folds = [
        PredefinedSplit(*(tuple(places[name] for name in side if name in places) for side in fold)) for fold in sides
    ]
    return dict(enumerate(folds)), findings


def read_monai_label(root: Path) -> Listing | None:
    """Return None unless there is a `labels/final`. Labels that nobody submitted as final do not count."""
    if not (root / "labels" / "final").is_dir():
        return None
    images = _scans(root) or _scans(root / "images")
    masks = _scans(root / "labels" / "final")
    cases = tuple(new_case({"image": path, "label": masks[name]}) for name, path in images.items() if name in masks)
    if not cases:
        raise InputError(f"None of the {len(images)} images in {root} has a label in labels/final. Submit some first.")
    findings = [
        Finding("warning", name, "It has a final label but no image, so it is left out. Restore the image.", "image")
        for name in masks
        if name not in images
    ]
    cases += tuple(new_case({"image": path}) for name, path in images.items() if name not in masks)
    return Listing(cases, classes=_submitted_classes(root / "datastore_v2.json"), findings=tuple(findings))


def _submitted_classes(file: Path) -> dict[int, str]:
    try:
        finals = [one["labels"].get("final", {}) for one in read_json(file)["objects"].values()]
        return {int(one["idx"]): one["name"] for final in finals for one in final.get("info", {}).get("label_info", ())}
    except (InputError, KeyError, TypeError, AttributeError, ValueError):
        return {}  # The file is MONAI Label's own index, which it rebuilds; the scans do not depend on it.


def _scans(folder: Path) -> dict[str, str]:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return {stem(file): str(file) for file in files if scan_suffix(file) and not is_junk(file.name)}


def read_source(
    path: Path, settings: Settings, channels: Channels | None = None, section: str | None = None
) -> Listing:
    """With `channels`, the cases are for a trained model, and get its channels unless `--images` chooses others.

    `section` is `--split`. Without it, all but the test cases are read.
    """
    if section not in (None, *SECTIONS):
        raise InputError(f"--split cannot be {section!r}. {suggest(str(section), SECTIONS)}")
    read = _read_directory if path.is_dir() else _read_file
    try:
        listing = without_excluded(read(path, settings, channels, section == "test"), warns=bool(channels))
        listing = replace(listing, cases=tuple(with_spacing(listing.cases, path if path.is_dir() else path.parent)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Correct --data.") from None
    if section in ("train", "val"):
        places = range(len(listing.cases))
        listing = listing.only(place for place in places if (place in listing.held_out) == (section == "val"))
    if section and not listing.cases:
        raise InputError(f"{path} has no section, rows or folder for {section}. Drop --split, or give other data.")
    findings = [*listing.findings, *check_structures(name_apart(listing.cases), settings.undrawn)]
    if channels and listing.tests and not section:
        message = f"The test cases of {path.name} are left out. To take those, pass --split test."
        findings.append(Finding("warning", None, message, TESTS_LEFT_OUT))
    return replace(listing, findings=tuple(findings))


def _read_file(path: Path, settings: Settings, channels: Channels | None, test: bool) -> Listing:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of scans, a JSON list or a table.")
    labels = each_label(settings.labels)
    if path.suffix.lower() in TABLES:
        return read_table(path, settings.images, labels, channels, test)
    if path.suffix.lower() == ".npz":
        if settings.images or labels:
            raise InputError(f"{path} holds one kind of image and of label. Drop --images and --labels.")
        return read_medmnist(path, test)
    if path.suffix.lower() != ".json":
        raise InputError(
            f"{path} is no list of cases. Give a folder, or a file that ends in .json, .csv, .tsv, .xlsx or .npz."
            + f" If it is a scan, convert it to one of {', '.join(SUFFIXES)}." * (not scan_suffix(path))
        )
    if path.name == DESCRIPTION and read_nnunet(path.parent):
        return _read_directory(path.parent, settings.replace(images=(), labels=None), channels, test)
    return _read_list(path, settings.images, labels, channels, test)


def _read_list(
    path: Path, images: Sequence[str], labels: Sequence[str], channels: Channels | None, test: bool
) -> Listing:
    read = partial(read_datalist, path, images, labels, channels)
    return (_with_listed_sides(read, path.parent, test) if path.name == DESCRIPTION else None) or read(test)


def _read_store(root: Path, test: bool) -> Listing | None:
    return read_nnunet(root, test) or (None if test else read_monai_label(root))


def _with_listed_sides(read: Callable[[bool], Listing | None], root: Path, test: bool) -> Listing | None:
    """Let lists such as `test.txt` divide the training cases of a layout that has no split of that kind itself."""
    lists = [str(file) for file in visible_files(root) if may_list_a_side(file.name)]
    if not (lists or lists_near(root)) or not (listing := read(False)):
        return read(test)
    names = [Path(naming_path(case.fields) or case.name).parts[-2:] for case in listing.cases]
    has_tests = bool(listing.tests or _scans(root / "imagesTs"))
    sides = sides_within_training(root, lists, names, ["val"] if listing.held_out else [], has_tests)
    tested = [place for place, side in enumerate(sides) if side == "test"]
    if test:
        return listing.only(tested) if tested else read(True)
    listing = replace(
        listing,
        held_out=listing.held_out | {place for place, side in enumerate(sides) if side == "val"},
        tests=listing.tests + len(tested),
        tested=(*listing.tested, *(listing.cases[place] for place in tested)),
    )
    return listing.only(place for place, side in enumerate(sides) if side != "test")


def _read_directory(root: Path, settings: Settings, channels: Channels | None, test: bool) -> Listing:
    description = root / DESCRIPTION
    faults: list[Finding] = []
    if not (settings.images or settings.labels):
        if listing := _with_listed_sides(partial(_read_store, root), root, test):
            return in_order(listing, channels)
        if description.is_file() and lists_cases(read_json(description)):
            return _read_list(description, (), (), channels, test)
        lists, faults = _lists_within(root, channels)
        if len(lists) > 1:
            raise InputError(f"{root} holds several lists of cases: {', '.join(lists)}. Give one of them as --data.")
        if lists:
            name, own = lists.popitem()
            return _read_file(root / name, settings, channels, test) if test else own
        if archive := only_archive(root):
            return read_medmnist(archive, test)
    listing = read_folder(root, settings.images, each_label(settings.labels), channels, test)
    classes = class_names(read_json(description)) if description.is_file() else {}
    faults += merged_classes([classes, *_described_below(root, listing)])[1]
    faults += () if channels else contradicting_tables(root, listing.cases)
    return replace(listing, classes=classes, findings=(*faults, *listing.findings))


def _described_below(root: Path, listing: Listing) -> list[dict[int, str]]:
    """Return the classes of each site within a folder that has a description of its own."""
    homes = {file.rpartition("/")[0] for case in listing.cases for file in paths(case.fields.get("label"))}
    folders = {folder for home in homes for folder in Path(home, DESCRIPTION).parents if root in folder.parents}
    return [class_names(read_json(file)) for folder in sorted(folders) if (file := folder / DESCRIPTION).is_file()]


def _lists_within(root: Path, channels: Channels | None) -> tuple[dict[str, Listing], list[Finding]]:
    """Return the files of a folder that list its scans, and a warning for each that may be meant to."""
    lists, faults = {}, []
    for file in (file for file in visible_files(root) if file.name not in SPACING_FILES):
        suffix = file.suffix.lower()
        try:
            if suffix == ".json" and lists_cases(read_json(file)):
                lists[file.name] = read_datalist(file, channels=channels)
            elif suffix in TABLES and suffix != ".txt":
                listing = read_table(file, channels=channels, searches=False)
                if any("label" in case.fields and case_files({"": case.fields["image"]}) for case in listing.cases):
                    lists[file.name] = listing
        except NoHeader:
            continue
        except InputError as error:
            faults.append(Finding("warning", None, f"{file.name} is not used as the list of cases. {error}"))
    return lists, faults
