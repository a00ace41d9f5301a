"""Bundles of kinds other than plain segmentation: arrays, bare paths, GANs, and trainers of their own."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from support import BOTH, bt, flat_config, nested_config, rows, write_bundle

from bundle_trainer import api
from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError, TrainingError
from bundle_trainer.tasks.guess import decide_task
from bundle_trainer.tasks.spec import spec_of

OWN_PARTS = """
import os, pathlib, torch
from ignite.metrics import Metric

def critic_loss(fakes, reals, critic):
    return critic(fakes.detach()).mean() - critic(reals).mean()

def note(*networks):
    values = [each.tolist() for network in networks for each in network.parameters()]
    pathlib.Path(f"rank{os.environ['RANK']}").write_text(str(values))

class Count(Metric):
    def reset(self): self.cases = 0
    def update(self, output): self.cases += 1
    def compute(self): return self.cases
"""


@pytest.mark.parametrize("by_subset", [False, True])
def test_a_bundle_that_holds_arrays_gets_the_users_files_as_arrays(tmp_path, scans, by_subset):
    cases = json.loads(scans.read_text())["training"][:3]
    for case in cases:
        for key in BOTH:
            voxels = nib.load(scans.with_name(case[key])).get_fdata(dtype="float32")
            case[key] = case[key].replace(".nii.gz", ".npy")
            np.save(case[key], voxels)
    Path("arrays.json").write_text(json.dumps(cases))
    steps = [{"_target_": "EnsureChannelFirstd", "keys": BOTH, "channel_dim": "no_channel"}]
    own = {"_target_": "NPZDictItemDataset", "npzfile": "/an/authors/file.npz", "keys": {"x": "image", "y": "label"}}
    config = flat_config() | {"fit_set": own | {"transform": steps}, "test_set": own | {"transform": steps}}
    if by_subset:
        config |= {"all": own, "part": "$torch.utils.data.Subset(@all, [0])", "shape": "$@part[0]['image'].shape"}
        crop = {"_target_": "RandSpatialCropd", "keys": BOTH, "roi_size": "@shape"}
        config["fit_set"] = {"_target_": "CacheDataset", "data": "@part", "transform": [*steps, crop]}
    run = api.train(write_bundle(tmp_path / "b", config), data="arrays.json", epochs=1)
    assert run.metrics[0]["train_loss"] > 0 and run.record.best.metric == "dice"


def test_a_bundle_that_loads_bare_paths_gets_each_cases_image(tmp_path, scans):
    config = flat_config() | {"loss": {"_target_": "torch.nn.MSELoss"}}
    config["net"]["out_channels"] = 1
    pair = {"_target_": "Lambda", "func": "$lambda image: {'image': image, 'label': image}"}
    config["fit_set"]["transform"] = [{"_target_": "LoadImage", "ensure_channel_first": True}, pair]
    del config["fitter"]["train_handlers"]
    assert api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1).metrics[0]["train_loss"] > 0


def test_a_mask_of_instances_is_not_held_to_the_networks_classes(tmp_path):
    config = nested_config()
    bundle = Bundle.read(write_bundle(tmp_path / "classes", config))
    assert spec_of(bundle, decide_task(bundle)).expected.values == {0, 1}
    config["train"]["augment"] = [{"_target_": "SplitLabeld", "keys": "label"}]
    bundle = Bundle.read(write_bundle(tmp_path / "instances", config))
    assert spec_of(bundle, decide_task(bundle)).expected.values is None


def test_a_trainer_that_takes_a_list_of_devices_still_gets_a_list(tmp_path, scans):
    config = nested_config() | {"device_list": "$monai.engines.utils.get_devices_spec([0, 1])"}
    config["train"]["trainer"]["device"] = "@device_list"
    planned = Config(api.plan(write_bundle(tmp_path / "b", config), data=scans).config)
    assert (planned["device_list"], planned["device"]) == ("$[@bt_device]", "@bt_device")


@pytest.mark.long
def test_two_ranks_keep_a_gans_networks_equal_and_give_a_bundles_own_metric_every_case(tmp_path, scans):
    config = flat_config() | {"critic": {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 1}}
    config["critic"]["kernel_size"], config["net"]["out_channels"] = 3, 1
    config["scorer"] |= {"key_val_metric": {"cases": {"_target_": "scripts.Count"}}, "postprocessing": None}
    config["fitter"] = {
        "_target_": "GanTrainer",
        "device": "@device",
        "max_epochs": 1,
        "train_data_loader": "@fit_loader",
        "g_network": "@net",
        "g_optimizer": "@opt",
        "g_loss_function": "$lambda fakes: -@critic(fakes).mean()",
        "g_prepare_batch": "$lambda num_latents, **_: torch.randn(num_latents, 1, 8, 8, 8)",
        "d_network": "@critic",
        "d_optimizer": {"_target_": "torch.optim.SGD", "params": "$@critic.parameters()", "lr": 0.01},
        "d_loss_function": "$lambda fakes, reals: scripts.critic_loss(fakes, reals, @critic)",
        "d_prepare_batch": "$lambda batch, *_, **__: batch['image']",
        "train_handlers": [{"_target_": "ValidationHandler", "validator": "@scorer", "interval": 1}],
    }
    config["training"].append("$scripts.note(@net, @critic)")
    bundle = write_bundle(tmp_path / "b", config, scripts=OWN_PARTS)
    bt("train", bundle, "--data", scans, "--device", "cpu", "--procs", 2, "--workers", 0, "--out", "run")
    assert Path("rank0").read_text() == Path("rank1").read_text()
    assert rows("run")[0]["cases"] == 2


def test_a_metric_logger_resumes_with_its_history(tmp_path, scans):
    config = nested_config() | {"history": {"_target_": "MetricLogger"}}
    config["train"]["handlers"].insert(0, "@history")
    config["finalize"] = ["$pathlib.Path('steps').write_text(str([step for step, _ in @history.loss]))"]
    api.resume(api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1, batch_size=4), epochs=2)
    assert Path("steps").read_text() == "[1, 2, 3, 4]"


def test_a_stream_too_short_for_one_batch_is_refused(tmp_path, scans):
    config = flat_config()
    config["fit_set"]["_target_"] = "IterableDataset"
    config["fitter"]["epoch_length"] = "$len(@fit_cases) // @size"
    with pytest.raises(InputError, match="training cases fill no batch"):
        api.train(write_bundle(tmp_path / "b", config), data=scans, batch_size=64)


@pytest.mark.parametrize(
    "change", [{"_target_": "scripts.Own"}, {"transform": ["$lambda case: case['image']", "@load"]}]
)
def test_a_bundle_that_takes_the_path_out_of_a_case_itself_gets_whole_cases(tmp_path, scans, change):
    config = flat_config() | {"load": {"_target_": "LoadImage"}}
    config["fit_set"] |= {"transform": ["@load"]} | change
    assert "case['image']" not in api.plan(write_bundle(tmp_path / "b", config), data=scans).config["fit_cases"]


def test_a_field_that_only_some_cases_have_is_named(nested, scans):
    cases = [
        {key: str(scans.with_name(case[key])) for key in BOTH} for case in json.loads(scans.read_text())["training"]
    ]
    Path("mixed.json").write_text(json.dumps([case | {f"note{at % 2}": 1} for at, case in enumerate(cases)]))
    with pytest.raises(TrainingError, match="Only some of these cases have the field 'note"):
        api.train(nested, data="mixed.json", batch_size=8)


def test_a_stream_that_stopped_before_it_told_its_length_trains_on(tmp_path, scans, heard):
    config = flat_config()
    steps = {"_target_": "Compose", "transforms": config["fit_set"]["transform"]}
    config["fit_set"] |= {"_target_": "IterableDataset", "transform": steps}
    config["fit_loader"] = {"_target_": "DataLoader", "dataset": "@fit_set"}
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1, max_iterations=2)
    run = api.resume(run, epochs=2, max_iterations=100, on_event=heard)
    assert "Resuming at the start of epoch 1" in heard.text
    assert [row["epoch"] for row in run.metrics] == [1, 2]
