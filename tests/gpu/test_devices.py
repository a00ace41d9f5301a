"""Training, resuming, scoring and exporting on one GPU and on two."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import pytest
import yaml
from devices import CROP, gpus, log, losses, losses_on_cpu, only_on_standin, train, with_standin
from support import BOTH, LOAD, bt, last_weights, nested_config, overlay, record, write_bundle, write_scans

from bundle_trainer import api

pytestmark = pytest.mark.long

SCRIPTS = """
import os, torch
from monai.inferers import SlidingWindowInferer

class Hungry(SlidingWindowInferer):
    calls = 0
    def __call__(self, *args, **kwargs):
        self.calls += 1
        if self.device is None and self.calls >= int(os.environ.get("HUNGRY_FROM", 99)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().__call__(*args, **kwargs)

def compile_at_once():
    from bundle_trainer.training.speed import cuda as compiling
    compiling._WORTH_COMPILING, compiling.CompileWhenLong.__init__.__defaults__ = -1, ("eager",)
"""


def evaluated(env):
    done = bt("evaluate", "run", "--json", env=env)
    return json.loads(done.stdout)["mean"]["dice"], done.stderr


def test_a_run_on_a_gpu_has_the_losses_of_the_cpu_and_is_resumed_used_and_exported(nested, scans):
    train(nested, scans, "--gpus", 0, "--no-amp", "--workers", 1, "--max-iterations", 6, env=gpus())
    bt("resume", "run", "--epochs", 2, "--max-iterations", 8, env=gpus())
    assert losses("run") == pytest.approx(losses_on_cpu(nested, scans), rel=0.01)
    assert evaluated(gpus())[0] == pytest.approx(record(Path("run"))["best"]["value"], abs=0.01)
    for out, device in (("masks", "cuda"), ("masks_of_cpu", "cpu")):
        bt("predict", "run", scans.parent / "case0_image.nii.gz", "--out", out, "--device", device, env=gpus())
    on_gpu, on_cpu = (nib.load(next(Path(out).glob("*.nii.gz"))).get_fdata() for out in ("masks", "masks_of_cpu"))
    assert (on_gpu == on_cpu).mean() > 0.99
    assert json.loads(bt("export", "run", "shipped", "--json", env=gpus()).stdout)["trial"]["outcome"] == "agrees"


def test_a_sweep_gives_each_gpu_a_trial_and_folds_are_averaged_on_one(nested, scans):
    bt("sweep", nested, "--data", scans, "--vary", "lr=0.01,0.02", "--epochs", 1, "--out", "s", env=gpus(2))
    assert [record(f"s/trial_{number}")["compute"]["gpus"] for number in (0, 1)] == [[0], [1]]
    api.cross_validate(nested, data=scans, folds=2, device="cpu", out="cv")
    image = scans.parent / "case0_image.nii.gz"
    on_gpu = json.loads(bt("predict", "cv", image, "--out", "masks", "--json", env=gpus()).stdout)["disagreement"]
    assert on_gpu == pytest.approx(api.predict("cv", image, out="of_cpu", device="cpu").disagreement, abs=0.02)
    assert json.loads(bt("export", "cv", "shipped", "--json", env=gpus()).stdout)["trial"]["outcome"] == "agrees"


def test_two_gpus_train_the_zoos_overlay_in_float16(tmp_path, scans):
    bundle = write_bundle(tmp_path / "b", nested_config(), multi_gpu=overlay())
    train(bundle, scans, "--gpus", "0,1", "--amp-dtype", "float16", env=gpus(2))
    assert record(Path("run"))["world_size"] == 2
    assert losses("run")[1] < losses("run")[0]


def test_max_compiles_logs_its_loss_scores_bfloat16_and_leaves_the_users_code_on_the_host(tmp_path, scans):
    config = nested_config() | {"epochs": 5}
    config["imports"] = [*config["imports"], "$import scripts"]
    config["initialize"] += ["$scripts.compile_at_once()"]
    noise = {"_target_": "RandLambdad", "keys": "image", "func": "$lambda x: x * x.numpy().std()", "prob": 1}
    config["train"]["augment"] = [CROP, noise]
    as_array = {"_target_": "Lambdad", "keys": "pred", "func": "$lambda x: x * bool(x.cpu().numpy().size)"}
    evaluator = config["validate"]["evaluator"]
    evaluator["postprocessing"] = {"_target_": "Compose", "transforms": [as_array, evaluator["postprocessing"]]}
    train(write_bundle(tmp_path / "b", config, scripts=SCRIPTS), scans, "--gpus", 0, "--speed", "max", env=gpus())
    assert "Speed: torch.compile" in log() and "the bundle logs every 16 steps" in log()
    assert "training cases and their augmentation on the GPU" not in log()
    assert re.search(r"Iter: \d+/\d+ -- \w+: \d", log())
    assert losses("run")[-1] < losses("run")[0]


def test_a_run_of_max_resumes_on_the_cpu_at_another_speed_and_back(nested, scans, forked):
    train(nested, scans, "--gpus", 0, "--speed", "max", "--no-amp", "--max-iterations", 2, env=gpus())
    forked("resume", "run", "--device", "cpu", "--max-iterations", 5, code=0)
    forked("resume", "run", "--speed", "off", "--max-iterations", 7, code=0)
    bt("resume", "run", "--gpus", 0, "--speed", "max", "--max-iterations", 8, env=gpus())
    assert losses("run") == pytest.approx(losses_on_cpu(nested, scans), rel=0.005)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_give_the_same_weights(tmp_path, scans, method):
    config = nested_config() | {"epochs": 1}
    config["train"]["augment"] = [CROP]
    bundle, options = write_bundle(tmp_path / "b", config), ("--device", "cpu", "--val-split", 0, "--workers")
    train(bundle, scans, *options, 1, env=with_standin(START_METHOD=method))
    train(bundle, scans, *options, 0, out="alone", env={})
    assert "crop centres, listed once" in log()
    assert last_weights(Path("run")) == last_weights(Path("alone"))


def test_a_bundle_that_caches_on_the_gpu_keeps_its_cache_and_gets_no_workers(tmp_path, scans):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "EnsureTyped", "keys": BOTH, "device": "@device"}]
    done = train(write_bundle(tmp_path / "b", config), scans, "--gpus", 0, "--workers", 1, env=gpus())
    assert "The training transforms work on the GPU" in done.stderr
    assert "no disk cache, because the bundle keeps its cases on the GPU" in log()


def test_what_runs_out_of_memory_is_stitched_on_the_cpu(tmp_path, scans):
    config = nested_config()
    config["validate"]["evaluator"]["inferer"]["_target_"] = "scripts.Hungry"
    bundle = write_bundle(tmp_path / "b", config, scripts=SCRIPTS)
    done = train(bundle, scans, "--gpus", 0, "--no-amp", "--workers", 1, env=gpus(HUNGRY_FROM="3"))
    assert "stitched on the CPU" in done.stderr
    dice, said = evaluated(gpus(HUNGRY_FROM="1"))
    assert "stitched on the CPU" in said
    assert dice == pytest.approx(record(Path("run"))["best"]["value"], abs=0.01)


@only_on_standin
def test_a_gpu_without_bfloat16_is_refused_and_one_without_float64_trains(nested, scans):
    done = train(nested, scans, "--amp-dtype", "bfloat16", out="old", env=gpus(STANDIN_MAJOR="7"), code=2)
    assert "has no bfloat16" in done.stderr
    train(nested, scans, "--device", "mps", env=with_standin(STANDIN="mps"))
    assert losses("run")[1] < losses("run")[0]


def test_a_self_configured_bundle_trains_on_two_gpus(scans):
    options = ("--epochs", 2, "--set", "steps_per_epoch=6", "--gpus", "0,1", "--out", "run")
    bt("train", "--data", scans, *options, env=gpus(2))
    assert "bfloat16_on: gpu" in Path("run/auto/configs/train.yaml").read_text()
    assert losses("run")[1] < losses("run")[0]


@only_on_standin
def test_the_parent_of_four_ranks_leaves_the_gpus_alone_and_plans_as_for_one(scans):
    env = gpus(4, STANDIN_LOG="used")
    bt("train", "--data", scans, "--max-iterations", 2, "--out", "run", env=env)
    assert sorted(file.suffix for file in Path().glob("used.*")) == [".0", ".1", ".2", ".3"]
    bt("new", "auto", "alone", "--data", scans, "--gpus", 3, env=env)
    four, one = (yaml.safe_load(Path(root, "configs/train.yaml").read_text()) for root in ("run/auto", "alone"))
    assert all(four[id] == one[id] for id in ("patch_size", "batch_size", "widths", "spacing"))


@only_on_standin
def test_a_gpu_that_torch_cannot_use_is_refused_with_its_cause_before_anything_is_written(nested, scans):
    old_driver = gpus(STANDIN_FAULT="driver")
    said = bt("train", "--data", scans, "--out", "run", env=old_driver, code=2).stderr
    assert re.search(r"driver supports CUDA 12\.2.*build for CUDA 12\.6.*--device cpu", said)
    assert "cannot be used: the NVIDIA driver" in json.loads(bt("env", "--json", env=old_driver).stdout)["gpus"][0]
    said = train(nested, scans, env=gpus(2, STANDIN_FAULT="kernels", STANDIN_MAJOR="6"), code=2).stderr
    assert re.search(r"GPU 1 cannot be used.*capability 6\.0.*build for CUDA 12\.6.*--gpus 0 or --device cpu", said)
    assert not Path("run").exists()
    train(nested, scans, "--device", "cpu", env=old_driver)
    assert "--device cpu" in bt("evaluate", "run", env=old_driver, code=2).stderr
    assert "export check runs on the CPU" in bt("export", "run", "shipped", env=old_driver).stderr


TYPES = """
import torch

class Types:
    def on_train_begin(self, loop):
        loop.network.head.register_forward_hook(self.note)
    def note(self, layer, inputs, output):
        print("training" if layer.training else "validation", output.dtype, file=open("types", "a"))
"""


@only_on_standin
@pytest.mark.parametrize(
    ("major", "training", "validation"),
    [(6, "float32", "float32"), (7, "float16", "float16"), (8, "bfloat16", "float16")],
)
def test_a_planned_bundle_computes_in_the_types_that_the_card_has(scans, major, training, validation):
    Path("dtypes.py").write_text(TYPES)
    options = ("--epochs", 1, "--set", "steps_per_epoch=3", "--callback", "dtypes.py:Types", "--out", "run")
    bt("train", "--data", scans, *options, env=gpus(STANDIN_MAJOR=str(major)))
    assert set(Path("types").read_text().splitlines()) == {
        f"training torch.{training}",
        f"validation torch.{validation}",
    }
    assert record("run")["observed"]["mixed_precision"] == (major > 6)


@only_on_standin
def test_no_amp_overrules_a_planned_bundle_which_can_ignore_a_label_on_a_gpu(scans):
    Path("dtypes.py").write_text(TYPES)
    bundle = api.new("auto", "b", data=scans, gpu_memory="8G")
    options = ("--epochs", 1, "--set", "steps_per_epoch=3", "--callback", "dtypes.py:Types", "--out", "run")
    bt("train", bundle, "--data", scans, *options, "--no-amp", "--ignore-label", 9, env=gpus())
    assert "16" not in Path("types").read_text() and not record("run")["observed"]["mixed_precision"]


ON_A_GPU = """
import torch
from bundle_trainer.autoconfig.template.scripts.network import UNet

torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False
torch.set_num_threads(2)  # On one, the stand-in's 1x1 convolution would leave channels-last.
network = UNet(3, 1, 2, [4, 8], [[3, 3, 3]] * 2, [[1, 1, 1], [2, 2, 2]], norm="instance")
image = torch.randn(2, 1, 8, 12, 16) * torch.tensor([1, 5]).reshape(2, 1, 1, 1, 1)

def results(image):
    output = network(image)
    return [each.cpu() for each in (output, *torch.autograd.grad(output.sin().mean(), list(network.parameters())))]

expected, seen = results(image), []
network.cuda()
torch.testing.assert_close(results(image.cuda()), expected, rtol=1e-3, atol=1e-4)
network.bfloat16_on = "gpu"
for layer in (network.down[1][1], network.up[0], network.head):
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
network(image.cuda())
assert [(x.dtype, x.is_contiguous(memory_format=torch.channels_last_3d)) for x in seen] == [(torch.bfloat16, True)] * 3

bright = 1e6 * image.cuda()
with torch.no_grad():
    expected = network.eval()(bright)
    with torch.autocast("cuda"):
        torch.testing.assert_close(network(bright).cpu(), expected.cpu())
"""


def test_the_planned_network_stays_channels_last_and_in_bfloat16_and_survives_an_overflow_of_float16():
    subprocess.run([sys.executable, "-c", ON_A_GPU], env=os.environ | gpus(), check=True)


def test_what_overflows_float16_is_predicted_in_float32(tmp_path):
    scans, config = write_scans(tmp_path / "scans"), nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "ScaleIntensityd", "keys": "image", "minv": 0, "maxv": 1e6}]
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, device="cpu", epochs=5, out="run")
    model = json.loads((run.folder / "model.json").read_text())
    model["inference"]["config"]["evaluator"]["amp"] = True
    (run.folder / "model.json").write_text(json.dumps(model))
    assert evaluated(gpus())[0] == pytest.approx(run.record.best.value, abs=0.01) and run.record.best.value > 0.2


@only_on_standin
def test_a_mac_hears_of_its_gpu_and_trains_a_planned_volume_on_it(scans):
    mac, options = with_standin(STANDIN="mps"), ("train", "--data", scans, "--epochs", 2, "--set", "steps_per_epoch=8")
    assert "To use this Mac's GPU, pass --device mps" in bt(*options, "--dry-run", env=mac).stderr
    bt(*options, "--device", "mps", "--out", "run", env=mac)
    assert losses("run")[1] < losses("run")[0]
