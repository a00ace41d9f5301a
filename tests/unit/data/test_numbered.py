"""Masks that number their objects, and folders with a mask for each."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from object_files import cells, write_cells, write_object_files
from scan_files import save

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_mask
from bundle_trainer.errors import InputError


def errors(**options):
    return " ".join(one.message for one in api.check(**{"task": "instances"} | options).errors)


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("c{0}/images/c{0}.png", "c{0}/masks/{1}.png"),
        ("c{0}/image.png", "c{0}/masks/cell_{1}.png"),
        ("images/c{0}.png", "masks/c{0}/{1}.png"),
    ],
)
def test_a_folder_of_masks_is_one_that_numbers_them(image, masks):
    check = api.check(data=write_object_files("data", 6, image, masks), task="instances")
    assert not check.findings and "24 objects: 3 to 5 in each" in check.split.notes[-1]
    for case in check.split.cases:
        number = int(next(part for part in Path(case.fields["label"]).parts[::-1] if part[0] == "c")[1:])
        assert np.array_equal(
            read_mask(case.fields["label"])[0].array[0], read_mask(save("plain.png", cells(number)[1]))[0].array[0]
        )


def test_the_place_of_a_file_in_its_folder_is_never_taken_for_a_class():
    data = write_object_files("data", 6)
    assert "pass --task instances" in errors(data=data, task=None)
    assert not errors(data=data, task=None, label_map="1..5=1")


def test_the_smaller_object_keeps_what_two_share_and_a_second_copy_is_refused():
    data, mask = write_object_files("data", 4), np.zeros((48, 40))
    mask[4:7, 8:10] = 1
    save("data/c0/masks/small.png", mask)
    assert np.count_nonzero(read_mask(data / "c0" / "masks")[0].array == 4) == 6
    assert "goes to the smaller" in api.check(data=data, task="instances").findings[0].message
    shutil.copy("data/c1/masks/11f.png", "data/c1/masks/again.png")
    save("data/c2/masks/21f.png", cells(2)[1])
    assert "lies mostly on other objects" in errors(data=data) and "holds several values" in errors(data=data)


def test_masks_of_classes_are_not_taken_for_objects():
    data = write_cells("data", 12)
    assert not errors(data=data)
    save("data/labels/c2.png", 255 * (cells(2)[1] > 0))
    assert "1 numbered object in 4 separate pieces" in errors(data=data)
    for number in range(12):
        save(f"data/labels/c{number}.png", 255 * (cells(number)[1] > 0))
    assert "12 numbered objects in 36 separate pieces" in errors(data=data)
    Path("data/dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "tumour": 2}}))
    with pytest.raises(InputError, match="which are classes"):
        errors(data=data)


def test_thousands_of_objects_with_large_numbers_are_no_image_but_numbers_that_floats_confuse_are_refused():
    numbers = 1000 * np.arange(1, 5001, dtype=np.int32).reshape(50, 50, 2).repeat(2, 0)
    for at in range(2):
        save(f"data/images/c{at}.nii.gz", np.random.default_rng(at).random(numbers.shape))
        save(f"data/labels/c{at}.nii.gz", numbers)
    assert not errors(data="data")
    save("data/labels/c1.nii.gz", numbers + 2**24)
    assert "at most 16,777,216" in errors(data="data")


@pytest.mark.parametrize("option", [{"classes": 3}, {"label_map": "1=2"}, {"ignore_label": 3}, {"regions": "a=1+2"}])
def test_options_for_classes_are_refused(option):
    with pytest.raises(InputError, match="is for masks of classes"):
        errors(data=write_cells("data", 4), **option)
