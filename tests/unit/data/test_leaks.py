"""No test case is trained on, and no patient is on both sides, however the data says who is who."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from dicom_files import save_slices
from scan_files import AFFINE, phantom, save, save_pairs
from whole_image_files import save_rows

from bundle_trainer import api
from bundle_trainer.errors import InputError


def pictures(*names):
    return [save(name, phantom(number, (12, 14))[0]) for number, name in enumerate(names)]


def table(count=32, **columns):
    files = pictures(*(f"x{number}.png" for number in range(count)))
    rows = [
        {"image": file, "label": "ab"[at // 4 % 2], **{key: of(at) for key, of in columns.items()}}
        for at, file in enumerate(files)
    ]
    return save_rows(Path("cases.csv"), rows)


def images(cases):
    return [case.fields["image"] for case in cases]


@pytest.mark.parametrize(
    "names",
    [
        ("Train_Folder", "Val_Folder", "Test_Folder"),
        ("trainset", "valset", "testset"),
        ("CPM 2017 Training Data", "CPMValidationData", "CPMTestData"),
        ("stage1_train", "stage1_valid", "stage2_test"),
        ("1-training", "2-validation", "3-hold-out"),
        ("train2017", "val2017", "testB"),
    ],
)
@pytest.mark.parametrize("layout", ["masks", "classes", "listed"])
def test_a_folder_named_for_a_split_is_that_split(names, layout):
    rows = []
    for number in range(18):
        folder, (image, mask) = Path("d", names[number % 3]), phantom(number, (12, 14))
        rows.append(
            {
                "image": save(folder / ("img" if layout == "masks" else "ab"[number % 2]) / f"c{number}.png", image),
                "label": number % 2,
            }
        )
        if layout == "masks":
            save(folder / "labelcol" / f"c{number}.png", mask)
    check = api.check(data=save_rows(Path("all.csv"), rows) if layout == "listed" else "d")
    assert not check.findings and len(check.profile.classes) == 2 and "6 test images" in check.split.notes[0]
    for cases, name in zip((check.split.train, check.split.val), names, strict=False):
        assert len(cases) == 6 and all(f"/{name}/" in image for image in images(cases))


def test_files_named_for_a_split_are_that_split_and_a_class_may_share_its_folder():
    pictures(*(f"d/{kind}/{side}_{number}.png" for kind in "ab" for side in ("train", "testA") for number in range(4)))
    split = api.check(data="d").split
    assert [Path(image).name[:5] for image in images(split.train + split.val)] == ["train"] * 8
    pictures(
        *(
            f"e/{side}_{kind}/{number}.png"
            for kind in ("cats", "dogs")
            for side in ("train", "test")
            for number in range(4)
        )
    )
    assert api.check(data="e").split.classes == {0: "cats", 1: "dogs"}


def test_a_class_that_is_named_like_a_test_is_no_split():
    pictures(*(f"d/{kind}/{number}.png" for kind in ("rest", "stress_test", "recovery") for number in range(4)))
    assert len(api.check(data="d").split.classes) == 3


@pytest.mark.parametrize(
    ("title", "cells"),
    [
        ("Usage", ("Training", "PublicTest")),
        ("is_test", (0, 1)),
        ("split", ("train", "hold-out")),
        ("train", ("Y", "N")),
        ("cohort", ("development", "test")),
        ("fold", ("train", "test")),
        ("fold", ("0", "test")),
        ("is_test_set", (0, 1)),
        ("for_testing", ("no", "yes")),
        ("use", ("dev", "test")),
        ("usage", ("", "test")),
        ("group", ("cv", "test")),
    ],
)
def test_a_column_or_a_field_that_names_the_split_is_followed(title, cells):
    listed = table(**{title: lambda at: cells[at >= 24]})
    rows = [{"image": f"x{at}.png", "label": at % 2, title: cells[at >= 24]} for at in range(32)]
    Path("cases.json").write_text(json.dumps(rows))
    for data in (listed, "cases.json"):
        split = api.check(data=data).split
        assert sorted(int(case.name[1:]) for case in split.train + split.val) == list(range(24))


def test_an_unknown_word_for_a_split_stops():
    with pytest.raises(InputError, match="'external', which leaves open whether it may be trained on"):
        api.check(data=table(split=lambda at: ("train", "external")[at > 20]))


@pytest.mark.parametrize("title", ["PatientName", "MRN", "patient_no", "Subject #", "pat_id", "PTID", "donor"])
def test_the_usual_titles_group_whatever_the_capitals_of_their_cells(title):
    check = api.check(
        data=table(**{title: lambda at: f"{'pP'[at % 2]}{at // 4}", "PatientAge": lambda at: 40 + at % 9})
    )
    assert not check.findings and check.profile.groups == 8


def test_a_name_that_everybody_shares_gives_way_to_the_id():
    assert api.check(data=table(PatientName=lambda at: "Anonymous", PatientID=lambda at: at // 4)).profile.groups == 8


@pytest.mark.parametrize(
    "cell", [lambda at: f"HAM_{at // 4:04}", lambda at: at // 4, lambda at: "ABCDEFGH"[at // 4] + "mith"]
)
def test_another_column_that_repeats_like_patients_stops_until_an_option_says(cell):
    data = table(who=cell)
    assert "--group-by who" in api.check(data=data).errors[0].message
    assert not api.check(data=data, group_by="who").findings and not api.check(data=data, group_by="none").findings


def test_columns_of_other_things_raise_no_alarm():
    columns = {"age": lambda at: 50 + at % 11, "site": lambda at: f"site{at % 5}", "sex": lambda at: "mf"[at % 2]}
    assert not api.check(data=table(**columns, dose=lambda at: 0.5 + at % 7, smoker=lambda at: at % 3)).findings


@pytest.mark.parametrize(
    "name",
    [
        "patient{:03}_frame{:02}",
        "frame{1}_Patient{0}",
        "SC-HF-{:02}-IM-{}",
        "{:03}_{}HC",
        "TCGA-A7-A13{}-0{}Z",
        "3f{}a9c0e_{}",
        "2021-03-15_701{}_{}",
        "slice{1}_31{0}",
        "199{}_{}",
        "week{1}_mouse{0}",
        "D{1}_M{0}",
        "img_{1}_vol_{0}",
        "MS00{}V{}",
        "2021030{1}_MS00{0}",
        "SOB_B_A-14-2200{0}AB-{1}00-001",
        "2058690{1}{0}_6c613a1{0}b80a_MG",
        "{1}h_rat0{0}",
        "S2{}V{}",
        "006{0}{1}_ID02{0}",
        "e{}fa9c_jpg.rf.a{}bc",
        "1{1}.03.2019_7311{0}",
        "2019031{1}_14{1}{0}19_5969{0}",
        "0{0}{1}_MRN7311{0}",
        "PETCT_15620edb4{0}_04-1{1}-2003-NA-PET-CT-587{1}{0}",
    ],
)
def test_names_group_a_patients_scans_without_making_them_one_volume(name):
    for number in range(24):
        for folder, array in zip(("images", "labels"), phantom(number, (12, 14)), strict=True):
            save(f"d/{folder}/{name.format(number // 3, number % 3)}.png", array)
    check = api.check(data="d")
    assert not check.findings and check.profile.groups == 8 and len(check.split.val) % 3 == 0
    assert len(api.evaluate("d/labels", data="d", out="scores").scores["cases"]) == 24


def test_folders_that_count_anew_and_names_of_classes_make_no_groups():
    pictures(*(f"d/{side}/{kind}/{number}.png" for side in ("train", "val") for kind in "ab" for number in range(5)))
    pictures(*(f"e/{kind}/{kind}_{number}.png" for kind in ("ant", "bee", "cat", "dog", "eel") for number in range(5)))
    assert [(check.findings, check.profile.groups) for check in (api.check(data="d"), api.check(data="e"))] == [
        ((), None)
    ] * 2


def test_a_given_split_with_a_patient_on_both_sides_stops():
    data = table(patient=lambda at: at // 4, split=lambda at: ("train", "val")[at > 25])
    assert [error.kind for error in api.check(data=data).errors] == ["group on both sides"]
    assert not api.check(data=data, val_split=0.2).findings


def test_skip_bad_counts_the_files_that_never_became_cases():
    save_pairs("d", 20)
    for number in range(15):
        Path(f"d/images/c{number}.nii.gz").unlink()
    with pytest.raises(InputError, match="15 of 20 cases are faulty"):
        api.check(data="d", skip_bad=True)


def test_sources_and_lists_that_are_named_for_a_split_are_that_split():
    rows = [{"image": file, "label": at % 2} for at, file in enumerate(pictures(*(f"x{at}.png" for at in range(18))))]
    sources = [save_rows(Path(f"{side}.csv"), rows[at::3]) for at, side in enumerate(("train", "val", "test"))]
    save_pairs("d", 18, "JPEGImages/x{}.png", "SegmentationClass/x{}.png", (12, 14))
    Path("d/ImageSets").mkdir()
    for at, side in enumerate(("train", "val", "test")):
        Path(f"d/ImageSets/{side}.txt").write_text("\n".join(f"x{number}" for number in range(at, 18, 3)))
    for data in (sources, "d"):
        split = api.check(data=data).split
        assert [{int(case.name[1:]) % 3 for case in side} for side in (split.train, split.val)] == [{0}, {1}]


def test_an_unknown_folder_beside_a_split_stops():
    pictures(*(f"d/{side}/{kind}/{side[:2]}x{at}.png" for side in ("train", "val") for kind in "ab" for at in range(3)))
    for folder in ("train", "val", "external"):
        save_pairs(f"e/{folder}", 2)
    assert not api.check(data="d").errors and "external/images" in api.check(data="e").errors[0].message


@pytest.mark.parametrize(
    ("change", "leaks"),
    [
        (lambda image: image[::-1], True),
        (lambda image: image.transpose(2, 0, 1)[:, ::-1, ::-1].astype(np.float32), True),
        (lambda image: np.roll(image, 1, 0), False),
    ],
)
def test_a_flipped_and_renamed_scan_is_the_same_scan(change, leaks):
    save_pairs("train", 3)
    image, mask = phantom(1)
    save("val/images/new.nii.gz", change(image))
    save("val/labels/new.nii.gz", change(mask))
    found = [error.message for error in api.check(data="train", val_data="val").errors]
    assert ["as that of c1, flipped or rotated" in message for message in found] == [True] * leaks


def test_a_patient_of_the_test_cases_is_not_trained_on():
    data = table(patient=lambda at: at // 4, split=lambda at: ("train", "test")[at > 25])
    assert "1 patient of the test cases" in api.check(data=data, val_split=0).errors[0].message


def test_a_patients_number_may_be_spelled_in_several_ways():
    assert api.check(data=table(patient=lambda at: ("{:03}", "{}", "{}.0")[at % 3].format(at // 4))).profile.groups == 8


@pytest.mark.parametrize("title", ["site_patient_id", "source_patient", "subject_label", "visit_id"])
def test_an_id_is_asked_about_whatever_else_its_title_says(title):
    assert f"--group-by {title}" in api.check(data=table(**{title: lambda at: at // 4})).errors[0].message


def test_augmented_copies_stay_with_their_original():
    pictures(*(f"d/{'ab'[at % 2]}/{how}ISIC_{at:07}.png" for at in range(10) for how in ("", "rot90_", "flip_")))
    assert api.check(data="d").profile.groups == 10


@pytest.mark.parametrize("name", ["LIDC-IDRI-{:04}/{}.png", "{:08}_{:03}.png"])
@pytest.mark.parametrize("first_tested", [7, 8])
def test_whatever_groups_the_training_cases_also_finds_their_patients_in_the_test(name, first_tested):
    trained = (f"d/train/{'ab'[at % 2]}/{name.format(at // 2, at % 2)}" for at in range(16))
    pictures(*trained, *(f"d/test/a/{name.format(first_tested + at, 5)}" for at in range(3)))
    assert len(api.check(data="d", val_split=0).errors) == (first_tested == 7)


@pytest.mark.parametrize("group_by", [None, "lesion_id"])
def test_a_column_that_repeats_between_training_and_test_stops(group_by):
    data = table(lesion_id=lambda at: f"HAM_{at // 2:07}", split=lambda at: ("train", "test")[at > 26])
    assert "test" in api.check(data=data, val_split=0, group_by=group_by).errors[0].message


def test_a_dicom_patient_is_not_both_trained_on_and_tested():
    for at, (side, patient) in enumerate([*(("train", each) for each in "ABCD"), ("test", "B"), ("test", "E")]):
        image, mask = phantom(at)
        save_slices(f"d/{side}/ACC{at}7/CT", image.astype("int16"), AFFINE, PatientID=patient)
        save(f"d/{side}/ACC{at}7/mask.nii.gz", mask)
    assert (
        "1 patient of the test cases would be trained on, such as B"
        in api.check(data="d", val_split=0).errors[0].message
    )


def test_scores_and_codes_are_not_taken_for_patients():
    codes = {"TNM": ("T1N0M0", "T2N0M0", "T2N1M0", "T3N1M0"), "ICD": ("C34.1", "C34.3", "C34.9", "J18.9")}
    columns = {title: lambda at, cells=cells: cells[at % 4] for title, cells in codes.items()}
    assert not api.check(data=table(**columns, MMSE=lambda at: 15 + at % 13)).findings


@pytest.mark.parametrize("name", ["{1}_{0:03}", "{0:03}{1}", "{1}/MS{0:03}", "{2}_{1}"])
@pytest.mark.parametrize(
    "occasions",
    [("ED", "ES"), ("preop", "postop"), ("pre", "post"), ("left", "right"), ("A2C", "A4C"), ("supine", "prone")],
)
def test_a_word_for_an_occasion_does_not_part_a_patients_scans(name, occasions):
    for at in range(16):
        own = name.format(at // 2, occasions[at % 2], "ABCDEFGH"[at // 2] + "mith")
        for folder, array in zip(("images", "labels"), phantom(at, (12, 14)), strict=True):
            save(f"d/{folder}/{own}.png", array)
    assert api.check(data="d").profile.groups == 8


@pytest.mark.parametrize(
    "files",
    [
        {"train_val_list.txt": "case0 case1 case2", "test_ids.txt": "case3 case4"},
        {"test.txt": "03 4"},
        {"test.csv": ",id 0,case3 1,case4"},
        {"split.csv": "case,split case0,train case3,test case4,test"},
        {"splits.json": '{"train":["case0"],"test":["case3","case4"]}'},
        {"splits.yaml": '{"train":[case0],"test":[case3,case4]}'},
        {"busi_train.txt": "case0", "busi_test.txt": "case3 case4", "test_notes.txt": "none"},
        {"META.CSV": "Export sep=, split,age,site,id train,3,a,case0 test,0,a,case3 test,1,a,case4"},
        {"test.json": '["case3","case4"]'},
        {"meta.csv": "image_id;age;split case0;3;train case3;0;test case4;1;test"},
    ],
)
def test_a_list_beside_the_scans_keeps_its_test_patients_out(files):
    for at in range(10):
        for folder, array in zip(("images", "labels"), phantom(at, (12, 14)), strict=True):
            save(f"d/{folder}/case{at // 2}_{at % 2}.png", array)
    for name, text in files.items():
        Path("d", name).write_text(text.replace(" ", "\n"))
    assert {case.name[4] for case in api.check(data="d", val_split=0).split.train} == set("012")


def test_a_list_of_test_cases_that_names_no_scan_stops():
    save_pairs("d", 4)
    Path("d/test.txt").write_text("somebody")
    with pytest.raises(InputError, match="names none of the scans"):
        api.check(data="d")


@pytest.mark.parametrize(
    "folders",
    [
        "month0 month6 month12 month24",
        "M00 M06 M12 M24",
        "0h 6h 24h 48h",
        "2018 2019 2020 2021",
        "1.5T 3T",
        "40X 100X 400X",
        "1mm 3mm",
    ],
)
def test_folders_of_times_are_no_patients(folders):
    for at, folder in enumerate(folders.split() * 6):
        for kind, array in zip(("images", "labels"), phantom(at, (12, 14)), strict=True):
            save(f"d/{folder}/{kind}/00{at // len(folders.split())}.png", array)
    assert api.check(data="d").profile.groups == 6


@pytest.mark.parametrize("path", ["site{0}/{1}/x{2}", "patient0{0}/{1}/tile_{2}", "{1}/{0}0X/x{2}", "88{0}3/{1}/x{2}"])
def test_the_classes_are_not_the_sites_or_patients_above_them(path):
    pictures(*(f"d/{path.format(at // 4, 'ab'[at % 2], at)}.png" for at in range(24)))
    assert api.check(data="d").split.classes == {0: "a", 1: "b"}


def test_two_levels_that_may_each_be_the_classes_stop():
    pictures(*(f"d/{('adult', 'child')[at // 4]}/{'ab'[at % 2]}/x{at}.png" for at in range(8)))
    with pytest.raises(InputError, match="may be adult, child, or a, b within those"):
        api.check(data="d")


@pytest.mark.parametrize(("name", "errors"), [("LIDC-IDRI-000{}", 1), ("IMG_000{}", 0), ("000{}", 0), ("73113{}", 1)])
def test_the_same_id_in_training_and_test_stops_unless_it_only_counts(name, errors):
    pictures(*(f"d/{side}/{'ab'[at % 2]}/{name.format(at)}.png" for side in ("train", "test") for at in range(6)))
    assert len(api.check(data="d", val_split=0).errors) == errors


def test_a_patient_field_that_counts_scans_gives_way_to_its_own_start():
    assert api.check(data=table(subject=lambda at: f"OAS2_00{at // 4}_MR{at % 4}")).profile.groups == 8


def test_a_patients_volumes_stay_apart_and_a_column_orders_their_slices():
    rows = []
    for at in range(12):
        mask = np.zeros((12, 14), np.uint8)
        mask[2 : (4, 11, 7)[at % 3], 3:9] = 1
        name = f"p{at // 6}_frame{at // 3 % 2}_{'bac'[at % 3]}{at}.png"
        files = {"image": save(f"i/{name}", phantom(at, (12, 14))[0]), "label": save(f"l/{name}", mask)}
        rows.append({**files, "patient": at // 6, "slice": at % 3, "pixel size": 1, "slice thickness": 1})
        save(f"tool/{name}", mask * (at % 3 == 0))
    found = api.evaluate("tool", data=save_rows(Path("t.csv"), rows)).scores["cases"]
    unordered = save_rows(Path("u.csv"), [row | {"slice": ""} for row in rows])
    assert [row["case"] for row in found] == ["0 frame0", "0 frame1", "1 frame0", "1 frame1"]
    assert [row["group"] for row in found] == list("0011")
    assert found[0]["surface_dice"] != api.evaluate("tool", data=unordered).scores["cases"][0]["surface_dice"]


def test_images_of_an_unknown_format_are_named():
    pictures(*(f"d/{'ab'[at % 2]}/x{at}.png" for at in range(8)))
    Path("d/a/y.webp").write_bytes(b"RIFF")
    assert "y.webp" in api.check(data="d").findings[0].message


def test_a_list_beside_a_table_keeps_its_test_cases_out_and_those_of_several_folds_do_not():
    data = table()
    Path("test_list.txt").write_text("\n".join(f"x{at}.png" for at in range(24, 32)))
    assert sorted(int(case.name[1:]) for case in api.check(data=data, val_split=0).split.train) == list(range(24))
    Path("train2.txt").write_text("x24.png")
    assert len(api.check(data=data, val_split=0).split.train) == 32


def test_a_case_outside_the_folds_is_a_test_case_by_its_folder_or_stops():
    files = pictures(*(f"{'test' if at > 11 else 'train'}/x{at}.png" for at in range(16)))
    rows = [{"image": file, "label": at % 2, "fold": -1 if at > 11 else at % 3} for at, file in enumerate(files)]
    assert len(api.check(data=save_rows(Path("all.csv"), rows), fold=0).split.train) == 8
    with pytest.raises(InputError, match="its fold is -1, which leaves open"):
        api.check(data=table(fold=lambda at: at % 4 - 1))


def test_a_table_beside_the_scans_tells_their_patients():
    pictures(*(f"d/{'ab'[at % 2]}/ISIC_{at:07}.png" for at in range(24)))
    rows = [{"age": at, "isic_id": f"ISIC_{at:07}", "patient_id": f"IP_{at % 8}"} for at in range(24)]
    save_rows(Path("d/metadata.csv"), rows[::-1])
    split = api.check(data="d").split
    assert all(case.group == f"IP_{int(case.name[5:]) % 8}" for case in split.train + split.val)


@pytest.mark.parametrize(
    ("file", "row"),
    [
        ("d/metadata.csv", lambda at: {"case": f"x_{at:03}", "patient_id": at % 8}),
        ("d/metadata.csv", lambda at: {"path": f"C:\\data\\x_{at:03}_0000.png", "lesion_id": at % 8}),
        ("metadata.csv", lambda at: {"one": f"x_{at % 12:03}", "other": f"x_{at % 12 + 12:03}", "patient": at % 12}),
        ("d/metadata.json", lambda at: {"image_id": f"x_{at:03}_0000", "patient_id": 1 + at % 8}),
    ],
)
def test_such_a_table_may_name_the_scans_in_other_ways(file, row):
    pictures(*(f"d/{'ab'[at % 2]}/x_{at:03}_0000.png" for at in range(24)))
    rows = list(map(row, range(24)))
    Path(file).write_text(json.dumps(rows)) if file.endswith("json") else save_rows(Path(file), rows)
    assert api.check(data="d").profile.groups == (12 if file == "metadata.csv" else 8)


@pytest.mark.parametrize(("folder", "ending"), [("imagesTr", "_0000"), ("train/images", "")])
def test_lists_divide_the_cases_of_a_training_folder(folder, ending):
    for at in range(10):
        image, mask = phantom(at)
        save(f"d/{folder}/c_{at}{ending}.nii.gz", image)
        save(f"d/{folder.replace('images', 'labels')}/c_{at}.nii.gz", mask)
    Path("d/val.txt").write_text("c_1\nc_2\n")
    Path("d/test.txt").write_text("c_3\n")
    split = api.check(data="d").split
    assert [case.name for case in split.val] == ["c_1", "c_2"] and len(split.train) == 7


def test_a_surname_before_an_occasion_and_a_slice_is_the_patient():
    names = ("Dubois", "Garcia", "Chen", "Smith", "Rossi", "Novak")
    pictures(
        *(
            f"d/{'ab'[at % 2]}/{name}_{phase}_{z}.png"
            for at, name in enumerate(names)
            for phase in ("ED", "ES")
            for z in (2, 3)
        )
    )
    assert api.check(data="d").profile.groups == 6


def test_folders_are_no_patients_if_the_files_in_them_name_several():
    for at in range(16):
        for kind, array in zip(("images", "labels"), phantom(at, (12, 14)), strict=True):
            save(f"d/probe{at % 2}/{kind}/patient{at // 2}.png", array)
    assert api.check(data="d").profile.groups == 8


def test_names_after_a_date_and_a_patients_visits_group():
    pictures(*(f"d/{'ab'[at // 8]}/201903{10 + at}_{'ABCDEFGH'[at // 2]}mith_Jo.png" for at in range(16)))
    assert api.check(data="d").profile.groups == 8
    assert api.check(data=table(subject=lambda at: f"S0{at // 4}_{('BL', 'M12')[at % 2]}")).profile.groups == 8


def test_a_patient_id_for_each_study_gives_way_to_folders_and_to_a_column():
    rows = []
    for at in range(12):
        (image, mask), folder = phantom(at), f"d/patient{at // 2}/study{at % 2}"
        save_slices(f"{folder}/CT", image.astype("int16"), AFFINE, PatientID=f"anon{at * 7}x")
        label = save(f"{folder}/mask.nii.gz", mask)
        rows.append(
            {"image": shutil.copytree(f"{folder}/CT", f"e/{'abcdefghijkl'[at]}"), "label": label, "RID": 1000 + at // 2}
        )
    assert api.check(data="d").profile.groups == 6
    assert "--group-by rid" in api.check(data=save_rows(Path("t.csv"), rows), val_split=0.4).errors[0].message


@pytest.mark.parametrize("views", [1, 2])
def test_a_patients_pictures_without_a_slice_distance_are_measured_within_themselves(views):
    rows = []
    for at in range(2 * views):
        mask = np.zeros((40, 40), np.uint8)
        mask[5:25, 5:30] = 1
        files = {"image": save(f"i/x{at}.png", phantom(at, (40, 40))[0]), "label": save(f"l/x{at}.png", mask)}
        rows.append({**files, "patient": at // views, "pixel size (cm)": 0.2})
        save(f"tool/x{at}.png", np.roll(mask, 4, 0))
    data = save_rows(Path("t.csv"), rows)
    grouped, apart = (api.evaluate("tool", data=data, per_slice=each).scores for each in (False, True))
    assert grouped["units"] == apart["units"] and grouped["mean"]["hd95"] == apart["mean"]["hd95"] == 8
    assert grouped["mean"]["surface_dice"] == pytest.approx(apart["mean"]["surface_dice"])
    assert grouped["mean"]["true_volume"] == pytest.approx(views * 500 * 4)
