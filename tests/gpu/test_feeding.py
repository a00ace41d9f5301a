"""What keeps a GPU busy: no waits in a step, batches that come ahead of it, and as large a batch as fits."""

import re
from collections import Counter
from pathlib import Path

import pytest
from devices import gpus, log, losses, only_on_standin, train
from support import DICE, LOAD, POST, STATS, bt, nested_config, record, rows, write_bundle

pytestmark = pytest.mark.long


def waits_in_steps(*options):
    """Train for 2 steps and for 34, and return the waits that the longer run has more of, by their place."""
    counts = []
    for steps in (2, 34):
        limit = ("--val-split", 0, "--max-iterations", steps)
        bt("train", *options, *limit, "--out", f"run{steps}", env=gpus(STANDIN_LOG="waits"))
        lines = (line.split(maxsplit=1) for line in Path("waits.main").read_text().splitlines())
        counts.append(Counter({place: int(count) for count, place in lines}))
    assert counts[0], "even starting has its waits"
    return counts[1] - counts[0]


@only_on_standin
@pytest.mark.parametrize("speed", ["safe", "max"])
def test_a_step_of_a_self_configured_bundle_never_waits_for_the_gpu(scans, speed):
    assert not waits_in_steps("--data", scans, "--speed", speed)


@only_on_standin
def test_a_bundle_like_the_zoos_spleen_waits_only_to_log_and_has_the_same_accuracy(tmp_path, scans):
    config = nested_config() | {"epochs": 1}
    accuracy = {"_target_": "ignite.metrics.Accuracy", "output_transform": DICE["output_transform"]}
    config["train"]["trainer"] |= {"postprocessing": POST, "key_train_metric": {"accuracy": accuracy}}
    config["train"]["trainer"]["epoch_length"] = 34
    config["train"]["handlers"][-1] |= {"iteration_log": True, "output_transform": STATS["output_transform"]}
    options = (write_bundle(tmp_path / "b", config), "--data", scans, "--amp-dtype", "bfloat16", "--workers", 1)
    waits = waits_in_steps(*options)
    repeated = {place: count for place, count in waits.items() if count > 1}  # The others end the epoch.
    assert all("monai/handlers/" in place for place in repeated) and sum(repeated.values()) == 4
    assert re.search(r"Iter: 32/34 -- \w+: \d", Path("run34/train.log").read_text())
    bt("train", *options, "--val-split", 0, "--speed", "off", "--out", "off", env=gpus())
    assert rows("run34") == [pytest.approx(row, rel=1e-3) for row in rows("off")] and "accuracy" in rows("off")[0]


def test_a_thread_loads_the_same_batches_from_a_cache_on_the_gpu(tmp_path, scans):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "EnsureTyped", "keys": ["image", "label"], "device": "@device"}]
    config["train"]["dataloader"]["_target_"] = "ThreadDataLoader"
    bundle = write_bundle(tmp_path / "b", config)
    train(bundle, scans, "--gpus", 0, "--no-amp", env=gpus())
    train(bundle, scans, "--gpus", 0, "--no-amp", "--speed", "off", out="off", env=gpus())
    assert "training batches loaded by a thread" in log()
    assert losses("run") == pytest.approx(losses("off"), rel=1e-3)


@only_on_standin
def test_the_batch_that_auto_finds_trains_on_two_gpus_and_twice_that_does_not_fit(tmp_path, scans):
    config = nested_config() | {"epochs": 1}
    sampler = {"_target_": "torch.utils.data.RandomSampler", "data_source": "@train#dataset", "num_samples": 400}
    config["train"]["dataloader"] |= {"sampler": sampler, "shuffle": False}
    bundle, small = write_bundle(tmp_path / "b", config), {"STANDIN_BYTES": "1000000"}
    options = ("--val-split", 0, "--max-iterations", 3, "--freeze", "model.[01]", "--batch-size")
    done = train(bundle, scans, *options, "auto", env=gpus(2, **small, STANDIN_LOG="used"))
    assert not Path("used.main").exists()
    size = record("run")["settings"]["batch_size"]
    assert 2 < size < 48 and f"--batch-size {size}, since a larger one would not leave enough memory" in done.stderr
    assert (
        "ran out of memory" in train(bundle, scans, *options, 2 * size, out="b2", env=gpus(2, **small), code=1).stderr
    )
