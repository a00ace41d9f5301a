"""Public cohorts are read as they lie, for training and for prediction."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from scan_files import AFFINE, phantom, save, save_pairs, touch

from bundle_trainer import api
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.data.modalities import read_modalities
from bundle_trainer.data.names import case_files
from bundle_trainer.data.structures import read_label
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

IDS = ("01", "02", "10")
BIDS = "sub-{0}/ses-1/anat/sub-{0}_ses-1_"
# The files of a case, those that lie beside them, and the options.
COHORTS = {
    "TotalSegmentator": (
        ["s{0}/ct.nii.gz", "s{0}/segmentations/liver.nii.gz", "s{0}/segmentations/rib_1.nii.gz"],
        [],
        {},
    ),
    "a pattern for each structure": (
        ["c{0}.nii", "c{0}_liver.nii", "c{0}_spleen.nii"],
        [],
        {"labels": ("*_liver.nii", "*_spleen.nii")},
    ),
    "BIDS": ([f"{BIDS}T2w.nii.gz", f"derivatives/labels/{BIDS}T2w_seg-manual.nii.gz"], [], {}),
    "BIDS by pattern": (
        [f"{BIDS}T2w.nii.gz", f"derivatives/labels/{BIDS}T2w_seg-manual.nii.gz"],
        [f"{BIDS}T1w.nii.gz"],
        {"images": ("*_T2w.nii.gz",), "labels": "*_T2w_seg-manual.nii.gz"},
    ),
    "KiTS": (
        ["case_{0}/imaging.nii.gz", "case_{0}/segmentation.nii.gz"],
        ["case_{0}/instances/kidney_instance-1_annotation-1.nii.gz"],
        {},
    ),
    "ACDC": (
        ["patient{0}/patient{0}_frame01.nii.gz", "patient{0}/patient{0}_frame01_gt.nii.gz"],
        ["patient{0}/patient{0}_4d.nii.gz"],
        {},
    ),
    "ISIC": (["ISBI2016_Part1_Data/ISIC_{0}.jpg", "ISBI2016_Part1_GroundTruth/ISIC_{0}_Segmentation.png"], [], {}),
    "patterns across folders": (
        ["photos/a{0}.jpg", "drawn/final/a{0}_mask.png"],
        [],
        {"images": ("*.jpg",), "labels": "*_mask.png"},
    ),
    "CHASE_DB1": (
        ["Image_{0}L.jpg", "Image_{0}L_1stHO.png"],
        ["Image_{0}L_2ndHO.png"],
        {"images": ("*.jpg",), "labels": "*_1stHO.png"},
    ),
    "PolypGen": (["data_C{0}/images_C{0}/C{0}_1.jpg", "data_C{0}/masks_C{0}/C{0}_1_mask.jpg"], [], {}),
    "PolypGen by its folders alone": (["data_C{0}/images_C{0}/C{0}_1.png", "data_C{0}/labels_C{0}/C{0}_1.png"], [], {}),
    "ISLES 2022": ([f"{BIDS}dwi.nii.gz", f"derivatives/{BIDS}msk.nii.gz"], [], {}),
    "HC18": (["{0}_HC.png", "{0}_HC_Annotation.png"], [], {}),
    "slices": (["p{0}/images/1.png", "p{0}/masks/1.png"], [], {}),
}


def relative(cases):
    return {tuple(str(file.relative_to(Path("d").absolute())) for file in case_files(case.fields)) for case in cases}


def errors(result):
    return [finding.message for finding in result.findings if finding.severity == "error"]


@pytest.mark.parametrize(("used", "beside", "options"), COHORTS.values(), ids=COHORTS)
def test_each_cohort_trains_and_predicts_as_it_lies(used, beside, options):
    touch("d", *(name.format(id) for name in (*used, *beside) for id in IDS))
    split = Dataset(Settings(data="d", val_split=0, **options)).split()
    assert relative(split.train) == {tuple(name.format(id) for name in used) for id in IDS}
    assert not errors(split)
    found = find_images(Settings(data="d"), Channels(1, **options))
    assert relative(found.cases) == {(used[0].format(id),) for id in IDS}


def test_patterns_pair_several_channels_across_folders_of_any_name():
    files = ("1ADC/c{0}-ADC.mha", "2Z/Zmap_c{0}-ADC_smooth.mha", "3LABEL/c{0}_lesion.mha")
    touch("d", *(name.format(id) for name in files for id in IDS))
    options = {"images": ("*-ADC.mha", "Zmap_*-ADC_smooth.mha"), "labels": "*_lesion.mha"}
    split = Dataset(Settings(data="d", val_split=0, **options)).split()
    assert relative(split.train) == {tuple(name.format(id) for name in files) for id in IDS} and not errors(split)
    touch("d", *(name.format(99) for name in files[:2]))
    split = Dataset(Settings(data="d", val_split=0, **options)).split()
    assert relative(split.unlabelled) == {tuple(name.format(99) for name in files[:2])} and not errors(split)
    touch("d", files[0].format(98))
    assert errors(Dataset(Settings(data="d", val_split=0, **options)).split())


def save_structures(count=4):
    for number in range(count):
        image, liver = phantom(number)
        save(f"d/s{number}/ct.nii.gz", image)
        save(f"d/s{number}/segmentations/liver.nii.gz", liver * 255)
        save(f"d/s{number}/segmentations/spleen.nii.gz", liver[::-1, :, ::-1].copy())


def test_a_mask_for_each_structure_becomes_one_of_classes():
    save_structures()
    result = api.check(data="d", val_split=0)
    assert [(share.value, share.name) for share in result.profile.classes][1:] == [(1, "liver"), (2, "spleen")]
    fields, liver = result.split.train[0].fields, phantom(0)[1]
    mask, _ = read_label(fields["label"], read_image(fields["image"]), result.split.segments, align=False)
    assert np.array_equal(mask.array[0], liver + 2 * liver[::-1, :, ::-1])


def test_a_structure_that_is_missing_or_holds_classes_is_an_error():
    save_structures()
    Path("d/s1/segmentations/spleen.nii.gz").unlink()
    save("d/s2/segmentations/liver.nii.gz", phantom()[1] + np.uint8(1))
    missing, several = errors(api.check(data="d"))
    assert "no mask for spleen" in missing
    assert "holds several values" in several
    assert [case.name for case in api.check(data="d", val_split=0, skip_bad=True).split.train] == ["s0/ct", "s3/ct"]


def test_skip_bad_leaves_out_the_same_cases_in_every_fold_and_lists_them():
    save_pairs("d", 10)
    Path("d/images/c1.nii.gz").unlink()
    Path("d/images/c2.nii.gz").write_bytes(b"cut short")
    save("d/labels/c3.nii.gz", phantom(shape=(9, 9, 9))[1])
    assert len(errors(api.check(data="d"))) == 3
    folds = [api.check(data="d", skip_bad=True, folds=2, fold=fold) for fold in range(2)]
    assert sorted(case.name for each in folds for case in each.split.val) == ["c0", *(f"c{n}" for n in range(4, 10))]
    for each in folds:
        assert not errors(each)
        assert {one["case"] for one in each.to_json()["skipped"]} == {"labels/c1.nii.gz", "c2", "c3"}


def test_skip_bad_does_not_hide_a_fault_of_most_cases():
    save_pairs("d", 5)
    for number in range(3):
        Path(f"d/images/c{number}.nii.gz").write_bytes(b"cut short")
    with pytest.raises(InputError, match="3 of 5 cases are faulty"):
        api.check(data="d", skip_bad=True)


def test_aligned_modalities_equal_those_that_itk_resamples():
    turn = np.array([[0.98, -0.199, 0, 0], [0.199, 0.98, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    turn[:2, :2] /= np.hypot(0.98, 0.199)
    pet = np.random.default_rng(0).random((6, 5, 7), np.float32) + 1
    files = [
        str(save("ct.nii", phantom()[0])),
        str(save("pet.nii", pet, turn @ AFFINE @ np.diag([2.1, 2.3, 1.2, 1]))),
    ]
    with pytest.raises(InputError, match="--align-images"):
        read_modalities(files, align=False)
    ct, moving = map(sitk.ReadImage, files)
    wanted = sitk.Resample(moving, ct, sitk.Transform(), sitk.sitkLinear, float(pet.min()), sitk.sitkFloat32)
    scan = read_modalities(files, align=True)
    assert np.array_equal(scan.array[0], phantom()[0])
    assert 0.2 < (scan.array[1] > pet.min()).mean() < 0.9
    assert np.allclose(scan.array[1], sitk.GetArrayFromImage(wanted).T, atol=1e-4)


@pytest.mark.parametrize("align", [False, True])
def test_scans_that_lie_apart_are_neither_aligned_nor_advised_to_be(align):
    files = [str(save("ct.nii", phantom()[0])), str(save("mr.nii", phantom()[0], AFFINE + 500 * np.eye(4, k=3)))]
    with pytest.raises(InputError, match=r"overlap in only 0%.*Register them first\.$"):
        read_modalities(files, align)


@pytest.mark.parametrize("shape", [(7, 5), (7, 5, 3), (7, 5, 4)])
def test_medmnist_keeps_its_sections_its_voxels_and_its_labels(shape):
    images = np.random.default_rng(0).integers(0, 255, (9, *shape), np.uint8)
    parts = {"train": slice(0, 4), "val": slice(4, 6), "test": slice(6, 9)}
    whole = {"images": images, "labels": np.arange(9)[:, None] % 2}
    np.savez("m.npz", **{f"{side}_{kind}": array[at] for side, at in parts.items() for kind, array in whole.items()})
    split = Dataset(Settings(data="m.npz")).split()
    tests = Dataset(Settings(data="m.npz"), section="test").split(validate=False).train
    assert (len(split.train), len(split.val), len(tests)) == (4, 2, 3)
    for number, case in enumerate((*split.train, *split.val, *tests)):
        voxels = read_image(case.fields["image"]).array
        assert np.array_equal(voxels[0] if shape[-1] == 4 else voxels.T.squeeze(), images[number])
        assert case.fields["label"] == number % 2


def test_another_npz_is_refused_with_what_it_holds():
    np.savez("other.npz", x=np.zeros(3))
    with pytest.raises(InputError, match=r"no array train_images.*it holds x"):
        Dataset(Settings(data="other.npz")).split()


def save_uncertain():
    for number in range(12):
        save(f"x{number}.png", phantom(number, (12, 14))[0])
    rows = (f"x{number}.png,{value}" for number, value in enumerate(["1.0", "0.0", "-1.0"] * 4))
    Path("t.csv").write_text("\n".join(["Path,Edema", *rows]))


def test_in_a_table_a_whole_float_is_a_class_and_minus_one_must_be_settled():
    save_uncertain()
    (error,) = errors(api.check(data="t.csv", labels="Edema"))
    assert "-1 in 4 cases" in error
    mapped = api.check(data="t.csv", labels="Edema", label_map="-1=1")
    assert not errors(mapped)
    assert [(share.value, share.cases) for share in mapped.profile.classes] == [(0, 4), (1, 8)]


@pytest.mark.parametrize("source", ["d", "d/t.csv", "d/l.json", "n"])
def test_the_test_section_is_read_only_when_chosen_and_a_model_is_told_so(source):
    sides = {"a1": "train", "a2": "train", "a3": "test"}
    cases = {name: {key: f"{side}/{key}s/{name}.nii" for key in ("image", "label")} for name, side in sides.items()}
    touch("d", *(file for case in cases.values() for file in case.values()))
    touch("n", *(f"images{end}_0000.nii" for end in ("Tr/a1", "Tr/a2", "Ts/a3")))
    touch("n", *(f"labels{end}.nii" for end in ("Tr/a1", "Tr/a2", "Ts/a3")))
    if source.endswith(".csv"):
        rows = (",".join([*cases[name].values(), side]) for name, side in sides.items())
        Path(source).write_text("\n".join(["image,label,split", *rows]))
    elif source.endswith(".json"):
        Path(source).write_text(json.dumps({"training": [cases["a1"], cases["a2"]], "test": [cases["a3"]]}))
    rest, tests = (
        Dataset(Settings(data=source), channels=Channels(1), section=section).split(validate=False)
        for section in (None, "test")
    )
    assert [[case.name for case in split.train] for split in (rest, tests)] == [["a1", "a2"], ["a3"]]
    assert ["--split test" in finding.message for finding in rest.findings] == [True]
