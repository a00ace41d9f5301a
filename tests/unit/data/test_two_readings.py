"""Data that mixes sites, annotators or leftovers is read rightly or refused, and its look-alikes pass quietly."""

import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
from dicom_files import item, save_seg, save_slices
from scan_files import AFFINE, phantom, save, save_pairs, save_slicer, touch
from whole_image_files import save_rows

from bundle_trainer import api
from bundle_trainer.data.columns import check_columns
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings

Y, X = np.indices((48, 48))


def disc(x, y, radius):
    return np.uint8(np.hypot(X - x, Y - y) < radius)


def noise(path, seed):
    return save(path, np.random.default_rng(seed).integers(0, 200, (48, 48)))


def read(data="d", **options):
    return Dataset(Settings.gather(data=data, **options)).split()


def said(**options):
    """Return the errors, whether listing or checking finds them."""
    try:
        return " ".join(error.message for error in api.check(data="d", **options).errors)
    except InputError as error:
        return str(error)


def names(cases):
    return {case.name for case in cases}


def lay(*cases):
    touch("d", *(f"{kind}/{name}.png" for name in cases for kind in ("images", "labels")))


def organs(at, radii=(6, 9, 4)):
    places = ((10 + at % 3, 20), (34, 24 + at % 4), (20, 40))
    return sum(value * disc(*places[value - 1], radius) for value, radius in enumerate(radii, 1))


def sites(mask_of, path="site{site}/{kind}/c{at}.png", count=12):
    for at in range(count):
        noise(f"d/{path.format(site='AB'[at % 2], kind='images', at=at)}", at)
        save(f"d/{path.format(site='AB'[at % 2], kind='labels', at=at)}", mask_of(at))


@pytest.mark.parametrize("path", ["site{site}/{kind}/c{at}.png", "{kind}/{site}x{at}.png"])
@pytest.mark.parametrize(
    ("mask_of", "values"),
    [
        (lambda at: organs(at, (6, 9)), [0, 2, 1]),
        (lambda at: organs(at, (7, 7)), [0, 2, 1]),
        (organs, [0, 2, 3, 1]),
        (lambda at: disc(24, 24, 15) + disc(24, 24, 4 + at % 3), [0, 2, 1]),
    ],
)
def test_sites_that_number_their_classes_differently_stop(path, mask_of, values):
    sites(lambda at: np.take(values, mask_of(at)) if at % 2 else mask_of(at), path)
    assert "has the place and the size that" in said()


def test_sites_that_swap_a_ring_and_its_core_of_the_same_size_stop():
    def rings(at):
        return disc(24, 24 + at % 3, 14) + disc(24, 24 + at % 3, 10)

    sites(rings)
    assert not said()
    sites(lambda at: np.take([0, 2, 1], rings(at)) if at % 2 else rings(at))
    assert "but around it in those of" in said()


def test_half_of_the_masks_swapped_stop_without_a_site_to_tell_them():
    sites(lambda at: np.take([0, 2, 1] if at % 2 else [0, 1, 2], organs(at, (6, 9))), "{kind}/c{at}.png")
    assert "the other way round" in said()


@pytest.mark.parametrize(
    "other",
    [
        lambda at: organs(at),
        lambda at: organs(at)[:, ::-1],
        lambda at: organs(at)[::-1, ::-1],
        lambda at: organs(at).T,
        lambda at: organs(at, (9, 6, 4)),
    ],
)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_site_that_is_mirrored_or_rotated_or_has_other_sizes_passes(other, classes):
    sites(lambda at: (mask := other(at) if at % 2 else organs(at)) * (mask <= classes))
    assert not said()


@pytest.mark.parametrize(("second", "stops"), [("spleen", True), ("Liver_final", False), ("manual", False)])
def test_masks_that_are_named_for_different_organs_do_not_share_a_value(second, stops):
    for at in range(6):
        noise(f"d/p{at}/ct.png", at)
        save(f"d/p{at}/{('liver', second)[at % 2]}_mask.png", disc(20, 20, 8))
    assert ("1 is liver in" in said()) == stops and bool(said()) == stops and not said(classes=2)


