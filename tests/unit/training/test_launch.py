import os
import subprocess
import sys

import pytest

from bundle_trainer import api, machine
from bundle_trainer.devices import choose_compute, choose_gpus
from bundle_trainer.devices.outer_launch import outer_launch
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings


def test_gpus_count_within_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert choose_gpus((1,), present=2, built_with_cuda=True) == (1,)
    assert choose_gpus("all", present=2, built_with_cuda=True) == (0, 1)
    with pytest.raises(InputError, match=r"no GPU 4.*CUDA_VISIBLE_DEVICES=4,6 count as 0,1"):
        choose_gpus((4,), present=2, built_with_cuda=True)


def test_a_batch_script_is_no_launch_but_an_srun_step_is(monkeypatch):
    for name, value in {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}.items():
        monkeypatch.setenv(name, value)
    assert outer_launch(Settings()) is None
    for name, value in {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}.items():
        monkeypatch.setenv(name, value)
    compute = choose_compute(Settings(device="cpu"))
    assert (outer_launch(Settings()).rank, compute.procs, compute.nodes) == (3, 2, 2)


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (143, True)])
def test_the_sbatch_script_quotes_its_paths_and_requeues_only_a_stopped_run(nested, scans, tmp_path, status, requeued):
    run = api.train(nested, data=scans, slurm=True, gpus="2,3", nodes=2, out="it's $(touch oops) 100%")
    script = (run.folder / "job.sbatch").read_text()
    assert run.status == "planned"
    for option in ("--nodes=2", "--ntasks-per-node=2", "--gres=gpu:2", "--mem=26G", "--requeue", "100%%/slurm-%j.out"):
        assert option in script
    for name, code in (("srun", status), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {name}.arguments\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    assert subprocess.run(["bash", run.folder / "job.sbatch"], env=env).returncode == status
    arguments = (tmp_path / "srun.arguments").read_text().splitlines()
    assert arguments[1:] == ["--cpus-per-task=8", sys.executable, "-m", "bundle_trainer", "resume", str(run.folder)]
    assert (tmp_path / "scontrol.arguments").exists() == requeued and not (tmp_path / "oops").exists()


@pytest.mark.parametrize(
    ("quota", "variables", "cores"),
    [
        ("max 100000", {}, 2),
        ("350000 100000", {}, 1),
        ("max 100000", {"SLURM_CPUS_PER_TASK": "8", "SLURM_STEP_NUM_TASKS": "4"}, 8),
        ("max 100000", {"SLURM_CPUS_PER_TASK": "8", "SLURM_STEP_NUM_TASKS": "2", "TORCHELASTIC_RUN_ID": "a"}, 2),
    ],
)
def test_a_rank_gets_its_share_of_the_cores_once(tmp_path, monkeypatch, quota, variables, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(machine, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.cores_for_each(4) == cores
