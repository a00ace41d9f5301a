import json

import pytest
import yaml
from support import nested_config, network, write_bundle

from bundle_trainer import api
from bundle_trainer.errors import InputError

INFERENCE = {
    "network_def": network(),
    "evaluator": {"_target_": "SupervisedEvaluator", "val_data_loader": [], "network": "@network_def"},
    "run": ["$@evaluator.run()"],
}
WORKFLOW = "from monai.bundle import BundleWorkflow\nclass Flow(BundleWorkflow): ..."


def write_files(root, **files):
    """Write each mapping as a config, and each text as a script."""
    for folder in ("configs", "scripts"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, str):
            (root / "scripts" / f"{name}.py").write_text(content)
        else:
            (root / "configs" / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return root


@pytest.fixture
def staged(tmp_path):
    """The later stage takes its data and its loss from the earlier one, whose name sorts after it."""
    first = nested_config()
    later = {name: first[name] for name in ("train", "run")}
    later |= {"network_def": {"_target_": "SegResNet"}, "epochs": 9, "only_later": 1}
    return write_files(tmp_path / "staged", train_rough=first, train_fine=later, inference=INFERENCE)


def test_each_stage_is_described_with_the_files_that_it_needs(staged):
    found = api.inspect(staged)
    assert (found.form, found.ids) == ("stages", None)
    assert [([file.stem for file in each.configs], each.network, each.epochs) for each in found.stages] == [
        (["train_rough"], "UNet", 2),
        (["train_rough", "train_fine"], "SegResNet", 9),
    ]
    with pytest.raises(InputError, match=r"in stages.*--config train_rough.yaml --config train_fine.yaml"):
        api.train(staged)


def test_the_command_shows_each_stage(forked, staged):
    assert "Stage 2 of 2" in forked("inspect", staged, code=0).stdout


def test_an_override_reaches_the_stages_that_have_its_id(staged):
    first, later = api.inspect(staged, set={"only_later": 2, "epochs": 4}).stages
    assert "--set only_later" in first.obstacle and later.epochs == 4
    with pytest.raises(InputError, match="--set in_neither"):
        api.inspect(staged, set={"in_neither": 1})


def test_a_file_that_stages_share_is_no_stage_but_one_that_amends_another_is(tmp_path):
    config = nested_config()
    shared = {"network_def": config.pop("network_def")}
    root = write_files(tmp_path / "b", train_common=shared, train_a=config)
    assert [[file.stem for file in each.configs] for each in api.inspect(root).stages] == [["train_common", "train_a"]]
    root = write_files(tmp_path / "c", train_a=nested_config(), train_b={"epochs": 5})
    assert [each.epochs for each in api.inspect(root).stages] == [2, 5]


PARAMETERS = {"training": {"num_epochs": 200, "input_channels": 4, "output_classes": 3}, "class_names": ["a", "b"]}
SIZED = {"network": network(in_channels="@training#input_channels", out_channels="@training#output_classes")}
UNSUPPORTED = {
    "workflow": ("workflow", "Python workflow", {"hyper_parameters": PARAMETERS | SIZED, "flow": WORKFLOW}),
    "workflow in a config": (
        "workflow",
        "Python workflow",
        {"train": {"network": network(), "f": {"_target_": "scripts.flow.Flow"}, "run": "$@f.run()"}, "flow": WORKFLOW},
    ),
    "template": ("auto3dseg", "Auto3DSeg", {"hyper_parameters": PARAMETERS, "network": SIZED, "train": "pass"}),
    "template of one config": (
        "auto3dseg",
        "Auto3DSeg",
        {"hyper_parameters": PARAMETERS | SIZED, "train": "pass", "algo": "pass"},
    ),
    "inference": ("inference", "inference only", {"inference": INFERENCE}),
    "own loop": ("no_trainer", "no trainer", {"train": {"network": network(), "run": "$scripts.fit(@network)"}}),
}


@pytest.mark.parametrize(("form", "naming", "files"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_a_form_that_cannot_be_trained_is_described_and_named(tmp_path, form, naming, files):
    root = write_files(tmp_path / "b", **files)
    found = api.inspect(root)
    assert (found.form, found.network, found.ids) == (form, "UNet", None)
    assert naming in found.obstacle and "--id" not in found.obstacle
    for config in ((), found.configs):
        with pytest.raises(InputError) as refusal:
            api.train(root, config=config)
        assert str(refusal.value) == found.obstacle


def test_a_template_tells_its_sizes_without_metadata(forked, tmp_path):
    found = json.loads(
        forked("inspect", write_files(tmp_path / "b", **UNSUPPORTED["template"][2]), "--json", code=0).stdout
    )
    assert (found["epochs"], found["classes"]) == (200, ["background", "a", "b"])
    assert found["inputs"] == {"image": {"num_channels": 4}}


def test_a_config_without_a_trainer_points_to_the_one_that_has_it(nested):
    write_files(nested, inference=INFERENCE)
    with pytest.raises(InputError, match=r"no trainer in inference.yaml. The bundle has one in train.json"):
        api.train(nested, config="inference.yaml")


def test_id_is_advised_only_where_it_has_something_to_name(tmp_path):
    config = nested_config()
    del config["run"]
    with pytest.raises(InputError, match=r'Nothing starts the trainer.*"\$@train#trainer.run\(\)"'):
        api.inspect(write_bundle(tmp_path / "idle", config))
    root = write_bundle(tmp_path / "own", config | {"run": "$scripts.start(@train#trainer)"})
    with pytest.raises(InputError, match="--id trainer=ID"):
        api.inspect(root)
    assert api.inspect(root, id={"trainer": "train#trainer"}).network == "UNet"