def test_the_descriptions_of_sites_within_one_folder_must_agree():
    sites(organs)
    for site, labels in (("A", {"liver": 1, "spleen": 2}), ("B", {"liver": 2, "spleen": 1})):
        Path(f"d/site{site}/dataset.json").write_text(json.dumps({"labels": labels}))
    assert "Label 1 is liver in one source and spleen in another" in said()
    Path("d/siteB/dataset.json").write_text(Path("d/siteA/dataset.json").read_text())
    assert not said()


def two_masks(one, other, second):
    for at in range(6):
        noise(f"d/p{at}/ct.png", at)
        save(f"d/p{at}/masks/{one}.png", disc(20, 20, 9))
        save(f"d/p{at}/masks/{other}.png", second)


@pytest.mark.parametrize(
    ("one", "other", "shift"),
    [
        ("rater1", "rater2", 0),
        ("1stHO", "2ndHO", 0),
        ("reader_A", "reader_B", 0),
        ("liver_radiologist1", "liver_consensus", 0),
        ("alice", "bob", 3),
    ],
)
def test_two_annotators_masks_are_no_two_classes(one, other, shift):
    two_masks(one, other, disc(20 + shift, 20, 8))
    assert "annotators" in said() and "annotators" in said(labels=[f"*/{one}.png", f"*/{other}.png"])
    assert not said(labels=f"*/{one}.png")


@pytest.mark.parametrize(
    ("one", "other", "second"),
    [
        ("gland", "zone", disc(20, 20, 8)),
        ("liver", "tumour", disc(28, 20, 4)),
        ("liver_rater1", "spleen_rater2", disc(40, 40, 4)),
    ],
)
def test_structures_that_nest_or_touch_stay_classes(one, other, second):
    two_masks(one, other, second)
    assert not said(labels=[f"*/{one}.png", f"*/{other}.png"])


def test_annotators_segments_are_no_classes_and_their_masks_no_channels():
    for at in range(4):
        image, mask = phantom(at)
        save(f"d/p{at}/ct.nii.gz", image)
        save_slicer(f"d/p{at}/drawn.seg.nrrd", {"GTV obs1": (1, mask), "GTV obs2": (2, np.roll(mask, 1, 0))})
        touch("e", *(f"p{at}/{name}.nii" for name in ("ct", "seg", "rater2")))
    assert "annotators" in said() and not said(label_map="2=0")
    assert any(one.severity == "error" and "rater2" in one.message for one in read("e").findings)


@pytest.mark.parametrize(("second", "message"), [("Segment 2", "--label-map 2=0"), ("Segment 1", "its own name")])
@pytest.mark.parametrize(
    ("other", "stops"), [(disc(22, 20, 9), True), (disc(20, 20, 6), False), (disc(40, 40, 4), False)]
)
def test_unnamed_annotators_in_one_seg_stop(second, message, other, stops):
    for at in range(4):
        noise(f"d/p{at}/ct.png", at)
        seg = pydicom.dcmread(save_seg(f"d/p{at}/seg.dcm", np.stack([disc(20, 20, 9), other], -1)))
        seg.SegmentSequence = [
            item(SegmentNumber=1, SegmentLabel="Segment 1"),
            item(SegmentNumber=2, SegmentLabel=second),
        ]
        seg.PerFrameFunctionalGroupsSequence[1].SegmentIdentificationSequence[0].ReferencedSegmentNumber = 2
        seg.save_as(seg.filename)
    assert ("two annotators" in said() and message in said()) if stops else not said()


FOLDS = {
    "folds.csv": "case,fold\n" + "".join(f"c{at},{at % 3}\n" for at in range(9)),
    "splits.csv": "Export\nage;ID;Fold\n" + "".join(f"{8 - at};{at};fold_{at % 3}\n" for at in range(9)),
    "cv.csv": "case,fold,split\n"
    + "".join(f"c{at},{fold},{('train', 'val')[at % 3 == fold]}\n" for at in range(9) for fold in range(3)),
    "wide.csv": "case,fold0,fold1,fold2\n"
    + "".join(f"c{at},{','.join(('train', 'test')[at % 3 == fold] for fold in range(3))}\n" for at in range(9)),
    "folds.json": json.dumps([{"case": f"c{at}", "fold": at % 3} for at in range(9)]),
    "splits_final.json": json.dumps(
        [
            {side: [f"c{at}" for at in range(9) if (at % 3 == fold) == (side == "val")] for side in ("train", "val")}
            for fold in range(3)
        ]
    ),
}


