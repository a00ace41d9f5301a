import json
import math
import sys

import pytest
from support import bt, nested_config, record, weights, with_handler, write_bundle

from bundle_trainer import api
from bundle_trainer.cli import app
from bundle_trainer.errors import BtError, Bug, InputError, TrainingError

FAULTS = """
import resource, signal, time
import torch
from ignite.engine import Events
from monai.inferers import SlidingWindowInferer
from monai.transforms import Transform

class Spoil(Transform):
    def __init__(self, how):
        self.how = how
    def __call__(self, case):
        if "case3_" not in case["image"].meta["filename_or_obj"]:
            return case
        if self.how == "nan":
            return {**case, "image": case["image"] * float("nan")}
        if self.how == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if self.how == "size":
            return {**case, "image": case["image"][:, :4]}
        raise ValueError("no liver here")

class At:
    def __init__(self, step, action):
        self.step, self.action = step, action
    def attach(self, engine):
        engine.on(Events.ITERATION_COMPLETED(once=self.step))(self.action)
        engine.on(Events.EXCEPTION_RAISED)(lambda engine, error: None)

def fill_disk(engine):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

def break_weights(engine):
    next(engine.network.parameters()).data.fill_(float("nan"))

def exhaust_gpu(engine):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

class Hungry(SlidingWindowInferer):
    calls = 0
    def __call__(self, *args, **kwargs):
        self.calls += 1
        if self.device is None and self.calls == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().__call__(*args, **kwargs)

class Scores:
    def attach(self, engine, name):
        values = [0.1, 0.5, 0.4, 0.6, 0.6, 0.2, 0.9]
        engine.on(Events.EPOCH_COMPLETED)(lambda: engine.state.metrics.update({name: values[engine.state.epoch - 1]}))
"""


def spoiled(tmp_path, how, stage):
    config = nested_config()
    config["train"][stage] = [*config["train"][stage], {"_target_": "scripts.Spoil", "how": how}]
    return write_bundle(tmp_path / "b", config, scripts=FAULTS)


def struck(tmp_path, step, action):
    config = with_handler(nested_config(), "At", step=step, action=f"$scripts.{action}")
    del config["train"]["handlers"][-2:]  # StatsHandler would raise the error before the listener that swallows it.
    return write_bundle(tmp_path / "b", config, scripts=FAULTS)


def test_a_nan_loss_exits_1_and_names_the_batch(tmp_path, scans, forked):
    bundle = spoiled(tmp_path, "nan", "augment")
    done = forked("train", bundle, "--data", scans, "--val-split", 0, "--out", "run", "--json", code=1)
    assert "non-finite" in done.stderr and "case3_image.nii.gz" in done.stderr
    assert json.loads(done.stdout)["status"] == "failed"
    assert not (tmp_path / "run" / "models" / "model.pt").exists()
    assert "Traceback" in (tmp_path / "run" / "train.log").read_text()


@pytest.mark.parametrize(("stage", "workers"), [("load", 0), ("augment", 0), ("augment", 1)])
def test_a_failing_transform_names_itself_and_the_case(tmp_path, scans, stage, workers):
    with pytest.raises(TrainingError, match=r"^Spoil failed on \S+case3_image.nii.gz.\nValueError: no liver here\n"):
        api.train(spoiled(tmp_path, "raise", stage), data=scans, val_split=0, workers=workers)


def test_a_batch_that_a_worker_cannot_pass_on_fails_instead_of_hanging(nested, scans):
    with pytest.raises(TrainingError, match="pickle"):
        api.train(nested, data=scans, workers=1, set={"train#dataloader#collate_fn": "$lambda items: lambda: items"})


def test_a_thread_loader_does_not_swallow_the_failure(tmp_path, scans):
    threaded = {"train#dataloader#_target_": "ThreadDataLoader"}
    with pytest.raises(TrainingError, match="no liver here"):
        api.train(spoiled(tmp_path, "raise", "augment"), data=scans, val_split=0, set=threaded)


@pytest.mark.parametrize(("how", "message"), [("memory", "machine ran out of memory"), ("size", "stacked.*case3_")])
def test_other_loading_failures_say_what_to_change(tmp_path, scans, how, message):
    with pytest.raises(TrainingError, match=message):
        api.train(spoiled(tmp_path, how, "augment"), data=scans, val_split=0)


@pytest.mark.long
def test_a_full_disk_leaves_the_earlier_best_and_the_run_resumes(tmp_path, scans):
    bundle = struck(tmp_path, 5, "fill_disk")
    done = bt("train", bundle, "--data", scans, "--epochs", 3, "--checkpoint-every", 1, "--out", "run", code=1)
    assert "disk is full" in done.stderr
    assert (record(tmp_path / "run")["status"], record(tmp_path / "run")["best"]["epoch"]) == ("failed", 1)
    assert weights(tmp_path / "run" / "models" / "model.pt")
    (bundle / "scripts" / "__init__.py").write_text(FAULTS + "fill_disk = print")
    assert [row["epoch"] for row in api.resume("run", force=True).metrics] == [1, 2, 3]


def test_broken_weights_are_never_saved(tmp_path, scans):
    with pytest.raises(TrainingError, match="weights became NaN"):
        api.train(struck(tmp_path, 8, "break_weights"), data=scans, out="run")
    kernel = weights(tmp_path / "run" / "models" / "model.pt")["model.0.conv.unit0.conv.weight"]
    assert math.isfinite(kernel[0][0][0][0][0]) and record(tmp_path / "run")["best"]["epoch"] == 1


def test_an_error_that_the_bundle_swallows_still_fails_the_run(tmp_path, scans):
    with pytest.raises(TrainingError, match=r"GPU ran out of memory.*--batch-size"):
        api.train(struck(tmp_path, 2, "exhaust_gpu"), data=scans)


