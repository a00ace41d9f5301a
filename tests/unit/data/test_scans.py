import gzip
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scan_files import AFFINE, SHAPE, phantom, save, save_rtstruct, save_series, save_slicer
from scipy.spatial.transform import Rotation

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.scans import read_image, read_mask
from bundle_trainer.data.formats.segments import match_segments, number_segments
from bundle_trainer.data.grid import Scan, mismatch
from bundle_trainer.data.names import case_files
from bundle_trainer.errors import InputError

IMAGE, MASK = phantom()
GRID = Scan(IMAGE[None], AFFINE)
VOLUMES = (".nii", ".nii.gz", ".nrrd", ".mha")


@settings(derandomize=True, max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from((*VOLUMES, ".mhd", ".nhdr")), st.integers(0, 999), st.sampled_from([(), (2,)]))
def test_every_volume_format_gives_the_same_voxels_in_the_same_place(suffix, seed, channels):
    random = np.random.default_rng(seed)
    array = random.normal(size=(*random.integers(2, 6, 3), *channels)).astype(np.float32)
    affine = nib.affines.from_matvec(
        Rotation.from_rotvec(random.normal(size=3)).as_matrix() * random.uniform(0.3, 4, 3), random.normal(0, 99, 3)
    )
    scan = read_image(save(f"a{suffix}", array, affine))
    np.testing.assert_array_equal(scan.array, np.moveaxis(array, -1, 0) if channels else array[None])
    np.testing.assert_allclose(scan.affine, affine, atol=1e-3)


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_a_detached_header_brings_its_voxel_file(suffix):
    assert [file.suffix for file in case_files({"image": str(save(f"a{suffix}", IMAGE).absolute())})] == [
        suffix,
        ".raw",
    ]


@pytest.mark.parametrize("compress", [False, True])
def test_a_dicom_series_is_sorted_by_position_and_rescaled(compress):
    save_series("ct", IMAGE, compress=compress)
    scan = read_image("ct")
    np.testing.assert_array_equal(scan.array[0], IMAGE)
    np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-5)


def test_a_gap_a_cut_slice_or_a_second_series_is_refused():
    save_series("ct", IMAGE)
    whole = Path("ct/IM0.dcm").read_bytes()
    for length in (200, len(whole) - 50):
        Path("ct/IM0.dcm").write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            read_image("ct")
    Path("ct/IM0.dcm").unlink()
    with pytest.raises(InputError, match=r"2 mm apart, but IM\d.dcm and IM\d.dcm are 4 mm apart"):
        read_image("ct")
    save_series("other", IMAGE)
    Path("other/IM0.dcm").rename("ct/IM0.dcm")
    with pytest.raises(InputError, match="2 DICOM series"):
        read_image("ct")


@pytest.mark.parametrize("suffix", [*VOLUMES, ".npy", ".png"])
@pytest.mark.parametrize("share", [0, 0.05, 0.7, 0.97])
def test_a_truncated_file_is_named(suffix, share):
    path = save(f"a{suffix}", phantom(shape=(60, 60))[0] if suffix == ".png" else IMAGE)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(InputError, match=rf"a\{suffix}.*again"):
        read_image(path)


def test_one_changed_byte_in_a_gzip_file_is_noticed():
    packed = bytearray(gzip.compress(save("a.nii", IMAGE).read_bytes(), compresslevel=0))
    packed[1000] ^= 1
    Path("a.nii.gz").write_bytes(packed)
    with pytest.raises(InputError, match="CRC"):
        read_image("a.nii.gz")


@pytest.mark.parametrize(("side", "message"), [(30000, "the limit is 4,294,967,296"), (1000, "export it again")])
def test_a_header_that_claims_too_much_is_refused_before_allocating(side, message):
    header = nib.load(save("a.nii", IMAGE)).header
    header.set_data_shape((side,) * 3)
    Path("b.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with Path("b.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (side,) * 3})
    for suffix in (".nrrd", ".mha"):
        Path(f"b{suffix}").write_bytes(
            save(f"a{suffix}", IMAGE).read_bytes().replace(b"12 14 10", b"%d %d %d" % ((side,) * 3))
        )
    for name in ("b.nii.gz", "b.npy", "b.nrrd", "b.mha"):
        with pytest.raises(InputError, match=message):
            read_image(name)


def test_a_grey_mask_saved_as_rgb_is_a_mask_and_a_coloured_one_is_not():
    grey = 255 * MASK[..., 2]
    mask, _ = read_mask(save("m.png", np.stack([grey, grey, grey, np.full_like(grey, 255)], -1)))
    np.testing.assert_array_equal(mask.array, grey[None])
    with pytest.raises(InputError, match="in colour"):
        read_mask(save("m.png", np.stack([grey, grey, 0 * grey], -1)))


