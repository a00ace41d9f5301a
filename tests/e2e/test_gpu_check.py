import os
import subprocess
import sys
from pathlib import Path

import pytest
from devices import with_standin

pytestmark = pytest.mark.long

SCRIPT = [sys.executable, Path(__file__).parents[2] / "scripts" / "gpu_check.py"]


def test_the_check_prints_one_table_that_names_its_device():
    options = ["--no-tests", "--patch", "32", "--cases", "4", "--epochs", "1"]
    env = os.environ | with_standin(STANDIN="cuda:1", CUDA_VISIBLE_DEVICES="0")
    done = subprocess.run([*SCRIPT, *options], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(line.startswith("|") for line in done.stdout.splitlines())
    assert "Stand-in" in done.stdout and done.stdout.count("as fast as stock") == 4 and "the CPU's" in done.stdout


def test_without_a_gpu_there_is_nothing_to_check():
    done = subprocess.run(SCRIPT, capture_output=True, text=True)
    assert done.returncode == 2 and "nothing to check" in done.stderr
