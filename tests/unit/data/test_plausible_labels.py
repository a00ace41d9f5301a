"""Labels that are not what they seem are read rightly or refused, and ordinary ones pass without a word."""

import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from scan_files import AFFINE, SHAPE, phantom, save, save_rtstruct, save_series
from whole_image_files import save_rows

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_image, read_mask
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.classes import classes_of_masks
from bundle_trainer.settings import Settings

Y, X = np.indices((48, 48))


def disc(x, y, radius):
    return np.hypot(X - x, Y - y) < radius


def organs(number):
    return (disc(12 + number % 3, 20, 6) + 2 * disc(34, 24 + number % 4, 9)).astype(np.uint8)


def study(mask_of, count=12, ending=".png"):
    for number in range(count):
        mask = mask_of(number)
        save(
            f"d/images/c{number}{ending}",
            np.random.default_rng(number).integers(0, 200, mask.shape[:3]).astype(np.uint8),
        )
        save(f"d/labels/c{number}{ending}", mask)
    return "d"


def values(check):
    return [share.value for share in check.profile.classes]


def by_its_advice(data):
    """Return the one error, and the check with the map that it names."""
    check = api.check(data=data)
    assert len({error.kind for error in check.errors}) == 1 and "Add cases" not in str(check.findings[0])
    advice = shlex.split(re.search(r"--label-map (\S+?)\.( |$)", check.errors[0].message)[1])[0]
    return check.errors[0].message, api.check(data=data, label_map=advice)


@pytest.mark.parametrize(("way", "white"), [(Image.BILINEAR, 255), (Image.BILINEAR, 50), (Image.LANCZOS, 255)])
def test_blended_edges_are_no_classes(way, white):
    data = study(lambda n: np.array(Image.fromarray((organs(n) > 0) * np.uint8(white)).resize((67, 67), way)))
    message, mended = by_its_advice(data)
    assert "only along edges" in message and not mended.findings and values(mended) == [0, white]


