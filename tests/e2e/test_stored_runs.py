import json
import shutil
from pathlib import Path

import pytest
from support import weights, write_scans

from bundle_trainer import api


@pytest.fixture
def stored(tmp_path):
    """The run of format 1, with its bundle and scans, as if it had been written here."""
    home = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format1", tmp_path / "stored")
    write_scans(home / "scans", count=5)
    for file in (home / "run").glob("*.json"):
        file.write_text(file.read_text().replace("/fixture", str(home)))
    return home


def test_a_run_of_format_1_reports_resumes_and_exports(stored):
    assert "val_mean_dice" in api.report(stored / "run").read_text()
    run = api.resume(stored / "run")
    unbroken = [json.loads(line) for line in (stored / "unbroken.jsonl").read_text().splitlines()]
    for name in ("epoch", "lr", "train_loss"):
        assert [row[name] for row in run.metrics] == pytest.approx([row[name] for row in unbroken], rel=2e-3)
    assert api.resume(run, epochs=4).record.epochs_done == 4
    api.export(run, "exported")
    assert weights("exported/models/model.pt") == weights(run.model)
