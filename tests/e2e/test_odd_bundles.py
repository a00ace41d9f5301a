"""Bundles that do something legitimate which the obvious way of training them gets wrong."""

import json
import os
import signal
import sys

import pytest
import torch
from monai.networks.nets import UNet
from support import nested_config, network, rows, snapshot, start_bt, wait_for, weights, write_bundle

from bundle_trainer import api
from bundle_trainer.errors import TrainingError
from bundle_trainer.training.run_folder import write_plan

KERNEL = "model.0.conv.unit0.conv.weight"
STILL = {"max_iterations": 1, "lr": 1e-30}


def fresh():
    return UNet(**{key: value for key, value in network().items() if key != "_target_"})


def with_loader(tmp_path, load_dict, content):
    torch.save(content, tmp_path / "own.pt")
    config = nested_config()
    loader = {"_target_": "CheckpointLoader", "load_path": str(tmp_path / "own.pt"), "load_dict": load_dict}
    config["train"]["handlers"].insert(0, loader)
    return write_bundle(tmp_path / "b", config)


def test_a_validation_before_the_first_step_does_not_use_up_the_time(nested, scans):
    run = api.train(nested, data=scans, epochs=2, time_limit="20m", set={"train#handlers#1#exec_at_start": True})
    assert run.record.stopped_by is None and min(run.record.seconds.values()) >= 0


def test_the_loaders_own_key_chooses_between_networks_that_both_fit(tmp_path, scans):
    both = {"teacher": fresh().state_dict(), "student": fresh().state_dict()}
    run = api.train(with_loader(tmp_path, {"student": "@network"}, both), data=scans, **STILL)
    assert weights(run.model)[KERNEL] == both["student"][KERNEL].tolist()


def test_a_loader_for_a_part_does_not_overwrite_the_users_weights(tmp_path, scans):
    bundle = with_loader(tmp_path, {"part": "$@network.model[0]"}, {"part": fresh().model[0].state_dict()})
    torch.save(given := fresh().state_dict(), tmp_path / "given.pt")
    assert weights(api.train(bundle, data=scans, weights="given.pt", **STILL).model)[KERNEL] == given[KERNEL].tolist()


def test_no_pretrained_also_skips_a_statement_that_loads(tmp_path, scans):
    config = nested_config() | {"initialize": ["$@network.load_state_dict(torch.load('absent.pt'))"]}
    assert api.train(write_bundle(tmp_path / "b", config), data=scans, pretrained=False, **STILL).model.exists()


def test_neither_a_computed_folder_nor_a_statement_writes_into_the_bundle(tmp_path, scans, heard):
    config = nested_config() | {"tag": "a", "output_dir": "$@bundle_root + '/eval_' + @tag"}
    config["finalize"] = ["$torch.save(@network.state_dict(), @bundle_root + '/last.pt')"]
    bundle = write_bundle(tmp_path / "b", config)
    before = snapshot(bundle)
    api.train(bundle, data=scans, set={"tag": "x"}, on_event=heard, **STILL)
    assert snapshot(bundle) == before and "would save into the bundle" in heard.text


def test_the_authors_subset_does_not_pick_among_the_users_cases(tmp_path, scans):
    config = nested_config()
    subset = {"_target_": "torch.utils.data.Subset", "dataset": "@train#dataset", "indices": [0, 1]}
    config["train"]["dataloader"]["dataset"] = subset
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1)
    assert torch.load(run.checkpoints[0], weights_only=True)["iteration"] == 4


def test_a_dataset_that_caches_nothing_keeps_its_unmarked_augmentation(tmp_path, scans):
    config = nested_config()
    config["train"]["augment"] = [{"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x + torch.rand(1)"}]
    config["train"]["dataset"]["cache_rate"] = 0
    bundle = write_bundle(tmp_path / "b", config)
    safe, off = (rows(api.train(bundle, data=scans, speed=speed).folder) for speed in ("safe", "off"))
    assert [row["train_loss"] for row in safe] == pytest.approx([row["train_loss"] for row in off], rel=1e-5)


def test_an_edit_to_a_transform_outside_the_bundle_is_not_served_from_the_cache(tmp_path, scans, monkeypatch):
    source = "from monai.transforms import Transform\nclass Scale(Transform):\n def __call__(self, case):\n  return "
    monkeypatch.syspath_prepend(tmp_path)
    config = nested_config()
    config["train"]["load"] = [*config["train"]["load"], {"_target_": "lablib.Scale"}]
    bundle, losses = write_bundle(tmp_path / "b", config), []
    for result in ("case", "{**case, 'image': case['image'] * 0}"):
        (tmp_path / "lablib.py").write_text(source + result)
        losses.append(api.train(bundle, data=scans, epochs=1).metrics[0]["train_loss"])
        del sys.modules["lablib"]
    assert losses[0] != losses[1]


def test_a_random_transform_inside_the_step_resumes_exactly(tmp_path, scans):
    config = nested_config() | {"noise": {"_target_": "RandGaussianNoise", "prob": 1.0, "std": 1.0}}
    config["lr_scheduler"]["T_max"] = 10
    config["train"]["trainer"]["prepare_batch"] = "$lambda batch, *_: (@noise(batch['image']), batch['label'])"
    bundle = write_bundle(tmp_path / "b", config)
    extended = api.resume(api.train(bundle, data=scans, epochs=1), epochs=2)
    assert rows(extended.folder) == rows(api.train(bundle, data=scans, epochs=2).folder)


def test_a_forced_resume_takes_up_a_mended_config_despite_stray_files(tmp_path, scans):
    config = nested_config()
    config["loss"] = config["loss"] | {"_target_": "DiceCELos"}
    bundle = write_bundle(tmp_path / "b", config)
    with pytest.raises(TrainingError, match="DiceCELos"):
        api.train(bundle, data=scans, out="run")
    (bundle / "configs" / "train.json").write_text(json.dumps(nested_config()))
    (tmp_path / "run" / "models" / ".ipynb_checkpoints").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_bytes(b"\0\0\0\n")
    assert [row["epoch"] for row in api.resume("run", force=True).metrics] == [1, 2]


def test_two_commands_in_one_second_get_a_folder_each(nested, scans):
    plan = api.plan(nested, data=scans)
    first, second = write_plan(plan), write_plan(plan)
    assert first.folder != second.folder and second.read("config.json")["bt_run"] == str(second.folder)


def test_ctrl_c_saves_although_it_also_ended_the_reader_of_the_output(nested, scans, tmp_path):
    process = start_bt("train", nested, "--data", scans, "--epochs", 10**5, "--checkpoint-every", 10**5, "--out", "run")
    wait_for(lambda: (tmp_path / "run" / "models" / "model.pt").exists())
    process.stderr.close()
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(timeout=120) == 130 and list(tmp_path.glob("run/checkpoints/*.pt"))