@pytest.mark.parametrize("file", FOLDS)
def test_the_folds_of_a_table_beside_the_scans_are_used(file):
    lay(*(f"c{at}" for at in range(9)))
    Path("d", file).write_text(FOLDS[file])
    for split in (read(fold=0), read(fold=0, folds=3)):
        assert names(split.val) == {"c0", "c3", "c6"} and len(split.train) == 6 and file in split.notes[0]
    assert len(read(val_split=0).train) == 9


def test_tables_of_folds_that_disagree_stop_and_scores_by_fold_are_none():
    lay(*(f"c{at}" for at in range(9)))
    Path("d/log.csv").write_text(
        "epoch,fold,phase\n" + "".join(f"{at},{at % 3},{'test' if at else 'train'}\n" for at in range(9))
    )
    assert not read(fold=0, folds=3).notes
    Path("d/folds.csv").write_text(FOLDS["folds.csv"])
    Path("d/other.csv").write_text("case,fold\n" + "".join(f"c{at},{at // 3}\n" for at in range(9)))
    with pytest.raises(InputError, match="give different folds"):
        read(fold=0)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("file", "title", "cells"),
    [
        ("folds.csv", "fold", ("0", "test")),
        ("folds.csv", "fold", ("train", "test")),
        ("splits.tsv", "usage", ("Training", "Testing")),
        ("splits.csv", "is_test", ("0", "1")),
    ],
)
def test_a_table_beside_the_scans_marks_test_cases_as_a_table_of_cases_does(file, title, cells, listed):
    lay(*(f"c{at}" for at in range(6)))
    Path("d", file).write_text(f"case\t{title}\n" + "".join(f"c{at}\t{cells[at > 3]}\n" for at in range(6)))
    Path("d/all.txt").write_text("image,label\n" + "".join(f"images/c{at}.png,{at % 2}\n" for at in range(6)))
    assert names(read("d/all.txt" if listed else "d", val_split=0).train) == {"c0", "c1", "c2", "c3"}


@pytest.mark.parametrize(
    "text", ["case,split\nc0,train\nc1,external", "case,fold\nc0,0\nc1,-1", "case,fold\nc0,0\nc1,external"]
)
def test_a_table_beside_the_scans_that_leaves_a_side_open_stops(text):
    lay("c0", "c1")
    Path("d/meta.csv").write_text(text)
    with pytest.raises(InputError, match="leaves open"):
        read()


def test_a_table_may_have_a_column_for_each_side():
    lay(*(f"c {at}" for at in range(6)))
    Path("d/split.csv").write_text('"train";"val";"test"\nc 0;c 3;c 4\nc 1;;c 5\nc 2;;\n')
    split = read()
    assert (names(split.train), names(split.val)) == ({"c 0", "c 1", "c 2"}, {"c 3"})


@pytest.mark.parametrize("ending", ["", "_0000"])
@pytest.mark.parametrize("file", ["test.txt", "busi_test.txt"])
def test_a_list_beside_a_training_folder_that_cannot_be_read_stops(ending, file):
    save_pairs("d", 4, f"imagesTr/c{{}}{ending}.nii.gz", "labelsTr/c{}.nii.gz")
    Path("d", file).write_text("c1\n", "utf-16")
    assert f"{file} is not UTF-8" in said()


@pytest.mark.parametrize("ending", ["", "_0000"])
def test_a_list_of_test_cases_may_name_no_training_scan_only_beside_test_scans(ending):
    save_pairs("d", 4, f"imagesTr/c{{}}{ending}.nii.gz", "labelsTr/c{}.nii.gz")
    Path("d/test.txt").write_text("other\n")
    assert "names none of the scans" in said()
    save(f"d/imagesTs/other{ending}.nii.gz", phantom(9)[0])
    assert not said()


