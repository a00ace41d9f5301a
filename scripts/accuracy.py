"""Train a planned bundle on each public set of the manual, and score it on cases that it has not seen.

A rule of the planner is judged on all of them. CHECKOUTS holds the clones that docs/accuracy.md lists, and TEST_DATA is
the folder of BT_TEST_DATA. A set whose files are absent is reported as such.
Nothing else should run meanwhile, since each training has a time limit.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

Cases = list[dict[str, Any]]
# The cases to train on, and those to score, by the name of their row.
Lists = tuple[Cases, dict[str, Cases]]
ACDC = "Cardiac-Pathology-Prediction/Dataset/Train"
RESNET = "--weights", "hf:timm/resnet18.a1_in1k"


@dataclass(frozen=True)
class Trial:
    lists: Callable[[Path, Path], Lists]
    minutes: float
    options: tuple[str, ...] = ()


def files(folder: Path, pattern: str) -> list[Path]:
    if not (found := sorted(folder.glob(pattern))):
        raise FileNotFoundError(folder / pattern)
    return found


def paired(images: Iterable[Any], labels: Iterable[Path]) -> Cases:
    return [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)]


def every(cases: Cases, step: int) -> Lists:
    return [case for at, case in enumerate(cases) if at % step], {f"every {step}th case": cases[::step]}


def table(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text("utf-8").splitlines()))


def hearts(checkouts: Path, patients: Iterable[str]) -> Cases:
    return [
        {"image": label.with_name(label.name.replace("_seg", "")), "label": label, "patient": patient}
        for patient in patients
        for label in files(checkouts / ACDC / patient, "*_seg.nii")
    ]


def acdc_fold(checkouts: Path, data: Path) -> Lists:
    folds = {Path(row["image"]).parent.name: row["fold"] for row in table(data / "acdc_folds.csv")}
    held = [patient for patient, fold in folds.items() if fold == "0"]
    return hearts(checkouts, sorted(folds.keys() - held)), {"fold 0": hearts(checkouts, held)}


def acdc_with_masks_of(labelled: Collection[str], checkouts: Path, data: Path) -> Lists:
    roles = table(data / "acdc_few_labels.csv")

    def of(*wanted: str) -> Cases:
        return hearts(checkouts, (row["patient"] for row in roles if row["role"] in wanted))

    bare = [case | {"label": None} for case in of(*{"first_3", "next_4", "rest"}.difference(labelled))]
    return of(*labelled) + bare, {"test patients": of("test")}


def acdc_to_another_site(checkouts: Path, data: Path) -> Lists:
    """One of that site's masks has a wrong header, so each is saved again with its image's."""
    import nibabel

    train, scored = acdc_with_masks_of(("first_3", "next_4", "rest"), checkouts, data)
    site = checkouts / "CycleMix/MSCMR_dataset/TestSet"
    cases = paired(files(site, "images/*"), files(site, "labels/*"))
    for case in cases:
        image: Any = nibabel.load(case["image"])
        mask: Any = nibabel.load(case["label"])
        case["label"] = Path(case["label"].name).absolute()
        nibabel.save(nibabel.Nifti1Image(mask.dataobj, None, image.header, dtype="uint8"), case["label"])
    return train, scored | {"MS-CMRSeg": cases}


def hippocampus(checkouts: Path, data: Path) -> Lists:
    rows = json.loads((data / "hippocampus/folds.json").read_bytes())["training"]
    sides: dict[bool, Cases] = {True: [], False: []}
    for row in rows:
        sides[row["fold"] == 0].append({key: data / "hippocampus" / row[key] for key in ("image", "label")})
    return sides[False], {"fold 0": sides[True]}


def chase(checkouts: Path, data: Path) -> Lists:
    cases = paired(*(files(checkouts / "data/CHASEDB1", ending) for ending in ("*.jpg", "*_1stHO.png")))
    return cases[:-8], {"last 8": cases[-8:]}


def hc18(checkouts: Path, data: Path) -> Lists:
    """The number before `_` is the mother's, of whom every fifth is held out."""
    images = files(checkouts / "Ultrasound_Final/training_set", "*HC.png")
    cases = paired(images, (image.with_stem(f"{image.stem}_Annotation") for image in images))
    held = [case for case in cases if not int(case["image"].name.partition("_")[0]) % 5]
    return [case for case in cases if case not in held], {"every 5th mother": held}


def kvasir(checkouts: Path, data: Path) -> Lists:
    train, test = (
        paired(*(files(checkouts / "effisegnet/Kvasir-SEG" / side, f"{kind}/*") for kind in ("images", "masks")))
        for side in ("train", "test")
    )
    return train, {"test set": test}


def bonbid(checkouts: Path, data: Path) -> Lists:
    adc, z, labels = (files(checkouts / "Project/BONBID2023_Train", f"{number}*/*.mha") for number in "123")
    return every(paired(zip(adc, z, strict=True), labels), 4)


def sarcoma(checkouts: Path, data: Path) -> Lists:
    images = files(checkouts / "data_sets/ibsi_validation/nifti", "*/MR_T1_image.nii.gz")
    return every(paired(images, (image.with_name("MR_T1_mask.nii.gz") for image in images)), 5)


SETS = {
    "acdc": Trial(acdc_fold, 10),
    "acdc-other-site": Trial(acdc_to_another_site, 10),
    "acdc-3-patients": Trial(partial(acdc_with_masks_of, ("first_3",)), 10),
    "acdc-7-patients": Trial(partial(acdc_with_masks_of, ("first_3", "next_4")), 10),
    "hippocampus": Trial(hippocampus, 10),
    "chase": Trial(chase, 10),
    "hc18": Trial(hc18, 3),
    "kvasir": Trial(kvasir, 10),
    "kvasir-pretrained": Trial(kvasir, 10, RESNET),
    "bonbid": Trial(bonbid, 5),
    "sarcoma-mr": Trial(sarcoma, 3),
}


def bt(*arguments: str) -> Any:
    done = subprocess.run([sys.executable, "-m", "bundle_trainer", *arguments, "--json"], capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)


def listed(cases: Cases) -> str:
    Path("cases.json").write_text(json.dumps({"training": cases}, default=str), "utf-8")
    return "cases.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("test_data", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS, metavar="SET", help=f"of {', '.join(SETS)}")
    parser.add_argument("--share", type=float, default=1, help="of each time limit, for a quick look")
    asked = parser.parse_args()
    if unknown := set(asked.sets) - SETS.keys():
        parser.error(f"No such set: {', '.join(unknown)}")
    folders = asked.checkouts.absolute(), asked.test_data.absolute()
    print("| Set | Scored on | Time | Dice |\n|---|---|---|---|")
    for name in asked.sets:
        trial = SETS[name]
        seconds = round(60 * trial.minutes * asked.share)
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            try:
                train, scored = trial.lists(*folders)
            except FileNotFoundError as absent:
                print(f"| {name} | Not found: {absent} | | |")
                continue
            limits = "--val-split", "0", "--time-limit", f"{seconds}s"
            bt("train", "--data", listed(train), *limits, "--out", "run", *trial.options)
            for row, cases in scored.items():
                dice = bt("evaluate", "run", "--data", listed(cases))["mean"]["dice"]
                print(f"| {name} | {row} | {seconds} s | {dice:.3f} |", flush=True)


if __name__ == "__main__":
    main()
