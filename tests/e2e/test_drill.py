import subprocess
import sys
from pathlib import Path


def test_runs_killed_in_a_save_a_validation_and_a_step_resume_exactly():
    drill = Path(__file__).parents[2] / "scripts" / "drill.py"
    done = subprocess.run([sys.executable, drill, "--kills=3", "--procs=1", "--seed=1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("resumed exactly") == 3