@pytest.mark.parametrize(("title", "stops"), [("Patient", True), ("split", True), ("Größe", False)])
def test_a_table_that_is_not_utf8_stops_if_it_may_name_patients_or_a_split(title, stops):
    save_pairs("d", 4)
    Path("d/clinic.csv").write_text(f"case;{title}\nc0;Müller\n", "cp1252")
    assert ("CSV UTF-8" in said()) == stops


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("beside", [False, True])
def test_a_column_of_scan_ids_groups_by_their_starts(slices, beside):
    lay(*(f"x{at}" for at in range(16 * slices)))
    rows = [
        {"image": f"images/x{at}.png", "Scan ID": f"OAS2_000{at // 2 // slices}_MR{at // slices % 2 + 1}"}
        | ({} if beside else {"label": f"labels/x{at}.png"})
        for at in range(16 * slices)
    ]
    save_rows(Path("d/cases.csv"), rows)
    split = read()
    assert {case.group for case in split.train + split.val} == {f"OAS2_000{at}" for at in range(8)}
    assert not split.findings


def test_ids_that_only_count_make_no_groups():
    lay(*(f"x{at}" for at in range(16)))
    rows = [{"image": f"images/x{at}.png", "label": at % 2, "scan_id": f"S_2021_{at:03}"} for at in range(16)]
    assert read(save_rows(Path("d/cases.csv"), rows)).grouped_by is None


