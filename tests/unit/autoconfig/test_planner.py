import json
import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bundle_trainer.autoconfig import device
from bundle_trainer.autoconfig.augmentation import unmirrorable
from bundle_trainer.autoconfig.cohort import Channel, ClassExtent, Cohort, best_orientation, summarise_cohort
from bundle_trainer.autoconfig.planner import plan_recipe
from bundle_trainer.autoconfig.recipe import Budget
from bundle_trainer.autoconfig.resnets import ResNetLayout
from bundle_trainer.data.checks.anatomy import measure_anatomy
from bundle_trainer.data.checks.facts import image_facts
from bundle_trainer.data.grid import Scan
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings

LAPTOP = Budget("cpu", 6e10, 2**33, seconds=600)
CLUSTER = Budget("cuda", 3e12, 80 * 2**30, seconds=86400, bfloat16=True)


def cohort(shape, spacing, thickness=12.0, labelled=None, cases=100, **changes):
    seen = {f"c{n}": ClassExtent(1e4, (0,) * len(shape), (0,) * len(shape), thickness, False) for n in range(cases)}
    return Cohort(
        spacings=(spacing,) * cases,
        extents=(tuple(np.multiply(shape, spacing).tolist()),) * cases,
        **{"channels": (Channel("image", "other"),), "outputs": 2, "is_oriented": len(shape) == 3} | changes,
        names=("organ",),
        sightings=(seen,),
        labelled_extent=labelled,
    )


def measured(cases, classes, names=(), affine=None):
    """Sum up pairs of an image, with channels, and a mask."""
    affine = np.eye(4) if affine is None else affine
    scans = {f"c{n}": (Scan(image, affine), Scan(mask[None], affine)) for n, (image, mask) in enumerate(cases)}
    images = {name: image_facts(image, ["a.nii"]) for name, (image, _) in scans.items()}
    anatomies = {name: measure_anatomy(*pair, np.unique(pair[1].array).tolist()) for name, pair in scans.items()}
    return summarise_cohort(images, anatomies, names, classes)


def boxes(*corners, side=6):
    mask = np.zeros((40, 36, 30), np.uint8)
    for value, corner in corners:
        mask[tuple(slice(at, at + side) for at in corner)] = value
    return 10 + np.random.default_rng(0).random((1, *mask.shape)) + mask, mask


def test_a_laptop_and_a_cluster_get_other_networks_for_the_same_thick_slices():
    hearts = cohort((240, 256, 9), (1.5, 1.5, 10.0), labelled=(110, 110, 80))
    small, large = (plan_recipe(hearts, budget).values for budget in (LAPTOP, CLUSTER))
    assert (small["slice_axis"], small["neighbours"], small["spacing"][2]) == (2, 0, -1)
    assert "slice_axis" not in large and large["kernels"][0] == [3, 3, 1] and large["strides"][1] == [2, 2, 1]
    assert large["widths"][0] > small["widths"][0]


def test_a_short_budget_coarsens_a_large_organ_but_not_thin_vessels():
    organ, vessels = (cohort((900, 900), (1.0, 1.0), thickness, cases=20) for thickness in (200, 6))
    assert plan_recipe(organ, LAPTOP).values["spacing"][0] > 4
    assert plan_recipe(vessels, LAPTOP).values["spacing"] == [1, 1]


def test_large_volumes_are_taken_in_slices_with_neighbours_only_where_time_is_short():
    bellies = cohort((512, 512, 150), (0.8, 0.8, 2.5), thickness=14, labelled=(280, 200, 300), cases=24)
    assert plan_recipe(bellies, LAPTOP).values["neighbours"] == 1
    assert "slice_axis" not in plan_recipe(bellies, CLUSTER).values