@pytest.mark.parametrize("numbering", ["at random", "by rows", "across cases"])
def test_numbered_objects_are_no_classes(numbering):
    def objects(number):
        cells = np.random.default_rng(number).permutation(25)[: 9 + number % 4]
        first = 1 + 13 * number * (numbering == "across cases")
        drawn = enumerate(sorted(cells) if numbering == "by rows" else cells, first)
        return sum(value * disc(5 + 9 * (cell % 5), 5 + 9 * (cell // 5), 3.5) for value, cell in drawn)

    message, mended = by_its_advice(study(objects))
    assert "numbers of objects" in message and not mended.findings and values(mended) == [0, 1]
    assert not api.check(data="d", classes=200).errors


def test_many_organs_in_their_places_are_classes():
    def anatomy(number):
        return sum(
            (at + 1) * disc(6 + 11 * (at % 4) + number % 3, 8 + 13 * (at // 4), 3.5) for at in range(12 - number % 3)
        )

    assert not api.check(data=study(anatomy)).errors


def test_a_stray_pixel_is_no_class_but_a_landmark_in_every_case_is():
    message, mended = by_its_advice(study(lambda n: organs(n) + 7 * disc(2, 2, 1) * (n == 3)))
    assert "1 voxel of the value 7" in message and values(mended) == [0, 1, 2]
    assert not api.check(data=study(lambda n: organs(n) + 7 * disc(2, 2, 1))).findings


def test_one_class_on_two_scales_stops_but_two_kinds_of_lesion_do_not():
    message, mended = by_its_advice(study(lambda n: (organs(n) > 0) * (1, 255)[n % 2]))
    assert "no mask has both" in message and values(mended) == [0, 1]
    assert not api.check(data=study(lambda n: (organs(n) > 0) * (1, 2)[n % 2])).errors


def test_inverted_masks_stop():
    check = api.check(data=study(lambda n: 255 * ((organs(n) > 0) != (n in (2, 7)))))
    assert [(error.case, error.kind) for error in check.errors] == [("c2", "inverted"), ("c7", "inverted")]
    assert not by_its_advice(study(lambda n: 255 * (organs(n) == 0)))[1].findings


def test_swapped_classes_stop_but_a_mirrored_patient_does_not():
    check = api.check(data=study(lambda n: np.take([0, 2, 1], organs(n)) if n == 4 else organs(n)))
    assert [(error.case, error.kind) for error in check.errors] == [("c4", "swapped")]
    assert not api.check(data=study(lambda n: organs(n)[:, ::-1] if n == 4 else organs(n))).findings


@pytest.mark.parametrize("channels", [(1, 2), (0, 1, 2), (1, 2, 0)])
@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_a_channel_for_each_class_gives_those_classes(channels, ending):
    def mask(number):
        return np.dstack([organs(number)] * 3)

    check = api.check(
        data=study(lambda n: np.stack([mask(n) == at for at in channels], -1).astype(np.uint8), 4, ending)
    )
    assert not check.findings and values(check) == [0, 1, 2]
    assert np.array_equal(read_mask(f"d/labels/c1{ending}", segments=check.split.segments)[0].array[0], mask(1))


def test_a_palette_of_white_and_black_gives_the_class_of_black_and_white():
    study(lambda n: organs(n) > 0)
    for number in range(12):
        drawn = np.uint8(organs(number).T > 0)
        picture = Image.fromarray(1 - drawn if number % 2 else drawn)
        picture.putpalette(np.repeat([255, 0] if number % 2 else [0, 255], 3).tolist())
        picture.save(f"d/labels/c{number}.png")
    check = api.check(data="d")
    assert not check.findings and values(check) == [0, 1]


def test_cvats_colours_are_read_by_its_list():
    colours = np.array([(0, 0, 0), (250, 50, 83), (52, 209, 183)], np.uint8)
    for number in range(6):
        save(f"d/JPEGImages/c{number}.jpg", phantom(number, (48, 48))[0])
        for folder in ("SegmentationClass", "SegmentationObject"):
            save(f"d/{folder}/c{number}.png", colours[organs(number)])
    lines = ["# label:color_rgb:parts:actions", "background:0,0,0::", "left lung:250,50,83::", "heart:52,209,183::"]
    Path("d/labelmap.txt").write_text("\r\n".join(lines))
    check = api.check(data="d")
    assert not check.findings and check.split.classes == {1: "left lung", 2: "heart"}
    assert check.profile.classes[2].voxels == sum((organs(number) == 2).sum() for number in range(6))
    Path("d/labelmap.txt").write_text("\n".join(lines[:-1]))
    assert "#34d1b7" in api.check(data="d").errors[0].message


def test_a_structure_that_encloses_nothing_becomes_no_class():
    for number in range(3):
        series = save_series(f"d/p{number}/CT", phantom(number)[0])
        save_rtstruct(f"d/p{number}/rt.dcm", series, {"isocentre": [], "tumour": [(2, 6, 3, 9, 1, 5)]})
    check = api.check(data="d")
    assert not check.findings and classes_of_masks(check.split, Settings()).names == ("background", "tumour")


def test_imagejs_stacks_and_hdf5_files_are_volumes():
    for number in range(4):
        image, mask = phantom(number)
        for folder, array, said in (
            ("images", image.astype(np.uint16), {"spacing": 3, "unit": "micron"}),
            ("labels", mask, {}),
        ):
            Path("d", folder).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(
                f"d/{folder}/c{number}.tif", array.T, imagej=True, resolution=(2, 4), metadata={"axes": "ZYX", **said}
            )
        Path("e").mkdir(exist_ok=True)
        with h5py.File(f"e/c{number}.h5", "w") as file:
            file["image"], file["label"] = image, mask
    stacks, files = api.check(data="d"), api.check(data="e")
    assert not stacks.findings and not files.findings and stacks.profile.classes == files.profile.classes
    assert stacks.profile.shape.median == files.profile.shape.median == SHAPE
    assert read_image("d/images/c0.tif").spacing == pytest.approx((0.0005, 0.00025, 0.003))
    Path("d/images/c3.tif").unlink()
    for page in image.T:
        tifffile.imwrite("d/images/c3.tif", page, append=True)
    assert np.array_equal(read_image("d/images/c3.tif").array[0], image)
    assert [(error.case, error.kind) for error in api.check(data="d").errors] == [("c3", "lost header")]


def test_slices_without_a_tumour_pass_quietly_but_a_validation_without_any_stops():
    check = api.check(data=study(lambda n: organs(n) * (n % 2), 40))
    assert not check.findings and check.split.notes == ("20 of 40 masks are empty, and count as negatives.",)
    for case in check.split.val:
        save(case.fields["label"], np.full((48, 48), 255))
    assert "every validation case is empty or ignored" in api.check(data="d", ignore_label=255).errors[0].message


@pytest.mark.parametrize(
    ("kind", "affine", "offset"),
    [("lost header", np.eye(4), 0), ("odd spacing", AFFINE * [0.1, 0.1, 0.1, 1], 0), ("odd intensity", AFFINE, 1024)],
)
def test_a_single_case_in_other_units_stops(kind, affine, offset):
    for number in range(6):
        image, mask = phantom(number)
        image[:, :2] = -1000
        save(f"d/images/c{number}.nii", image + offset * (number == 2), affine if number == 2 else AFFINE)
        save(f"d/labels/c{number}.nii", mask, affine if number == 2 else AFFINE)
    assert [(one.severity, one.case, one.kind) for one in api.check(data="d").findings] == [("error", "c2", kind)]


def labelled(cells, count=40, separator=","):
    files = [save(f"x{number}.png", phantom(number, (12, 14))[0]) for number in range(count)]
    lines = [
        f'{file}{separator}"{cells(at) if callable(cells) else cells[at % len(cells)]}"'
        for at, file in enumerate(files)
    ]
    Path("t.csv").write_text("\n".join([f"image{separator}label", *lines]))
    return "t.csv"


@pytest.mark.parametrize("both", ["Effusion|Nodule", "Nodule; Effusion", "Effusion, Nodule", "['Effusion', 'Nodule']"])
def test_a_cell_that_lists_findings_gives_a_column_for_each(both):
    check = api.check(data=labelled(["No Finding", "Effusion", "Nodule", both, "Effusion"]))
    assert not check.findings and [(one.name, one.mean) for one in check.profile.columns] == [
        ("Effusion", 0.6),
        ("Nodule", 0.4),
    ]


@pytest.mark.parametrize("cells", [["3+3", "3+4", "4+3", "4+4"], [2, 3, "4a", 5], ["+", "-", "+/-", "++"]])
def test_grades_stay_classes(cells):
    check = api.check(data=labelled(cells))
    assert not check.errors and len(check.split.classes) == 4


def test_a_comma_that_may_part_findings_stops_until_the_task_is_given():
    data = labelled(["Effusion", "Mass", "Effusion, Nodule", "Mass, Nodule", "No Finding"])
    assert "one class or a list" in api.check(data=data).errors[0].message
    assert api.check(data=data, task="findings").split.columns == ("Effusion", "Mass", "Nodule")


def test_arrays_that_hide_their_channels_get_no_plan():
    for number in range(4):
        save(f"d/images/c{number}.npy", np.dstack([organs(number)] * 3))
        save(f"d/labels/c{number}.npy", organs(number) if number % 2 else np.eye(3)[organs(number)])
    with pytest.raises(InputError, match="2D with channels"):
        api.new("auto", "b", data="d")


def test_names_with_commas_stay_classes():
    assert (
        len(api.check(data=labelled(["carcinoma, ductal", "carcinoma, lobular", "normal", "abnormal"])).split.classes)
        == 4
    )


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (lambda at: "malignnt" if at == 3 else ("benign", "malignant")[at % 2], "look like one class"),
        (["yes", "no", "Y"], "look like one class"),
        (["benign", "malignant", "?"], "names no class"),
        (lambda at: f"report {at}", "40 different labels"),
        ([0, 1, 0, 1, 99], "--ignore-label 99"),
        (lambda at: 1.72 if at == 3 else 160.5 + at, "Check its unit"),
    ],
)
def test_slips_among_the_labels_stop(cells, said):
    assert said in api.check(data=labelled(cells)).errors[0].message


def test_one_image_with_two_labels_stops():
    files = [save(f"x{number}.png", phantom(number % 7, (12, 14))[0]) for number in range(8)]
    rows = [{"image": file, "label": "ab"[number % 2]} for number, file in enumerate(files)]
    check = api.check(data=save_rows(Path("t.csv"), rows), val_split=0)
    assert [(error.case, error.kind) for error in check.errors] == [("x0", "contradiction"), ("x7", "contradiction")]


def test_a_comma_between_semicolons_is_a_decimal_one():
    column = api.check(data=labelled(["1.200,5", "980,25", "1100"], separator=";")).profile.columns[0]
    assert (column.least, column.most) == (980.25, 1200.5)
    with pytest.raises(InputError, match="mark thousands"):
        api.check(data=labelled(["1.012", "980"], separator=";"))
    with pytest.raises(InputError, match="may be one number or two"):
        api.check(data=labelled(["1,200", "980"]))


def test_a_folder_of_masks_is_no_class():
    for number in range(8):
        for folder, array in zip(("raw", "drawn"), phantom(number, (48, 48)), strict=True):
            save(f"d/{folder}/c{number}.png", array)
    assert any("look like the masks" in error.message for error in api.check(data="d").errors)


def test_a_picture_too_large_for_the_memory_is_refused_by_its_header(monkeypatch):
    tiles = (np.zeros((1024, 1024), np.uint8) for _ in range(25))
    tifffile.imwrite("slide.tif", tiles, shape=(5120, 5120), dtype="uint8", tile=(1024, 1024), compression="zlib")
    monkeypatch.setattr("bundle_trainer.data.limits.usable_memory", lambda: 2**30)
    with pytest.raises(InputError, match=r"5120×5120 pixels need about 2 GiB.*Cut it into tiles"):
        read_image("slide.tif")


def test_a_patch_of_one_class_does_not_choose_the_background_channel():
    def channels(number):
        mask = np.dstack([organs(number) > 0 if number else X >= 0] * 3)
        return np.stack([~mask, mask], -1).astype(np.uint8)

    assert api.check(data=study(channels, 6, ".nii.gz")).split.segments == {"channel_1": 1}


def test_the_other_knee_is_not_swapped_if_its_name_says_so():
    for number in range(12):
        mask, side = (disc(12, 20 + number % 3, 6) + 2 * disc(34, 22, 6)).astype(np.uint8), "RIGHT"
        mask, side = (mask[:, ::-1], "LEFT") if number < 3 else (mask, side)
        save(f"d/images/c{number}_{side}.png", np.random.default_rng(number).integers(0, 200, mask.shape, np.uint8))
        save(f"d/labels/c{number}_{side}.png", mask)
    assert not api.check(data="d").findings


def test_sources_agree_on_their_labels_or_stop():
    files = [save(f"x{number}.png", phantom(number, (12, 14))[0]) for number in range(24)]

    def sources(*cells):
        rows = [[{"image": file, "label": own[at % len(own)]} for at, file in enumerate(files)] for own in cells]
        return [save_rows(Path(f"{at}.csv"), own[at::2]) for at, own in enumerate(rows)]

    with pytest.raises(InputError, match="nothing tells which number is which"):
        api.check(data=sources(["normal", "normal", "abnormal"], [0, 1, 1]))
    check = api.check(
        data=sources(["Effusion|Nodule", "Effusion", "Normal|Nodule"], ["Effusion, Nodule"] * 2 + ["Normal"])
    )
    assert [(one.name, 3 * one.mean) for one in check.profile.columns] == [("Effusion", 2), ("Nodule", 2)]


def test_a_table_may_start_its_paths_with_its_own_folder():
    rows = [{"Path": f"set/{at}.png", "label": at % 2} for at in range(8)]
    for at, row in enumerate(rows):
        save(row["Path"], phantom(at, (12, 14))[0])
    assert not api.check(data=save_rows(Path("set/cases.csv"), rows), val_split=0).findings


@pytest.mark.parametrize("titles", [("PixelSpacing", "SliceThickness"), ("pixel_spacing", "spacing_z")])
def test_a_tables_distance_between_slices_counts(titles):
    study(organs, 2)
    rows = [
        {"image": f"d/images/c{at}.png", "label": f"d/labels/c{at}.png", titles[0]: 0.5, titles[1]: 5} for at in (0, 1)
    ]
    assert api.check(data=save_rows(Path("t.csv"), rows)).split.train[0].fields["spacing"] == [0.5, 0.5, 5]


def test_a_spacing_file_may_name_its_unit():
    study(organs, 2)
    Path("d/spacing.csv").write_text("name,x (µm),y (um)\nc0,500,250\nc1,500,250\n", "utf-8")
    assert api.check(data="d").split.train[0].fields["spacing"] == [0.5, 0.25]
