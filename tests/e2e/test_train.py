import json
import math
import subprocess
import sys

import pytest
import torch
from support import (
    LOAD,
    bt,
    last_weights,
    nested_config,
    overlay,
    record,
    rows,
    snapshot,
    weights,
    write_bundle,
    write_scans,
)

from bundle_trainer import api
from bundle_trainer.errors import InputError, MetricMissed

OWN_TRANSFORM = """
import numpy as np
import torch

def jitter(case):
    return {**case, "image": case["image"] + np.random.rand() + torch.rand(1)}

def note(case):
    assert case["note"] == "$1/0 @x %y #z", case["note"]
    return case
"""


def test_training_leaves_a_whole_run_and_an_untouched_bundle_whatever_the_names_contain(tmp_path):
    odd = tmp_path / "a#1 $b @c %d [é], 'q\""
    datalist = write_scans(odd / "scans", name="${}#@x%y é")
    content = json.loads(datalist.read_text())
    datalist.write_text(json.dumps([case | {"note": "$1/0 @x %y #z"} for case in content["training"]]))
    config = nested_config()
    config["train"]["augment"] = [*config["train"]["augment"], "$scripts.note"]
    bundle = write_bundle(odd / "bundle#2", config, scripts=OWN_TRANSFORM)
    before, out = snapshot(bundle), odd / "run#3"

    done = bt("train", bundle, "--data", datalist, "--epochs", 3, "--out", out, "--json")

    summary = json.loads(done.stdout)
    assert summary == record(out)
    assert [summary[key] for key in ("format", "status", "epochs_done", "world_size")] == [2, "finished", 3, 1]
    best = max(rows(out), key=lambda row: row["val_mean_dice"])
    assert (summary["best"]["epoch"], summary["best"]["value"]) == (best["epoch"], best["val_mean_dice"])
    assert rows(out)[-1]["train_loss"] < rows(out)[0]["train_loss"]
    split = json.loads((out / "split.json").read_text())
    assert (len(split["train"]), len(split["val"])) == (8, 2)
    assert all(case["image"].startswith(str(odd / "scans" / "$")) for case in split["train"])
    assert "model.0.conv.unit0.conv.weight" in weights(out / "models" / "model.pt")
    assert snapshot(bundle) == before
    assert "Epoch 3/3" in done.stderr and "bt resume" in done.stderr and "\x1b" not in done.stderr
    assert "Engine run" in (out / "train.log").read_text() and "Engine run" not in done.stderr
    assert list(out.glob("tensorboard/events.*"))


def test_the_last_epoch_validates_and_saves_although_the_interval_is_longer(flat, scans, tmp_path):
    run = api.train(flat, data=scans, batch_size=4, lr=0.005)
    assert ["dice" in row for row in run.metrics] == [False, True]
    assert run.record.best.epoch == 2
    assert run.metrics[0]["lr"] == 0.005
    assert run.read("config.json")["size"] == 4
    assert run.model.exists() and not (tmp_path / "results").exists()


def test_the_schedule_follows_the_epochs(nested, scans):
    run = api.train(nested, data=scans, epochs=4)
    assert [row["lr"] for row in run.metrics] == pytest.approx(
        [0.01 * (1 + math.cos(math.pi * n / 4)) for n in range(4)]
    )


def test_the_model_is_the_best_epochs_and_not_the_last(tmp_path, scans):
    config = nested_config()
    config["validate"]["evaluator"]["key_val_metric"] = {"score": {"_target_": "scripts.Scripted"}}
    source = """
class Scripted:
    def attach(self, engine, name):
        from ignite.engine import Events
        values = [float("nan"), 0.7, 0.6]
        engine.on(Events.EPOCH_COMPLETED)(lambda: engine.state.metrics.update({name: values[engine.state.epoch - 1]}))
"""
    config["lr_scheduler"]["T_max"] = 10
    bundle = write_bundle(tmp_path / "b", config, scripts=source)
    three, two = (api.train(bundle, data=scans, epochs=epochs) for epochs in (3, 2))
    assert [row["score"] for row in three.metrics] == [None, 0.7, 0.6]
    assert weights(three.model) == last_weights(two.folder) != last_weights(three.folder)


