import pytest
import torch
from monai.data import MetaTensor

from bundle_trainer.autoconfig.template.scripts.augmentation import Augmentation
from bundle_trainer.autoconfig.template.scripts.network import UNet
from bundle_trainer.autoconfig.template.scripts.pyramid import ResNetPyramid
from bundle_trainer.autoconfig.template.scripts.sampling import Crops
from bundle_trainer.autoconfig.template.scripts.transforms import KeepLargestConnectedComponentd, ScaleChannelIntensityd

CPU = torch.device("cpu")
LEVELS = {"widths": [4, 8, 8], "kernels": [[3, 3]] * 3, "strides": [[1, 1], [2, 2], [2, 2]]}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def augmentation(patch, **changes):
    still = {"spacing": [1] * len(patch), "turning_axes": [0, 1], "mirror_axes": [], "warped": 0}
    return Augmentation(patch, **still | {"rotation": 0.5, "zoom": 0.2, "contrast": 0} | changes)


def test_a_patch_that_is_not_warped_is_the_middle_of_its_crop_or_its_mirror_image():
    crops = torch.rand(16, 1, 12, 10, 8)
    patches = augmentation([8, 6, 4], mirror_axes=[1]).augment({"image": crops, "label": crops}, CPU)
    middles = crops[:, :, 2:-2, 2:-2, 2:-2]
    is_straight = [torch.equal(*pair) for pair in zip(patches["label"], middles, strict=True)]
    is_mirrored = [torch.equal(*pair) for pair in zip(patches["label"], middles.flip(3), strict=True)]
    assert any(is_straight) and any(is_mirrored) and all(map(max, is_straight, is_mirrored))
    assert torch.allclose(patches["image"], patches["label"], atol=1e-4)


def test_a_ball_stays_round_when_its_voxels_are_not_cubes():
    spacing = torch.tensor([1.0, 2.0, 1.5])
    axes = torch.meshgrid(
        *((torch.arange(n) - (n - 1) / 2) * s for n, s in zip([48, 24, 32], spacing, strict=True)), indexing="ij"
    )
    ball = (torch.stack(axes).norm(dim=0) < 14).float().expand(8, 1, -1, -1, -1)
    turning = augmentation([48, 24, 32], spacing=spacing.tolist(), turning_axes=[0, 1, 2], warped=1, zoom=0, rotation=1)
    turned = turning.augment({"image": ball, "label": ball}, CPU)["label"]
    assert 0 < (turned != ball).sum() < 0.15 * ball.sum()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_slices_label_is_that_of_the_middle_of_its_neighbours_and_moves_with_it(axis):
    crops = (
        (torch.rand(4, 1, 3, 3, 3) > 0.5).float().repeat_interleave(8, 3).repeat_interleave(8, 4).movedim(2, 2 + axis)
    )
    patch = [1 if each == axis else 16 for each in range(3)]
    others = [each for each in range(3) if each != axis]
    warping = augmentation(patch, slice_axis=axis, neighbours=1, turning_axes=others, warped=1)
    patches = warping.augment({"image": crops, "label": crops, "other": crops}, CPU)
    assert list(patches["label"].shape[2:]) == patch and torch.equal(patches["label"], patches["other"])
    assert (patches["image"].narrow(2 + axis, 1, 1).round() != patches["label"]).float().mean() < 0.03


def test_a_slice_is_segmented_alike_in_training_and_within_its_volume():
    network = UNet(3, 2, 3, **LEVELS, norm="instance", slice_axis=1, neighbours=1)
    volume = torch.rand(1, 2, 13, 6, 18)
    trained = network(volume[:, :, :, 2:5])
    assert torch.allclose(network.eval()(volume)[:, :, :, 3:4], trained, atol=1e-5)


def test_a_single_voxel_is_drawn_as_often_as_a_large_class_and_small_scans_are_padded():
    label = torch.zeros(1, 200, 6)
    label[0, 10:60], label[0, 190, 3] = 1, 2
    places = [(label.flatten() == value).nonzero()[:, 0] for value in range(4)]
    batch = Crops([16, 8], [2, 2], 1.0)([{"image": label + 5, "label": label, "label_cls_indices": places}] * 200)
    assert batch["image"].shape == (200, 1, 20, 12)
    assert 80 < (batch["label"][:, :, 2:-2, 2:-2] == 2).sum() < 120
    assert torch.equal(batch["image"], (batch["label"] + 5) * (batch["image"] > 0))


