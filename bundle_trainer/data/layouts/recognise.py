"""Recognise what a `--data` path is, and read it."""

from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Finding, Listing
from bundle_trainer.data.channels.naming import Channels, each_label
from bundle_trainer.data.channels.ordering import in_order
from bundle_trainer.data.groups import name_apart
from bundle_trainer.data.layouts.datalist import class_names, lists_cases, read_datalist, read_json
from bundle_trainer.data.layouts.folders import read_folder
from bundle_trainer.data.layouts.medmnist import only_archive, read_medmnist
from bundle_trainer.data.layouts.tables import TABLES, NoHeader, read_table
from bundle_trainer.data.layouts.tools import read_monai_label, read_nnunet
from bundle_trainer.data.names import case_files, visible_files
from bundle_trainer.data.spacing import SPACING_FILES, with_spacing
from bundle_trainer.data.structures import check_structures
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.settings import Settings

SECTIONS = ("train", "val", "test")
TESTS_LEFT_OUT = "tests left out"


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
        listing = read(path, settings, channels, section == "test")
        listing = replace(listing, cases=tuple(with_spacing(listing.cases, path if path.is_dir() else path.parent)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Correct --data.") from None
    if section in ("train", "val"):
        places = range(len(listing.cases))
        listing = listing.only(place for place in places if (place in listing.held_out) == (section == "val"))
    if section and not listing.cases:
        raise InputError(f"{path} has no section, rows or folder for {section}. Drop --split, or give other data.")
    findings = [*listing.findings, *check_structures(name_apart(listing.cases))]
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
        )
    if path.name == "dataset.json" and read_nnunet(path.parent):
        return _read_directory(path.parent, settings.replace(images=(), labels=None), channels, test)
    return read_datalist(path, settings.images, labels, channels, test)


def _read_directory(root: Path, settings: Settings, channels: Channels | None, test: bool) -> Listing:
    description = root / "dataset.json"
    faults: list[Finding] = []
    if not (settings.images or settings.labels):
        if listing := read_nnunet(root, test) or (not test and read_monai_label(root)):
            return in_order(listing, channels)
        if description.is_file() and lists_cases(read_json(description)):
            return read_datalist(description, channels=channels, test=test)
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
    return replace(listing, classes=classes, findings=(*faults, *listing.findings))


def _lists_within(root: Path, channels: Channels | None) -> tuple[dict[str, Listing], list[Finding]]:
    """Return the files of a folder that list its scans, and a warning for each that may be meant to."""
    lists, faults = {}, []
    for file in (file for file in visible_files(root) if file.name not in SPACING_FILES):
        suffix = file.suffix.lower()
        try:
            if suffix == ".json" and lists_cases(read_json(file)):
                lists[file.name] = read_datalist(file, channels=channels)
            elif suffix in TABLES and suffix != ".txt":
                listing = read_table(file, channels=channels)
                if any("label" in case.fields and case_files({"": case.fields["image"]}) for case in listing.cases):
                    lists[file.name] = listing
        except NoHeader:
            continue
        except InputError as error:
            faults.append(Finding("warning", None, f"{file.name} is not used as the list of cases. {error}"))
    return lists, faults
