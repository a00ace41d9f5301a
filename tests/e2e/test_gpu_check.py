import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from devices import with_standin

pytestmark = pytest.mark.long

SCRIPT = [sys.executable, Path(__file__).parents[2] / "scripts" / "gpu_check.py"]
SMALL = ["--cases", "4", "--epochs", "1", "--steps", "4", "--plan-for", "1m"]


def table(*options, code=0):
    env = os.environ | with_standin(STANDIN="cuda:1", CUDA_VISIBLE_DEVICES="0", PATH=f".:{os.environ['PATH']}")
    done = subprocess.run([*SCRIPT, *SMALL, *options], env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    assert all(line.startswith("|") for line in done.stdout.splitlines()) and "Stand-in" in done.stdout
    return done.stdout


def test_the_check_compares_the_losses_and_the_times_with_stock_monais():
    printed = table("losses", "spleen", "--patch", "32")
    assert printed.count("as fast as stock") == 4 and "the CPU's" in printed and "The floor" in printed


def test_a_planned_bundle_is_held_against_its_floor_and_its_export():
    Path("nvidia-smi").write_text("#!/bin/sh\nwhile echo 87; do sleep 0.01; done\n")
    Path("nvidia-smi").chmod(0o755)
    printed = table("planned-2d", "prediction", "--patch", "16")
    assert len(re.findall(r"steps a second, [\d.]+× the floor; the GPU is busy 87%", printed)) == 2
    assert re.search(r"Predicting 4 scans.* 0 voxels differ", printed)


def test_a_part_that_takes_too_long_is_stopped_and_leaves_the_next_to_run():
    assert table("planned-3d", "losses", "--patch", "16", "--minutes", "0.02", code=1).count("It was stopped") == 2


def test_without_a_gpu_there_is_nothing_to_check():
    done = subprocess.run(SCRIPT, capture_output=True, text=True)
    assert done.returncode == 2 and "nothing to check" in done.stderr
