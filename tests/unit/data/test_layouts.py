import json
import shutil
from pathlib import Path

import pytest
from scan_files import phantom, save_rtstruct, save_series, touch

from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.names import case_files
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

IDS = ("1", "2", "10")


def read(root="d", **options):
    return Dataset(Settings(data=root, **{"val_split": 0} | options)).split()


def files(split):
    return {
        tuple(str(file.relative_to(Path("d").absolute())) for file in case_files(case.fields)) for case in split.train
    }


def lay(*patterns):
    touch("d", *(pattern.format(id) for pattern in patterns for id in IDS))
    return {tuple(pattern.format(id) for pattern in patterns) for id in IDS}


@pytest.mark.parametrize(
    "patterns",
    [
        ("imagesTr/c_{}.nii.gz", "labelsTr/c_{}.nii.gz"),
        ("imagesTr/img{}.nii.gz", "labelsTr/label{}.nii.gz"),
        ("Images/{}.jpg", "Labels/{}.PNG"),
        ("img/{}.png", "gt/{}_mask.png"),
        ("scans/site/c{}.mha", "masks/site/c{}.seg.nrrd"),
        ("site/images/p{}/s.npy", "site/masks/p{}/s.npy"),
        ("images/image_{}.png", "ground_truth/image_{}.png"),
        ("images/seg_{}.png", "masks/seg_{}.png"),
        ("images/{}.png", "images/{}_mask.png"),
        ("ct_images/{}.nii", "liver_masks/{}.nii"),
        ("c{}.nii", "masks/c{}.nii"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("p{}/CT_image.nii.gz", "p{}/CT_mask.nii.gz"),
        ("seg_{}/ct.nii.gz", "seg_{}/tumour_gt.nii.gz"),
        ("p{0}/p{0}_flair.nii", "p{0}/p{0}_t1.nii", "p{0}/p{0}_seg.nii"),
        ("p{}/adc.nii", "p{}/t2.nii", "p{}/label.nii"),
        ("imagesTr/c_{}_0000.nii", "imagesTr/c_{}_0001.nii", "labelsTr/c_{}.nii"),
        ("c{}.nii.gz", "labels/final/c{}.nii.gz"),
        ("images/é #{} $@%.nii", "labels/e\u0301 #{} $@%.nii"),
    ],
)
def test_each_layout_pairs_by_name_and_skips_junk(patterns):
    wanted = lay(*patterns)
    for name in (name for case in wanted for name in case):
        touch(Path("d", name).parent, f"._{Path(name).name}", ".DS_Store", "Thumbs.db", "notes.txt")
    touch("d", "imagesTs/t.nii", "__MACOSX/x.nii", ".cache/x.nii")
    split = read()
    assert files(split) == wanted
    assert not [finding for finding in split.findings if finding.severity == "error"]


def test_a_missing_mask_shifts_no_pair_and_is_named():
    touch("d", "images/a.nii", "images/b.nii", "images/c.nii", "labels/a.nii", "labels/c.nii", "labels/d.nii")
    split = read()
    assert files(split) == {("images/a.nii", "labels/a.nii"), ("images/c.nii", "labels/c.nii")}
    assert [(one.severity, one.case) for one in split.findings] == [("error", "labels/d.nii")]
    assert [case.name for case in split.unlabelled] == ["b"]


def test_another_slice_or_another_patients_slice_is_not_paired():
    touch("d", "images/p1/s1.png", "labels/p1/s1.png", "images/p2/s5.png", "labels/p2/s6.png", "labels/p3/s5.png")
    assert files(read()) == {("images/p1/s1.png", "labels/p1/s1.png")}


def test_a_patient_with_other_modalities_is_an_error():
    lay("p{}/t1.nii", "p{}/t2.nii", "p{}/seg.nii")
    touch("d", "p4/flair.nii", "p4/t1.nii", "p4/seg.nii")
    error, order = read().findings
    assert error.case.startswith("p4/") and "flair, t1, but most cases have t1, t2" in error.message
    assert "t1, t2, in this order" in order.message


def test_patterns_settle_what_names_do_not():
    lay("p{}/t1.nii", "p{}/t2.nii", "p{}/liver.nii")
    with pytest.raises(InputError, match=r"look like patients.*--labels"):
        read()
    assert files(read(images=["*/t2.nii", "t1.nii"], labels="*/liver.nii")) == lay(
        "p{}/t2.nii", "p{}/t1.nii", "p{}/liver.nii"
    )
    with pytest.raises(InputError, match="matches no scan"):
        read(labels="*/spleen.nii")


@pytest.mark.parametrize(("images", "labels"), [("raw/x*.png", "drawn/y*.png"), ("raw", "drawn/y*")])
def test_patterns_pair_by_what_their_wildcards_stand_for(images, labels):
    wanted = lay("raw/x{}.png" if "*" in images else "raw/{}.png", "drawn/y{}.png")
    assert files(read(images=images, labels=labels)) == wanted


def test_two_masks_for_one_image_are_ambiguous():
    lay("p{}/ct.nii", "p{}/liver_mask.nii", "p{}/tumour_mask.nii")
    with pytest.raises(InputError, match=r"liver_mask.nii, p1/tumour_mask.nii.*--labels"):
        read()
    assert files(read(labels="tumour*")) == lay("p{}/ct.nii", "p{}/tumour_mask.nii")


def test_a_folder_per_class_numbers_classes_and_respects_train_and_val():
    lay("train/dog/{}.png", "train/cat/{}.png", "val/dog/{}.png", "test/dog/{}.png")
    split = read(val_split=None)
    assert split.classes == {0: "cat", 1: "dog"}
    assert [case.fields["label"] for case in split.train] == [0, 0, 0, 1, 1, 1]
    assert [case.fields["label"] for case in split.val] == [1, 1, 1]
    assert len({case.name for case in split.train + split.val}) == 9


def test_nnunet_gives_channels_classes_and_folds(real_data):
    shutil.copytree(real_data / "formats/nnunet_v2/Dataset250_LymphNodes", "d", copy_function=shutil.copyfile)
    Path("d").chmod(0o700)
    (fold,) = json.loads(Path("d/splits_final.json").read_text())[:1]
    for name in fold["train"] + fold["val"]:
        touch("d", f"imagesTr/{name}_0000.nii.gz", f"labelsTr/{name}.nii.gz")
    for path in ("d", "d/dataset.json"):
        split = read(path, val_split=None, fold=0)
        assert [case.name for case in split.val] == fold["val"]
        assert split.classes == {0: "background", 1: "LymphNode"}


def test_nnunet_names_a_missing_channel_so_that_the_check_finds_it():
    touch("d", "imagesTr/a_0000.nii", "imagesTr/a_0001.nii", "imagesTr/b_0001.nii", "labelsTr/a.nii", "labelsTr/b.nii")
    assert [Path(file).name for file in read().train[1].fields["image"]] == ["b_0000.nii", "b_0001.nii"]


def test_monai_label_takes_a_draft_for_no_mask():
    wanted = lay("c{}.nii.gz", "labels/final/c{}.nii.gz")
    touch("d", "new.nii.gz", "draft.nii.gz", "labels/original/draft.nii.gz")
    split = read()
    assert files(split) == wanted
    assert [case.name for case in split.unlabelled] == ["draft", "new"]


def test_a_folder_is_read_through_its_one_list_but_not_through_two():
    lay("images/{}.nii", "labels/{}.nii")
    Path("d/clinical.csv").write_text("id,age\n1,50\n")
    assert len(read().train) == 3
    Path("d/cases.csv").write_text("image,label\nimages/1.nii,labels/1.nii\n")
    assert len(read().train) == 1
    Path("d/other.json").write_text('[{"image": "images/2.nii"}]')
    with pytest.raises(InputError, match=r"cases\.csv, other\.json"):
        read()


def test_dicom_pairs_by_the_series_that_a_structure_set_names():
    for number in range(2):
        series = save_series(f"d/p/study/{number}", phantom(number)[0], ending="")
        save_rtstruct(f"d/p/structures/{1 - number}/RS.dcm", series, {"GTV": [(1, 3, 1, 3, 1, 3)]})
    split = read()
    assert [(Path(case.fields["image"]).name, Path(case.fields["label"]).parent.name) for case in split.train] == [
        ("0", "1"),
        ("1", "0"),
    ]
    assert len(case_files(split.train[0].fields)) == 11
    assert split.classes == {1: "GTV"}


def test_a_link_to_a_parent_ends_and_a_bottomless_folder_is_refused():
    wanted = lay("images/{}.nii", "labels/{}.nii")
    Path("d/images/up").symlink_to("..")
    assert files(read()) == wanted
    touch("d", "x/" * 14 + "a.nii")
    with pytest.raises(InputError, match="more than 12 folders deep"):
        read()


@pytest.mark.parametrize(
    ("name", "count", "classes"), [("sarcoma_ct", 6, 0), ("sunnybrook", 260, 0), ("mednist", 600, 6)]
)
def test_real_folders_are_recognised(real_data, name, count, classes):
    split = read(real_data / name)
    assert (len(split.train), len(split.classes), split.findings) == (count, classes, ())
