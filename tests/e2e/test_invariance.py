"""What must not matter: every way to save a study gives the numbers of the plain one, in every command.

`make test` draws one spelling for each task. `make test-invariance` draws many, and a failure names its seed.
"""

import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from studies import AFFINE, COUNT, TASKS, Spelling, case, number_of, write_study
from support import rows
from whole_image_files import read_rows

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.grid import Scan, resample

SEEDS = range(int(os.environ.get("BT_DRAWS", 1)))
pytestmark = pytest.mark.parametrize(("task", "seed"), [(task, seed) for task in TASKS for seed in SEEDS])


def train(task, options, out, steps=12):
    if task == "instances":  # It must find some objects, for their scores to tell anything.
        return api.train(**options, epochs=1, set={"steps_per_epoch": 3 * steps}, lr=0.02, workers=0, out=out)
    small = {} if task in ("volumes", "pictures") else {"block_inplanes": [8, 8, 8, 8]}
    return api.train(**options, epochs=1, set={"steps_per_epoch": steps, **small}, workers=0, out=out)


@dataclass
class Plain:
    options: dict
    run: object
    rival: object
    folder: Path


@pytest.fixture(scope="module")
def plain_study(tmp_path_factory):
    @cache
    def of(task):
        options = write_study(task, Spelling(), folder := tmp_path_factory.mktemp(task))
        return Plain(options, train(task, options, folder / "run"), train(task, options, folder / "rival", 2), folder)

    return of


@pytest.fixture
def plain(plain_study, task):
    return plain_study(task)


@pytest.fixture
def spelling(task, seed):
    return Spelling.drawn(task, seed)


@pytest.fixture
def options(task, spelling):
    return write_study(task, spelling, ".")


def sides(split):
    return [sorted(number_of(one.name) for one in side) for side in (split.train, split.val)]


def flat(value, path=""):
    """Return every number in a document by its path. Names are compared without their capitals."""
    if isinstance(value, dict):
        return {at: each for key, item in value.items() for at, each in flat(item, f"{path}/{key}".lower()).items()}
    return (
        flat(dict(enumerate(value)), path)
        if isinstance(value, list | tuple)
        else {path: value}
        if isinstance(value, int | float)
        else {}
    )


def same(one, other):
    assert flat(one) and flat(one) == pytest.approx(flat(other), rel=2e-3, abs=2e-3)


def test_the_check_finds_the_same_split_and_no_patient_on_both_sides(plain, options):
    check, expected = api.check(**options), api.check(**plain.options)
    assert not check.findings and sides(check.split) == sides(expected.split)
    assert [replace(one, name=None, example=None) for one in check.profile.classes] == [
        replace(one, name=None, example=None) for one in expected.profile.classes
    ]
    assert [replace(one, name="") for one in check.profile.columns] == [
        replace(one, name="") for one in expected.profile.columns
    ]
    for split in ({}, {"split_seed": 5}, {"folds": 3, "fold": 2}):
        train, val = sides(api.check(**options, **split).split)
        assert sorted(train + val) == list(range(COUNT)) and {n // 2 for n in train}.isdisjoint(n // 2 for n in val)


def test_training_gives_the_same_losses_and_scores(task, plain, options):
    same(rows(train(task, options, "run").folder), rows(plain.run.folder))


def scored(scores):
    cases = {number_of(row["case"]): {key: row[key] for key in row.keys() - {"columns"}} for row in scores["cases"]}
    return {"cases": cases, "mean": scores["mean"], "interval": scores["interval"]}


def test_scores_and_comparisons_are_the_same(plain, options, spelling):
    if "labels" in options:
        options["labels"] = spelling.shuffled(options["labels"])
    both = [each | {"task": None} for each in (options, plain.options)]
    found, expected = (api.evaluate(plain.run, **each, per_slice=True, out="scores") for each in both)
    same(scored(found.scores), scored(expected.scores))
    assert expected.scores["task"] != "instances" or expected.scores["mean"]["object_f1"] > 0.5
    found, expected = (api.compare(plain.run, plain.rival, **each, per_slice=True) for each in both)
    same(*([pair[key] for pair in each["pairs"] for key in ("difference", "interval")] for each in (found, expected)))


def predicted(task, folder):
    """Return each case's row, and its mask as it lies in the plain study."""
    table = read_rows(max(Path(folder).glob("*.csv")))
    cells = {number_of(row["case"]): [float(row[key]) for key in row if "_" in key] for row in table}
    masks = {number_of(file.name): read_image(file) for file in Path(folder).glob("*scan*")}
    if task in ("volumes", "instances"):
        masks = {number: resample(mask, Scan(case(task, 0)[1][None], AFFINE)) for number, mask in masks.items()}
    assert len(cells) == len(table) == COUNT and len(masks) in (0, COUNT)
    return cells, {number: mask.array[0] for number, mask in masks.items()}


def test_predictions_are_the_same_from_one_command_or_several_from_an_array_and_from_the_export(
    task, plain, options, spelling
):
    api.predict(plain.run, plain.folder / "study" / "images", out="expected")
    cells, masks = predicted(task, "expected")
    root = Path(spelling.root).absolute()
    files = spelling.shuffled(sorted((root / "images").iterdir()))
    for part in (0, 1):
        api.predict(plain.run, [file for file in files if number_of(file.name) % 2 == part], out="in_parts")
    if not (shipped := plain.folder / "shipped").exists():
        api.export(plain.run, shipped, check=False)
    result = api.predict(shipped, root, out="exported")
    scans = {str(file) for file in root.glob("*/**/*") if file.is_file()}
    assert not result.failed and len(result.done) == COUNT and scans - set(map(str, files)) == result.skipped.keys()
    for folder in ("in_parts", "exported"):
        found = predicted(task, folder)
        same(found[0], cells)
        assert all(np.mean(found[1][number] != mask) < 0.002 for number, mask in masks.items())

    images = case(task, 3)[0]
    given = (
        {name: nib.Nifti1Image(images[name].astype(spelling.dtype), AFFINE) for name in spelling.shuffled(images)}
        if task == "volumes"
        else nib.Nifti1Image(images["image"].astype(spelling.dtype), AFFINE)
        if task == "instances"
        else images["image"].T.astype(np.uint8)
    )
    result = bundle_trainer.load(plain.run).predict(given)
    numbers = next(
        getattr(result, name) for name in ("volumes", "measurements", "probabilities") if hasattr(result, name)
    )
    same(list(numbers.values()), cells[3])
