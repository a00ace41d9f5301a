import json

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.networks.nets import UNet
from support import DICE, last_weights, nested_config, network, rows, weights, write_bundle
from tuned import HEAD, KERNEL, pretrain, relabel

from bundle_trainer import api
from bundle_trainer.errors import InputError, OutOfResources
from bundle_trainer.training.worker.pretrained import spread_channels

STILL = {"max_iterations": 1, "lr": 1e-30}


def test_a_mismatch_suggests_the_flag(nested, scans, tmp_path):
    with pytest.raises(InputError, match="--classes auto"):
        api.plan(nested, data=relabel(scans, tmp_path / "data"))
    with pytest.raises(InputError, match="--channels auto"):
        api.plan(nested, data=relabel(scans, tmp_path / "two", channels=2), label_map="9=1")


@pytest.mark.parametrize(
    ("classes", "names", "values"),
    [
        ("auto", ("background", "box", "rim"), (0, 1, 9)),
        ("3", ("background", "box", "rim"), (0, 1, 9)),
        ("rim,box", ("background", "box", "rim"), (0, 1, 9)),
        ("inner,outer", ("background", "inner", "outer"), (0, 1, 9)),
    ],
)
def test_classes_come_from_the_data_a_number_or_names(nested, scans, tmp_path, classes, names, values):
    plan = api.plan(nested, data=relabel(scans, tmp_path / "data"), classes=classes)
    assert (plan.record.adaptation.names, plan.record.adaptation.values) == (names, values)
    assert plan.config["network_def"]["out_channels"] == 3
    assert plan.config["validate"]["evaluator"]["postprocessing"]["to_onehot"] == 3
    assert plan.bundle.classes == list(names)


def test_merged_classes_join_their_names(nested, scans, tmp_path):
    plan = api.plan(nested, data=relabel(scans, tmp_path / "data"), classes="auto", label_map="9=1")
    assert plan.record.adaptation.names == ("background", "box + rim")


def test_loss_weights_and_crop_ratios_follow_their_class(scans, tmp_path):
    config = nested_config()
    config["loss"] = config["loss"] | {"weight": "$torch.tensor([0.2, 5.0])"}
    crop = {"keys": ["image", "label"], "label_key": "label", "spatial_size": [8] * 3, "num_classes": 2}
    config["train"]["augment"] = [{"_target_": "RandCropByLabelClassesd", "ratios": [1, 7], **crop}]
    data = relabel(scans, tmp_path / "data", names={"1": "new", "9": "Box"})
    run = api.train(write_bundle(tmp_path / "b", config), data=data, classes="auto", max_iterations=1)
    planned = run.read("config.json")
    assert planned["loss"]["weight"] == "$torch.tensor([0.2, 1.0, 5.0])"
    assert [planned["train"]["augment"][0][name] for name in ("ratios", "num_classes")] == [[1, 1, 7], 3]


def test_the_body_and_the_rows_of_named_classes_are_kept(nested, scans, tmp_path, heard):
    old = pretrain(nested)
    data = relabel(scans, tmp_path / "data", names={"1": "new", "9": "Box"}, channels=2)
    run = api.train(nested, data=data, classes="auto", on_event=heard, **STILL)
    new = torch.load(run.model)
    assert torch.equal(new[HEAD][:, [0, 2]], old[HEAD])
    assert torch.equal(new[KERNEL].sum(1, keepdim=True), old[KERNEL])
    assert run.record.weights.loaded == run.record.weights.total
    assert "kept background, Box; reset new" in heard.text
    assert "A trial step fits" in heard.text
    assert list(run.read("validation.json")["classes"]) == ["new", "Box"]


def test_kept_classes_get_the_logits_that_they_had(nested, scans, tmp_path):
    old = pretrain(nested)
    data = relabel(scans, tmp_path / "data", names={"1": "new", "9": "box"})
    run = api.train(nested, data=data, classes="auto", freeze=["*.running_mean"], **STILL)
    image, logits = torch.rand(1, 1, 8, 8, 8), []
    for count, state in ((2, old), (3, torch.load(run.model))):
        model = UNet(**{key: value for key, value in network(out_channels=count).items() if key != "_target_"})
        model.load_state_dict(state)
        logits.append(model.eval()(image))
    torch.testing.assert_close(logits[1][:, [0, 2]], logits[0])


def test_another_name_resets_its_row_though_the_count_is_the_same(nested, scans):
    old = pretrain(nested)
    new = torch.load(api.train(nested, data=scans, classes="liver", **STILL).model)
    assert torch.equal(new[HEAD][:, 0], old[HEAD][:, 0])
    assert not torch.equal(new[HEAD][:, 1], old[HEAD][:, 1])


@pytest.mark.parametrize(("old", "new"), [(1, 4), (4, 1), (3, 4), (4, 3)])
def test_a_first_layer_answers_equal_channels_as_before(old, new):
    kernel = torch.rand(5, old, 3, 3)
    assert spread_channels(kernel, new).shape[1] == new
    torch.testing.assert_close(spread_channels(kernel, new).sum(1), kernel.sum(1))


