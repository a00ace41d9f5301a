"""Recognise what a `--data` path is, and read it."""

from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Finding, Listing
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.channels.ordering import in_order
from bundle_trainer.data.layouts.datalist import class_names, lists_cases, read_datalist, read_json
from bundle_trainer.data.layouts.folders import read_folder
from bundle_trainer.data.layouts.tables import TABLES, NoHeader, read_table
from bundle_trainer.data.layouts.tools import read_monai_label, read_nnunet
from bundle_trainer.data.names import case_files, visible_files
from bundle_trainer.data.spacing import SPACING_FILES, with_spacing
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


def read_source(path: Path, settings: Settings, channels: Channels | None = None) -> Listing:
    """With `channels`, the cases are for a trained model, and get its channels unless `--images` chooses others."""
    try:
        listing = _read_directory(path, settings, channels) if path.is_dir() else _read_file(path, settings, channels)
        return replace(listing, cases=tuple(with_spacing(listing.cases, path if path.is_dir() else path.parent)))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Correct --data.") from None


def _read_file(path: Path, settings: Settings, channels: Channels | None) -> Listing:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of scans, a JSON list or a table.")
    if path.suffix.lower() in TABLES:
        return read_table(path, settings.images, settings.labels, channels)
    if path.suffix.lower() != ".json":
        raise InputError(
            f"{path} is no list of cases. Give a folder, or a file that ends in .json, .csv, .tsv or .xlsx."
        )
    if path.name == "dataset.json" and (listing := read_nnunet(path.parent)):
        return in_order(listing, channels)
    return read_datalist(path, settings.images, settings.labels, channels)


def _read_directory(root: Path, settings: Settings, channels: Channels | None) -> Listing:
    description = root / "dataset.json"
    if not (settings.images or settings.labels):
        if listing := read_nnunet(root) or read_monai_label(root):
            return in_order(listing, channels)
        if description.is_file() and lists_cases(read_json(description)):
            return read_datalist(description, channels=channels)
        lists, faults = _lists_within(root, channels)
        if len(lists) > 1:
            raise InputError(f"{root} holds several lists of cases: {', '.join(lists)}. Give one of them as --data.")
        if lists:
            return lists.popitem()[1]
    else:
        faults = []
    listing = read_folder(root, settings.images, settings.labels, channels)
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
