import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from scan_files import AFFINE, phantom, save, save_pairs, save_slicer
from support import BOTH, nested_config, network, snapshot, write_bundle

from bundle_trainer import api
from bundle_trainer.data.case import Finding, finding_lines
from bundle_trainer.data.checks import survey
from bundle_trainer.errors import InputError
from bundle_trainer.machine import cache_dir

IMAGE, MASK = phantom(2)


def moved(voxels=0.0, scale=1.0):
    affine = AFFINE.copy()
    affine[0, 3] += 0.8 * voxels
    affine[:3, :3] *= scale
    return affine


def bundle_with(*steps, **changes):
    config = nested_config()
    config["train"]["load"] = [*config["train"]["load"], *steps]
    return write_bundle(Path("bundle"), config | changes)


def found(bundle=None, **options):
    return [(one.severity, one.case, one.message) for one in api.check(bundle, data="d", **options).findings]


@pytest.fixture(autouse=True)
def _cases(_isolated):
    save_pairs("d")


@pytest.mark.parametrize(
    ("folder", "array", "affine", "severity", "message"),
    [
        ("labels", MASK[:, :, :8], AFFINE, "error", "is 12×14×8 but the image is 12×14×10"),
        ("labels", MASK, moved(0.5), "error", "(-4.60, 7.00, 30.00) mm but the image starts at (-5.00, 7.00, 30.00)"),
        ("labels", MASK, moved(scale=1.1), "error", "0.88×0.99×2.2 mm but the image has 0.8×0.9×2"),
        ("labels", MASK, AFFINE @ np.diag([-1, 1, 1, 1]), "error", "oriented RPS but the image is oriented LPS"),
        ("labels", MASK * 255, AFFINE, "error", "255, but the bundle takes 0 (background), 1 (box). Map it"),
        ("labels", -MASK.astype(np.int8), AFFINE, "error", "--label-map -1=1"),
        ("labels", MASK * 0.5, AFFINE, "error", "fractional values such as 0.5"),
        ("labels", np.where(MASK, np.nan, 0), AFFINE, "error", "144 NaN"),
        ("labels", np.stack([MASK, MASK], -1), AFFINE, "error", "2 channels, but one map of classes"),
        ("labels", MASK * 0, AFFINE, "warning", "kept as a negative"),
        ("images", np.where(MASK, np.inf, IMAGE), AFFINE, "error", "144 NaN or infinite"),
        ("images", np.stack([IMAGE] * 3, -1), AFFINE, "error", "3 channels but the bundle takes 1"),
        ("images", IMAGE * 100.0, AFFINE, "warning", "most cases' run from 0 to 159"),
        ("images", IMAGE * 0, AFFINE, "warning", "shows nothing"),
    ],
)
def test_one_fault_gives_one_finding_with_both_values(nested, folder, array, affine, severity, message):
    save(f"d/{folder}/c2.nii.gz", array, affine)
    (finding,) = found(nested, val_split=0)
    assert finding[:2] == (severity, "c2")
    assert message.lower() in finding[2].lower()


def test_rounded_headers_and_whole_floats_raise_no_alarm(nested):
    save("d/labels/c2.nii.gz", MASK.astype(np.float32), moved(0.01, 1.0001))
    assert found(nested) == []


def test_every_fault_is_found_in_one_pass_with_its_row():
    Path("d/cases.csv").write_text(
        "image,label\n"
        + "".join(f"images/c{n}.nii.gz,labels/c{n}.nii.gz\n" for n in range(4))
        + "images/c4.nii.gz,gone.nii\n"
    )
    Path("d/images/c0.nii.gz").unlink()
    Path("d/labels/c0.nii.gz").write_text("text")
    save("d/labels/c3.nii.gz", MASK[1:])
    assert sorted((case, message[:15]) for _, case, message in found()) == [
        ("c0", "cases.csv row 2"),
        ("c0", "cases.csv row 2"),
        ("c3", "cases.csv row 5"),
        ("c4", "cases.csv row 6"),
    ]


def test_the_same_voxels_on_both_sides_are_an_error_whatever_the_format():
    save("v/images/new.mha", IMAGE.astype(np.float32))
    save("v/labels/new.nii", MASK)
    ((severity, case, message),) = found(val_data="v")
    assert (severity, case) == ("error", "new") and "c2" in message
    other = IMAGE.copy()
    other[5, 5, 5] += 1
    save("v/images/new.mha", other)
    assert found(val_data="v") == []


def test_a_class_that_one_side_lacks_is_a_warning():
    save("v/images/new.nii", phantom(9)[0])
    save("v/labels/new.nii", MASK * 2)
    assert [message[:30] for _, _, message in found(val_data="v")] == [
        "No training case has class 2, ",
        "No validation case has class 1",
    ]