def test_the_trial_finds_a_count_that_is_hidden_in_code(scans, tmp_path):
    config = nested_config() | {"val_interval": 50}
    config["validate"]["evaluator"]["postprocessing"] = (
        "$monai.transforms.AsDiscreted(['pred', 'label'], argmax=[True, False], to_onehot=2)"
    )
    with pytest.raises(InputError, match=r"A trial step failed(.|\n)*--set"):
        api.train(write_bundle(tmp_path / "b", config), data=relabel(scans, tmp_path / "d"), classes="auto", out="run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_frozen_layers_keep_their_weights_and_statistics_until_they_thaw(nested, scans, heard):
    old = {name: value.tolist() for name, value in pretrain(nested).items()}
    run = api.train(nested, data=scans, freeze="model.0", freeze_epochs=1, epochs=1, on_event=heard)
    same = {name for name, value in last_weights(run.folder).items() if value == old[name]}
    assert same == {name for name in old if name.startswith("model.0.")}
    assert "Training 1,694 of 1,927 parameters; 233 are frozen" in heard.text
    assert last_weights(api.resume(run, epochs=2).folder)[KERNEL] != old[KERNEL]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["modle.0"], "matches nothing.*Did you mean model.0"),
        (["*"], "nothing to train"),
        (["!model.2"], "freezes nothing"),
    ],
)
def test_a_useless_pattern_is_an_error(nested, scans, patterns, message):
    with pytest.raises(InputError, match=message):
        api.train(nested, data=scans, freeze=patterns)


def test_a_resume_that_plans_anew_ends_where_the_unbroken_run_does(nested, scans, tmp_path):
    pretrain(nested)
    config = json.loads((nested / "configs" / "train.json").read_text())
    config["lr_scheduler"] = {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1}
    (nested / "configs" / "train.json").write_text(json.dumps(config))
    options = {"data": relabel(scans, tmp_path / "data"), "classes": "auto", "freeze": "model.0", "freeze_epochs": 2}
    whole = api.train(nested, epochs=3, **options)
    broken = api.resume(api.train(nested, epochs=1, **options), epochs=3)
    assert last_weights(broken.folder) == last_weights(whole.folder)
    assert rows(broken.folder) == rows(whole.folder)
    assert broken.record.before == whole.record.before


def test_two_ranks_adapt_freeze_and_score_each_case_once(nested, scans, tmp_path):
    old = pretrain(nested)
    data = relabel(scans, tmp_path / "data")
    run = api.train(nested, data=data, classes="auto", freeze="model.0", procs=2, epochs=2, val_split=0.3)
    assert weights(run.model)[KERNEL] == old[KERNEL].tolist()
    scores = run.read("validation.json")
    assert len(scores["cases"]) == len(run.read("before.json")["cases"]) == 3
    assert scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=1e-5)


def test_the_start_is_scored_and_a_worse_result_is_named(nested, scans, heard):
    good = api.train(nested, data=scans, epochs=8)
    assert good.record.before is None
    run = api.train(nested, data=scans, weights=good.model, lr=30, max_iterations=2, on_event=heard)
    assert run.record.before == pytest.approx(good.record.best.value)
    assert "Training made the model worse" in heard.text


def test_scoring_the_start_does_not_step_a_schedule_that_follows_validation(scans, tmp_path):
    config = nested_config()
    config["validate"]["handlers"].append(config["train"]["handlers"].pop(0))
    pretrain(bundle := write_bundle(tmp_path / "b", config))
    run = api.train(bundle, data=scans, epochs=2)
    assert run.record.before is not None
    assert [row["lr"] for row in run.metrics] == pytest.approx([0.02, 0.01])


def test_overlapping_outputs_get_one_channel_for_each_class(scans, tmp_path):
    config = nested_config() | {"network_def": network(in_channels=4, out_channels=3)}
    config["loss"] = {"_target_": "DiceLoss", "sigmoid": True}
    config["train"]["load"] = [
        {"_target_": "LoadImaged", "keys": ["image", "label"]},
        {"_target_": "ConvertToMultiChannelBasedOnBratsClassesd", "keys": "label"},
    ]
    validate = config["validate"]["evaluator"]
    steps = [
        {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0},
        {"_target_": "SplitDimd", "keys": ["pred", "label"], "output_postfixes": ["tc", "wt", "et"]},
    ]
    validate["postprocessing"] = {"_target_": "Compose", "transforms": steps}
    dice = {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred_et', 'label_et'])"}
    validate["additional_metrics"] = {"et": dice}
    validate["key_val_metric"] = {"val_mean_dice": DICE | {"include_background": True}}
    data = relabel(scans, tmp_path / "data")
    run = api.train(write_bundle(tmp_path / "b", config), data=data, classes="auto", epochs=2)
    assert run.record.adaptation.names == ("box", "rim")
    assert api.evaluate(run).scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=0.05)
    mask = api.predict(run, data.parent / "case0_image.nii.gz", out="masks").files[0]
    assert {9} <= set(np.unique(nib.load(mask).dataobj)) <= {0, 1, 9}


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [("MemoryError()", OutOfResources, "ran out of memory"), ("KeyError('memory')", InputError, "A trial step failed")],
)
def test_a_trial_blames_the_classes_unless_the_memory_has_really_run_out(tmp_path, scans, error, kind, words):
    config = nested_config() | {"loss": "$scripts.loss"}
    bundle = write_bundle(tmp_path / "b", config, scripts=f"def loss(*_):\n    raise {error}\n")
    with pytest.raises(kind, match=words):
        api.train(bundle, data=relabel(scans, tmp_path / "other"), classes="auto", task="segmentation")
