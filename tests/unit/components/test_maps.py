import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor
from PIL import Image
from scipy import ndimage

from bundle_trainer.components.checks import CheckSampled
from bundle_trainer.components.maps import BackgroundLabeld, BorderWeightsd, SignedDistanceMapd
from bundle_trainer.errors import InputError


def distances(shape, spacing):
    """Return the distance between every two voxels."""
    points = np.indices(shape).reshape(len(shape), -1).T * np.array(spacing)
    return np.linalg.norm(points[:, None] - points, axis=-1)


def brute_force(region, spacing):
    inside = region.ravel()
    across = np.where(inside[:, None] != inside, distances(region.shape, spacing), np.inf).min(1)
    return np.where(np.isinf(across), 0, np.where(inside, -across, across)).reshape(region.shape)


@pytest.mark.parametrize("seed", range(12))
def test_distance_maps_equal_brute_force(seed):
    random = np.random.default_rng(seed)
    rank = 2 + seed % 2
    spacing = random.uniform(0.3, 4, rank)
    mask = random.choice(3, random.integers(1, 9, rank), p=[0.8, 0.15, 0.05])
    expected = np.stack([brute_force(mask == value, spacing) for value in range(4)])
    scan = MetaTensor(mask[None], affine=torch.diag(torch.tensor([*spacing, 1, 1][:4])))
    one_hot = np.stack([mask == value for value in range(4)])
    for case in ({"label": scan}, {"label": one_hot, "spacing": spacing.tolist()}):
        maps = SignedDistanceMapd(num_classes=4)(case)["distance"]
        np.testing.assert_allclose(maps, expected, atol=1e-5)
        assert not maps[3].any()


def test_a_listed_spacing_follows_turning_and_resizing():
    mask = torch.zeros(1, 6, 8)
    mask[:, 2:4, 2:6] = 1
    steps = [
        transforms.Rotate90d("label"),
        transforms.Resized("label", (4, 6), mode="nearest"),
        SignedDistanceMapd(num_classes=2),
    ]
    case = transforms.Compose(steps)({"label": MetaTensor(mask), "spacing": [0.5, 3.0]})
    np.testing.assert_allclose(case["distance"][1], brute_force(case["label"][0].numpy() == 1, (6, 0.5)), atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_border_weights_equal_brute_force(seed):
    mask = np.random.default_rng(seed).choice(3, (9, 11), p=[0.9, 0.06, 0.04])
    flat, apart = mask.ravel(), distances(mask.shape, (1, 1))
    by_class = flat.size / (len(set(flat)) * np.bincount(flat)[flat])
    to_other = np.where(flat[:, None] != flat, apart, np.inf).min(1)
    weights = BorderWeightsd(num_classes=4)({"label": mask[None]})["weight"]
    np.testing.assert_allclose(weights.ravel(), by_class + 10 * np.exp(-(to_other**2) / 50), rtol=1e-5)

    labelled = [ndimage.label(mask == value) for value in (1, 2)]
    to_objects = [apart[:, each.ravel() == at + 1].min(1) for each, count in labelled for at in range(count)]
    gap = np.sort(to_objects, 0)[:2].sum(0)
    weights = BorderWeightsd(num_classes=3, class_weights=[1, 2, 3], between_objects=True)({"label": mask[None]})
    np.testing.assert_allclose(
        weights["weight"].ravel(), flat + 1 + 10 * np.exp(-(gap**2) / 50) * (flat == 0), rtol=1e-5
    )


def test_an_unlabelled_case_is_all_background_with_flat_maps():
    steps = transforms.Compose([BackgroundLabeld(), SignedDistanceMapd(num_classes=2), BorderWeightsd(num_classes=2)])
    case = steps({"image": torch.rand(3, 4, 5)})
    assert case["label"].shape == (1, 4, 5) and not case["label"].any() and not case["distance"].any()
    assert (case["weight"] == 1).all()
    assert steps({"image": torch.rand(1, 4, 5), "label": torch.ones(1, 4, 5)})["label"].all()


def test_a_value_that_is_no_class_is_refused():
    with pytest.raises(InputError, match=r"0 to 255.*--label-map"):
        SignedDistanceMapd(num_classes=2)({"label": np.array([[[0, 255]]])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"image": [0, 1]}}, "the image runs from 9 to 9, outside 0 to 1"),
        ({"one_hot": "image"}, "the image is not one-hot"),
        ({"spatial_size": [4, 4]}, "the image is 3×2 but spatial_size is 4×4"),
        ({}, "the label is 3×3 but the image is 3×2"),
    ],
)
def test_a_failed_check_names_the_file_and_can_be_turned_off(options, message):
    Image.new("L", (3, 2), 9).save("odd.png")
    case = transforms.LoadImaged("image", ensure_channel_first=True)({"image": "odd.png", "label": torch.ones(1, 3, 3)})
    with pytest.raises(InputError, match=f"odd.png: {message}"):
        CheckSampled(["image", "label"], **options)(case)
    assert CheckSampled(["image", "label"], enabled=False, **options)(case).keys() == case.keys()
