"""`bt predict --format` and `--probabilities`, from a DICOM series to its results."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import save_slices
from support import write_bundle
from tuned import resampling_config
from whole_image_files import read_rows

from bundle_trainer import api
from bundle_trainer.compat.torch import cpu_has_bfloat16
from bundle_trainer.data.formats.scans import read_image, read_mask
from bundle_trainer.errors import InputError


@pytest.fixture(scope="module")
def run(scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    bundle = write_bundle(folder / "b", resampling_config())
    return api.train(bundle, data=scans, epochs=6, speed="off", out=folder / "run")


def test_every_format_holds_the_same_mask_under_its_patients_name(run, scans):
    voxels = (nib.load(scans.parent / "case0_image.nii.gz").get_fdata() * 1000 + 5000).astype(np.uint16)
    tags = {"FrameOfReferenceUID": "1.2.4", "SliceThickness": 1, "RescaleSlope": 0.001, "RescaleIntercept": -5}
    series = save_slices(Path("in/P01/image").absolute(), voxels, np.eye(4), **tags)
    masks = {}
    for format in ("nifti", "seg.nrrd", "dicom-seg", "rtstruct"):
        (file,) = api.predict(run, series, out=format, format=format).files
        assert file.name.startswith("P01_image.")
        masks[format] = read_mask(file, read_image(series))[0].array
    assert masks["nifti"].any() and all(np.array_equal(mask, masks["nifti"]) for mask in masks.values())
    assert float(read_rows("rtstruct/volumes.csv")[0]["volume_box"]) == pytest.approx(masks["nifti"].sum() / 1000)


def test_probabilities_add_up_and_their_likeliest_class_is_the_masks(run, scans):
    files = api.predict(run, scans.parent / "case1_image.nii.gz", out="out", probabilities=True).files
    mask, maps = (nib.load(file).get_fdata() for file in files)
    assert np.allclose(maps.sum(-1), 1) and mask.any() and np.array_equal(maps.argmax(-1), mask)


def test_probabilities_take_16_bits_and_every_reader_gets_the_exact_ones_up_to_that(run, scans):
    image = scans.parent / "case1_image.nii.gz"
    exact = api.load(run, speed="off").predict(image).probabilities
    for speed in ("safe", "off"):
        file = api.predict(run, image, out=speed, probabilities=True, speed=speed).files[1]
        assert nib.load(file).get_data_dtype() == np.uint16
        assert np.array_equal(nib.load(file).affine, nib.load(image).affine)
        assert np.allclose(np.moveaxis(nib.load(file).get_fdata(), -1, 0), exact, rtol=0, atol=2e-5)
        by_itk = sitk.GetArrayFromImage(sitk.ReadImage(file))
        assert np.allclose(by_itk.transpose(0, 3, 2, 1), exact, rtol=0, atol=2e-5)


@pytest.mark.skipif(not cpu_has_bfloat16(), reason="This processor has no bfloat16.")
def test_speed_max_says_that_it_rounds_and_its_masks_never_pass_for_those_of_safe(run, scans):
    image, events = scans.parent / "case1_image.nii.gz", []
    (file,) = api.predict(run, image, out="out", speed="max", device="cpu", on_event=events.append).files
    rounded, exact = nib.load(file).get_fdata() > 0, api.load(run, "cpu").predict(image).mask > 0
    assert any("computes in bfloat16" in each.text for each in events)
    assert 2 * (rounded & exact).sum() / (rounded.sum() + exact.sum()) > 0.99
    assert np.array_equal(api.load(run, "cpu", speed="max").predict(image).mask > 0, rounded)
    assert not api.predict(run, image, out="out", overwrite=True).kept


def test_a_dicom_format_is_refused_before_any_work_for_an_image_that_is_none(run, scans):
    with pytest.raises(InputError, match="Give the DICOM series"):
        api.predict(run, scans.parent / "case1_image.nii.gz", out="out", format="rtstruct")
    assert not Path("out").exists()
