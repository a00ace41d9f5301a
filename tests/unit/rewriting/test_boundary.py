import pytest
import torch
from monai.bundle import ConfigParser
from slice_files import slice_config, write_slice_bundle, write_slices
from support import BOTH

from bundle_trainer import api
from bundle_trainer.bundle import Bundle
from bundle_trainer.components.maps import SignedDistanceMapd
from bundle_trainer.errors import InputError
from bundle_trainer.tasks.guess import decide_task
from bundle_trainer.tasks.spec import spec_of

FLIP = {"_target_": "RandFlipd", "keys": BOTH, "prob": 0.5}
TURN = {"_target_": "RandRotate90d", "keys": BOTH, "prob": 1}
WARP = {"_target_": "RandAffined", "keys": BOTH[::-1], "mode": ["nearest", "bilinear"], "prob": 1, "rotate_range": 1}
CROP = {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [20, 20]}
OWN = {"_target_": "Lambdad", "keys": "label", "func": "$lambda label: label.flip(1)"}


def samples(tmp_path, augment):
    """Return the plan, and its training samples as MONAI builds them from the planned config."""
    bundle = write_slice_bundle(tmp_path / "b", slice_config(augment))
    plan = api.plan(bundle, data=write_slices(tmp_path / "d"), label_map="255=1", boundary_loss=0.5)
    transform = ConfigParser(plan.config).get_parsed_content("train#preprocessing").set_random_state(0)
    made = [transform(dict(case.fields)) for case in plan.split.train]
    return plan, transform, [each for item in made for each in (item if isinstance(item, list) else [item])]


@pytest.mark.parametrize("augment", [[CROP, WARP, FLIP], [{"_target_": "OneOf", "transforms": [FLIP, TURN]}], []])
def test_cached_maps_stay_aligned_under_augmentation(tmp_path, augment):
    plan, transform, items = samples(tmp_path, augment)
    assert not plan.warnings
    kinds = [type(step).__name__ for step in transform.transforms]
    assert kinds.index("SignedDistanceMapd") == 3
    assert sum(bool(item["label"].any()) for item in items) > 3
    for item in items:
        assert torch.equal(item["bt_distance"] < 0, item["label"] == 1)


@pytest.mark.parametrize("augment", [[TURN], [TURN, OWN]])
def test_the_maps_are_those_of_the_final_label_in_mm(tmp_path, augment):
    plan, _, items = samples(tmp_path, augment)
    assert bool(plan.warnings) == (OWN in augment)
    for item in items:
        spacing = (0.5, 2) if item["label"].shape[1] == 32 else (2, 0.5)
        expected = SignedDistanceMapd(num_classes=2, spacing=spacing)(item)["distance"][1:]
        assert torch.allclose(item["bt_distance"], expected)


def test_a_classifier_is_refused():
    with pytest.raises(InputError, match="Drop --boundary-loss"):
        api.plan(api.new("classify2d", "b"), boundary_loss=0.5)


def test_the_planner_sees_through_sample_checks_and_past_other_sources(tmp_path):
    config = slice_config([{"_target_": "bundle_trainer.components.checks.CheckSampled", "keys": BOTH}])
    weak = {"_target_": "Dataset", "data": [], "transform": [{"_target_": "LoadImaged", "keys": ["image", "box"]}]}
    config["train"]["dataloader"]["_target_"] = "bundle_trainer.components.sources.MixedLoader"
    config["train"]["dataloader"]["others"] = {"weak": {"_target_": "DataLoader", "dataset": weak}}
    bundle = Bundle.read(write_slice_bundle(tmp_path / "b", config))
    expected = spec_of(bundle, decide_task(bundle)).expected
    assert (expected.fields, expected.channels, expected.values_certain) == (("image", "label"), 1, True)


@pytest.mark.parametrize("step", [{"_target_": "ToNumpyd"}, {"_target_": "Transposed", "indices": [0, 2, 1]}])
def test_the_maps_are_made_before_the_label_loses_its_affine(tmp_path, step):
    _, transform, _ = samples(tmp_path, [step | {"keys": BOTH}])
    kinds = [type(each).__name__ for each in transform.transforms]
    assert kinds.index("SignedDistanceMapd") < kinds.index(step["_target_"])


def test_another_truth_is_refused_and_other_sources_keep_their_whole_loss(tmp_path):
    config = slice_config()
    config["train"]["dataloader"] |= {
        "_target_": "bundle_trainer.components.sources.MixedLoader",
        "others": {"weak": 0},
    }
    bundle = write_slice_bundle(tmp_path / "b", config)
    with pytest.raises(InputError, match="another truth"):
        api.plan(bundle, boundary_loss=0.5, truth="scribbles")
    terms = api.plan(bundle, boundary_loss=0.5).config["train"]["trainer"]["loss_function"]["terms"]
    assert [(term["source"], term.get("weight")) for term in terms] == [
        ("main", [1, 0.5]),
        ("main", [0, 0.5]),
        ("weak", None),
    ]
