"""The planned transforms, built by MONAI, must give the bundle what it would get from clean NIfTI files."""

import json
from pathlib import Path

import numpy as np
import pytest
from monai.bundle import ConfigParser
from monai.transforms import Compose, Randomizable, Transform
from scan_files import AFFINE, phantom, save, save_pairs, save_rtstruct, save_series, save_slicer
from support import BOTH, LOAD, nested_config, network, write_bundle

from bundle_trainer import api
from bundle_trainer.errors import InputError

IMAGE, MASK = phantom()


def bundle_with(load=LOAD, augment=None, **changes):
    config = nested_config()
    config["train"] |= {"load": load} | ({"augment": augment} if augment else {})
    return write_bundle(Path("bundle"), config | changes)


def loaded(bundle, id, **options):
    plan = api.plan(bundle, data="d", val_split=0, **options)
    transform = ConfigParser(json.loads(json.dumps(plan.config))).get_parsed_content(id)
    return Compose(transform)(dict(plan.split.train[0].fields))


def write(form):
    if form == "rtstruct":
        save_rtstruct(
            "d/p/RS.dcm", save_series("d/p/ct", IMAGE), {"body": [(0, 9, 0, 9, 0, 9)], "BOX": [(2, 6, 3, 9, 1, 5)]}
        )
    elif form == "slicer":
        save("d/images/a.nii", IMAGE)
        save_slicer("d/labels/a.seg.nrrd", {"$other #1": (1, 1 - MASK), "box": (5, MASK)}, corner=(1, 1, 1))
    else:
        save_pairs("d", 1, f"images/a{form}", f"labels/a{form}")


@pytest.mark.parametrize("form", [".nii.gz", ".mha", ".nrrd", "rtstruct", "slicer"])
def test_every_format_loads_as_its_nifti_twin_would(nested, form):
    write(form)
    case = loaded(nested, "train#load")
    for key, array in zip(BOTH, (IMAGE, MASK), strict=True):
        np.testing.assert_array_equal(case[key].numpy(), array[None])
        np.testing.assert_allclose(case[key].affine, AFFINE, atol=1e-5)


def test_clean_data_leaves_the_bundles_transforms_alone(nested):
    plan = api.plan(nested, data=save_pairs("d"))
    for part in ("load", "augment"):
        assert plan.config["train"][part] == nested_config()["train"][part]


def test_the_label_map_swaps_and_is_cacheable_on_both_sides(nested):
    plan = api.plan(nested, data=save_pairs("d"), label_map="1=0,0=1")
    for id in ("train#load", "validate#preprocessing#transforms"):
        loader = ConfigParser(plan.config).get_parsed_content(id)[0]
        assert isinstance(loader, Transform) and not isinstance(loader, Randomizable)
        np.testing.assert_array_equal(loader({key: f"d/{key}s/c0.nii.gz" for key in BOTH})["label"], 1 - MASK)


@pytest.mark.parametrize(
    "load", [LOAD, [{"_target_": "LoadImaged", "keys": key, "image_only": False} for key in BOTH[::-1]] + LOAD[1:]]
)
def test_aligning_puts_the_mask_on_the_images_grid(load):
    save("d/images/a.nii", IMAGE)
    save("d/labels/a.nii", MASK.transpose(1, 0, 2), AFFINE[:, [1, 0, 2, 3]])
    np.testing.assert_array_equal(loaded(bundle_with(load), "train#load", align_labels=True)["label"][0], MASK)


@pytest.mark.parametrize(
    "load", [LOAD, LOAD[:1], [LOAD[0], {"_target_": "EnsureChannelFirstd", "keys": "image", "channel_dim": -1}]]
)
@pytest.mark.parametrize("form", ["files", "4D", "5D"])
def test_modalities_reach_the_bundle_channels_first(load, form):
    both = np.stack([IMAGE, IMAGE + 1], -1)
    save("d/p/seg.nii", MASK)
    if form == "files":
        save("d/p/t1.nii", IMAGE)
        save("d/p/t2.nii", IMAGE + 1, AFFINE + np.diag([1e-4, 0, 0, 0]))
    else:
        save("d/p/mri.nii", both if form == "4D" else both[:, :, :, None])
    case = loaded(bundle_with(load, network_def=network(in_channels=2)), "train#load")
    np.testing.assert_array_equal(case["image"].numpy(), [IMAGE, IMAGE + 1])


@pytest.mark.parametrize(("channels", "bands"), [(1, 3), (3, 4), (1, 1)])
def test_pictures_lose_repeated_colours_and_transparency(channels, bands):
    image, mask = IMAGE[..., 2], MASK[..., 2]
    save("d/images/a.png", np.stack([image] * bands, -1) if bands > 1 else image)
    save("d/labels/a.png", np.stack([255 * mask] * 3, -1))
    crop = [{"_target_": "RandSpatialCropd", "keys": BOTH, "roi_size": 8}]
    bundle = bundle_with(augment=crop, network_def=network(spatial_dims=2, in_channels=channels))
    case = loaded(bundle, "train#load", label_map="255=1")
    np.testing.assert_array_equal(case["image"].numpy(), [image] * channels)
    np.testing.assert_array_equal(case["label"].numpy(), [mask])


@pytest.mark.parametrize(
    "options", [{}, {"check": False}, {"set": {"train#preprocessing#transforms": "$@train#load + [@train#augment#0]"}}]
)
def test_an_image_smaller_than_the_crop_is_padded_with_a_notice(heard, options):
    crop = {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [8, 16, 16]}
    write(".nii")
    (case,) = loaded(bundle_with(augment=[crop]), "train#preprocessing", on_event=heard, **options)
    assert case["image"].shape == case["label"].shape == (1, 8, 16, 16)
    assert "padded" in heard.text


def test_padding_takes_the_size_that_set_gives_and_does_not_call_it_unused(nested, heard):
    write(".nii")
    case = loaded(nested, "train#preprocessing", on_event=heard, set={"train#augment#0#roi_size": [16, 8, 8]})
    assert case["image"].shape == (1, 16, 8, 8)
    assert "no effect" not in heard.text


def test_a_label_map_that_cannot_be_applied_is_an_error():
    bundle = bundle_with([{"_target_": "scripts.Loadd", "keys": BOTH}])
    with pytest.raises(InputError, match="--label-map works only"):
        api.plan(bundle, data=save_pairs("d"), label_map="1=1")
