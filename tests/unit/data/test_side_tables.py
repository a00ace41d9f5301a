"""The tables beside the scans tell the patients and the test cases, and folders that are no classes are doubted."""

from pathlib import Path

import numpy as np
import openpyxl
import pytest
from scan_files import touch

from bundle_trainer.data.dataset import Dataset
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

SCANS = [str(10_000_019 + 1_234_577 * at) for at in range(24)]
PATIENTS = [[scan, 500_000 + at % 8] for at, scan in enumerate(SCANS)]
TRAINED, TESTED = [[scan] for scan in SCANS[6:]], [[scan] for scan in SCANS[:6]]


def read(**options):
    return Dataset(Settings.gather(data="d", **options)).split()


def errors(**options):
    return " ".join(finding.message for finding in read(**options).findings if finding.severity == "error")


def beside(name, rows=(), scans=SCANS, **sheets):
    touch("d", name, *(f"{kind}/{scan}.png" for scan in scans for kind in ("images", "labels")))
    Path("d", name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    if sheets:
        book = openpyxl.Workbook()
        for title, own in sheets.items():
            sheet = book.create_sheet(title)
            for row in own:
                sheet.append(row)
        book.save(Path("d", name))


def used(**options):
    split = read(**options)
    return {case.name: case.group for case in (*split.train, *split.val)}


@pytest.mark.parametrize(
    ("folders", "stops"),
    [
        ("HAM_images_part_1 HAM_images_part_2", True),
        ("images_001/images images_002/images", True),
        ("batch_1 batch_2", True),
        ("2019 2020", True),
        ("colon/colon_aca colon/colon_n lung/lung_aca lung/lung_n", True),
        ("grade_1 grade_2", False),
        ("class_0_images class_1_images", False),
        ("0 1", False),
        ("cat/cat dog/dog", False),
        ("ill/p1 ill/p2 well/p3 well/p4", False),
        ("ill/left ill/right well/left well/right", False),
    ],
)
def test_folders_that_may_be_no_classes_stop_until_confirmed(folders, stops):
    touch("d", *(f"{folder}/{SCANS[at]}.png" for at, folder in enumerate(folders.split() * 6)))
    assert ("--classes 2" in errors()) == stops
    assert not errors(classes=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.xlsx", {"Patients": [["MRN", "Age"], [500_000, 61]], "Scans": [["Accession", "MRN"], *PATIENTS]}),
        ("t.xlsx", {site: [["Accession", "MRN"], *PATIENTS[at::3]] for at, site in enumerate("ABC")}),
        ("metadata/t.csv", {"rows": [["Accession", "MRN"], *PATIENTS]}),
        ("t.csv", {"rows": [["Accession", "MRN"], *([f"{scan}.0", own] for scan, own in PATIENTS)]}),
    ],
)
def test_patients_are_found_on_any_sheet_in_a_folder_and_by_numbers_with_a_point(name, content):
    beside(name, **content)
    assert used() == {scan: str(own) for scan, own in PATIENTS}


@pytest.mark.parametrize("title", ["Anon ID", "RID", "EMPI", "Case"])
def test_another_id_beside_the_scans_stops_and_can_group(title):
    beside("t.csv", [["Accession", title], *PATIENTS])
    field = title.lower().replace(" ", "_")
    assert f"--group-by {field}" in errors()
    assert used(group_by=field) == {scan: str(own) for scan, own in PATIENTS}
    assert not errors(group_by=field) and not errors(group_by="none")


def test_another_id_keeps_the_patients_of_test_cases_from_training():
    beside("t.csv", [["Accession", "RID"], *PATIENTS])
    beside("test.txt", TESTED)
    assert "of the test cases would be trained on" in errors(group_by="RID")


@pytest.mark.parametrize("title", ["Series number", "Scanner ID", "Dose", "ICD code"])
def test_other_columns_beside_the_scans_raise_no_alarm(title):
    beside("t.csv", [["Accession", title], *([scan, own % 100] for scan, own in PATIENTS)])
    assert not errors()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "t.csv",
            {
                "rows": [
                    ["ID", "Cohort"],
                    *([s, "Testing cohort" if [s] in TESTED else "Training cohort"] for s in SCANS),
                ]
            },
        ),
        ("t.xlsx", {"Train": TRAINED, "Test": TESTED}),
        ("t.xlsx", {"All": TRAINED + TESTED, "Test set": TESTED}),
        ("t.xlsx", {"Notes": [["Export"]], "Scans": [["ID", "Split"], *([*row, "test"] for row in TESTED)]}),
    ],
)
def test_cohorts_and_sheets_name_the_test_cases(name, content):
    beside(name, **content)
    assert set(used()) == set(SCANS[6:])


def test_a_sheet_of_blood_tests_names_no_test_cases():
    beside("t.xlsx", Patients=TRAINED + TESTED, Tests=TESTED)
    assert set(used()) == set(SCANS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.xlsx", {"Train": TRAINED + TESTED[:1], "Test": TESTED}, "leave open which scans"),
        ("t.csv", {"rows": [["ID", "Train_Val_Test"], [SCANS[0], 1], [SCANS[1], 3]]}, "Write train, val or test"),
        ("splits.pkl", {}, "never opened"),
    ],
)
def test_a_split_that_cannot_be_read_stops(name, content, message):
    beside(name, **content)
    with pytest.raises(InputError, match=message):
        read()


@pytest.mark.parametrize("kind", [str, bytes, int])
@pytest.mark.parametrize("listed", [False, True])
def test_an_array_of_names_is_a_list_unless_it_is_pickled(kind, listed):
    beside("all.txt", [["image", "label"], *([f"images/{scan}.png", at % 2] for at, scan in enumerate(SCANS))])
    settings = Settings.gather(data="d/all.txt" if listed else "d", val_split=0)
    np.save("d/test_ids.npy", np.array(SCANS[:6]).astype(kind))
    assert {case.name for case in Dataset(settings).split().train} == set(SCANS[6:])
    np.save("d/test_ids.npy", np.array(SCANS[:6], object))
    with pytest.raises(InputError, match="no plain array of names"):
        Dataset(settings).split()


def test_a_pickle_does_not_matter_beside_a_list():
    beside("splits.pkl")
    beside("test.txt", TESTED)
    assert set(used()) == set(SCANS[6:])


def test_lists_of_cases_name_numbered_images_only_if_they_have_the_same_numbers():
    scans = [f"img{at:04}" for at in range(8)]
    beside("train.txt", [[f"case{at:04}_slice{z}"] for at in range(6) for z in range(2)], scans)
    beside("test_vol.txt", [["case0006"], ["case0007"]], scans)
    assert set(used()) == set(scans[:6])
    beside("test_vol.txt", [["case0000"], ["case0001"]], scans)
    with pytest.raises(InputError, match="names none of the scans"):
        read()