def test_an_error_metric_is_best_when_lowest(nested, scans):
    error = {"_target_": "MeanAbsoluteError", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    run = api.train(nested, data=scans, epochs=3, set={"validate#evaluator#key_val_metric": {"val_mae": error}})
    values = [row["val_mae"] for row in run.metrics]
    assert run.record.best.value == min(values) < max(values)


def test_results_depend_on_the_seed_and_not_on_the_workers(tmp_path, scans):
    config = nested_config()
    config["train"]["augment"] = [*config["train"]["augment"], "$scripts.jitter"]
    bundle = write_bundle(tmp_path / "b", config, scripts=OWN_TRANSFORM)
    runs = [
        api.train(bundle, data=scans, seed=seed, set={"train#dataloader#num_workers": workers}, workers=workers)
        for seed, workers in ((1, 0), (1, 2), (2, 0))
    ]
    assert rows(runs[0].folder) == rows(runs[1].folder) != rows(runs[2].folder)
    assert last_weights(runs[0].folder) == last_weights(runs[1].folder)


def test_without_data_the_bundle_finds_its_own_and_they_are_recorded(nested, scans):
    split = api.train(nested, set={"dataset_dir": scans.parent}, epochs=1).read("split.json")
    assert (len(split["train"]), len(split["val"])) == (8, 2)


def test_a_bundle_that_finds_no_data_is_no_success(flat):
    with pytest.raises(InputError, match="no cases to train on"):
        api.train(flat)


def test_a_loader_that_drops_its_only_batch_is_no_success(nested, scans):
    with pytest.raises(InputError, match="Lower --batch-size"):
        api.train(nested, data=scans, batch_size=64, set={"train#dataloader#drop_last": True})


def test_no_validation_trains_on_all_cases_and_keeps_the_last_weights(nested, scans):
    run = api.train(nested, data=scans, val_split=0)
    assert [len(cases) for cases in run.read("split.json").values()] == [10, 0]
    assert run.record.best is None and "val_mean_dice" not in run.metrics[-1]
    assert weights(run.model) == last_weights(run.folder)


def test_the_bundles_own_validation_cases_can_stay(nested, scans, tmp_path):
    own = write_scans(tmp_path / "own", count=3).parent
    split = api.train(nested, data=scans, val_split=-1, set={"dataset_dir": own}, epochs=1).read("split.json")
    assert len(split["train"]) == 10
    assert [case["image"] for case in split["val"]] == [str(own / f"case{n}_image.nii.gz") for n in (1, 2)]


def test_max_iterations_ends_inside_an_epoch_validated_and_saved(nested, scans):
    run = api.train(nested, data=scans, epochs=50, max_iterations=6)
    assert (run.record.status, run.record.epochs_done) == ("finished", 2)
    assert torch.load(run.checkpoints[0], weights_only=True)["iteration"] == 6
    assert "val_mean_dice" in run.metrics[-1]


def test_min_metric_gates_with_exit_code_3_and_keeps_the_run(nested, scans, tmp_path, forked):
    done = forked("train", nested, "--data", scans, "--min-metric", 0.999, "--out", "run", "--json", code=3)
    assert json.loads(done.stdout)["status"] == "finished"
    assert "0.999" in done.stderr
    with pytest.raises(MetricMissed):
        api.resume(tmp_path / "run")
    assert api.resume(tmp_path / "run", min_metric=0.0).record.status == "finished"


def test_an_existing_run_or_folder_is_never_overwritten(nested, scans, tmp_path):
    run = api.prepare(nested, data=scans, out="run")
    before = snapshot(run.folder)
    with pytest.raises(InputError, match="bt resume run"):
        api.train(nested, data=scans, out="run")
    with pytest.raises(InputError, match="not an empty folder"):
        api.train(nested, data=scans, out=scans.parent)
    with pytest.raises(InputError, match="inside the bundle"):
        api.train(nested, data=scans, out=nested / "run")
    assert snapshot(run.folder) == before


@pytest.mark.long
def test_dry_run_and_inspect_run_no_code_and_write_nothing(tmp_path, scans):
    config = nested_config() | {"epochs": "$open('evaluated', 'w') and 2"}
    bundle = write_bundle(
        tmp_path / "b", config, multi_gpu=overlay(), scripts="open('imported', 'w')\nimport absent_pkg"
    )
    config = bundle / "configs" / "train.json"
    config.write_text(config.read_text().replace('"DiceCELoss"', '"scripts.Loss"'))
    before = snapshot(tmp_path)
    plan = bt("train", bundle, "--data", scans, "--lr", "1e-4", "--procs", 2, "--dry-run")
    found = json.loads(bt("inspect", bundle, "--json").stdout)
    assert snapshot(tmp_path) == before
    assert "optimizer#lr = 0.0001" in plan.stdout and "torch.distributed.run" in plan.stdout
    assert (found["ids"]["trainer"], found["classes"]) == ("train#trainer", ["background", "box"])
    assert found["missing_packages"] == ["absent_pkg"]


def test_stock_monai_executes_a_planned_config_to_the_same_result(tmp_path, scans):
    config = nested_config()
    config["train"]["augment"] = [*config["train"]["augment"], "$scripts.jitter"]
    bundle = write_bundle(tmp_path / "b", config, scripts=OWN_TRANSFORM)
    before, planned = snapshot(bundle), api.prepare(bundle, data=scans, out="planned")
    assert planned.record.status == "planned" and not planned.model.exists()
    subprocess.run([sys.executable, "-m", "monai.bundle", "run", "--config_file", planned.config_file], check=True)
    assert weights(planned.model) == weights(api.train(bundle, data=scans).model)
    assert snapshot(bundle) == before


def test_two_bundles_in_one_process_each_get_their_own_scripts(tmp_path, scans):
    for name in ("first", "second"):
        config = nested_config() | {"epochs": "$scripts.EPOCHS"}
        bundle = write_bundle(tmp_path / name, config, scripts=f"EPOCHS = {len(name) - 4}")
        assert api.train(bundle, data=scans).record.epochs_done == len(name) - 4


def test_a_gan_with_two_networks_and_no_evaluator_saves_its_generator(tmp_path, scans, heard):
    optimizer = {"_target_": "torch.optim.Adam", "lr": 0.001}
    saver = {"_target_": "CheckpointSaver", "save_dir": "models", "save_dict": {"model": "@maker"}, "save_final": True}
    config = {
        "maker": {
            "_target_": "Generator",
            "latent_shape": 4,
            "start_shape": [2, 6, 6, 6],
            "channels": [1],
            "strides": [2],
        },
        "judge": {"_target_": "Discriminator", "in_shape": [1, 12, 12, 12], "channels": [2, 1], "strides": [2, 2]},
        "cases": {"_target_": "Dataset", "data": [], "transform": LOAD},
        "trainer": {
            "_target_": "GanTrainer",
            "device": "cuda",
            "max_epochs": 2,
            "train_data_loader": {"_target_": "DataLoader", "dataset": "@cases", "batch_size": 5},
            "g_network": "@maker",
            "g_optimizer": optimizer | {"params": "$@maker.parameters()"},
            "g_loss_function": "$lambda fake: -@judge(fake).mean()",
            "d_network": "@judge",
            "d_optimizer": optimizer | {"params": "$@judge.parameters()"},
            "d_loss_function": "$lambda fake, real: @judge(fake.detach()).mean() - @judge(real[0]).mean()",
            "latent_shape": 4,
            "train_handlers": [saver],
        },
        "training": "$@trainer.run()",
    }
    run = api.train(write_bundle(tmp_path / "gan", config), data=scans, val_split=0.2, on_event=heard)
    assert "no evaluator" in heard.text and len(run.read("split.json")["train"]) == 10
    assert "linear.weight" in weights(run.model)
    saved = torch.load(run.checkpoints[0], weights_only=True)["parts"]
    assert {"network", "trainer.d_network", "trainer.g_optimizer", "trainer.d_optimizer"} <= saved.keys()


@pytest.mark.parametrize("options", [{"amp_dtype": "bfloat16"}, {"channels_last": True}])
def test_compute_options_reach_the_convolutions(tmp_path, scans, options):
    config = nested_config()
    config["run"].insert(0, "$@network.model[0].conv.unit0.conv.register_forward_hook(scripts.watch)")
    source = """
import torch
def watch(module, inputs, output):
    layout = output.is_contiguous(memory_format=torch.channels_last_3d)
    print("conv" if module.training else "eval", output.dtype == torch.bfloat16, layout)
"""
    run = api.train(write_bundle(tmp_path / "b", config, scripts=source), data=scans, epochs=1, **options)
    seen = {line for line in run.log.read_text().splitlines() if line.startswith("conv ")}
    assert seen == {f"conv {'amp_dtype' in options} {'channels_last' in options}"}
    assert all(value.is_contiguous() for value in torch.load(run.model, weights_only=True).values())


@pytest.mark.parametrize("call", [api.train, api.prepare])
def test_folds_are_never_trained_as_one_run(nested, scans, call):
    with pytest.raises(InputError, match="folds=3 is several runs"):
        call(nested, data=scans, folds=3)


def test_stock_monai_can_execute_a_run_twice_in_one_process(nested, scans):
    planned = api.prepare(nested, data=scans)
    twice = "import sys, monai.bundle\nfor _ in range(2): monai.bundle.run(config_file=sys.argv[1])"
    subprocess.run([sys.executable, "-c", twice, planned.config_file], check=True)
    assert rows(planned.folder) == rows(api.train(nested, data=scans).folder)
    assert planned.record.status == "finished"
