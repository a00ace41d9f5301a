"""The cache gives what the bundle would: with randomness that is hidden, and after edits that no argument shows."""

import json
import pickle
import random
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.apps.deepedit.transforms import DiscardAddGuidanced
from monai.bundle import ConfigParser
from monai.data import CacheDataset, Dataset, PersistentDataset, list_data_collate
from support import BOTH, write_scans

from bundle_trainer.data.case import Split
from bundle_trainer.events import listening
from bundle_trainer.rewriting.cases import DEFERRED
from bundle_trainer.training.cache import proof
from bundle_trainer.training.cache.dataset import CachedDataset
from bundle_trainer.training.speed.caching import DiskCache
from bundle_trainer.training.speed.unit import Feed
from bundle_trainer.training.worker.ranks import Ranks

Deferred = partial(CacheDataset, runtime_cache=DEFERRED, progress=False)
SELDOM = 1e-9


@pytest.fixture
def cases(tmp_path):
    datalist = write_scans(tmp_path / "scans", count=4)
    listed = json.loads(datalist.read_text())["training"]
    return [{key: str(datalist.parent / case[key]) for key in BOTH} for case in listed]


@pytest.fixture
def start(heard):
    """Do for a dataset what the start of a run does, and return what training would read from."""

    def start(dataset):
        record = SimpleNamespace(bundle=Path("bundle"), compute=SimpleNamespace(procs=1))
        context = SimpleNamespace(record=record, ranks=Ranks(60), run=SimpleNamespace(split=Split()))
        supply = SimpleNamespace()
        feed = Feed(
            context,
            SimpleNamespace(data_loader=SimpleNamespace(dataset=dataset, collate_fn=list_data_collate)),
            "training",
            supply,
        )
        with listening(heard):
            list(DiskCache().apply(feed))
        return supply.dataset

    return start


@pytest.fixture
def one_case_only(monkeypatch):
    """As with large cases, of which the proof tries one."""
    monkeypatch.setattr(proof, "_BUDGET", -1)


def dataset(cases, *more, kind=Deferred):
    return kind(cases, mt.Compose([mt.LoadImaged(BOTH, ensure_channel_first=True), *more]))


def images(served):
    return torch.stack([served[index]["image"].as_tensor() for index in range(len(served))])


class Wrapper(mt.MapTransform):
    def __init__(self, inner):
        super().__init__("image")
        self.inner = inner

    def __call__(self, data):
        return self.inner(data)


def on_image(function):
    return mt.Lambdad("image", function)


def expression(text, **ids):
    return ConfigParser({"it": text, **ids}).get_parsed_content("it")


HIDDEN = {
    "in a Lambda": lambda p: on_image(mt.RandGaussianNoise(p)),
    "in a Compose": lambda p: on_image(mt.Compose([mt.RandGaussianNoise(p)])),
    "as a method": lambda p: on_image(mt.RandGaussianNoise(p).__call__),
    "in an adaptor": lambda p: Wrapper(mt.adaptor(mt.RandGaussianNoise(p), "image", {"image": "img"})),
    "in a transform": lambda p: Wrapper(mt.RandGaussianNoised("image", p)),
    "by an id": lambda p: on_image(expression("$lambda x: @n(x)", n={"_target_": "RandGaussianNoise", "prob": p})),
    "made at each call": lambda p: on_image(lambda x: mt.RandGaussianNoise(p)(x)),
    "torch": lambda p: on_image(lambda x: x + torch.rand(1) if torch.rand(1) < p else x),
    "numpy": lambda p: on_image(lambda x: x + np.random.rand() if np.random.rand() < p else x),
    "python": lambda p: on_image(lambda x: x + random.random() if random.random() < p else x),
    "a generator": lambda p: on_image(partial(lambda r, x: x + r.random() * (r.random() < p), np.random.default_rng())),
}


@pytest.mark.parametrize("way", HIDDEN)
def test_hidden_randomness_runs_each_time_in_a_plain_dataset(cases, start, way):
    served = start(dataset(cases, HIDDEN[way](1.0), kind=Dataset))
    assert isinstance(served, CachedDataset) and len(served.rest) == 1
    assert len({served[0]["image"].sum().item() for _ in range(4)}) == 4


@pytest.mark.parametrize("way", HIDDEN)
def test_hidden_randomness_is_left_to_the_bundles_cache_however_seldom_it_fires(cases, start, way):
    own = dataset(cases, HIDDEN[way](SELDOM))
    assert start(own) is own and not own.runtime_cache


@pytest.mark.parametrize("kind", [partial(Deferred, cache_rate=0.5), partial(PersistentDataset, cache_dir=None)])
def test_the_bundle_vouches_only_for_the_cases_that_it_caches(cases, start, kind):
    fires = iter([False] * 4 + [True] * 100)
    served = start(dataset(cases, on_image(lambda x: x + torch.rand(1) if next(fires) else x), kind=kind))
    assert len({served[3]["image"].sum().item() for _ in range(8)}) > 2


def test_a_transform_of_monais_that_draws_without_saying_so_is_found(cases, start, heard):
    own = dataset(cases, DiscardAddGuidanced("image", probability=SELDOM), kind=Dataset)
    assert start(own) is own and "not used for the training cases" in heard.text and "random" in heard.text