def test_validation_that_runs_out_of_memory_starts_again_on_the_cpu(tmp_path, scans, heard):
    bundle = write_bundle(tmp_path / "b", nested_config(), scripts=FAULTS)
    hungry = {"validate#evaluator#inferer#_target_": "scripts.Hungry"}
    run = api.train(bundle, data=scans, set=hungry, on_event=heard)
    assert heard.text.count("stitched on the CPU") == 1
    assert run.record.best == api.train(bundle, data=scans).record.best


def test_a_missing_package_is_answered_with_its_install_command(tmp_path, scans):
    config = nested_config() | {"loss": {"_target_": "scripts.Loss"}}
    with pytest.raises(InputError, match="pip install absent_package"):
        api.train(write_bundle(tmp_path / "b", config, scripts="import absent_package"), data=scans)


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("training.worker.attach", "Schedules"),
        ("training.worker.loop", "derive"),
        ("training.worker.loader", "seed_host"),
    ],
)
def test_an_error_in_bts_own_code_is_called_a_bug_and_not_laid_on_the_bundle(nested, scans, monkeypatch, place, name):
    monkeypatch.delattr(f"bundle_trainer.{place}.{name}")
    with pytest.raises(BtError, match=r"bug in `bt`.*\nNameError.*\n  at bundle_trainer/\S+:\d+$") as raised:
        api.train(nested, data=scans)
    assert raised.value.exit_code == 1 and "--set" not in str(raised.value)


def test_a_bug_outside_training_is_called_one_too(nested, scans, monkeypatch, capfd):
    run = api.train(nested, data=scans, epochs=1)
    monkeypatch.delattr("bundle_trainer.inference.backend.build_network")
    with pytest.raises(Bug):
        api.evaluate(run.folder)
    monkeypatch.delattr("bundle_trainer.report.describe.versions")
    assert app(["env", "--json"], standalone_mode=False) == 1
    assert "bug in `bt`" in json.loads(capfd.readouterr().out)["error"]


def test_a_broken_package_of_bts_is_not_laid_on_the_bundle(nested, scans, monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(BtError, match=r"^`bt` cannot import a package that it needs"):
        api.train(nested, data=scans)


def test_an_import_that_fails_in_the_bundles_code_is_not_answered_with_set(tmp_path, scans):
    scripts = "class Loss:\n    def __init__(self):\n        from monai.losses import Gone"
    bundle = write_bundle(tmp_path / "b", nested_config() | {"loss": {"_target_": "scripts.Loss"}}, scripts=scripts)
    with pytest.raises(TrainingError, match=r"code cannot be imported.\n.*'Gone'.*\n  at \S+scripts/__init__.py:3$"):
        api.train(bundle, data=scans)


def test_a_package_that_monai_requires_is_answered_with_its_install_command(tmp_path, scans):
    scripts = "from monai.utils import require_pkg\n@require_pkg('absent_package')\nclass Loss: ..."
    bundle = write_bundle(tmp_path / "b", nested_config() | {"loss": {"_target_": "scripts.Loss"}}, scripts=scripts)
    with pytest.raises(InputError, match=r"pip install absent_package$"):
        api.train(bundle, data=scans)


def test_a_value_that_a_component_refuses_is_answered_with_set(nested, scans):
    with pytest.raises(TrainingError, match=r"(?s)failed to build torch.optim.Adam.*--set"):
        api.train(nested, data=scans, set={"optimizer#lr": -1})


def test_patience_finishes_the_run(tmp_path, scans):
    config = nested_config()
    config["validate"]["evaluator"]["key_val_metric"] = {"score": {"_target_": "scripts.Scores"}}
    summary = api.train(write_bundle(tmp_path / "b", config, scripts=FAULTS), data=scans, epochs=7, patience=2).record
    assert (summary.status, summary.stopped_by, summary.epochs_done, summary.best.since) == (
        "finished",
        "--patience",
        6,
        4,
    )


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """A bundle whose every step takes one second of a clock that nothing else moves."""
    import time
    from types import SimpleNamespace

    from bundle_trainer.training.callbacks import stopping
    from bundle_trainer.training.worker import loop

    now = SimpleNamespace(value=time.time() + 1)
    monkeypatch.setattr("bundle_trainer.machine._noted", [now.value - 1])
    fake = SimpleNamespace(time=lambda: now.value, perf_counter=lambda: now.value)
    for module in (loop, stopping):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(time, "advance", lambda: setattr(now, "value", now.value + 1), raising=False)
    config = nested_config()
    config["run"].insert(0, "$@train#trainer.on(ignite.engine.Events.ITERATION_STARTED)(lambda: time.advance())")
    config["imports"] = [*config["imports"], "$import time", "$import ignite"]
    return write_bundle(tmp_path / "b", config)


def test_a_time_limit_ends_the_run_validated_and_in_time(clock, scans):
    run = api.train(clock, data=scans, epochs=100, time_limit="20s", set={"val_interval": 50})
    assert (run.record.status, run.record.stopped_by) == ("finished", "--time-limit")
    assert 14 <= sum(row["seconds"] for row in run.metrics) <= 19
    assert "val_mean_dice" in run.metrics[-1] and run.model.exists()


def test_a_time_limit_without_epochs_fits_the_epochs_and_the_schedule(clock, scans, heard):
    run = api.train(clock, data=scans, time_limit="42s", on_event=heard)
    assert (run.record.epochs, run.record.epochs_done, run.record.stopped_by) == (9, 9, None)
    assert [row["lr"] for row in run.metrics] == pytest.approx(
        [0.01 * (1 + math.cos(math.pi * n / 9)) for n in range(9)]
    )
    assert "allows 9 epochs" in heard.text
