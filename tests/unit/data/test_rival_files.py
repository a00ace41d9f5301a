"""Where two files may be the mask or the prediction, the user chooses. Lists of sides count wherever they lie."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from scan_files import phantom, save, save_pairs

from bundle_trainer import api
from bundle_trainer.errors import InputError


@pytest.mark.parametrize(
    ("image", "drawn", "helper"),
    [
        ("p{}/T1.nii.gz", "p{}/lesion.nii.gz", "p{}/brain_mask.nii.gz"),
        ("p{0}/p{0}_ct.nii.gz", "p{0}/p{0}_gtv.nii.gz", "p{0}/p{0}_mask.nii.gz"),
        ("images/0{}.png", "manual1/0{}.png", "mask/0{}_mask.png"),
        ("images/2{}_eye.png", "1st_manual/2{}_manual1.png", "mask/2{}_eye_mask.png"),
        ("ct_scans/p{}.nii.gz", "lesions/p{}.nii.gz", "lung_masks/p{}.nii.gz"),
    ],
)
def test_a_mask_without_such_a_name_stops_and_the_advice_works(image, drawn, helper):
    shape = (12, 14) if image.endswith("png") else (12, 14, 8)
    save_pairs("d", 6, image, drawn, shape)
    for at in range(6):
        save(f"d/{helper.format(at)}", np.pad(np.ones(np.subtract(shape, 2), np.uint8), 1))
    with pytest.raises(InputError, match="Say which it is") as raised:
        api.check(data="d")
    _, images, _, labels = shlex.split(str(raised.value).split("it is: ")[1].split(", or else")[0])
    with pytest.raises(InputError, match="Say which it is"):
        api.check(data="d", images=images)
    check = api.check(data="d", images=images, labels=labels, val_split=0)
    assert not check.errors
    assert check.split.train[0].fields == {
        key: str(Path("d", name.format(0)).absolute()) for key, name in (("image", image), ("label", drawn))
    }


def test_a_folder_of_masks_pairs_by_what_varies_in_the_names():
    save_pairs("d", 4, "images/2{}_eye.png", "1st_manual/2{}_manual1.png", (12, 14))
    cases = api.check(data="d", labels="1st_manual", val_split=0).split.train
    assert [Path(case.fields["label"]).name for case in cases] == [f"2{at}_manual1.png" for at in range(4)]


@pytest.mark.parametrize(
    "names",
    [
        ("c{}_output", "c{}_gt"),
        ("unet_c{}", "c{}_label"),
        ("c{}", "c{}_corrected"),
        ("c{}", "postprocessed/c{}"),
        ("c{}/result", "c{}/mask"),
    ],
)
def test_a_case_with_two_files_is_refused_and_either_alone_is_scored(names):
    save_pairs("d", 3)
    for at in range(3):
        for place, name in enumerate(names):
            for folder in ("both", f"alone{place}"):
                save(f"{folder}/{name.format(at)}.nii.gz", phantom(at)[1])
    with pytest.raises(InputError, match="more than one file for 3 cases") as raised:
        api.evaluate("both", data="d")
    assert all(f"{name.format(0)}.nii.gz" in str(raised.value) for name in names)
    assert [api.evaluate(f"alone{place}", data="d").scores["mean"]["dice"] for place in range(2)] == [1, 1]


def test_another_scans_mask_does_not_stand_in_for_a_missing_one():
    save_pairs("d", 2)
    for name in ("c0", "c1_followup"):
        save(f"tool/{name}.nii.gz", phantom()[1])
    with pytest.raises(InputError, match="no mask for 1 case of 2: c1"):
        api.evaluate("tool", data="d")


@pytest.mark.parametrize("image", ["images/c{}.nii.gz", "imagesTr/c{}_0000.nii.gz"])
@pytest.mark.parametrize(("folder", "trained"), [("database_split", 4), ("lists/fold", 4), (".", 4), ("other", 6)])
def test_lists_beside_the_folder_count_unless_they_lie_among_other_scans(image, folder, trained):
    save_pairs("set/scans", 6, image, image.replace("images", "labels").replace("_0000", ""))
    save_pairs("set/other", 6)
    Path("set", folder).mkdir(parents=True, exist_ok=True)
    Path("set", folder, "subgroup_testing.txt").write_text("c4\nc5\n")
    assert len(api.check(data="set/scans", val_split=0).split.train) == trained
