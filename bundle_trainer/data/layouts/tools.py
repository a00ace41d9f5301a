"""Read the folders of other tools: nnU-Net's raw data and MONAI Label's datastore."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Finding, Listing, Sides
from bundle_trainer.data.channels.labels import channel_names
from bundle_trainer.data.layouts.datalist import class_names, read_json
from bundle_trainer.data.names import is_junk, new_case, scan_suffix, stem
from bundle_trainer.errors import InputError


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
    description = read_json(root / "dataset.json") if (root / "dataset.json").is_file() else {}
    described = channel_names(root / "dataset.json")
    count = len(described) or max(map(len, channels.values()))

    cases = []
    for name in sorted(channels.keys() | masks.keys()):
        ending = scan_suffix((channels.get(name) or [masks[name]])[0])
        # A file that should be there is named all the same, so that the check reports it as missing.
        files = [
            images.get(f"{name}_{channel:04}", f"{root}/images{side}/{name}_{channel:04}{ending}")
            for channel in range(max(count, len(channels.get(name, ()))))
        ]
        label = masks.get(name, f"{root}/labels{side}/{name}{ending}")
        cases.append(replace(new_case({"image": files if len(files) > 1 else files[0], "label": label}), name=name))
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


def _nnunet_folds(root: Path, places: dict[str, int]) -> tuple[dict[int, Sides], tuple[Finding, ...]]:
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
    folds = [Sides(*(tuple(places[name] for name in side if name in places) for side in fold)) for fold in sides]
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
    if unlabelled := len(images) - len(cases):
        message = f"Left out: {unlabelled} of {len(images)} images, which have no label in labels/final yet."
        findings.append(Finding("warning", None, message))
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
