"""Training, resuming, scoring and exporting on one GPU and on two."""

import json
import re
from pathlib import Path

import nibabel as nib
import pytest
from devices import CROP, gpus, log, losses, losses_on_cpu, only_on_standin, train, with_standin
from support import BOTH, LOAD, bt, last_weights, nested_config, overlay, record, write_bundle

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
    from bundle_trainer.worker.speed.cuda import compiling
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
    assert "places to crop at, listed once" in log()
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
    assert "bfloat16_on: " in Path("run/auto/configs/train.yaml").read_text()
    assert losses("run")[1] < losses("run")[0]
