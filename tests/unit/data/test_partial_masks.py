"""Scans without masks, skipped slices and undrawn classes, as the data shows them."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from partial_masks import AFFINE, X, Y, Z, every_third_slice, names, scan, without_second_class, write
from scan_files import save
from whole_image_files import save_rows

from bundle_trainer import api
from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.data.undrawn import empty_slices, undrawn_outputs
from bundle_trainer.errors import InputError


def messages(check):
    return "\n".join(finding.message for finding in check.errors)


def test_few_masks_among_many_scans_all_train_unless_a_score_is_asked_for():
    write("scans", range(5))
    write("scans", range(5, 20), None)
    check = api.check(data="scans")
    assert not check.findings and (len(check.split.train), len(check.split.val)) == (5, 0)
    assert names(check.split.unlabelled) == [f"case{number:02}" for number in range(5, 20)]
    assert "learns from 15 scans without a mask" in " ".join(check.split.notes)
    assert len(api.check(data="scans", val_split=0.2).split.val) == 1
    plain = api.check(data="scans", unlabelled="none")
    assert not plain.findings and not plain.split.unlabelled and len(plain.split.val) == 1


def test_a_mask_without_a_scan_and_a_file_unlike_the_cases_stay_errors():
    write("scans", range(4))
    Path("scans/images/case03.nii.gz").unlink()
    save(Path("scans/overlays/case01.nii.gz"), scan(9)[0], AFFINE)
    save(Path("scans/images/case09.nii.gz"), scan(9)[1], AFFINE)
    found = {finding.case: finding.message for finding in api.check(data="scans").errors}
    assert "no image of the same name" in found["labels/case03.nii.gz"]
    assert "no mask of the same name" in found["overlays/case01.nii.gz"]
    assert "looks like one itself" in found["case09"]


@pytest.mark.parametrize("split", [{}, {"folds": 3, "fold": 1}, {"split_seed": 4}])
def test_no_scan_of_a_validation_or_test_patient_is_learnt_from(split):
    write("scans/train", range(12), name="patient{:02}_frame01")
    for number in range(15):
        save(Path(f"scans/train/images/patient{number:02}_frame09.nii.gz"), scan(50 + number)[0], AFFINE)
    write("scans/test", [14], name="patient{:02}_frame01")
    write("scans/test", [20], None, name="patient{:02}_frame01")
    found = api.check(data="scans", **split)
    assert not found.errors
    trained, learnt = ({name[:9] for name in names(side)} for side in (found.split.train, found.split.unlabelled))
    assert found.split.val and learnt == trained | {"patient12", "patient13"}


def test_a_scan_without_a_mask_stays_out_of_its_own_fold_where_folds_count_from_one():
    write("scans", range(6))
    write("scans", range(6, 8), None)
    rows = [f"images/case0{n}.nii.gz,{f'labels/case0{n}.nii.gz' * (n < 6)},{1 + n % 2}" for n in range(8)]
    Path("scans/cases.csv").write_text("\n".join(["image,label,fold", *rows]))
    split = api.check(data="scans/cases.csv", folds=2, fold=0).split
    assert names(split.val) == ["case00", "case02", "case04"] and names(split.unlabelled) == ["case07"]


def test_further_scans_come_from_another_folder_but_no_copy_of_a_case():
    write("scans", range(12))
    write("more", range(8, 16), None, name="other{}")
    write("more/test", [30], None)
    check = api.check(data="scans", unlabelled="more")
    assert names(check.split.unlabelled) == ["other12", "other13", "other14", "other15"]
    assert not api.check(data="scans", unlabelled="scans").split.unlabelled


def test_every_layout_has_scans_without_masks():
    write("nnunet", range(3), name="c{}_0000", images="imagesTr", drawn=None)
    for number in range(2):
        save(Path(f"nnunet/labelsTr/c{number}.nii.gz"), scan(number)[1], AFFINE)
    write("label", range(2), images=".", labels="labels/final")
    write("label", [2], None, images=".")
    for number in range(3):
        for at, name in enumerate(("t2", "flair", "seg")[: 3 - (number == 2)]):
            voxels = scan(number)[1] if name == "seg" else scan(number)[0] + at
            save(Path(f"patients/p{number}/p{number}_{name}.nii.gz"), voxels, AFFINE)
    rows = [
        {"image": f"label/case0{n}.nii.gz", "label": f"label/labels/final/case0{n}.nii.gz" * (n < 2)} for n in range(3)
    ]
    Path("list.json").write_text(json.dumps([{key: cell for key, cell in row.items() if cell} for row in rows]))
    for data in ("nnunet", "label", save_rows(Path("cases.csv"), rows), "list.json", "patients"):
        check = api.check(data=data)
        assert not check.errors and (len(check.split.train), len(check.split.unlabelled)) == (2, 1), data
    assert [Path(file).name for file in check.split.unlabelled[0].fields["image"]] == [
        "p2_flair.nii.gz",
        "p2_t2.nii.gz",
    ]
    chosen = api.check(data="patients", images=["t2", "flair"]).split.unlabelled
    assert [Path(file).name for file in chosen[0].fields["image"]] == ["p2_t2.nii.gz", "p2_flair.nii.gz"]


def test_masks_that_skip_slices_stop_until_their_meaning_is_given():
    write("scans", range(6))
    write("scans", [6], every_third_slice)
    assert "case06" in (told := messages(api.check(data="scans"))) and "--undrawn slices" in told
    assert "--undrawn slices,classes" in messages(api.check(data="scans", undrawn="classes"))
    assert not api.check(data="scans", undrawn="slices").errors and not api.check(data="scans", undrawn="none").errors


def test_small_lesions_in_single_slices_raise_no_alarm():
    spots = sum(
        (np.hypot(X - x, Y - y) < 3) & (z == Z) for x, y, z in ((6, 6, 1), (20, 8, 4), (12, 20, 7), (25, 22, 9))
    )
    assert not api.check(data=write("scans", range(6), lambda _: spots)).errors


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_skipped_slices_are_found_along_any_axis(order):
    drawn = every_third_slice(scan(0)[1]) > 0
    assert np.array_equal(empty_slices(drawn.transpose(order), None), (Z % 3 != 1).transpose(order))


def test_only_a_steady_step_and_a_tapering_end_tell_that_further_slices_were_seen():
    cone = (np.hypot(X - 16, Y - 14) < 13 - Z) & np.isin(Z, (4, 7, 10))
    assert empty_slices(cone, None, 3)[0, 0].tolist() == [1, 2, 1, 1, 0, 1, 1, 0, 1, 1, 0, 1]
    assert empty_slices(cone, None, 2).max() == empty_slices(cone & (np.hypot(X - 16, Y - 14) < 3), None, 3).max() == 1
    assert api.check(data=write("scans", range(5), every_third_slice), undrawn="slices").split.slice_step == 3


def test_a_source_that_lacks_an_organ_stops_but_a_healthy_one_does_not():
    write("all/a", range(5))
    write("all/b", range(5, 9), without_second_class)
    rows = [
        {"image": str(file), "label": str(file).replace("images", "labels")}
        for file in sorted(Path("all").glob("*/images/*"))
    ]
    for data in (["all/a", "all/b"], "all", save_rows(Path("cases.csv"), rows)):
        assert "has class 2" in (told := messages(api.check(data=data))) and "--undrawn classes" in told
        assert not api.check(data=data, undrawn="classes").errors
    listed = [row | {"drawn": "1" if "/b/" in row["image"] else "1;2"} for row in rows]
    assert not api.check(data=save_rows(Path("drawn.csv"), listed)).errors
    Path("all/b").rename("all/healthy")
    assert not api.check(data="all").errors
    Path("all/healthy").rename("all/b")
    Path("all/dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "tumour": 2}}))
    assert not api.check(data="all").errors


@pytest.mark.parametrize(
    ("cell", "undrawn"),
    [
        ("liver", [2, 3]),
        ("Liver; left kidney", [3]),
        ("liver spleen", [2]),
        (["spleen", 2], []),
        ("9", [2]),
        ("all", []),
        ("none", [2, 3]),
        ([], [2, 3]),
        ("", []),
    ],
)
def test_a_cell_lists_the_drawn_classes_by_name_or_value(cell, undrawn):
    labels = LabelSchema(
        "masks", ("background", "liver", "left kidney", "spleen"), (0, 1, 2, 3), label_map=LabelMap({9: 3})
    )
    assert np.flatnonzero(undrawn_outputs({"drawn": cell}, [1], labels)).tolist() == undrawn
    with pytest.raises(InputError, match="'splen' is none of them"):
        undrawn_outputs({"drawn": "splen"}, [], labels)