def test_repairs_are_judged_as_they_will_load_and_change_no_file(nested):
    save("d/labels/c2.nii.gz", MASK[:-2] * 255)
    before = snapshot("d")
    assert len(found(nested)) == 2
    assert found(nested, label_map="255=1", align_labels=True) == []
    assert "maps 7" in found(nested, label_map="255=1,7=1", align_labels=True)[0][2]
    assert snapshot("d") == before


def test_what_the_bundles_transforms_accept_is_no_error():
    bundle = bundle_with({"_target_": "ConvertToMultiChannelBasedOnBratsClassesd", "keys": "label"})
    save("d/labels/c2.nii.gz", MASK * 4)
    assert found(bundle, val_split=0) == []
    save("d/labels/c2.nii.gz", MASK * 3)
    assert found(bundle, val_split=0)[0][:2] == ("error", "c2")


def test_values_that_unknown_code_may_accept_are_a_warning():
    save("d/labels/c2.nii.gz", MASK * 4)
    bundle = bundle_with({"_target_": "scripts.Regionsd", "keys": "label"})
    assert [finding[:2] for finding in found(bundle, val_split=0)] == [("warning", "c2")]


def test_a_bundle_that_scales_its_masks_takes_255():
    save("d/labels/c2.nii.gz", MASK * 255)
    assert found(bundle_with({"_target_": "ScaleIntensityd", "keys": BOTH}), val_split=0) == []


def test_a_2d_bundle_refuses_volumes():
    assert "3D (12×14×10) but the bundle takes 2D" in found(bundle_with(network_def=network(spatial_dims=2)))[0][2]


def test_window_spacing_and_patch_are_compared_with_the_bundles():
    bundle = bundle_with(
        {"_target_": "Orientationd", "keys": BOTH, "axcodes": "SAR"},
        {"_target_": "Spacingd", "keys": BOTH, "pixdim": [1, 0.9, 8]},
        {"_target_": "ScaleIntensityRanged", "keys": "image", "a_min": -57, "a_max": 164},
    )
    window, spacing, small = (message for _, case, message in found(bundle) if case == "c2")
    assert "0 to 159" in window and "-57 to 164" in window
    assert "2×0.9×0.8 mm" in spacing and "1×0.9×8 mm" in spacing
    assert "19×14×2 after resampling but the patch is 8×8×8" in small


def test_spacing_far_from_the_other_cases_is_an_error():
    save("d/images/c2.nii.gz", IMAGE, moved(scale=10))
    save("d/labels/c2.nii.gz", MASK, moved(scale=10))
    assert found() == [
        ("error", "c2", "Its voxels are 8×9×20 mm but the median is 0.8×0.9×2 mm. Check its header's units.")
    ]


def test_a_segment_that_the_bundle_lacks_is_named(nested):
    Path("d/labels/c2.nii.gz").unlink()
    save_slicer("d/labels/c2.seg.nrrd", {"Box": (2, MASK), "table": (1, 1 - MASK)})
    assert "count as background: table" in found(nested)[0][2]
    save_slicer("d/labels/c2.seg.nrrd", {"cube": (1, MASK), "table": (2, 1 - MASK)})
    assert "has 2 (table)" in found(nested)[0][2]


def test_a_class_that_the_bundle_numbers_differently_is_an_error(nested):
    Path("d/dataset.json").write_text('{"labels": {"background": 0, "lid": 1, "Box": 2}}')
    message = (
        "Box is 2 in the data but 1 in the bundle. The bundle has no class lid. To learn the data's classes, pass "
        "--classes auto. To take it for background, use --label-map 1=0,2=1."
    )
    assert found(nested) == [("error", None, message)]


def test_a_label_that_is_no_file_among_masks_is_an_error():
    cases = [{"image": f"images/c{n}.nii.gz", "label": label} for n, label in enumerate(["labels/c0.nii.gz", "x/rs"])]
    Path("d/list.json").write_text(json.dumps(cases))
    assert [finding[:2] for finding in found()] == [("error", "c1")]


def test_a_missing_extra_stops_the_check_once(monkeypatch):
    save_pairs("e", image="images/c{}.mha")
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(InputError, match=r"pip install 'bundle_trainer\[formats\]'"):
        api.check(data="e")