def test_the_mask_that_slicer_saves_for_a_picture_has_two_dimensions():
    mask, _ = read_mask(save("m.nrrd", MASK[..., 2:3]), read_image(save("a.png", IMAGE[..., 2])))
    np.testing.assert_array_equal(mask.array[0], MASK[..., 2])


def test_modalities_stack_in_order_unless_their_grids_differ():
    files = [save("a.nii", IMAGE), save("b.mha", IMAGE + 1)]
    np.testing.assert_array_equal(read_image(files).array, [IMAGE, IMAGE + 1])
    with pytest.raises(InputError, match=r"is 11×14×10 but a\.nii is 12×14×10"):
        read_image([files[0], save("c.nii", IMAGE[1:])])


def test_aligning_restores_a_flipped_and_cropped_mask():
    flip = nib.affines.from_matvec(np.diag([-1, 1, 1]), [SHAPE[0] - 1, 2, 0])
    path = save("m.nii", MASK[::-1, 2:], AFFINE @ flip)
    mask, _ = read_mask(path, GRID, align=True)
    np.testing.assert_array_equal(mask.array[0], MASK)
    with pytest.raises(InputError, match="wholly outside"):
        read_mask(save("m.nii", MASK, AFFINE @ nib.affines.from_matvec(np.eye(3), [99, 0, 0])), GRID, align=True)


def test_slicer_segments_land_on_the_images_grid_by_name_and_the_smaller_wins():
    spot = np.zeros_like(MASK)
    spot[3:5, 4:6, 2] = 1
    path = save_slicer("m.seg.nrrd", {"Tumour": (1, spot), "Liver": (1, MASK)}, corner=(1, 2, 1))
    mask, (note,) = read_mask(path, GRID, segments={"liver": 1, "tumour": 2})
    np.testing.assert_array_equal(mask.array[0], MASK + spot)
    assert "'Liver' and 'Tumour' overlap in 4 voxels" in note


def test_a_name_has_one_value_although_files_number_it_differently():
    def case(name, **values):
        path = save_slicer(f"{name}.seg.nrrd", {key: (value, MASK) for key, value in values.items()})
        return Case(name, {"label": str(path.absolute())})

    one, swapped = case("a", liver=2, tumour=1), case("b", liver=1, tumour=2)
    assert number_segments([one], {}, (), {}) == {"liver": 2, "tumour": 1}
    assert number_segments([one, swapped], {}, (), {}) == {"liver": 1, "tumour": 2}
    assert match_segments({"Liver": 5, "body": 1}, {0: "background", 1: "liver"}) == {"Liver": 1, "body": 0}
    assert match_segments({"liver": 1, "tumour": 2}, {1: "liver", 2: "tumor"}) == {"liver": 1, "tumour": 3}


def test_a_contour_within_another_is_a_hole():
    path = save_rtstruct("rs.dcm", "1.2", {"ring": [(2, 6, 3, 9, 1, 5), (3, 5, 4, 6, 2, 3)]})
    wanted = MASK.copy()
    wanted[3:5, 4:6, 2] = 0
    np.testing.assert_array_equal(read_mask(path, GRID)[0].array[0], wanted)


@pytest.mark.parametrize(
    ("folder", "image", "mask", "twin"),
    [
        ("dicom_rtstruct_STS_019", "image", "mask/RS.dcm", "nifti/CT_mask.nii.gz"),
        ("dicom_seg_dcmqi", "ct-3slice", "liver.dcm", "liver_seg.nrrd"),
    ],
)
def test_real_dicom_masks_equal_their_twins(real_data, folder, image, mask, twin):
    root = real_data / "formats" / folder
    found, _ = read_mask(root / mask, read_image(root / image))
    assert mismatch(found, read_image(root / twin)) is None
    np.testing.assert_array_equal(found.array, read_image(root / twin).array)


def test_a_real_series_equals_its_twin_and_real_slicer_overlaps_are_reported(real_data):
    root = real_data / "formats/dicom_rtstruct_STS_019"
    np.testing.assert_array_equal(read_image(root / "image").array, read_image(root / "nifti/CT_image.nii.gz").array)
    root = real_data / "formats/slicer_seg_nrrd"
    image = read_image(root / "CTChest4.nrrd")
    mask, notes = read_mask(root / "Segmentation.seg.nrrd", image)
    assert (np.unique(mask.array).tolist(), notes) == (list(range(8)), [])
    _, notes = read_mask(root / "SegmentationOverlapping.seg.nrrd", image)
    assert len(notes) == 4


def test_checking_imports_no_heavy_library_until_a_format_needs_it():
    heavy = {"torch", "monai", "scipy", "SimpleITK", "pydicom", "nibabel"}
    code = f"import sys, bundle_trainer.data.checks.check; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
