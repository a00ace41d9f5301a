"""What the run of a planned bundle stores is of that run."""

import json
from pathlib import Path

import pytest
from whole_image_files import write_table

from bundle_trainer import api

SMALL = {"steps_per_epoch": 10, "val_interval": 1, "block_inplanes": [8, 8, 8, 8]}


def test_thresholds_are_those_of_the_kept_weights_when_later_epochs_tie():
    table = write_table("scans")
    run = api.train(data=table, labels=["spot", "band"], val_split=0.34, epochs=8, lr=0.01, set=SMALL, out="run")
    best, stored = run.record.best, json.loads(Path("run/validation.json").read_text())
    assert best.epoch < 8 and run.metrics[-1][best.metric] == best.value
    for row, again in zip(stored["cases"], api.evaluate(run).scores["cases"], strict=True):
        assert row["probability"] == pytest.approx(again["probability"], abs=1e-3)


def test_the_config_names_no_folder_but_the_runs_own():
    run = api.prepare(data=write_table("scans"), labels="kind", epochs=1, out="run")
    assert "/bt-" not in run.config_file.read_text()