@pytest.mark.parametrize(
    "schemes",
    [
        ("patient{:03}_frame{}", "3f{}a9c0e_{}"),
        ("MS00{}V{}", "006{0}{1}_ID02{0}"),
        ("2021030{1}_MS00{0}", "0{0}{1}_MRN7311{0}"),
        ("SC-HF-{:02}-IM-{}", "2058690{1}{0}_6c613a1{0}b80a_MG"),
        ("sub-{:02}_ses-{}", "LIDC_{:04}_{}"),
    ],
)
def test_sites_with_their_own_naming_schemes_each_keep_their_patients(schemes):
    patients = {scheme.format(at // 3, at % 3): (scheme, at // 3) for scheme in schemes for at in range(18)}
    lay(*patients)
    cases = read(val_split=0).train
    assert all(case.group for case in cases)
    assert len({(patients[case.name], case.group) for case in cases}) == 12


def test_random_names_make_no_groups():
    lay(*(f"{number:08x}" for number in np.random.default_rng(0).integers(2**32, size=600)))
    assert read().grouped_by is None


def dicom_cases(tags_of):
    for at in range(12):
        save_slices(f"d/s{at}/CT", phantom(at)[0][..., :2], AFFINE, **tags_of(at))
        touch("d", f"s{at}/mask.nii")


def test_dicom_is_grouped_by_its_patient_name_if_all_share_one_id():
    dicom_cases(lambda at: {"PatientID": "ANON", "PatientName": f"Doe^{'ABC'[at // 4]}"})
    split = read()
    assert (split.grouped_by, len({case.group for case in split.train + split.val})) == ("DICOM's PatientName", 3)


def test_a_table_of_lesions_gives_way_to_dicoms_patients():
    dicom_cases(lambda at: {"PatientID": f"P{at // 4}"})
    save_rows(Path("d/meta.csv"), [{"case": f"s{at}", "lesion_id": f"L{at // 2}"} for at in range(12)])
    assert read().grouped_by == "DICOM's PatientID"


@pytest.mark.parametrize("name", ["p{}/x{}", "patient{}_{}"])
def test_a_table_of_lesions_gives_way_to_the_patients_folders_and_names(name):
    lay(*(cases := [name.format(at // 4, at) for at in range(20)]))
    save_rows(Path("d/meta.csv"), [{"case": case, "lesion_id": f"L{at // 2}"} for at, case in enumerate(cases)])
    assert len({case.group for case in read(val_split=0).train}) == 5


@pytest.mark.parametrize("table", ["lists/meta.csv", "d/images/meta.csv", "d/metadata.csv"])
def test_a_table_tells_the_patients_of_a_list_whose_images_lie_elsewhere(table):
    lay(*(f"x{at}" for at in range(12)))
    Path("lists").mkdir()
    save_rows(Path(table), [{"case": f"x{at}", "patient": at % 4} for at in range(12)])
    data = save_rows(Path("lists/all.csv"), [{"image": f"../d/images/x{at}.png", "label": at % 2} for at in range(12)])
    assert len({case.group for case in read(data, val_split=0).train}) == 4


@pytest.mark.parametrize("folder", ["excluded", "_Discarded cases", "do_not_use", "cat/excluded"])
def test_a_folder_of_excluded_scans_is_left_out(folder):
    touch("d", *(f"{kind}/{at}.png" for kind in ("cat", "dog", folder) for at in range(4)))
    split = read(val_split=0)
    assert split.classes == {0: "cat", 1: "dog"} and len(split.train) == 8
    assert not split.findings and folder in split.notes[0]


@pytest.mark.parametrize(
    ("folders", "stops"),
    [
        ("cat dog rejected", True),
        ("cat dog trash", True),
        ("cat dog old_2021", True),
        ("cat dog cat/bad", True),
        ("good usable bad", False),
        ("young middle old", False),
        ("stable rejected", False),
        ("acute old_infarct PE_excluded", False),
    ],
)
def test_a_folder_that_may_hold_discarded_scans_stops(folders, stops):
    touch("d", *(f"{kind}/{at}.png" for kind in folders.split() for at in range(4)))
    assert [one.severity for one in read().findings] == ["error"] * stops
    assert bool(read(classes=3).findings) == ("/" in folders)


def test_pairs_in_a_folder_of_discarded_scans_do_not_train():
    lay("a", "b", "excluded/c")
    assert names(read(val_split=0).train) == {"a", "b"}
    lay("old/e")
    assert "old" in read().findings[0].message


def measured(title, values, **options):
    touch(".", *(f"i{at}.png" for at in range(len(values))))
    rows = [{"image": f"i{at}.png", title: value} for at, value in enumerate(values)]
    data = Dataset(Settings.gather(data=save_rows(Path("t.csv"), rows), labels=title, **options))
    split = data.split(Expectations(labels=LabelSchema("measurements")), validate=False)
    return {values[int(one.case[1:])] for one in check_columns(split) if one.severity == "error"}


@pytest.mark.parametrize("codes", [[0], [-1], [999], [0, 0, 999, -1], [0] * 20, [9999] * 20])
def test_a_code_far_from_all_ages_stops(codes):
    assert measured("age", [*range(19, 91, 3), *codes]) == set(codes)


def test_a_code_is_told_from_a_value_by_its_distance():
    assert measured("score", [*range(150, 190, 3), 0]) == {0}
    assert measured("ratio", [*np.linspace(0.2, 0.8, 12), -1]) == {-1}
    assert not measured("age", [*range(19, 91, 3), 0], ignore_label=0)
    assert not measured("age", [*range(18), 0, 0])
    assert not measured("age", [*range(60, 96, 2), 99])
    assert not measured("volume", [0, 0, 999, *range(200, 5000, 400)])
    assert not measured("stenosis", [0] * 10 + [*range(55, 95, 3)])


@pytest.mark.parametrize(
    "path", ["p{at}/{channel}.nii", "p{at}/{channel}/scan.nii", "{channel}_{at:02}.nii", "{channel}_{patient}_{at}.nii"]
)
@pytest.mark.parametrize("listed", [False, True])
def test_the_order_of_the_channels_changes_neither_names_nor_split(path, listed):
    rows = [
        {channel: path.format(at=at, channel=channel, patient=10 + at // 2) for channel in ("t2", "flair", "seg")}
        for at in range(20)
    ]
    touch("d", *(file for row in rows for file in row.values()))
    data = save_rows(Path("d/all.txt"), rows) if listed else "d"
    one, other = (read(data, images=order) for order in (["t2", "flair"], ["flair", "t2"]))
    assert (names(one.train), names(one.val)) == (names(other.train), names(other.val))
    assert one.val[0].fields["image"] == other.val[0].fields["image"][::-1]


def test_labels_with_a_unit_are_no_classes():
    touch(".", *(f"i{at}.png" for at in range(40)))
    rows = [{"image": f"i{at}.png", "label": f"{at % 12 + 5} mm"} for at in range(40)]
    assert "The labels have a unit" in read(save_rows(Path("t.csv"), rows)).findings[0].message


def test_numbered_class_folders_keep_their_numbers_and_name_nothing():
    touch("d", *(f"{kind}/{at}.png" for kind in ("0", "2", "10") for at in range(3)))
    split = Dataset(Settings(data="d")).split(validate=False, known={0: "cat", 2: "dog", 10: "eel"})
    assert all(case.name.startswith(f"{case.fields['label']}/") for case in split.train)
    assert len(split.train) == 9 and not split.has_named_labels
