import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from support import (
    nested_config,
    record,
    rows,
    snapshot,
    start_bt,
    wait_for,
    with_handler,
    write_bundle,
    write_scans,
)

from bundle_trainer import api
from bundle_trainer.errors import InputError, MetricMissed
from bundle_trainer.report.command import cross_validation_of, sweep_command
from bundle_trainer.runs.record import Compute
from bundle_trainer.training.launch.trials import slots_of

FAULTS = """
import os, signal, time
from ignite.engine import Events

class Fault:
    def __init__(self, kind):
        self.kind = kind

    def attach(self, engine):
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), self)

    def __call__(self, engine):
        if os.path.exists("mended"):
            return
        if self.kind == "raise":
            raise ValueError("This one breaks.")
        if self.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "wait":
            open("waiting", "w").close()
            time.sleep(3)
"""


@pytest.fixture
def faulty(tmp_path):
    config = with_handler(nested_config() | {"fault": "no"}, "Fault", kind="@fault")
    return write_bundle(tmp_path / "faulty", config, scripts=FAULTS)


def train_here(sweep):
    """As Slurm's jobs do it, but without a process for each."""
    for run in sweep.runs:
        api.resume(run)
    return sweep


@pytest.fixture(scope="module")
def seeds(tmp_path_factory, scans):
    folder = tmp_path_factory.mktemp("sweep")
    bundle, vary = write_bundle(folder / "bundle", nested_config()), ["lr=1e-6,0.05", "seed=0,1"]
    return train_here(api.prepare_sweep(bundle, data=scans, vary=vary, epochs=3, out=folder / "a sweep"))


def test_seeds_share_a_split_and_their_mean_decides(seeds):
    assert len({(run.folder / "split.json").read_text() for run in seeds.runs}) == 1
    assert [(run.record.settings.lr, run.record.seed) for run in seeds.runs] == [
        (1e-6, 0),
        (1e-6, 1),
        (0.05, 0),
        (0.05, 1),
    ]
    summary, scores = seeds.summary(), [run.record.best.value for run in seeds.runs]
    assert [each["values"] for each in summary["ranking"]] == [{"lr": "0.05"}, {"lr": "1e-6"}]
    assert summary["ranking"][0]["mean"] == pytest.approx(sum(scores[2:]) / 2)
    assert summary["best"]["trial"] == scores.index(max(scores[2:]))
    assert "is optimistic" in summary["notes"][0] and len(summary["notes"]) == 1


def test_a_trial_is_the_run_that_bt_train_gives(seeds, scans):
    alone = api.train(seeds.runs[0].record.bundle, data=scans, lr=0.05, seed=1, split_seed=0, epochs=3)
    assert rows(alone.folder) == rows(seeds.place(3))


def test_the_report_overlays_the_trials_and_its_commands_work(seeds, forked):
    page = api.report(seeds).read_text()
    assert page.count("<polyline") == 8 and "trial_3 (lr=0.05, seed=1)" in page and "is optimistic" in page
    assert json.loads((seeds.folder / "sweep.json").read_text())["status"] == "finished"
    again = json.loads(forked(*shlex.split(sweep_command(seeds))[1:], "--plan-only", "--json", code=0).stdout)
    assert [each["values"] for each in again["trials"]] == [trial.values for trial in seeds.trials]
    assert "--folds 5" in (command := cross_validation_of(seeds.runs[3].record)) and "--lr 0.05" in command


def test_a_sweep_is_no_model_but_its_trials_can_be_compared(seeds):
    for refused in (lambda: api.evaluate(seeds), lambda: api.export(seeds, "export")):
        with pytest.raises(InputError, match=f"is a sweep.*Name the best, {seeds.summary()['best']['folder']}"):
            refused()
    assert len(api.compare(seeds)["means"]) == 4
    assert len(api.runs(seeds.folder.parent)) == 4


