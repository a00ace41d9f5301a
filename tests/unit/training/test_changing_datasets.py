"""Neither the cache nor a lasting worker hides a change that a handler makes to a dataset between two epochs."""

import importlib
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import monai.transforms as mt
import pytest
import torch
from monai.data import CacheDataset, DataLoader, Dataset
from support import write_scans

from bundle_trainer.autoconfig.template.scripts import sampling
from bundle_trainer.bundle.config import Config
from bundle_trainer.data.case import Split
from bundle_trainer.rewriting.cases import DEFERRED
from bundle_trainer.training.speed.caching import DiskCache
from bundle_trainer.training.speed.loading import LastingWorkers
from bundle_trainer.training.speed.unit import Feed
from bundle_trainer.training.worker.batches import LoaderOptions, ValidationBatches
from bundle_trainer.training.worker.ranks import Ranks

CODE = """
import collections, threading

class Schedule:
    def __init__(self):
        self.lock, self.value = threading.Lock(), 0

SCHEDULE, RECENT, HIDDEN = Schedule(), collections.deque(), 0

def step(image):
    from curriculum import HIDDEN as hidden
    return image + SCHEDULE.value + len(RECENT) + step.strength + hidden

step.strength = 0
"""


@pytest.fixture
def cases(tmp_path):
    datalist = write_scans(tmp_path / "scans", count=3)
    return [{"image": str(datalist.parent / case["image"])} for case in json.loads(datalist.read_text())["training"]]


@pytest.fixture
def serve():
    """Return the batches of a dataset as a run with one worker gets them, and whether that worker lasts."""
    made = []

    def serve(dataset, **options):
        record = SimpleNamespace(bundle=Path("bundle"), compute=SimpleNamespace(procs=1))
        context = SimpleNamespace(record=record, ranks=Ranks(60), run=SimpleNamespace(split=Split()), engines=[])
        vars(context).update(config=Config({}), built={}, has_own_callbacks=True)
        loader, supply = DataLoader(dataset, **options), LoaderOptions(dataset, workers=1)
        feed = Feed(context, SimpleNamespace(data_loader=loader), "training", supply)
        said = [*DiskCache().apply(feed), *LastingWorkers().apply(feed)]
        made.append(ValidationBatches(loader, 0, context.ranks, supply))
        return made[-1], "workers that last" in " ".join(said)

    yield serve
    for batches in made:
        batches.close()


def images(batches):
    return torch.stack([batch["image"].as_tensor().squeeze() for batch in batches])


def worker(batches):
    return batches._running._workers[0].pid


def pipeline(*more):
    shift = mt.RandShiftIntensityd("image", (1, 1), prob=1)
    return mt.Compose([mt.LoadImaged("image"), mt.ShiftIntensityd("image", 1), shift, *more])


CHANGES = {
    "a cached step": lambda own: setattr(own.transform.transforms[1].shifter, "offset", 5),
    "a random step": lambda own: setattr(own.transform.transforms[2], "prob", 0),
    "the list of steps": lambda own: setattr(own.transform, "transforms", own.transform.transforms[:2]),
    "the whole transform": lambda own: setattr(own, "transform", pipeline(mt.Lambdad("image", torch.neg))),
    "a case": lambda own: own.data[0].update(own.data[1]),
    "the list of cases": lambda own: setattr(own, "data", own.data[::-1]),
    "a file": lambda own: shutil.copy(own.data[1]["image"], own.data[0]["image"]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("limit", ["1GB", "0"])
def test_a_worker_lasts_until_stock_parts_change_and_the_next_epoch_has_the_change(
    cases, serve, monkeypatch, change, limit
):
    monkeypatch.setenv("BT_CACHE_LIMIT", limit)
    batches, lasts = serve(own := Dataset(cases, pipeline()))
    before, first = images(batches), worker(batches)
    assert lasts and torch.equal(images(batches), before) and worker(batches) == first
    CHANGES[change](own)
    after = images(batches)
    assert torch.equal(after, images(own)) and not torch.equal(after, before)


def test_a_change_within_an_epoch_does_not_reach_the_entries_of_other_runs(cases, serve):
    batches, _ = serve(own := Dataset(cases, pipeline()))
    CHANGES["a cached step"](own)
    images(batches._loading.dataset[index] for index in range(3))
    assert torch.equal(images(serve(Dataset(cases, pipeline()))[0]), images(Dataset(cases, pipeline())))


def test_set_data_fills_the_bundles_own_cache_again(cases, serve):
    factor = [1]
    steps = mt.Compose([mt.LoadImaged("image"), mt.Lambdad("image", lambda image: image * factor[0])])
    batches, _ = serve(own := CacheDataset(cases, steps, runtime_cache=DEFERRED, progress=False))
    before, factor[0] = images(batches), 2
    assert torch.equal(images(batches), before)
    own.set_data(cases)
    assert torch.equal(images(batches), 2 * before)


@pytest.mark.parametrize("change", ["SCHEDULE.value = 1", "RECENT.append(1)", "step.strength = 1", "HIDDEN = 1"])
def test_the_next_epoch_has_the_state_that_the_bundles_own_code_reads(cases, serve, tmp_path, monkeypatch, change):
    (tmp_path / "curriculum.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "curriculum", raising=False)
    module = importlib.import_module("curriculum")
    batches, lasts = serve(Dataset(cases, pipeline(mt.Lambdad("image", module.step))))
    before = images(batches)
    exec(change, vars(module))
    assert not lasts and torch.equal(images(batches), before + 1)


@pytest.mark.parametrize("convert", [mt.ToTensord, mt.ToNumpyd])
def test_the_next_epoch_has_an_edit_of_a_case_that_the_bundle_holds(cases, serve, monkeypatch, convert):
    monkeypatch.setenv("BT_CACHE_LIMIT", "0")
    own = CacheDataset(cases, [mt.LoadImaged("image"), convert("image")], progress=False)
    batches, _ = serve(own)
    assert next(iter(batches))["image"].any()
    own[0]["image"][:] = 0
    assert not next(iter(batches))["image"].any()


def test_workers_last_with_a_planned_bundles_collate_function_and_with_no_other(cases, serve):
    served = partial(serve, Dataset(cases, pipeline()))
    assert served(collate_fn=sampling.Crops([8, 8], [1, 1], 0.5))[1]
    assert not served(collate_fn=lambda items: items)[1] and not served(worker_init_fn=lambda number: None)[1]
