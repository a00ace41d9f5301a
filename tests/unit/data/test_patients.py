"""A patient stays on one side wherever the data says who it is, and modalities are never pooled unasked."""

from pathlib import Path

import pydicom
import pytest
from scan_files import phantom, save_rtstruct, save_series, touch

from bundle_trainer.data.dataset import Dataset
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

PATIENTS = [f"{number:03}" for number in range(1, 11)]


def lay(*patterns, scans="ab"):
    touch("d", *(pattern.format(p=p, s=s) for pattern in patterns for p in PATIENTS for s in scans))


def read(**options):
    return Dataset(Settings(data="d", **options)).split()


def patients(cases):
    return {p for case in cases for p in PATIENTS if p in str(Path(case.fields["image"]).relative_to(Path.cwd()))}


def said(split):
    return " ".join(finding.message for finding in split.findings)


@pytest.mark.parametrize(
    ("patterns", "sign"),
    [
        (("{p}/{p}_{s}.nii", "{p}/{p}_{s}_seg.nii"), "their folders"),
        (("p{p}/images/{s}.png", "p{p}/masks/{s}.png"), "their folders"),
        (("images/p{p}/{s}.png", "masks/p{p}/{s}.png"), "their folders"),
        (("site1/p{p}/{s}/ct.nii", "site1/p{p}/{s}/mask.nii"), "their folders"),
        (("images/sub-{p}_ses-{s}.nii", "labels/sub-{p}_ses-{s}.nii"), "the sub- in their names"),
        (("tp{s}1/P{p}/ct.nii", "tp{s}1/P{p}/mask.nii"), "their folders"),
        (("scan{s}1/{p}/ct.nii", "scan{s}1/{p}/mask.nii"), "their folders"),
        (("{p}/P{s}1/ct.nii", "{p}/P{s}1/mask.nii"), "their folders"),
        (("ill/p{p}/{s}1.png", "well/p{p}/{s}2.png"), "their folders"),
    ],
)
def test_patients_are_kept_apart_without_being_asked(patterns, sign):
    lay(*patterns)
    for seed in range(5):
        split = read(seed=seed)
        assert (len(patients(split.val)), len(patients(split.train)), split.grouped_by) == (2, 8, sign)
    loose = read(group_by="none", val_split=0.5)
    assert patients(loose.val) & patients(loose.train)
    assert (loose.grouped_by, said(loose)) == (None, "")


@pytest.mark.parametrize("folder", ["site{}", "batch_{}", "201{}", "part{}"])
def test_folders_that_number_something_else_are_no_patients(folder):
    names = [f"{folder.format(n)}/c{n}{c}{end}.nii" for n in range(3) for c in "xyz" for end in ("", "_seg")]
    touch("d", *names)
    assert {case.group for case in read(val_split=0).train} == {None}


def test_dicom_is_grouped_by_its_patient_id_unless_all_share_one():
    def write(root, patient_of):
        for number in range(6):
            series = save_series(f"{root}/s{number}/ct", phantom(number)[0])
            save_rtstruct(f"{root}/s{number}/rs.dcm", series, {"box": [(2, 6, 3, 9, 1, 5)]})
            for file in Path(f"{root}/s{number}/ct").iterdir():
                dataset = pydicom.dcmread(file)
                dataset.PatientID = patient_of(number)
                dataset.save_as(file)
        return Dataset(Settings(data=root, val_split=0.33)).split()

    split = write("named", lambda number: f"P{number % 3}")
    assert split.grouped_by == "DICOM's PatientID"
    assert (len(split.val), len({case.group for case in split.val})) == (2, 1)
    assert write("anonymous", lambda number: "ANON").grouped_by is None


@pytest.mark.parametrize(
    "patterns",
    [
        ("images/patient{p}_frame0{s}.nii", "labels/patient{p}_frame0{s}.nii"),
        ("patient{p}_frame0{s}/image.nii", "patient{p}_frame0{s}/mask.nii"),
        ("GLI-9{p}-{s}/GLI-9{p}-{s}-t1c.nii", "GLI-9{p}-{s}/GLI-9{p}-{s}-seg.nii"),
        ("{p}_1989{s}/ct.nii", "{p}_1989{s}/mask.nii"),
    ],
)
def test_names_that_suggest_a_patient_group(patterns):
    lay(*patterns, scans="123")
    split = read()
    assert split.grouped_by == "their names" and read(group_by="none").grouped_by is None
    assert (len(patients(split.val)), len(patients(split.train)), said(split)) == (2, 8, "")


def test_files_that_each_class_numbers_anew_suggest_no_patients():
    lay("{s}/{p}.png")
    assert said(read()) == ""


def test_the_datas_own_split_stands_and_a_patient_on_both_sides_is_named():
    lay("train/p{p}/{s}.nii", "train/p{p}/{s}_seg.nii")
    touch("d", "val/p001/c.nii", "val/p001/c_seg.nii")
    split = read()
    assert (len(split.train), len(split.val)) == (20, 1)
    assert [(one.severity, one.kind) for one in split.findings] == [("error", "group on both sides")]


def test_modalities_are_pooled_only_when_asked_and_the_advice_works():
    lay("p{p}/{s}_image.nii.gz", "p{p}/{s}_mask.nii.gz", scans=("CT", "PET", "MR_T1"))
    with pytest.raises(InputError, match=r"different modalities \(ct, t1, pet\).*--images ct --images t1"):
        read()
    alone = read(images="ct", val_split=0)
    assert [Path(file).name for file in alone.train[0].fields.values()] == ["CT_image.nii.gz", "CT_mask.nii.gz"]
    assert (len(alone.train), said(alone)) == (10, "")
    both = read(images=["pet", "ct"], val_split=0).train[0].fields
    assert [Path(file).name[:2] for file in (*both["image"], both["label"])] == ["PE", "CT", "PE"]
    pooled = read(images="*")
    assert (len(pooled.val), len(patients(pooled.val))) == (6, 2)
    assert "all reach the network as one channel" in said(pooled)


def test_pt_before_a_number_is_a_patient_unless_another_modality_has_that_number():
    lay("ct/{s}/pt_{p}.nii", "ct/{s}/{p}.nii", scans=("images", "labels"))
    assert len(read(val_split=0).train) == 20
    lay("ct/{s}/ct_{p}.nii", scans=("images", "labels"))
    with pytest.raises(InputError, match="different modalities"):
        read()


def test_split_seed_holds_the_split_while_the_seed_varies():
    lay("{p}/{s}.nii", "{p}/{s}_seg.nii")
    assert read(seed=1).val != read(seed=3).val
    assert read(seed=1, split_seed=3).val == read(seed=2, split_seed=3).val == read(seed=3).val
    assert read(seed=1, split_seed=3, folds=3, fold=1).val == read(seed=3, folds=3, fold=1).val