def test_min_metric_judges_the_best_mean(seeds):
    mean = seeds.ranking[0].mean
    with pytest.raises(MetricMissed, match=f"{mean:.4f}"):
        api.resume_sweep(seeds, min_metric=mean + 1e-6)
    assert api.resume_sweep(seeds, min_metric=mean).status == "finished"
    with pytest.raises(InputError, match="cannot change --lr"):
        api.resume_sweep(seeds, lr=1)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"vary": "lr=0.1,fast"}, "With lr=fast: --lr cannot be"),
        ({"vary": "no_such_id=1,2"}, "the bundle has no such id"),
        ({"vary": "limit=2,8"}, "validation cases differ"),
        ({"vary": "validate#evaluator#key_val_metric#val_mean_dice#include_background=true,false"}, "key metric"),
        ({"vary": "lr=1,2", "val_split": 0}, "needs validation cases"),
        ({"vary": "lr=1,2", "folds": 2}, "Add --fold K"),
        ({"vary": "seed=1,2", "trials": 2}, "only pick luck"),
        ({"vary": "batch_size=0.5..4.0", "trials": 2}, "--batch-size cannot be"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_anything_is_written(nested, scans, options, told):
    with pytest.raises(InputError, match=told):
        api.sweep(nested, data=scans, out="sweep", **options)
    assert not Path("sweep").exists()


def test_trials_that_do_not_differ_or_differ_in_more_are_pointed_out(nested, scans):
    sweep = train_here(api.prepare_sweep(nested, data=scans, vary="workers=0,1", epochs=1))
    assert "have the same losses and scores" in sweep.summary()["notes"][-1]
    api.resume(sweep.runs[1], epochs=2)
    assert "trial_1 was trained with another --epochs than trial_0" in sweep.summary()["notes"][-1]


def test_failed_trials_do_not_end_it_and_a_resume_tries_them_again(faulty, scans, forked):
    done = forked(
        "sweep", faulty, "--data", scans, "--vary", "fault=raise,kill,no", "--procs", 2, "--out", "s", "--json", code=0
    )
    summary = json.loads(done.stdout)
    assert [each["status"] for each in summary["trials"]] == ["failed", "failed", "finished"]
    assert "This one breaks." in summary["trials"][0]["error"] and "SIGKILL" in summary["trials"][1]["error"]
    assert (summary["status"], summary["best"]["trial"]) == ("finished", 2)
    assert "2 trials of 3 failed" in summary["notes"][0]
    finished = snapshot("s/trial_2")
    Path("mended").touch()
    assert "The best is trial_" in forked("resume", "s", code=0).stdout
    assert rows("s/trial_0") == rows("s/trial_1") == rows("s/trial_2")
    assert snapshot("s/trial_2") == finished


@pytest.mark.long
def test_a_signal_stops_the_trials_and_a_resume_applies_its_options_to_all(faulty, scans):
    process = start_bt("sweep", faulty, "--data", scans, "--vary", "fault=wait,no", "--epochs", 3, "--out", "s")
    wait_for(Path("waiting").exists)
    process.send_signal(signal.SIGTERM)
    assert "Continue with: bt resume s" in process.communicate()[1] and process.returncode == 143
    assert [record(f"s/trial_{number}")["status"] for number in (0, 1)] == ["interrupted", "planned"]
    Path("mended").touch()
    sweep = api.resume_sweep("s", epochs=4, procs=2)
    assert [run.record.epochs_done for run in sweep.runs] == [4, 4]


def test_a_search_plans_each_trial_in_its_turn_and_only_on_the_same_files(nested, tmp_path):
    data = write_scans(tmp_path / "scans")
    sweep = api.prepare_sweep(nested, data=data, vary="lr=1e-3..1e-1", trials=2, epochs=1, out="s")
    api.resume(sweep.runs[0])
    assert (len(sweep.runs), sweep.status) == (1, "interrupted")
    image = data.parent / "case0_image.nii.gz"
    nib.save(nib.Nifti1Image(nib.load(image).get_fdata() * 2, np.eye(4)), image)
    with pytest.raises(InputError, match="Files have changed since the sweep began"):
        api.resume_sweep(sweep)
    rates = [run.record.settings.lr for run in api.resume_sweep(sweep, force=True).runs]
    assert len(sweep.summary()["notes"]) == 1
    assert sweep.status == "finished" and len(set(rates)) == 2 and all(1e-3 <= rate <= 1e-1 for rate in rates)


def test_a_search_prunes_what_lags_behind_and_a_grid_does_not(nested, scans):
    options = {"data": scans, "vary": "lr=0.04,0.05,0.06,1e-7", "epochs": 4, "slurm": True, "device": "cpu"}
    search = api.prepare_sweep(nested, trials=4, **options)
    *good, poor = sorted(search.trials, key=lambda trial: -float(trial.values["lr"]))
    for trial in (*good, poor):
        api.resume(trial.run)
    assert [trial.status for trial in search.trials].count("finished") == 3
    assert (poor.run.record.stopped_by, search.trials[poor.number].status) == ("pruning", "pruned")
    assert poor.run.record.epochs_done < 4 and search.status == "finished"
    assert api.resume(poor.run, epochs=5).record.epochs_done == 5
    assert {trial.status for trial in train_here(api.prepare_sweep(nested, **options)).trials} == {"finished"}


def test_each_gpu_is_a_slot():
    slots = slots_of(Compute(device="cuda", gpus=(1, 3), procs=2))
    assert [slot.options for slot in slots] == [["--gpus", "1"], ["--gpus", "3"]]
    assert not set(slots[0].cores) & set(slots[1].cores)


@pytest.mark.parametrize("member", ["trial", "fold"])
def test_a_job_of_the_array_resumes_its_own_run_and_requeues_only_itself(nested, scans, tmp_path, member):
    options = {"data": scans, "slurm": True, "gpus": [0], "out": "it's 100% $HOME"}
    group = (
        api.sweep(nested, vary="lr=1,2,3", **options)
        if member == "trial"
        else api.cross_validate(nested, folds=3, **options)
    )
    script = group.folder / "job.sbatch"
    assert {"#SBATCH --array=0-2", "#SBATCH --gres=gpu:1"} <= set(script.read_text().splitlines())
    for name, code in (("srun", 143), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/bash\necho "${{@: -1}}"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    environment = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", script], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(group.folder / f"{member}_2"), "7_2"]
