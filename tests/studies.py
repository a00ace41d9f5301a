"""One small study for each task, and the many ways in which people would save it without changing what it says."""

import csv
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import openpyxl
from scan_files import save

TASKS = ("volumes", "pictures", "classes", "findings", "measurements", "instances")
COUNT = 16
AFFINE = np.array([[1.5, 0, 0, -9], [0, 2, 0, 4], [0, 0, 2.5, 30], [0, 0, 0, 1]])
COLUMNS = {"classes": ["kind"], "findings": ["spot", "band"], "measurements": ["width", "depth"]}


@cache
def case(task, number):
    """Return the image of each channel, and the mask or the cells. A patient has two cases."""
    random = np.random.default_rng(number)
    if task == "instances":
        mask = np.zeros((16, 14, 10), np.uint8)
        mask[1:7, 2:8, 1:7], mask[7:14, 2 : 8 + number % 2, 1:7] = 1, 2
        mask[3:9, 10:14, 4:9] = 3 * (number % 3 > 0)
        return {"image": np.take((0, 90, 180, 130), mask) + random.integers(5, 40, mask.shape)}, mask
    if task in ("volumes", "pictures"):
        shape = (16, 14, 10) if task == "volumes" else (20, 16)
        mask = np.zeros(shape, np.uint8)
        mask[2 : 6 + number % 3, 3:9], mask[10:14, 5 + number % 2 : 12] = 1, 2
        shades = {"t2": (0, 90, 180), "flair": (0, 170, 40)} if task == "volumes" else {"image": (0, 90, 180)}
        return {name: np.take(own, mask) + random.integers(5, 60, shape) for name, own in shades.items()}, mask
    spot, band, width, depth = number // 2 % 2, number // 4 % 2, 2 + number % 7, 3 + number % 3
    image = random.integers(0, 30, (20, 16))
    image[6 : 6 + width, 6 : 6 + depth] += 120
    image[1:5, 1:5] += 200 * spot
    image[:, -4:-1] += 90 * band
    cells = {
        "kind": ("plain", "spotted")[spot],
        "spot": spot,
        "band": band,
        "width": width + 0.5,
        "depth": 900.25 * depth,
    }
    return {"image": image}, cells


@dataclass(frozen=True)
class Spelling:
    """The defaults are the plain way. `axes` has the place and the direction of each axis in a file."""

    root: str = "study"
    listed_in: str = "csv"
    ending: str = ""
    dtype: str = "uint8"
    axes: tuple = ((0, 1), (1, 1), (2, 1))
    values: tuple = (1, 2)
    one_hot: bool = False
    patient: str = "patient"
    capitals: bool = False
    findings_as: str = "digits"
    order: int | None = None

    @classmethod
    def drawn(cls, task, seed):
        random = np.random.default_rng([TASKS.index(task), seed])

        def any_of(*choices):
            return choices[random.integers(len(choices))]

        is_3d, has_masks = task in ("volumes", "instances"), task in ("volumes", "pictures", "instances")
        one_hot = is_3d and any_of(False, False, True)
        return cls(
            root=any_of("my scans (2)", "Größe #1", "test/study", "labels/2021", "a$b@c%d", "train_set/masks"),
            listed_in=any_of("csv", "semicolons", "tsv", "xlsx", "json", *["folders"] * 2 * has_masks),
            ending=any_of(".nii", ".nii.gz", ".nrrd", ".mha") if is_3d else any_of(".png", ".tif"),
            dtype=any_of("uint8", "int16", "float32", "float64") if is_3d else "uint8",
            axes=tuple(zip(random.permutation(3).tolist(), random.choice([-1, 1], 3).tolist(), strict=True)),
            values=(1, 2) if one_hot or not has_masks else any_of((1, 2), (2, 1), (128, 255), (7, 3)),
            one_hot=one_hot,
            patient=any_of("patient", "PatientName", "MRN", "patient_no", "Subject ID", "participant"),
            capitals=any_of(False, True),
            findings_as=any_of("digits", "words"),
            order=int(random.integers(1000)),
        )

    def shuffled(self, items):
        items = list(items)
        return (
            items
            if self.order is None
            else [items[at] for at in np.random.default_rng(self.order).permutation(len(items))]
        )


def write_study(task, spelling, below):
    """Return the options that read it. Case 5 is called `scan05`, or in folders `patient2_scan05`."""
    root, rows = Path(below, spelling.root).absolute(), []
    for number in spelling.shuffled(range(COUNT)):
        (images, label), name = case(task, number), f"patient{number // 2}_scan{number:02}"
        row = {spelling.patient: f"patient{number // 2}"}
        for channel, image in images.items():
            row[channel] = _save(root, f"images/{name}" + f"_{channel}" * (len(images) > 1), image, spelling)
        if isinstance(label, dict):
            row |= {column: _cell(label[column], column, spelling) for column in COLUMNS[task]}
        elif task == "instances":
            row["label"] = _save_objects(root, f"labels/{name}", label, spelling)
        else:
            mask = np.stack([label == 1, label == 2], -1) if spelling.one_hot else np.take((0, *spelling.values), label)
            row["label"] = _save(root, f"labels/{name}", mask, spelling)
        rows.append({key: row[key] for key in spelling.shuffled(row)})
    options = {"data": root if spelling.listed_in == "folders" else _listed(root, rows, spelling)}
    options |= {"images": ["t2", "flair"]} if task == "volumes" else {}
    options |= {"labels": COLUMNS[task]} if task in COLUMNS else {}
    if task == "instances":
        return options | {"task": task}
    changed = {own: value for value, own in enumerate(spelling.values, 1) if own != value}
    return options | ({"label_map": changed} if changed else {})


def _cell(value, column, spelling):
    if column in COLUMNS["findings"] and spelling.findings_as == "words":
        value = ("no", "yes")[value]
    return value.upper() if spelling.capitals and isinstance(value, str) else value


def _save(root, name, array, spelling):
    if array.ndim == 2:
        save(root / (file := name + (spelling.ending or ".png")), array)
    else:
        turned = nib.Nifti1Image(array.astype(spelling.dtype), AFFINE).as_reoriented(np.array(spelling.axes))
        save(
            root / (file := name + (spelling.ending or ".nii.gz")), np.ascontiguousarray(turned.dataobj), turned.affine
        )
    return file


def _save_objects(root, name, mask, spelling):
    """What is `one_hot` for classes is a file for each object here."""
    if not spelling.one_hot:
        return _save(root, name, np.take((0, *spelling.values, 40), mask), spelling)
    for place, value in enumerate(spelling.shuffled(range(1, mask.max() + 1))):
        _save(root, f"{name}/object{place}", 255 * (mask == value), spelling)
    return name


def _listed(root, rows, spelling):
    kind = spelling.listed_in
    file = root / f"cases.{'csv' if kind == 'semicolons' else kind}"
    table = [[key.upper() if spelling.capitals else key for key in rows[0]], *(list(row.values()) for row in rows)]
    if kind == "json":
        file.write_text(json.dumps(rows))
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(file)
    else:
        if kind == "semicolons":
            table = [
                [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in table
            ]
        with file.open("w", newline="", encoding="utf-8") as opened:
            csv.writer(opened, delimiter={"csv": ",", "semicolons": ";", "tsv": "\t"}[kind]).writerows(table)
    return file


def number_of(name):
    return int(name.partition("scan")[2][:2])
