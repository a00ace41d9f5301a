import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.long

# The child holds the pipe that the test reads to its end. It kills its parent, and speaks only if it then lives on.
CHILD = """
import os, signal, time
with open('pipe', 'w') as pipe:
    os.kill(parent := os.getppid(), signal.SIGKILL)
    while os.getppid() == parent:
        time.sleep(0.01)
    time.sleep(2)
    pipe.write('alive')
"""
PARENT = """
import sys, torch
from pathlib import Path
from bundle_trainer.export.stock import run_stock
run_stock(['python', '-c', sys.argv[1]], Path(), torch.device('cpu'))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_the_trial_of_an_export_ends_when_bt_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as heard:
        assert subprocess.run([sys.executable, "-c", PARENT, CHILD]).returncode == -signal.SIGKILL
        os.set_blocking(heard.fileno(), True)
        assert heard.read() == ""
