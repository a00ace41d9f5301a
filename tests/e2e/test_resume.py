import errno
import math
import os
import shutil
import signal
import subprocess

import psutil
import pytest
import torch
from support import (
    bt,
    last_weights,
    nested_config,
    overlay,
    record,
    rows,
    start_bt,
    wait_for,
    weights,
    with_handler,
    write_bundle,
    write_scans,
)

from bundle_trainer import api
from bundle_trainer.errors import InputError, Interrupted
from bundle_trainer.runs import Run

# Acts at the step named by a file in the working folder, so that one bundle serves broken and unbroken runs.
STOPPER = """
import os, signal, time
from pathlib import Path
from ignite.engine import Events
from bundle_trainer.training.worker.context import context_of

class Stopper:
    def attach(self, engine):
        engine.on(Events.ITERATION_COMPLETED)(self.step)
    def step(self, engine):
        if Path(f"signal-at-{engine.state.iteration}").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        if Path(f"wait-at-{engine.state.iteration}").exists():
            Path(f"waiting-{engine.state.rank}").touch()
            while Path(f"wait-at-{engine.state.iteration}").exists():
                if context_of("run").stop_signal.number:
                    Path(f"heard-{engine.state.rank}").touch()
                time.sleep(0.02)
"""


@pytest.fixture
def bundle(tmp_path):
    config = with_handler(nested_config(), "Stopper") | {"epochs": 4}
    config["train"]["dataloader"] |= {"num_workers": 1, "persistent_workers": True}
    return write_bundle(tmp_path / "b", config, multi_gpu=overlay(), scripts=STOPPER)


def stopped_at(step, bundle, tmp_path, **options):
    (tmp_path / f"signal-at-{step}").touch()
    with pytest.raises(Interrupted, match="bt resume broken"):
        api.train(bundle, out="broken", **options)
    (tmp_path / f"signal-at-{step}").unlink()
    return Run(tmp_path / "broken")