def test_without_a_time_limit_the_pace_changes_only_the_estimate():
    scans = cohort((200, 200, 60), (1.0, 1.0, 2.0))
    slow, quick = (plan_recipe(scans, replace(LAPTOP, seconds=None, pace=pace)) for pace in (1e10, 4e10))
    assert slow.values == quick.values and slow.seconds == pytest.approx(4 * quick.seconds)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    axes=st.lists(st.tuples(st.integers(2, 900), st.floats(0.05, 12)), min_size=2, max_size=3),
    seconds=st.none() | st.floats(5, 1e6),
    gigabytes=st.integers(1, 80),
    pace=st.floats(1e9, 1e13),
    outputs=st.integers(2, 120),
    thickness=st.floats(0.1, 300),
)
def test_any_cohort_and_budget_give_a_patch_that_suits_the_network(axes, seconds, gigabytes, pace, outputs, thickness):
    scans = cohort(*zip(*axes, strict=True), thickness, cases=3, outputs=outputs)
    recipe = plan_recipe(scans, Budget("cuda", pace, gigabytes * 2**30, seconds, amp=False))
    values, network = recipe.values, recipe.network
    sides = [side for axis, side in enumerate(values["patch_size"]) if axis != values.get("slice_axis")]
    assert all(side % multiple == 0 for side, multiple in zip(sides, network.multiples, strict=True))
    assert values["batch_size"] * math.prod(sides) * network.bytes_per_voxel(False) < gigabytes * 2**30
    assert values["epochs"] >= 1 and len(values["turning_axes"]) >= 2
    assert all(choice.reason for choice in recipe.choices)


def test_every_decathlon_plan_leaves_a_third_of_its_gpu_free_of_what_autograd_keeps(real_data):
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "decathlon_plans.py"))
    for task in json.loads((real_data / "decathlon_fingerprints.json").read_bytes()).values():
        recipe = script["plan_for"](task, 8)
        assert 2**27 < script["kept_bytes"](recipe) < 8 * 2**30 * 2 / 3
        assert "slice_axis" not in recipe.values


@pytest.mark.parametrize("stored", [np.eye(4), np.diag([-1.0, 1, -1, 1]), np.eye(4)[:, [2, 0, 1, 3]]])
def test_kidneys_are_not_mirrored_into_each_other_however_they_are_stored(stored):
    image, mask = boxes((1, (4, 15, 12)), (2, (30, 15, 12)))
    order = np.abs(stored[:3, :3]).argmax(0)
    cases = [(image.transpose(0, *order + 1), mask.transpose(order))] * 3
    found = measured(cases, {"a": [1], "b": [2]}, affine=stored)
    assert list(unmirrorable(found)) == [0] and plan_recipe(found, LAPTOP).values["mirror_axes"] == []


def test_a_middle_organ_is_mirrored_unless_it_is_named_after_a_side():
    cases = [boxes((1, (17, 15, 12)))] * 3
    assert plan_recipe(measured(cases, {"bladder": [1]}), LAPTOP).values["mirror_axes"] == [0]
    assert plan_recipe(measured(cases, {"lung_L": [1]}), LAPTOP).values["mirror_axes"] == []


def test_one_labelled_kidney_is_not_mirrored_and_neither_are_knees_that_never_meet():
    assert 0 in unmirrorable(measured([boxes((1, (4, 15, 12)))] * 3, {"a": [1]}))
    knees = [boxes((1, (17, 15, 12))), boxes((2, (17, 15, 12)))]
    assert 0 in unmirrorable(measured(knees, {"a": [1], "b": [2]}))


def test_pieces_are_dropped_only_from_a_class_that_many_masks_show_whole():
    cases = [boxes((1, (2, 2, 2)), (2, (20, 2, 2)), (2, (20, 20, 20)))] * 20
    classes = {"organ": [1], "lesions": [2]}
    assert plan_recipe(measured(cases, classes), LAPTOP).values["single_piece_classes"] == [1]
    assert "single_piece_classes" not in plan_recipe(measured(cases[:5], classes), LAPTOP).values


@pytest.mark.parametrize(("name", "strays", "is_organ"), [("a", 2, True), ("a", 30, False), ("tumour", 2, False)])
def test_only_an_organ_loses_pieces_and_is_learnt_in_any_contrast(name, strays, is_organ):
    corners = np.random.default_rng(0).integers(0, strays, (20, 2)).tolist()
    found = measured([boxes((1, (*at, 9))) for at in corners], {name: [1]})
    short, long = (plan_recipe(found, budget).values for budget in (LAPTOP, CLUSTER))
    assert ("single_piece_classes" in short) == bool(long["recontrasted"]) == is_organ and not short["recontrasted"]
    assert bool(short["relevelled"]) == is_organ and short["noised"]


def test_hounsfield_values_get_no_other_contrast():
    values = plan_recipe(cohort((200, 200, 100), (1, 1, 2), channels=(Channel("ct", "ct", (0, 99)),)), CLUSTER).values
    assert values["coarsened"] and not (values["unitless"] or values["biased"] or values["recontrasted"])
    assert not (values["dimmed"] or values["noised"] or values["relevelled"])


