import pytest
from support import nested_config, write_bundle

from bundle_trainer import api
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import inserted

INSERTING = [{"classes": "box", "label_map": "0=0"}, {"channels": 1}, {"boundary_loss": 0.3}]


def idle(bundle, scans, overrides, **options):
    warnings = api.plan(bundle, data=scans, set=overrides, **options).warnings
    return [text.split()[1] for text in warnings if "has no effect" in text]


@pytest.mark.parametrize("options", INSERTING, ids=str)
def test_an_override_by_position_is_judged_beside_options_that_insert_transforms(tmp_path, scans, options):
    bundle = write_bundle(tmp_path / "b", nested_config() | {"spare": [1, 2]})
    overrides = {"spare#1": 3, "train#handlers#3#log_dir": "logs", "train#augment#1#prob": 0.5}
    assert idle(bundle, scans, overrides, **options) == ["spare#1"]


def test_an_override_that_moved_and_was_then_replaced_is_named_as_it_was_typed(tmp_path, scans):
    config = nested_config()
    config["train"]["augment"] = [
        *config["train"]["augment"],
        {"_target_": "ToDeviced", "keys": "image", "device": "x"},
    ]
    overrides = {"train#augment#2#device": "cuda:1"}
    assert idle(write_bundle(tmp_path / "b", config), scans, overrides, boundary_loss=0.3) == ["train#augment#2#device"]


def test_an_override_inside_a_wrapped_loss_still_counts(tmp_path, scans):
    config = nested_config()
    config["train"]["trainer"]["loss_function"] = config["loss"]
    overrides = {"train#trainer#loss_function#lambda_ce": 2}
    assert idle(write_bundle(tmp_path / "b", config), scans, overrides, boundary_loss=0.3) == []


@pytest.mark.parametrize(
    ("user", "place"), [("@steps", "steps#2#prob"), ("$@steps[:2]", "steps#1#transforms#1#prob")], ids=["list", "wrap"]
)
def test_an_override_follows_its_transform_and_not_an_equal_one(user, place):
    flip = {"_target_": "RandFlipd", "prob": 1}
    config = Config({"steps": [flip, dict(flip)], "user": user})
    config.overridden = {"first": "steps#0#prob", "second": "steps#1#prob"}
    config.update(inserted(config, "steps#1", dict(flip)))
    assert config.overridden == {"first": "steps#0#prob", "second": place}