def test_only_the_named_classes_lose_their_small_and_distant_pieces():
    mask = torch.tensor([[[1.0, 0, 0, 0, 1, 1, 1, 1, 0, 1, 2, 0, 0, 0, 2, 2, 2, 2, 2, 1, 1]]])
    kept = KeepLargestConnectedComponentd("pred", [1, 3])({"pred": mask})
    assert kept["pred"].flatten().tolist() == [0, *mask.flatten()[1:].tolist()] and mask[0, 0, 0] == 1
    assert kept["pred_pieces"] == 2


@pytest.mark.parametrize("change", ["coarsened", "biased", "dimmed", "noised", "recontrasted"])
@pytest.mark.parametrize("axis", [None, 0, 2])
def test_another_scanner_changes_no_label_and_no_value_that_has_a_unit(change, axis):
    patch = [3 if each == axis else 12 for each in range(3)]
    crops, turning = torch.rand(6, 2, *patch), [each for each in range(3) if each != axis]
    changing = augmentation(patch, slice_axis=axis, turning_axes=turning, unitless=[1], **{change: 1})
    patches = changing.augment({"image": crops, "label": crops}, CPU)
    moved = (patches["image"] - crops).abs().amax((0, 2, 3, 4)) > 1e-3
    assert torch.equal(patches["label"], crops) and moved.tolist() == [change == "coarsened", True]


@pytest.mark.parametrize("axis", [None, 2])
@pytest.mark.parametrize("regions", [False, True])
def test_another_brightness_stays_with_its_class_and_off_what_has_a_unit(axis, regions):
    patch = [24, 24, 3 if axis else 24]
    crops, label = torch.rand(4, 2, *patch), torch.zeros(4, 1, *patch)
    label[:, :, 4:10, 4:10], label[:, :, 14:20, 4:10] = 1, 2
    label = torch.cat([label > 0, label > 1], 1).float() if regions else label
    changing = augmentation(patch, slice_axis=axis, neighbours=int(bool(axis)), unitless=[1], relevelled=1)
    moved = changing.augment({"image": crops, "label": label}, CPU)["image"] - crops
    assert moved[:, 0].abs().max() < 1e-3 and moved[:, 1, :, 12:].abs().max() < 1e-3
    assert (moved[:, 1, 7, 7] - moved[:, 1, 17, 7]).abs().mean() > 0.1


def test_a_small_bright_lesion_survives_the_scaling_and_a_single_extreme_voxel_does_not():
    image = 100 + 10 * torch.randn(1, 40, 40, 10)
    image[0, 5:7, 5:7, 3], image[0, 20, 20, 5], image[0, 0, 39, 9] = 250, 1e6, 1e6
    scaled = ScaleChannelIntensityd("image", [{}])({"image": MetaTensor(image)})["image"]
    assert (scaled > 6).nonzero().tolist() == [[0, x, y, 3] for x in (5, 6) for y in (5, 6)]


def test_spots_lie_within_a_class_and_leave_most_of_it():
    crops, label = torch.rand(16, 2, 48, 48), torch.zeros(16, 1, 48, 48)
    label[:, :, 4:44, 4:24] = 1
    patches = augmentation([48, 48], unitless=[1], spotted=1).augment({"image": crops, "label": label}, CPU)
    moved = (patches["image"] - crops).abs() > 0.01
    assert (
        not moved[:, 0].any() and not moved[:, 1, :, 26:].any() and 0.05 < moved[:, 1, 4:44, 4:24].float().mean() < 0.5
    )


@pytest.mark.parametrize(("block", "channels", "neighbours"), [("basic", 1, 0), ("basic", 1, 1), ("bottleneck", 2, 1)])
def test_a_pyramid_takes_slices_of_any_size_also_as_torchscript(block, channels, neighbours):
    network = ResNetPyramid(3, channels, 3, block, [1] * 4, [8] * 5, slice_axis=1, neighbours=neighbours).eval()
    volume = torch.rand(1, channels, 37, 2, 50)
    assert network(volume).shape == (1, 3, 37, 2, 50)
    assert torch.allclose(torch.jit.script(network)(volume), network(volume), atol=1e-5)


def test_neighbouring_slices_blend_as_thicker_ones_would():
    crops = torch.arange(3.0).expand(40, 1, 12, 12, 3)
    patches = augmentation([12, 12, 1], slice_axis=2, neighbours=1, coarsened=1).augment({"image": crops}, CPU)
    steps = patches["image"][:, 0, 6, 6].diff().mean(1)
    assert steps.min() < 0.01 and steps.max() > 0.99