def test_the_profile_counts_voxels_groups_and_shapes():
    profile = api.check(data="d", group_by=r"c(\d)", label_map="1=3").profile
    assert (profile.train, profile.val, profile.groups, profile.shape.median) == (4, 1, 5, (12, 14, 10))
    voxels = sum(int(phantom(number)[1].sum()) for number in range(5))
    assert [(one.value, one.cases, one.voxels) for one in profile.classes] == [(0, 5, 8400 - voxels), (3, 5, voxels)]


def test_only_changed_files_are_read_again_even_if_their_date_is_restored(monkeypatch):
    read, measure = [], survey.measure
    monkeypatch.setattr(survey, "measure", lambda *given: read.append(given[1]) or measure(*given))
    first = api.check(data="d")
    assert api.check(data="d") == first and len(read) == 5
    path = Path("d/labels/c2.nii.gz").absolute()
    state = path.stat()
    save(path, MASK * 0)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert "empty" in found(val_split=0)[0][2]
    assert read[5:] == [[str(path)]]


def test_the_memory_is_private_and_may_be_damaged_or_unwritable(monkeypatch):
    first = api.check(data="d")
    (store,) = (cache_dir() / "checks").iterdir()
    assert (store.stat().st_mode & 0o077, store.parent.stat().st_mode & 0o077) == (0, 0)
    store.write_text("damaged" * 100)
    assert api.check(data="d") == first
    assert store.read_bytes().startswith(b"SQLite")
    monkeypatch.setenv("BT_CACHE_DIR", str(store / "below a file"))
    assert api.check(data="d") == first


def test_a_single_case_can_be_checked():
    Path("one.json").write_text(json.dumps([{"image": "d/images/c0.nii.gz", "label": "d/labels/c0.nii.gz"}]))
    assert api.check(data="one.json").profile.train == 1


def test_many_findings_of_one_kind_are_shortened():
    shown = finding_lines([Finding("warning", f"c{number}", "Empty.", "empty") for number in range(6)], "warning")
    assert shown == ["c0: Empty.", "c1: Empty.", "c2: Empty.", "3 more cases have the same problem: c3, c4, c5"]


def test_the_whole_of_hippocampus_passes(real_data):
    for bundle in (None, api.new("seg3d", "starter")):
        assert api.check(bundle, data=real_data / "hippocampus").findings == ()


@pytest.mark.parametrize(("name", "kinds"), [("sarcoma_ct", []), ("sunnybrook", []), ("mednist", ["blank"] * 2)])
def test_the_other_real_sets_get_only_true_warnings(real_data, name, kinds):
    assert [finding.kind for finding in api.check(data=real_data / name).findings] == kinds


@pytest.mark.parametrize(("scales", "odd"), [((1.8, 3, 5, 9), []), ((1, 1, 1, 9), ["c23"]), ((1, 1, 1, 0.1), ["c23"])])
def test_intensities_are_odd_only_if_no_other_cases_lead_up_to_them(scales, odd):
    save_pairs("d", 24)
    for number, scale in enumerate(scales, 20):
        save(f"d/images/c{number}.nii.gz", phantom(number)[0] * float(scale))
    assert [case for _, case, _ in found()] == odd


def test_masks_that_no_name_gives_away_are_not_advised_to_be_converted():
    for number in range(3):
        image, mask = phantom(number, (24, 20))
        save(f"e/eye{number}.png", np.dstack([image, image // 2, image // 3]))
        save(f"e/eye{number}_first.png", mask)
        save(f"e/eye{number}_second.png", mask[::-1])
    (finding,) = api.check(data="e", val_split=0).findings
    assert "6 of the 9 images look like masks: eye0_first" in finding.message


def classes_checked(labels, **options):
    pictures = [save(f"c/{number}.png", np.eye(8, dtype=np.uint8) * (number + 1)) for number in range(len(labels))]
    cases = [
        {"image": str(Path(file).absolute()), "label": label} for file, label in zip(pictures, labels, strict=True)
    ]
    Path("c.json").write_text(json.dumps(cases))
    return api.check(api.new("classify2d", "starter"), data="c.json", classes=["a", "b"], val_split=0, **options)


@pytest.mark.parametrize("label", [float("nan"), float("inf"), [0, float("nan")]])
def test_a_label_that_is_not_finite_is_an_error(label):
    (error,) = classes_checked([0, 1, label]).errors
    assert (error.case, error.kind) == ("2", "not finite")


def test_classes_written_with_a_point_are_mapped_counted_and_checked():
    result = classes_checked([0.0, 4.0, 7.0], label_map="4=1")
    assert [repr(case.fields["label"]) for case in result.split.train] == ["0", "1", "7"]
    assert [(one.value, one.voxels) for one in result.profile.classes] == [(0, None), (1, None), (7, None)]
    assert [error.case for error in result.errors] == ["2"]
