"""A snapshot changes whenever a loader worker's copy of a dataset would be out of date."""

import importlib
import sys

import monai.transforms as mt
import pytest
import torch
from monai.data import CacheDataset, Dataset

from bundle_trainer.autoconfig.template.scripts import sampling, transforms
from bundle_trainer.training.worker.snapshot import snapshot

CODE = """
import collections, threading

class Schedule:
    def __init__(self):
        self.lock, self.value = threading.Lock(), 0

SCHEDULE, RECENT, HIDDEN = Schedule(), collections.deque(), 0

def step(case):
    from curriculum import HIDDEN as hidden
    return case, SCHEDULE.value, RECENT, step.strength, hidden

step.strength = 0
"""


@pytest.mark.parametrize("change", ["SCHEDULE.value = 1", "RECENT.append(1)", "step.strength = 1", "HIDDEN = 1"])
def test_it_follows_the_state_that_a_transform_reads(tmp_path, monkeypatch, change):
    (tmp_path / "curriculum.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "curriculum", raising=False)
    module = importlib.import_module("curriculum")
    dataset = Dataset([0], mt.Compose([module.step, mt.RandFlip()]))
    before = snapshot(dataset)
    dataset.transform.set_random_state(1)
    assert snapshot(dataset) == before
    exec(change, vars(module))
    assert snapshot(dataset) != before


def test_it_follows_an_edit_of_a_cached_case():
    dataset = CacheDataset([{"label": torch.zeros(2)}], mt.Identityd("label"), copy_cache=False, progress=False)
    before = snapshot(dataset)
    assert snapshot(dataset) == before
    dataset[0]["label"][0] = 1
    assert snapshot(dataset) != before


def test_what_it_cannot_describe_counts_as_changed():
    dataset = Dataset([0], mt.Lambda(lambda case, unknown=iter([1, 2]): next(unknown)))  # noqa: B008
    assert snapshot(dataset) != snapshot(dataset)


def test_the_parts_of_a_planned_bundle_can_be_described(monkeypatch):
    monkeypatch.setattr("bundle_trainer.training.cache.keys.is_editable", lambda module: "template" in str(module))
    steps = [mt.LoadImaged("image"), mt.Spacingd("image", 1), transforms.ScaleChannelIntensityd("image", [{}])]
    parts = [Dataset([0], mt.Compose(steps)), sampling.Crops([8, 8], [1, 1], 0.5)]
    assert snapshot(parts) == snapshot(parts)