@pytest.mark.parametrize("side", [20, 70])
def test_small_satellites_and_slender_classes_keep_their_pieces(side):
    mask = np.zeros((side + 10,) * 3, np.uint8)
    mask[:side, :side, :side] = mask[-2:, -2:, -2:] = 1
    mask[-1, 0, :] = 2
    found = measured([(1.0 + mask[None], mask)] * 20, {"lesion": [1], "vessel": [2]})
    assert [cases["c0"].is_one_piece for cases in found.sightings] == [False, True]
    assert "single_piece_classes" not in plan_recipe(found, LAPTOP).values


def test_mr_that_is_centred_on_zero_is_not_taken_for_ct():
    image, mask = boxes((1, (17, 15, 12)))
    cases = [((image - 10.5) * gain, mask) for gain in (400, 900, 1500, 3000)]
    assert "window" not in plan_recipe(measured(cases, {"a": [1]}), LAPTOP).values


def test_each_channel_gets_the_rule_of_its_kind():
    image, mask = boxes((1, (17, 15, 12)))
    ct = np.where(mask, 40 + 50 * (image - 11), -1000.0)
    rules = plan_recipe(measured([(np.concatenate([ct, image, image]), mask)], {"a": [1]}, ["x", "suv", "t2"]), LAPTOP)
    window, pet, mr = rules.values["channel_rules"]
    assert 30 < window["low"] < 42 and 88 < window["high"] < 100 and pet == {"root": True} and mr == {}
    assert "window" in plan_recipe(measured([(ct, mask)], {"a": [1]}), LAPTOP).values


def test_zeros_are_cropped_unless_a_label_lies_among_them():
    image, mask = boxes((1, (17, 15, 12)))
    image[:, :15] = 0
    assert "crop_margin" in plan_recipe(measured([(image, mask)], {"a": [1]}), LAPTOP).values
    mask[2, 2, 2] = 1
    assert "crop_margin" not in plan_recipe(measured([(image, mask)], {"a": [1]}), LAPTOP).values


def test_oblique_stacks_keep_their_axes_as_stored():
    stack = np.diag([1.0, 1, 8, 1])
    upright, tipped = (image_facts(Scan(boxes()[0], each), ["a.nii"]) for each in (stack, stack[[2, 1, 0, 3]]))
    assert best_orientation([upright] * 4) == "RAS" and best_orientation([upright, tipped] * 2) is None


ONLY_LENGTH = ("epochs", "steps_per_epoch", "useful_samples", "val_interval", "warped")


@pytest.mark.parametrize("seconds", [None, 300, 3600, 86400])
@pytest.mark.parametrize("devices", [2, 4, 16])
def test_further_gpus_keep_the_geometry_and_see_more_patches_in_no_more_time(seconds, devices):
    bellies = cohort((512, 512, 150), (0.8, 0.8, 2.5), thickness=14, labelled=(280, 200, 300), cases=5)
    one, many = (plan_recipe(bellies, replace(CLUSTER, seconds=seconds, devices=count)) for count in (1, devices))
    assert one.values | dict.fromkeys(ONLY_LENGTH) == many.values | dict.fromkeys(ONLY_LENGTH)
    steps = [each.values["epochs"] * each.values["steps_per_epoch"] for each in (one, many)]
    assert steps[1] > 1.3 * steps[0] and many.values["steps_per_epoch"] % devices == 0
    assert many.seconds == pytest.approx(one.seconds if seconds else one.seconds / math.sqrt(devices))


def test_a_time_limit_is_a_ceiling_for_small_scans_and_is_filled_for_large_ones():
    crops, bellies = cohort((35, 50, 36), (1.0, 1.0, 1.0), cases=208), cohort((512, 512, 150), (0.8, 0.8, 2.5))
    small, longer = (plan_recipe(crops, replace(CLUSTER, seconds=hours * 3600)) for hours in (8, 80))
    steps = small.values["epochs"] * small.values["steps_per_epoch"]
    assert 10_000 < steps < 30_000
    assert steps * small.values["batch_size"] == small.values["useful_samples"] == longer.values["useful_samples"]
    assert small.seconds < 3600 and any("short of the time limit" in choice.reason for choice in small.choices)
    assert plan_recipe(bellies, replace(CLUSTER, seconds=8 * 3600)).seconds > 7.9 * 3600


