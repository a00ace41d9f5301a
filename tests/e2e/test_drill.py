import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.long

SCRIPTS = Path(__file__).parents[2] / "scripts"


def drill(*arguments):
    command = [sys.executable, SCRIPTS / "drill.py", "--scenarios=ema", "--tally=tally.jsonl", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import drill_checks

    return drill_checks


@pytest.mark.skipif(sys.platform != "linux", reason="the drill needs Linux")
def test_killed_runs_end_as_the_unbroken_one_and_the_tally_is_carried_on():
    earlier = {"number": 0, "scenario": "ema", "phase": "step", "result": "FAILED", "reason": "why", "cpu_seconds": 1}
    Path("tally.jsonl").write_text(json.dumps(earlier) + "\n")
    done = drill("--first=1", "--kills=5")
    assert done.returncode == 0, done.stdout + done.stderr
    trials = [json.loads(line) for line in Path("tally.jsonl").read_text().splitlines()]
    assert [trial["number"] for trial in trials] == [0, 1, 2, 3, 4, 5]
    assert "resumed" in {trial["result"] for trial in trials}

    whole = drill("--kills=6")
    assert (whole.returncode, whole.stdout[:7]) == (1, "6 kills")
    assert len(Path("tally.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize("name", ["model.pt", "run.json", "metrics.jsonl", "report.html"])
def test_the_drill_sees_a_half_written_file(checks, tmp_path, name):
    torch.save({"weight": torch.ones(3)}, "model.pt")
    for text in ("run.json", "metrics.jsonl"):
        Path(text).write_text('{"epoch": 1}\n')
    Path("report.html").write_text("<html></html>")
    checks.require_whole(tmp_path)
    os.truncate(name, Path(name).stat().st_size - 3)
    with pytest.raises(checks.Broken, match=f"{name} is half written"):
        checks.require_whole(tmp_path)


def test_the_drill_sees_one_changed_bit(checks, tmp_path):
    torch.save({"weight": torch.tensor(0.0)}, "model.pt")
    expected = checks.outcome(tmp_path)
    torch.save({"weight": torch.tensor(-0.0)}, "model.pt")
    with pytest.raises(checks.Broken, match=r"model\.pt#weight"):
        checks.require_same(checks.outcome(tmp_path), expected)
