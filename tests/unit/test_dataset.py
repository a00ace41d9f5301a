"""A command lists each source once and reads each case once, however often it looks at them."""

from collections import Counter
from pathlib import Path

import pytest
from support import write_scans

from bundle_trainer import api
from bundle_trainer.data import dataset
from bundle_trainer.data.checks import survey
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.settings import Settings

CASES = 6
MENDING = {"skip_bad": True, "classes": "auto"}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Cases of which one is damaged, on a machine that remembers nothing between two checks."""
    listed = write_scans(tmp_path / "scans", count=CASES)
    (listed.parent / "case0_image.nii.gz").write_text("damaged")
    Path("no folder").touch()
    monkeypatch.setenv("BT_CACHE_DIR", str(tmp_path / "no folder" / "cache"))
    return listed


@pytest.fixture
def calls(monkeypatch):
    made = []

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: made.append(name) or function(*given))

    for name in ("read_source", "dicom_facts", "check_split"):
        count(dataset, name)
    count(survey, "measure")
    return made


@pytest.mark.parametrize(
    ("command", "options", "splits"),
    [
        (api.check, {}, 1),
        (api.prepare, {}, 1),
        (api.prepare_folds, {"folds": 3}, 3),
        (api.prepare_sweep, {"vary": {"seed": [0, 1, 2]}}, 3),
    ],
)
def test_folds_and_trials_share_the_listing_the_facts_and_the_faults(nested, data, calls, command, options, splits):
    command(nested, data=data, **MENDING, **options)
    # All cases are judged for the bundle as it is, for its new classes, and for the bundle with those.
    assert Counter(calls) == {"read_source": 1, "dicom_facts": 1, "measure": CASES, "check_split": 3 + splits}


def test_the_planner_and_the_run_share_them(data, calls):
    api.prepare(data=data, gpu_memory="8G", **MENDING)
    assert (calls.count("read_source"), calls.count("measure")) == (1, CASES)


def test_other_settings_get_their_own_cases_and_faults(data, scans):
    first = Dataset(Settings(data=data, skip_bad=True))
    assert len(first.split().skipped) == 1
    for changes in ({"data": scans}, {"skip_bad": False}, {"label_map": "1=2"}, {"limit": 2}, {"val_data": scans}):
        settings = first.settings.replace(**changes)
        assert first.under(settings).split() == Dataset(settings).split()