def test_the_decathlons_liver_fits_the_default_cache_at_nnunets_spacing(real_data):
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "decathlon_plans.py"))
    liver = script["cohort_of"](json.loads((real_data / "decathlon_fingerprints.json").read_bytes())["Liver"])
    training = replace(liver, spacings=liver.spacings[:105], extents=liver.extents[:105])
    recipe = plan_recipe(training, replace(CLUSTER, cache=100 * 2**30))
    (told,) = (choice.reason for choice in recipe.choices if choice.topic == "Cache")
    assert recipe.values["spacing"][2] == 1 and "room for only" not in told


def test_a_small_cache_coarsens_what_can_bear_it_and_filling_it_takes_from_the_time():
    organ, vessels = (cohort((512, 512, 400), (0.8, 0.8, 1.0), size, labelled=(60, 60, 60)) for size in (60, 3))
    roomy, tight = (plan_recipe(organ, replace(CLUSTER, cache=gigabytes * 2**30)) for gigabytes in (100, 20))
    assert roomy.values["spacing"] == [0.8, 0.8, 1]
    assert 125 * 5 * math.prod(np.divide(organ.extent, tight.values["spacing"])) < 20.2 * 2**30
    thin = plan_recipe(vessels, replace(CLUSTER, cache=20 * 2**30))
    assert thin.values["spacing"] == [0.8, 0.8, 1] and any(
        "room for only 20.0GiB" in one.reason for one in thin.choices
    )
    assert plan_recipe(organ, replace(CLUSTER, cache=2**20)).values["spacing"] == [0.8, 0.8, 1]
    quick, slow = (plan_recipe(vessels, replace(CLUSTER, seconds=3600, cores=cores)).seconds for cores in (8, 1))
    assert slow + 600 < quick < 3600 - 60


def test_a_z_score_map_keeps_its_values_but_standardised_mr_does_not():
    image, mask = boxes((1, (17, 15, 12)))
    mr = (image - image.mean()) / image.std()
    cases = [(np.concatenate([mr + shift, mr, image]), mask) for shift in (-1.2, -0.8, 0, 0.5, 0.9)]
    values = plan_recipe(measured(cases, {"a": [1]}, ["z", "x", "adc"]), LAPTOP).values
    assert values["channel_rules"] == [{"fixed": True}, {}, {}]
    assert values["fixed"] == [0, 2] and values["unitless"] == [1]


@pytest.mark.parametrize(("thickness", "varies"), [(3, True), (3, False), (12, True)])
def test_thin_lesions_keep_each_scans_own_voxels(thickness, varies):
    spacings = [(2, 2, 2), (1.6, 1.6, 4), (1.8, 1.8, 3), (1.4, 1.4, 5), (1.9, 1.9, 2.5)] if varies else [(2, 2, 2)] * 5
    lesions = cohort((64, 64, 30), (2, 2, 2), thickness, labelled=(40, 40, 40), cases=5)
    values = plan_recipe(replace(lesions, spacings=tuple(spacings), names=("lesion",)), LAPTOP).values
    assert (values["spacing"][2] == -1) == ("finest_kept" in values) == (thickness == 3 and varies)
    assert bool(values["coarsened"]) == (thickness == 12)


@pytest.mark.parametrize("shape", [(400, 300), (200, 200, 200)])
def test_a_pretrained_encoder_takes_pictures_or_slices(shape):
    recipe = plan_recipe(cohort(shape, (1,) * len(shape)), CLUSTER, ResNetLayout((3, 4, 6, 3), block="bottleneck"))
    assert recipe.network.name.startswith("ResNet-50") and ("slice_axis" in recipe.values) == (len(shape) == 3)
    assert all(side % 32 == 0 for side in recipe.values["patch_size"][:2])
    assert not any("a 3D patch" in choice.reason for choice in recipe.choices)
    network, batch = device.network_and_batch(recipe)
    assert network(torch.zeros(2, 1, 64, 64, *batch[4:])).shape[:4] == (2, 2, 64, 64)


def test_a_device_keeps_its_pace_until_it_proves_much_quicker(monkeypatch):
    timed = iter([1e10, 1.2e10, 0.5e10, 2e10, 1.9e10])
    monkeypatch.setattr(device, "_pace", lambda *arguments: next(timed))
    paces = [device.measure_budget(Settings(), Compute(device="cpu")).pace for _ in range(5)]
    assert paces == [1e10, 1e10, 1e10, 2e10, 2e10]
