"""What a table, a legend or a header states is used, or contradicted aloud."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
from dicom_files import save_slices
from scan_files import AFFINE, SHAPE, phantom, save, save_slicer
from whole_image_files import read_rows, save_rows

from bundle_trainer import api
from bundle_trainer.data.case import Case, FieldOfView
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.likeness import TrainingDistribution
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.data.sides import side_within
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


def picture(path, seed=0):
    return save(path, np.random.default_rng(seed).integers(0, 200, (16, 8)))


def read(data, **options):
    return Dataset(Settings.gather(data=data, **options)).split(validate=False)


def table(cells_of, count=12):
    for at in range(count):
        picture(f"d/i/x{at}.png", at)
    return save_rows(
        Path("d/c.csv"), [{"image": f"i/x{at}.png", "label": at % 2, **cells_of(at)} for at in range(count)]
    )


def in_folders(title, label_of, ending=".png"):
    for at in range(12):
        picture(f"d/{['Boston', 'Leeds'][at // 6]}/x{at}.png", at)
    save_rows(Path("d/about.csv"), [{"image_id": f"x{at}{ending}", title: label_of(at)} for at in range(12)])


@pytest.mark.parametrize(("title", "ending"), [("label", ".png"), ("label", ""), ("Diagnosis", "")])
def test_folders_that_a_table_contradicts_are_no_classes(title, ending):
    in_folders(title, lambda at: ["normal", "tb"][at % 2], ending)
    (error,) = api.check(data="d").errors
    data, images, labels = shlex.split(re.search(r"pass (--data .*)\. For", error.message)[1])[1::2]
    found = read(data, images=images, labels=labels)
    assert {case.name: case.category for case in found.train} == {
        f"x{at}": ["normal", "tb"][at % 2] for at in range(12)
    }
    assert not api.check(data="d", classes=2).errors


@pytest.mark.parametrize(("title", "size"), [("label", 6), ("diagnosis", 3), ("sex", 1)])
def test_a_table_may_repeat_refine_or_describe_the_folders(title, size):
    in_folders(title, lambda at: at // size % 4)
    assert not api.check(data="d").findings


def test_a_bare_name_of_two_files_is_refused():
    in_folders("label", lambda at: at % 2)
    picture("d/Leeds/x0.png")
    with pytest.raises(InputError, match=r"may be Boston/x0.png or Leeds/x0.png"):
        read("d/about.csv")


def box(start=2, side=4):
    voxels = np.zeros(SHAPE, bool)
    voxels[start : start + side, 3:9, 1:5] = True
    return voxels


def segmented(segments_of):
    for at in range(8):
        save(f"d/p{at}/ct.nrrd", phantom(at)[0])
        save_slicer(Path(f"d/p{at}/drawn.seg.nrrd"), segments_of(at))


@pytest.mark.parametrize(
    ("names", "shift"),
    [
        (("tumor", "tumour"), 6),
        (("GTV", "GTV", "GTVp", "GTV-1"), 6),
        (("Parotid_L", "Lt Parotid", "L_Parotid"), 6),
        (("tumor", "tumor", "tumor", "Segment_1"), 0),
        (("glioma", "meningioma"), 0),
    ],
)
def test_names_that_may_be_one_structure_stop_and_both_remedies_work(names, shift):
    segmented(lambda at: {names[at % len(names)]: (1, box(1 + shift * (at % 2), 3 + at % 3))})
    (error,) = api.check(data="d").errors
    label_map, count = re.search(r"--label-map (\S+)\. .* --classes (\d+)", error.message).groups()
    merged, apart = api.check(data="d", label_map=label_map), api.check(data="d", classes=int(count))
    assert not merged.errors and [share.cases for share in merged.profile.classes] == [8, 8]
    assert not apart.errors and len(apart.profile.classes) == len(set(names)) + 1


@pytest.mark.parametrize(
    "segments_of",
    [
        lambda at: {["kidney_L", "kidney_R"][at % 2]: (1, box())},
        lambda at: {["carotid", "parotid"][at % 2]: (1, box(1 + 6 * (at % 2)))},
        lambda at: {"GTV": (1, box() & bool(at % 2)), "GTVn": (2, box() & (not at % 2))},
    ],
)
def test_other_sides_other_places_and_names_in_one_file_are_classes(segments_of):
    segmented(segments_of)
    assert not api.check(data="d").errors


def test_another_spelling_of_a_bundles_class_is_not_background():
    segmented(lambda at: {["tumor", "tumour"][at % 2]: (1, box()), "couch": (2, box(8))})
    expected = Expectations(labels=LabelSchema("masks", ("background", "tumor"), (0, 1)))
    data = Dataset(Settings.gather(data="d"))
    errors = data.check(data.split(expected, validate=False), expected).errors
    assert len(errors) == 4 and all("'tumour' would count as background" in error.message for error in errors)


@pytest.mark.parametrize(
    ("mask", "legend", "line"),
    [
        ("a-label.nii.gz", "a-label_ColorTable.ctbl", "{} {} 1 2 3 255"),
        ("a-label.nrrd", "a-label_ColorTable.csv", "{},{},1,2,3,255"),
        ("label.png", "label_names.txt", "{1}"),
    ],
)
def test_each_masks_own_legend_tells_its_classes(mask, legend, line):
    def write(at, names):
        Path(f"d/p{at}/{legend}").write_text("\n".join(line.format(*each) for each in enumerate(["bg", *names])))

    def cases_by_class():
        check = api.check(data="d", images="img.*", labels=mask, undrawn="none")
        assert not check.errors
        return {share.name: share.cases for share in check.profile.classes if share.value}

    cut = np.s_[..., 2] if mask.endswith(".png") else np.s_[:]
    for at in range(6):
        save(f"d/p{at}/img.{mask.partition('.')[2]}", phantom(at)[0][cut])
        save(f"d/p{at}/{mask}", np.uint8(box(1, 6) + 2 * box(8, 2) if at % 3 else box(8, 2))[cut])
        write(at, ["liver", "tumor"] if at % 3 else ["tumor"])
    assert cases_by_class() == {"liver": 4, "tumor": 6}
    write(0, ["liver"])
    assert cases_by_class() == {"liver": 5, "tumor": 5}


def test_external_validation_chooses_no_epoch():
    file = table(lambda at: {"group": ["training", "internal validation", "External validation"][at // 4]})
    split = Dataset(Settings.gather(data=file)).split()
    assert {case.name for case in split.val} == {f"x{at}" for at in range(4, 8)} and len(split.train) == 4
    assert list(map(side_within, ["ExtVal", "validation_external", "external_ear_val"])) == ["test", "test", "val"]


@pytest.mark.parametrize(
    ("title", "out", "kept"), [("exclude", "yes", "no"), ("Exclusion reason", "motion", ""), ("include", "0", "1")]
)
def test_excluded_rows_are_left_out_with_a_note(title, out, kept):
    split = read(table(lambda at: {title: out if at < 3 else kept}))
    assert {case.name for case in split.train} == {f"x{at}" for at in range(3, 12)}
    assert "Left out: 3 cases" in split.notes[0]


@pytest.mark.parametrize(
    "cells",
    [
        {"PixelSpacing": "[0.4, 0.2]"},
        {"ImagerPixelSpacing": "0.4\\0.2"},
        {"PixelSpacing": "['0.4', '0.2']"},
        {"mpp_x": 200, "mpp_y": 400},
        {"px_per_mm_x": 5, "px_per_mm_y": 2.5},
        {"um/px x": 200, "um/px y": 400},
        {"OriginalImagePixelSpacing[x": 0.2, "y]": 0.4},
        {"OriginalImage[Width": 32, "Height]": 32, "OriginalImagePixelSpacing[x": 0.1, "y]": 0.1},
    ],
)
def test_columns_tell_the_size_of_a_pixel(cells):
    assert read(table(lambda at: cells, 2)).train[0].fields["spacing"] == pytest.approx([0.2, 0.4])


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"imagej": True, "resolution": (5, 2.5), "metadata": {"unit": "mm"}}, [0.2, 0.4]),
        ({"ome": True, "metadata": {"PhysicalSizeX": 200, "PhysicalSizeY": 400}}, [0.2, 0.4]),
        ({"imagej": True, "resolution": (5, 2.5), "metadata": {"unit": "pixel"}}, []),
        ({"resolution": (300, 300)}, []),
    ],
)
def test_a_tiff_has_its_calibration_but_not_a_printers(options, sizes):
    tifffile.imwrite("a.tif", np.zeros((8, 16), np.uint8), **options)
    file = save_rows(Path("c.csv"), [{"image": "a.tif", "label": 1.5}])
    assert read(file).train[0].fields.get("spacing", []) == pytest.approx(sizes)


def test_a_model_without_pixel_sizes_measures_at_one_scale_only():
    def refuses(unit, *sizes):
        known = TrainingDistribution(Channels(), None, Expectations(), FieldOfView((8, 8), (8, 8), unit))
        return any(known.compare_scales([Case("a", {"image": "/a.png", "spacing": [each] * 2}) for each in sizes]))

    assert refuses("pixels", 0.1, 0.4)
    assert not refuses("pixels", 0.1, 0.101) and not refuses("mm", 0.1, 0.4)


@pytest.mark.parametrize("listed", ["qwekgjuihn", "qwekgjn"])
def test_single_dicom_slices_are_scored_as_their_volume(listed):
    image, mask = phantom()
    save_slices("series", image, AFFINE, PatientID="p")
    for at in range(SHAPE[2]):
        name = "qwekgjuihn"[at]
        Path("d/images").mkdir(parents=True, exist_ok=True)
        Path(f"series/{at}.dcm").rename(f"d/images/{name}.dcm")
        save(f"d/masks/{name}.png", mask[..., at])
        save(f"found/{name}.png", mask[..., 1] * (0 < at < 5 or at == 9))
    file = save_rows(
        Path("d/c.csv"),
        [{"image": f"images/{own}.dcm", "mask": f"masks/{own}.png", "patient": "p"} for own in listed],
    )
    api.evaluate("found", data=file, out="o")
    (row,) = read_rows("o/scores.csv")
    assert float(row["true_volume_class_1"]) == pytest.approx(mask.sum() * 0.8 * 0.9 * 2 / 1000)
    assert float(row["hd95_class_1"]) == pytest.approx(10)


def test_words_for_no_value_and_dicom_ages_are_no_classes():
    file = table(lambda at: {"label": ["benign", "malignant", "[Not Available]"][at % 3]})
    assert "names no class" in api.check(data=file).errors[0].message
    file = table(lambda at: {"age": "006M" if at else "020Y"}, 2)
    assert [case.fields["label"] for case in read(file, labels="age").train] == [20, 0.5]