@pytest.mark.parametrize("large", [False, True])
def test_two_results_for_one_case_are_found(cases, start, heard, request, large):
    if large:
        request.getfixturevalue("one_case_only")
    own = dataset(cases, on_image(lambda x: x + np.random.default_rng().random()))
    assert start(own) is own and "two different results" in heard.text


def test_the_proof_leaves_every_generator_alone(cases, start):
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist(), mt.Randomizable.R.get_state())
        )

    draws = [HIDDEN[way](1.0) for way in ("made at each call", "torch", "numpy", "python")]
    own, before = dataset(cases, *draws, kind=partial(CacheDataset, runtime_cache=True)), states()
    assert start(own) is own and states() == before


LAB = """
from pathlib import Path
import lab_helper
AT_IMPORT = float(Path("at_import").read_text())
def scale(x):
    return x * AT_IMPORT * 1
def of_case(x):
    import lab_late
    beside = Path(x.meta["filename_or_obj"] + ".factor")
    return lab_helper.of_last(lab_late.of_last(x * float(beside.read_text())))
"""
OF_LAST = "def of_last(x):\n    return x * 1 if 'case3' in x.meta['filename_or_obj'] else x\n"
LAMBDA = "$lambda x: lab.of_case(lab.scale(x)) * float(np.loadtxt('named.txt')) * float(os.environ['LAB_FACTOR'])"


@pytest.fixture
def lab(cases, tmp_path, monkeypatch):
    """Return a function that builds a config's lambda, with modules that are imported anew, as by another run."""
    texts = {"lab.py": LAB, "lab_helper.py": OF_LAST, "lab_late.py": OF_LAST, "at_import": "1", "named.txt": "1"}
    for name, text in (texts | {f"{case['image']}.factor": "1" for case in cases}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("LAB_FACTOR", "1")

    def forget():
        for name in ("lab", "lab_helper", "lab_late"):
            sys.modules.pop(name, None)

    def build():
        forget()
        return on_image(expression(LAMBDA, imports=["$import lab", "$import os"]))

    yield build
    forget()


@pytest.mark.parametrize(
    "edited",
    ["lab.py", "lab_helper.py", "lab_late.py", "at_import", "named.txt", "scans/case3_image.nii.gz.factor", None],
)
def test_an_edit_of_what_a_lambda_uses_gives_the_new_result(cases, start, lab, one_case_only, monkeypatch, edited):
    before = images(start(dataset(cases, lab())))
    if edited:
        Path(edited).write_text(Path(edited).read_text().replace("1", "20"))
    else:
        monkeypatch.setenv("LAB_FACTOR", "20")
    served = start(dataset(cases, lab()))
    assert isinstance(served, CachedDataset)
    assert torch.equal(images(served), images(dataset(cases, lab(), kind=Dataset)))
    assert not torch.equal(images(served), before)


def test_without_an_edit_one_large_case_is_computed_and_nothing_is_said(cases, start, lab, one_case_only, heard):
    def count(x):
        with Path("calls.txt").open("a") as file:
            file.write(".")
        return x

    Path("calls.txt").touch()
    images(start(dataset(cases, lab(), on_image(count))))
    assert len(Path("calls.txt").read_text()) == len(cases) + 1
    images(start(dataset(cases, lab(), on_image(count))))
    assert len(Path("calls.txt").read_text()) == len(cases) + 2
    assert not [event for event in heard if event.kind != "progress"]


def unseen_factor(x):
    """Its name is put together, so that no key holds the variable."""
    import os

    return x * float(os.environ["_".join(["UNSEEN", "FACTOR"])])


def test_a_stale_entry_retires_those_of_other_runs_cases_and_spares_a_live_run(cases, start, heard, monkeypatch):
    monkeypatch.setenv("UNSEEN_FACTOR", "1")
    live = start(dataset(cases, on_image(unseen_factor)))
    before = images(live)
    monkeypatch.setenv("UNSEEN_FACTOR", "2")
    assert torch.equal(images(start(dataset(cases[:2], on_image(unseen_factor)))), 2 * before[:2])
    assert torch.equal(images(start(dataset(cases, on_image(unseen_factor)))), 2 * before)
    assert heard.text.count("is built again for the training cases") == 1
    assert torch.equal(images(live), before)


def test_rounding_is_no_reason_to_build_again(cases, start, heard, monkeypatch):
    for factor in ("1", "1.0000002"):
        monkeypatch.setenv("UNSEEN_FACTOR", factor)
        assert isinstance(start(dataset(cases, on_image(unseen_factor))), CachedDataset)
    assert "built again" not in heard.text


def test_an_entry_does_not_hide_that_its_case_now_fails(cases, start, heard, monkeypatch):
    monkeypatch.setenv("UNSEEN_FACTOR", "1")
    start(dataset(cases, on_image(unseen_factor)))
    monkeypatch.delenv("UNSEEN_FACTOR")
    with pytest.raises(RuntimeError, match="applying transform"):
        start(dataset(cases, on_image(unseen_factor)))
    assert "can no longer be computed" in heard.text