def assert_same(resumed, unbroken):
    assert rows(resumed) == rows(unbroken)
    assert last_weights(resumed) == last_weights(unbroken)
    assert weights(resumed / "models" / "model.pt") == weights(unbroken / "models" / "model.pt")
    assert record(resumed)["best"] == record(unbroken)["best"]
    assert record(resumed)["status"] == "finished"


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (6, {}),
        (8, {}),
        (5, {"train#trainer#accumulation_steps": 2}),
        (4, {"train#trainer#epoch_length": 3}),
        (5, {"train#dataloader#_target_": "ThreadDataLoader", "train#dataloader#repeats": 3}),
    ],
)
def test_a_moved_run_resumes_bit_for_bit(bundle, scans, tmp_path, step, settings):
    options = {"data": scans, "deterministic": True, "set": settings, "workers": 1}
    unbroken = api.train(bundle, **options)
    broken = stopped_at(step, bundle, tmp_path, **options)
    assert broken.record.status == "interrupted"
    assert_same(api.resume(broken.folder.rename(tmp_path / "moved #1")).folder, unbroken.folder)
    assert not broken.folder.exists()


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: data[:2000] + bytes(3000) + data[5000:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(bundle, scans, tmp_path, heard, damage):
    unbroken = api.train(bundle, data=scans)
    broken = stopped_at(12, bundle, tmp_path, data=scans, checkpoint_every=1)
    assert len(broken.checkpoints) == 2
    broken.checkpoints[0].write_bytes(damage(broken.checkpoints[0].read_bytes()))
    assert_same(api.resume(broken, on_event=heard).folder, unbroken.folder)
    assert "is damaged" in heard.text and "Resuming after epoch 2" in heard.text


def test_a_planned_run_starts_and_a_finished_one_is_left_alone(nested, scans, heard):
    run = api.resume(api.prepare(nested, data=scans))
    metrics = run.metrics
    assert len(metrics) == 2
    assert api.resume(run, on_event=heard).metrics == metrics and "already finished" in heard.text
    with pytest.raises(InputError, match="has done 2 epochs"):
        api.resume(run, epochs=1)


def test_a_run_killed_after_its_last_checkpoint_trains_no_further(nested, scans):
    run = api.train(nested, data=scans, epochs=9, max_iterations=5)
    metrics = run.metrics
    run.update(status="running")
    assert run.status == "interrupted"
    assert api.resume(run).metrics == metrics and run.status == "finished"


@pytest.mark.parametrize("t_max", ["@epochs", 2])
def test_extending_stretches_the_schedule_and_says_so(nested, scans, heard, t_max):
    run = api.train(nested, data=scans, set={"lr_scheduler#T_max": t_max})
    api.resume(run, epochs=4, on_event=heard)
    assert [row["epoch"] for row in run.metrics] == [1, 2, 3, 4]
    assert [row["lr"] for row in run.metrics[2:]] == pytest.approx(
        [0.01 * (1 + math.cos(math.pi * n / 4)) for n in (2, 3)]
    )
    assert "now spans 4 epochs instead of 2" in heard.text


def test_extending_a_run_that_was_cut_short_gives_the_longer_run(nested, scans):
    step = {"_target_": "torch.optim.lr_scheduler.MultiStepLR", "optimizer": "@optimizer", "milestones": [1, 2]}
    options = {"data": scans, "set": {"lr_scheduler": step}}
    short = api.train(nested, epochs=2, max_iterations=6, **options)
    long = api.train(nested, epochs=3, **options)
    assert rows(api.resume(short, epochs=3).folder) == rows(long.folder)
    assert last_weights(short.folder) == last_weights(long.folder)


def test_changed_files_are_named_and_refused_unless_forced(bundle, tmp_path):
    datalist = write_scans(tmp_path / "scans")
    run = api.prepare(bundle, data=datalist, epochs=1)
    os.utime(datalist.parent / "case1_image.nii.gz", (0, 0))
    shutil.copy(datalist.parent / "case0_label.nii.gz", datalist.parent / "case2_label.nii.gz")
    (bundle / "scripts" / "__init__.py").write_text(STOPPER + "# changed")
    with pytest.raises(InputError, match="--force") as refusal:
        api.resume(run)
    assert "case2_label" in str(refusal.value) and "__init__.py" in str(refusal.value)
    assert "case1_image" not in str(refusal.value) and run.status == "planned"
    assert api.resume(run, force=True).status == "finished"


def waiting_bt(bundle, scans, tmp_path, step, *options):
    (tmp_path / f"wait-at-{step}").touch()
    process = start_bt("train", bundle, "--data", scans, "--deterministic", "--workers", 1, "--out", "run", *options)
    wait_for(lambda: (tmp_path / "waiting-0").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process, psutil.Process(process.pid).children(recursive=True)


def assert_all_end(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(ended, processes)), seconds=20)


def test_sigterm_to_the_whole_group_saves_and_a_live_run_refuses_a_second_bt(bundle, scans, tmp_path):
    process, children = waiting_bt(bundle, scans, tmp_path, 6)
    with pytest.raises(InputError, match="Another `bt` is training"):
        api.resume("run")
    os.killpg(process.pid, signal.SIGTERM)
    (tmp_path / "wait-at-6").unlink()
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 143 and "bt resume run" in errors and "Traceback" not in errors
    assert torch.load(Run(tmp_path / "run").checkpoints[0], weights_only=True)["iteration"] == 6
    assert children
    assert_all_end(children)


def test_a_second_ctrl_c_stops_at_once(bundle, scans, tmp_path):
    process, children = waiting_bt(bundle, scans, tmp_path, 6)
    os.killpg(process.pid, signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(timeout=1)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(timeout=120) == 130 and record(tmp_path / "run")["status"] == "interrupted"
    assert_all_end(children)


@pytest.mark.long
def test_two_ranks_stop_on_ctrl_c_die_with_bt_and_resume_bit_for_bit(bundle, scans, tmp_path):
    unbroken = api.train(bundle, data=scans, procs=2, deterministic=True)
    process, children = waiting_bt(bundle, scans, tmp_path, 3, "--procs", 2)
    os.killpg(process.pid, signal.SIGINT)
    wait_for((tmp_path / "heard-0").exists)
    assert process.poll() is None  # The ranks are in the middle of a step.
    (tmp_path / "wait-at-3").rename(tmp_path / "wait-at-7")
    assert process.wait(timeout=120) == 130, process.communicate()
    assert torch.load(Run(tmp_path / "run").checkpoints[0], weights_only=True)["iteration"] == 3
    assert_all_end(children)

    (tmp_path / "waiting-0").unlink()
    process = start_bt("resume", "run")
    wait_for((tmp_path / "waiting-0").exists)
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 4  # torchrun, two ranks and their workers
    process.kill()
    assert_all_end(children)
    (tmp_path / "wait-at-7").unlink()
    bt("resume", "run")
    assert_same(tmp_path / "run", unbroken.folder)


@pytest.mark.long
def test_another_number_of_ranks_resumes_with_a_notice(bundle, scans, tmp_path, heard):
    run = api.resume(stopped_at(8, bundle, tmp_path, data=scans), procs=2, on_event=heard)
    assert "had 1 and now has 2 processes" in heard.text
    assert [row["epoch"] for row in run.metrics] == [1, 2, 3, 4] and run.record.world_size == 2
    assert run.metrics[-1]["lr"] == pytest.approx(0.01 * (1 + math.cos(math.pi * 3 / 4)))


def test_a_stop_that_cannot_save_says_so(bundle, scans, tmp_path, monkeypatch, heard):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("bundle_trainer.training.callbacks.checkpoints.save_tensors", full)
    stopped_at(2, bundle, tmp_path, data=scans, on_event=heard)
    assert "Nothing was saved at this stop. The disk is full" in heard.text
