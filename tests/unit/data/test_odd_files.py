"""A file that cannot be read rightly is refused with its true cause, and the advice is safe to follow."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from dicom_files import frame_groups, geometry, save_dicom, save_slices
from file_kinds import save_nifti, save_palette, save_turned, write_case
from PIL import Image
from pydicom import uid
from scan_files import AFFINE, phantom, save, save_rtstruct, save_series

from bundle_trainer import api
from bundle_trainer.data.formats.scans import read_image, read_mask
from bundle_trainer.errors import InputError

IMAGE, MASK = phantom()
PICTURE, OUTLINE = phantom(shape=(24, 16))
SHIFTED = AFFINE + np.eye(4, k=3) * 1.6


def said(severity, **options):
    return [one.message for one in api.check(data="d", **options).findings if one.severity == severity]


def refusal(read, path):
    with pytest.raises(InputError) as raised:
        read(path)
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "warning"),
    [
        ("unit sform and qform of code 1", "1×1×1 in its sform but"),
        ("two positions with a mask by itk", "has two affines: its qform"),
        ("series with localizer", "without its localizers and screen captures: 00.dcm"),
        ("series with repeats", "without 4 repeated slices, such as copy0.dcm, which equals 0.dcm"),
        ("exif 3.jpg", "rotated as its EXIF orientation, 3, says"),
    ],
)
def test_the_check_tells_what_the_reader_decided(kind, warning):
    write_case(kind, "d/p1")
    (message,) = said("warning")
    assert warning in message
    assert not said("error")


def save_jpeg(mask, quality=90):
    Path("d/masks").mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask.T).convert("RGB").save("d/masks/a.jpg", quality=quality)
    return "d/masks/a.jpg"


@pytest.mark.parametrize("quality", [50, 75, 95])
def test_the_artefacts_of_a_jpeg_mask_are_no_classes(quality):
    x, y = np.ogrid[:40, :48]
    ring = (np.abs(np.hypot(x - 19, y - 21) - 11) < 4) * np.uint8(255)
    file = save_jpeg(ring, quality)
    save("d/images/a.png", phantom(shape=ring.shape)[0])
    assert len(np.unique(Image.open(file))) > 10
    assert np.array_equal(read_mask(file)[0].array[0], ring)
    assert [share.value for share in api.check(data="d").profile.classes] == [0, 255]


@pytest.mark.parametrize("values", [(0, 128, 255), (0, 1, 2), (0, 100, 100), (0, 0, 1)])
def test_a_jpeg_mask_of_other_values_than_black_and_white_is_refused(values):
    x, y = np.ogrid[:40, :48]
    mask = np.array(values, np.uint8)[np.digitize(-np.hypot(x - 19, y - 21), [-17, -9])]
    assert "cannot be told from the artefacts" in refusal(read_mask, save_jpeg(mask, 75))


def test_a_jpeg_mask_of_0_and_1_is_warned_of():
    save("d/images/a.png", PICTURE)
    read = read_mask(save_jpeg(OUTLINE, 90))[0].array[0]
    assert read.max() == 1
    assert not np.array_equal(read, OUTLINE)
    (warning,) = said("warning")
    assert "JPEG of 0 and 1" in warning


def test_masks_whose_palettes_number_one_colour_differently_are_refused():
    for number, colours in enumerate(([0, 0, 0, 255, 0, 0], [0, 0, 0, 0, 255, 0, 255, 0, 0])):
        save(f"d/a{number}.png", phantom(number, PICTURE.shape)[0])
        save_palette(f"d/a{number}_mask.png", OUTLINE * (1 + number), colours)
    (error,) = said("error", val_split=0)
    assert "#ff0000 is 2 in its label's palette, but 1 in that of a0" in error


def test_a_second_echo_is_named_and_not_stacked():
    save_slices("s", IMAGE, AFFINE, "a{}.dcm", EchoNumbers=1)
    save_slices("s", IMAGE // 2, AFFINE, "b{}.dcm", EchoNumbers=2)
    assert "a0.dcm and b0.dcm are different images at one position, with the EchoNumbers 1 and 2" in refusal(
        read_image, "s"
    )


def test_a_slice_of_another_orientation_is_named_and_shears_nothing():
    save_slices("s", IMAGE, AFFINE)
    save_dicom("s/odd.dcm", IMAGE[..., 0].T, **geometry(AFFINE, 10) | {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]})
    assert "odd.dcm is oriented" in refusal(read_image, "s")


def test_the_frames_of_one_file_get_the_checks_of_a_series():
    kept = [0, 1, 2, 4, 5]
    save_dicom("a.dcm", IMAGE[..., kept].T, uid.EnhancedCTImageStorage, **frame_groups(AFFINE, kept))
    assert "frame 3 of a.dcm and frame 4 of a.dcm are 4 mm apart" in refusal(read_image, "a.dcm")


def test_contours_that_partly_overlap_are_warned_of():
    save_rtstruct("d/rs.dcm", save_series("d/ct", IMAGE), {"box": [(1, 6, 1, 6, 2, 3), (4, 9, 3, 9, 2, 3)]})
    (warning,) = said("warning")
    assert "'box' partly overlap, in 6 voxels" in warning


def rotated_picture():
    save("d/a.png", PICTURE)
    save("d/a_mask.png", np.rot90(OUTLINE))


def picture_whose_exif_the_mask_ignores():
    save("d/a_mask.png", np.rot90(OUTLINE))
    save_turned("d/a.png", PICTURE.astype(np.uint8), 6)


def conflict_and_a_third_position():
    save("d/a_mask.nii", MASK, AFFINE - np.eye(4, k=3) * 1.6)
    save_nifti("d/a.nii", IMAGE, sform=(SHIFTED, 2), qform=(AFFINE, 1))


def mask_without_a_position():
    save("d/a.nii", IMAGE)
    save("d/a_mask.nii", MASK, np.eye(4))


def mask_beside_its_image():
    save("d/a.nii", IMAGE)
    save("d/a_mask.nii", MASK, AFFINE + np.eye(4, k=3) * 40)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (rotated_picture, "Rotate or transpose"),
        (picture_whose_exif_the_mask_ignores, "EXIF orientation"),
        (conflict_and_a_third_position, "two affines"),
        (mask_without_a_position, "when they know none"),
        (mask_beside_its_image, "outside the image"),
    ],
)
def test_aligning_is_neither_advised_nor_done_where_the_mask_would_miss(write, cause):
    write()
    (error,) = said("error")
    assert cause in error
    assert "--align-labels" not in error
    (error,) = said("error", align_labels=True)
    assert "cannot be aligned" in error


def test_a_mask_of_other_proportions_is_not_advised_to_be_stretched():
    save("d/a.png", PICTURE)
    save("d/a_mask.png", OUTLINE[:12])
    (error,) = said("error")
    assert error.endswith("Export the label again on the image's grid.")


@pytest.mark.parametrize(
    ("ending", "image", "mask", "stored", "affine"),
    [
        (".png", PICTURE, OUTLINE, OUTLINE.repeat(2, 0).repeat(2, 1), None),
        (".nii", IMAGE, MASK, MASK[2:], AFFINE @ (np.eye(4) + 2 * np.eye(4, k=3))),
        (".nii", IMAGE, MASK, MASK[::-1], AFFINE @ (np.diag([-1, 1, 1, 1]) + 11 * np.eye(4, k=3))),
    ],
)
def test_where_aligning_is_advised_it_puts_the_mask_on_its_anatomy(ending, image, mask, stored, affine):
    files = save(f"d/a_mask{ending}", stored, affine), save(f"d/a{ending}", image)
    (error,) = said("error")
    assert "--align-labels" in error
    assert np.array_equal(read_mask(files[0], read_image(files[1]), align=True)[0].array[0], mask)


def tiff_of_volumes():
    tifffile.imwrite("a.tif", np.stack([IMAGE, IMAGE]), imagej=True, metadata={"axes": "TZYX"})
    return "a.tif"


def tiff_of_a_rare_compression():
    tifffile.imwrite("a.tif", PICTURE)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages.first.tags["Compression"].overwrite(tifffile.COMPRESSION.THUNDERSCAN)
    return "a.tif"


def dicom_video():
    dataset = pydicom.dcmread(save_dicom("a.dcm", PICTURE.astype(np.uint8), encoding="rle"))
    dataset.file_meta.TransferSyntaxUID = uid.MPEG4HP41
    dataset.save_as("a.dcm")
    return "a.dcm"


def complex_nifti():
    return save("a.nii", IMAGE.astype(np.complex64))


def nifti_named_as_packed():
    return save("a.nii", IMAGE).rename("a.nii.gz")


def analyze_pair():
    sitk.WriteImage(sitk.GetImageFromArray(IMAGE), "a.hdr")
    return "a.hdr"


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (tiff_of_volumes, "the axes TZYX"),
        (tiff_of_a_rare_compression, "THUNDERSCAN, is not supported"),
        (dicom_video, "MPEG-4"),
        (complex_nifti, "complex64"),
        (nifti_named_as_packed, "is not compressed"),
        (analyze_pair, "format is unknown"),
    ],
)
def test_a_sound_file_that_is_not_supported_is_not_called_damaged(write, cause):
    message = refusal(read_image, write())
    assert cause in message
    assert "damaged" not in message
    assert "truncated" not in message
