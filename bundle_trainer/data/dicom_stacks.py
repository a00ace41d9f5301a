"""Stack cases that are single DICOM slices as their headers say."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.dicom_series import places_in_series
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.names import file_format, main_path


def placed_by_headers(cases: Sequence[Case], patients: Mapping[str, str]) -> tuple[list[Case], dict[str, float]]:
    """Number the slices of each volume by their positions. Also return each image's distance to the next, if even."""
    volumes = defaultdict(list)
    for image, patient in patients.items():
        volumes[patient].append(image)
    numbers: dict[str, int] = {}
    distances: dict[str, float] = {}
    for images in volumes.values():
        if all(file_format(image) in ("", ".dcm") for image in images):
            places, distance = places_in_series(list(map(Path, images)))
            numbers |= dict(zip(images, places, strict=False))
            distances |= dict.fromkeys(images, distance) if distance else {}
    placed = [
        replace(case, fields={**case.fields, "instance_number": numbers[image]})
        if (image := main_path(case.fields) or "") in numbers
        else case
        for case in cases
    ]
    return placed, distances


def with_depth(image: Scan, distance: float | None) -> Scan:
    """Return a slice as a volume of that thickness. The third axis of a single slice is 1 mm long."""
    if distance is None or image.affine is None:
        return image
    return replace(image.with_rank(3), affine=image.affine * [1, 1, distance, 1])
