import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.bundle import ConfigParser
from support import flat_config, nested_config, write_bundle

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.code import literal
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import discover
from bundle_trainer.bundle.merge import merge_as_written
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from([*"#$@%:'\"\\ é\n/x", "import ", "::"])).map("".join))
def test_any_text_comes_back_from_monai_unchanged(text):
    content = {"a": literal(text), "b": "$@a + '!'", "x": 1}
    assert Config(content).value("b") == text + "!"
    assert ConfigParser(content).get_parsed_content("b") == text + "!"


def test_files_are_merged_and_macros_expanded_as_by_monai(tmp_path, monkeypatch):
    base = {
        "sizes": [1, 2, 3],
        "last": "%sizes#-1",
        "train": {"lr": 1, "rate": "@#lr", "steps": [{"a": "$@###lr + @train#lr", "b": "%#a"}, "%###chained"]},
        "chained": "%other.yaml#inner::copy",
        "whole": "%list.json",
        "text": "a#b 5%",
    }
    overlay = {"+sizes": [4], "+train": {"more": "%##sizes"}, "train::steps#0#c": 2, "sizes#-2": 7, "+fresh": [0]}
    contents = {"a.json": base, "b.json": overlay, "other.yaml": {"inner": {"copy": "%sizes"}}, "list.json": ["@x#y"]}
    for name, content in contents.items():
        (tmp_path / name).write_text(json.dumps(content))
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    monkeypatch.chdir(tmp_path.parent)
    merged = merge_as_written(files, {}, tmp_path)[0].content
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="fresh"):
        parser = ConfigParser(ConfigParser.load_config_files(files))
    for _ in range(3):
        parser.resolve_macro_and_relative_ids()
    assert merged == parser.get() and merged["train"]["steps"][1] == [1, 2, 7, 4]


def test_both_layouts_are_found_by_their_references():
    nested, flat = discover(Config(nested_config())), discover(Config(flat_config()))
    assert (nested.run, nested.epochs, nested.network, nested.val_data) == (
        "run",
        "epochs",
        "network",
        "validate#dataset#data",
    )
    assert (flat.run, flat.trainer, flat.evaluator, flat.network, flat.epochs) == (
        "training",
        "fitter",
        "scorer",
        "net",
        "num_epochs",
    )
    assert (flat.train_data, flat.val_data, flat.optimizers) == ("fit_set#data", "test_set#data", ("opt",))


@pytest.mark.parametrize(
    ("dataset", "slot"),
    [
        ({"_target_": "DecathlonDataset", "task": "Task09_Spleen", "transform": []}, "fit_set"),
        ({"_target_": "PatchDataset", "data": {"_target_": "Dataset", "data": "@pairs"}}, "fit_set#data#data"),
        ("$monai.data.ZipDataset([@test_set, @test_set])", "test_set#data"),
    ],
)
def test_the_slot_for_cases_is_found_through_other_datasets(dataset, slot):
    assert discover(Config(flat_config() | {"fit_set": dataset})).train_data == slot


def test_what_is_not_found_can_be_named():
    config = Config(flat_config() | {"training": ["$scripts.go(@fitter)"]})
    with pytest.raises(InputError, match=r"trainer was not found.*--id trainer=ID"):
        discover(config)
    assert discover(config, {"trainer": "fitter"}).evaluator == "scorer"
    with pytest.raises(InputError, match="Did you mean fitter"):
        discover(config, {"trainer": "fiter"})


def read(bundle, *assignments, **options):
    return Bundle.read(bundle, Settings.gather(set=list(assignments)), **options).config


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("optimizer#lr=1e-4", 1e-4),
        ("train::trainer::amp=false", False),
        ("train#trainer#amp=null", None),
        ("network_def#channels=[2, 4]", [2, 4]),
        ("train#load#0#keys=[image, 2nd]", ["image", "2nd"]),
        ("dataset_dir=2024_01", "2024_01"),
        ("dataset_dir=2024", "2024"),
        ("dataset_dir=/a/case#1=x", "/a/case#1=x"),
        ("val_interval=@epochs", 2),
        ("optimizer#weight_decay=0.1", 0.1),
    ],
)
def test_set_gives_the_value_that_was_meant(nested, assignment, value):
    found = read(nested, assignment).value(assignment.partition("=")[0].replace("::", "#"), "unknown")
    assert (found, type(found)) == (value, type(value))


def test_set_passes_through_references_and_macros(nested):
    config = read(nested, "train#trainer#optimizer#lr=5", "validate#preprocessing#transforms#0#keys=x")
    assert config["optimizer#lr"] == 5
    assert (config["validate#preprocessing#transforms#0#keys"], config["train#load#0#keys"]) == (
        "x",
        ["image", "label"],
    )


@pytest.mark.parametrize(
    ("assignment", "hint"),
    [
        ("epoch=3", "Did you mean epochs"),
        ("lr=3", "optimizer#lr"),
        ("train#datloader#batch_size=3", "train#dataloader#batch_size"),
        ("optimizer#lrr=3", "Did you mean lr"),
        ("train#dataloader#batchsize=3", "batch_size"),
        ("train#handlers#9=3", "no such id"),
    ],
)
def test_an_unknown_id_is_answered_with_the_nearest(nested, assignment, hint):
    with pytest.raises(InputError, match=hint):
        read(nested, assignment)


def test_the_users_value_wins_over_the_overlay(nested):
    assert read(nested, distributed=True)["train#dataloader#shuffle"] is False
    assert read(nested, "train#dataloader#shuffle=true", distributed=True)["train#dataloader#shuffle"] is True


def test_numeric_keys_of_a_yaml_config_stay_numbers_through_json(flat):
    with (flat / "configs" / "train.yaml").open("a") as file:
        file.write("names: {0: air, 1: liver}\n")
    content = json.loads(json.dumps(read(flat).content))
    assert ConfigParser(content).get_parsed_content("names") == {0: "air", 1: "liver"}


def test_stages_and_broken_configs_are_explained(tmp_path):
    bundle = write_bundle(tmp_path / "b", nested_config())
    (bundle / "configs" / "train.json").rename(bundle / "configs" / "train_first.json")
    with pytest.raises(InputError, match=r"stages: train_first.json.*--config"):
        Bundle.read(bundle)
    assert Bundle.read(bundle, Settings.gather(config="train_first.json")).ids.trainer == "train#trainer"
    (bundle / "configs" / "train.json").write_text('{"a": 1,}')
    with pytest.raises(InputError, match=r"train.json cannot be parsed.*line 1"):
        Bundle.read(bundle)


def test_a_config_with_a_leading_dot_is_the_users_own_and_not_the_bundles(nested, tmp_path):
    (tmp_path / "train.json").write_text(json.dumps(nested_config() | {"epochs": 77}))
    found = [Bundle.read(nested, Settings(config=name)).config["epochs"] for name in ("train.json", "./train.json")]
    assert found == [2, 77]
