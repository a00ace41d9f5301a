"""Count the real images that `bt predict` would warn of, for the table in docs/other-scans.md.

Usage: python scripts/unlike_images.py TEST_DATA SARCOMA

SARCOMA is `ibsi_validation/nifti` of theibsi/data_sets. Nothing is trained: a warning needs only the profile.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.check import profile
from bundle_trainer.data.checks.facts import ImageFacts, image_facts
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.formats.scans import read_image

Images = Mapping[Path, ImageFacts]
# The training images, and the new ones.
Trial = tuple[Images, Images]


def read(root: Path, pattern: str) -> Images:
    return {file: image_facts(read_image(file), [str(file)]) for file in sorted(root.glob(pattern))}


def each_left_out(images: Images, patient: Callable[[Path], str] = str) -> Iterable[Trial]:
    for name in dict.fromkeys(map(patient, images)):
        new = {file: image for file, image in images.items() if patient(file) == name}
        yield {file: image for file, image in images.items() if file not in new}, new


def first_against_rest(images: Images, count: int) -> list[Trial]:
    items = list(images.items())
    return [(dict(items[:count]), dict(items[count:]))]


def warned(trials: Iterable[Trial], scales_each_image: bool) -> str:
    """Spacing is counted apart, since it differs between scanners whether or not the modality does."""
    kinds: Counter[str] = Counter()
    total = 0
    for training, new in trials:
        known = profile(Split(), training, {}, {}) if training else None
        familiar = TrainingDistribution(Channels(), known, Expectations(scales_each_image=scales_each_image))
        kinds.update(found.kind or "" for image in new.values() for found in familiar.compare(Case("", {}), image))
        total += len(new)
    return f"{dict(kinds)} of {total}"


def main(data: Path, sarcoma: Path) -> None:
    hippocampus, unseen = read(data, "hippocampus/imagesTr/*"), read(data, "hippocampus/imagesTs/*")
    heart, mednist = read(data, "sunnybrook/Images/*"), read(data, "mednist/*/*")
    scans = {name: read(sarcoma, f"*/{name}_image.nii.gz") for name in ("CT", "MR_T1", "PET")}
    masks = dict(read(sarcoma, "*/*_mask.nii.gz"))
    for pattern in ("hippocampus/labelsTr/*", "spleen_labels/labelsTr/*", "sunnybrook/Labels/*"):
        masks |= read(data, pattern)
    trials = {
        "Hippocampus, its test scans": [(hippocampus, unseen)],
        "Hippocampus, first 10": first_against_rest(hippocampus, 10),
        "Sunnybrook, each patient": list(each_left_out(heart, lambda file: file.name.partition("-IM-")[0])),
        "MedNIST, each picture": list(each_left_out(mednist)),
        "Masks, no profile": [({}, masks)],
    }
    for name, images in scans.items():
        trials[f"{name}, each patient"] = list(each_left_out(images))
        trials[f"{name}, first 10"] = first_against_rest(images, 10)
        trials |= {f"{name}, given {other}": [(images, scans[other])] for other in scans if other != name}
    for name, each in trials.items():
        print(f"{name}: {warned(each, False)}; scaling each image: {warned(each, True)}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
