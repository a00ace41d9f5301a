"""Each step of the script without MONAI does what the bundle's transform does, there and back."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as monai
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from bundle_trainer.autoconfig.template.scripts import transforms as planned
from bundle_trainer.bundle import code
from bundle_trainer.export.shipped import predict

STRAIGHT = np.diag([-0.8, 1.1, 3, 1])
SAGITTAL = nib.affines.from_matvec(Rotation.from_euler("xyz", [20, 70, -15], True).as_matrix()) @ STRAIGHT
TILTED_GANTRY = STRAIGHT + np.eye(4, k=1) * [0, 0, 0.9, 0]
RULES = [{}, {"root": True, "nonzero": True}, {"low": 20, "high": 70}]
MOVES = {
    "orientation": (predict.orient, planned.OrientScansd, {"axcodes": "RAS"}),
    "thick slices": (predict.orient, planned.OrientScansd, {"axcodes": "RAS", "slice_axis": 2}),
    "spacing": (predict.resample, monai.Spacingd, {"pixdim": [1.3, 0.9, 2]}),
    "own slices": (predict.resample, monai.Spacingd, {"pixdim": [1.3, 1.1005, -1]}),
    "kept spacings": (
        predict.resample,
        monai.Spacingd,
        {"pixdim": [0.9, 2, -1], "min_pixdim": [0.7, 1.6, 0.8], "max_pixdim": [1.1, 2.5, 1.25]},
    ),
    "crop": (predict.crop_foreground, monai.CropForegroundd, {"margin": 2}),
    "longest side": (predict.resize, monai.Resized, {"spatial_size": 13}),
    "window": (
        predict.scale_to_window,
        monai.ScaleIntensityRanged,
        {"a_min": 20, "a_max": 70, "b_min": 0, "b_max": 4},
    ),
    "rules": (predict.scale_channels, planned.ScaleChannelIntensityd, {"rules": RULES}),
    "scores": (predict.scale_channels, planned.ScaleChannelIntensityd, {"rules": [{"fixed": True}, {}, {}]}),
}


@pytest.fixture
def image():
    voxels = np.random.default_rng(0).uniform(10, 90, (3, 21, 18, 9)).astype(np.float32)
    voxels[:, :4], voxels[:, :, -1], voxels[:, 9, 9, 0] = 0, 0, 1e4
    return voxels


@pytest.mark.parametrize("affine", [STRAIGHT, SAGITTAL, TILTED_GANTRY], ids=["straight", "sagittal", "tilted"])
@pytest.mark.parametrize("step", MOVES)
def test_a_step_before_the_network_and_its_way_back_are_monais(image, step, affine):
    ours, theirs, arguments = MOVES[step]
    granted = next(granted for function, granted in predict.STEPS.values() if function is ours)
    transform = theirs("image", **arguments, **granted, **({"source_key": "image"} if step == "crop" else {}))
    expected = transform({"image": MetaTensor(torch.tensor(image), torch.tensor(affine))})
    moved, moved_affine, way_back = ours(image, affine, **arguments)
    np.testing.assert_allclose(moved, expected["image"], rtol=1e-4, atol=1e-3)
    if ours is predict.orient:
        np.testing.assert_allclose(moved_affine, expected["image"].affine, atol=1e-6)
    if way_back:
        np.testing.assert_allclose(way_back(moved), transform.inverse(expected)["image"], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("window", [[8, 8, 4], [-1, -1, 1], [32, 7, 12]])
def test_windows_are_placed_and_blended_as_monais(image, window):
    class Network:
        def run(self, _, inputs):
            return [inputs["image"].cumsum(2).cumsum(3).cumsum(4)[:, :2] / 1e4]

    inferer = SlidingWindowInferer(window, overlap=0.25, mode="gaussian")
    expected = inferer(torch.tensor(image)[None], lambda part: Network().run(None, {"image": part})[0])
    np.testing.assert_allclose(predict.slide_window(Network(), image, 2, window, 0.25), expected[0], atol=1e-4)


@pytest.fixture
def mask():
    return gaussian_filter(np.random.default_rng(0).normal(size=(3, 60, 50)), [0, 2, 2]).argmax(0)[None]


def test_small_components_are_dropped_as_in_the_bundle(mask):
    expected = planned.KeepLargestConnectedComponentd("pred", [1, 3])({"pred": torch.tensor(mask)})["pred"].numpy()
    assert (expected != mask).any() and (predict.drop_small_components(mask, [1, 3]) == expected).all()


@pytest.mark.parametrize("independent", [True, False])
@pytest.mark.parametrize("regions", [True, False])
def test_the_largest_component_is_monais(mask, regions, independent):
    mask[:, :, 20] = 0
    mask, labels = (np.concatenate([mask > 0, mask == 2]), [0, 1]) if regions else (mask, [1, 2])
    expected = monai.KeepLargestConnectedComponent(labels, regions, independent)(torch.tensor(mask).float()).numpy()
    assert (expected != mask).any()
    assert (predict.keep_largest_component(mask, labels, regions, independent) == expected).all()


def test_regions_are_painted_as_by_the_config(mask):
    regions, written = np.concatenate([mask > 0, mask == 2]), code.paint_layers([7, 300], [[0], [0, 1]])
    expected = eval(code.as_python(written))(torch.tensor(regions).float()).numpy()
    assert (predict.paint_regions(regions, *code.painted_layers(written)) == expected).all()
    assert code.painted_layers(written + " * 2") is None


def test_files_that_it_would_misread_are_refused(image):
    scan = nib.Nifti1Image(image[0], STRAIGHT)
    scan.header.set_xyzt_units("meter")
    nib.save(scan, "metres.nii")
    nib.save(nib.Nifti1Image(image[0] * np.nan, STRAIGHT), "nan.nii")
    Image.new("P", (8, 8)).save("palette.png")
    faults = [("metres.nii", ".nii.gz", "in mm"), ("nan.nii", ".nii", "NaN"), ("palette.png", ".png", "palette")]
    for file, file_type, reason in [*faults, ("palette.png", ".nii", "another kind")]:
        with pytest.raises(SystemExit, match=reason):
            predict.read(file, file_type, 2)


def test_files_that_are_named_after_each_others_channels_are_refused():
    for files in (["a_Zmap.nii", "a_adc.nii"], ["adc_0.nii", "adc_1.nii"], ["a.nii"]):
        predict.require_order(files, ["zmap", "ADC"])
    for files, channels in (
        (["a_adc.nii.gz", "a_zmap.nii.gz"], ["zmap", "ADC"]),
        (["Zmap_c1-ADC_smooth2mm.nii", "c1-ADC_ss.nii"], ["ss", "zmap_smooth2_mm"]),
        (["c1_0001.nii.gz", "c1_0000.nii.gz"], ["t1", "t2"]),
    ):
        predict.require_order(files[::-1], channels)
        with pytest.raises(SystemExit, match=f"order {channels[0]}"):
            predict.require_order(files, channels)


def test_the_mask_goes_into_a_folder_that_is_not_there_yet(tmp_path):
    predict.write(np.eye(3), "a.png", str(tmp_path / "new" / "a.png"))
    assert (tmp_path / "new" / "a.png").is_file()
