"""The cache gives what the bundle would: with randomness that is hidden, and after edits that no argument shows."""

import importlib
import json
import os
import pickle
import random
import shutil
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
from sameness import assert_same
from support import BOTH, write_scans

from bundle_trainer import api
from bundle_trainer.autoconfig.template.scripts import sampling, transforms
from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.data.case import Split
from bundle_trainer.data.fingerprints import fingerprint
from bundle_trainer.events import listening
from bundle_trainer.rewriting.cases import DEFERRED
from bundle_trainer.training.cache import keys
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

    def start(dataset, parser=None):
        record = SimpleNamespace(bundle=Path("bundle"), compute=SimpleNamespace(procs=1))
        context = SimpleNamespace(record=record, ranks=Ranks(60), run=SimpleNamespace(split=Split()))
        context.config = Config(parser.written if parser else {})
        context.built = parser.ref_resolver.resolved_content if parser else {}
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


def parsed(**config):
    parser = ConfigParser(config)
    parser.written = config
    return parser


def expression(text, **ids):
    return parsed(it=text, **ids).get_parsed_content("it")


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
def test_hidden_randomness_is_drawn_once_in_each_run_by_the_bundles_own_cache(cases, start, way):
    step = HIDDEN[way](1.0)
    served, other = (start(dataset(cases, step)) for _ in range(2))
    assert type(served) is CacheDataset and api.cache().entries == len(cases)
    assert torch.equal(images(served), images(served)) and not torch.equal(images(served), images(other))


@pytest.mark.parametrize("kind", [partial(Deferred, cache_rate=0.5), partial(PersistentDataset, cache_dir=None)])
def test_own_code_runs_each_time_for_a_case_that_the_bundle_does_not_cache(cases, start, kind):
    fires = iter([False] * 4 + [True] * 100)
    served = start(dataset(cases, on_image(lambda x: x + torch.rand(1) if next(fires) else x), kind=kind))
    assert len({served[3]["image"].sum().item() for _ in range(8)}) > 2


def test_a_transform_of_monais_that_draws_without_saying_so_is_found(cases, start, heard):
    own = dataset(cases, DiscardAddGuidanced("image", probability=SELDOM), kind=Dataset)
    assert start(own) is own and "not used for the training cases" in heard.text and "random" in heard.text


@pytest.mark.parametrize("kind", [Deferred, partial(Deferred, hash_as_key=True), PersistentDataset])
def test_the_bundles_own_cache_goes_on_from_the_stock_steps_on_the_disk(cases, start, monkeypatch, kind):
    calls = []

    def build(kind, run):
        kind = partial(kind, cache_dir=run) if kind is PersistentDataset else kind
        once, always = (on_image(lambda x, name=name: calls.append(name) or x + 1) for name in ("once", "always"))
        return dataset(cases, mt.Flipd(BOTH), once, mt.Compose([always]), kind=kind)

    expected = build(kind, "stock")[1]
    images(start(build(kind, "first")))
    load, loaded = mt.LoadImaged.__call__, []
    monkeypatch.setattr(mt.LoadImaged, "__call__", lambda self, case: loaded.append(case) or load(self, case))
    calls.clear()
    served = start(build(kind, "second"))
    assert_same(served[1], expected)
    assert all(torch.equal(served[1]["image"], expected["image"]) for _ in range(2))
    assert len(loaded) == 1, "only the proof reads a scan"
    assert (calls.count("once"), calls.count("always")) == (1 if kind is PersistentDataset else len(cases), 3)


def test_two_results_for_one_case_are_found(cases, start, heard, monkeypatch):
    monkeypatch.setattr(mt.Flip, "__call__", lambda self, x, lazy: x + np.random.default_rng().random())
    own = dataset(cases, mt.Flipd("image"))
    assert start(own) is own and "two different results" in heard.text


def test_the_proof_leaves_every_generator_alone(cases, start, monkeypatch):
    def states():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist(), mt.Randomizable.R.get_state())
        )

    def draw(self, x, lazy):
        return mt.RandGaussianNoise(1)(x) + torch.rand(1) + np.random.rand() + random.random()

    monkeypatch.setattr(mt.Flip, "__call__", draw)
    own, before = dataset(cases, mt.Flipd("image"), kind=Dataset), states()
    assert start(own) is own and states() == before


LAB = """
from pathlib import Path
import lab_helper
AT_IMPORT = float(Path("at_import").read_text())
def scale(x):
    return x * AT_IMPORT * 1
def of_case(x):
    if "case3" in x.meta["filename_or_obj"] and Path("_".join("ab")).exists():
        x = x + 1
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
    [
        "lab.py",
        "lab_helper.py",
        "lab_late.py",
        "at_import",
        "named.txt",
        "scans/case3_image.nii.gz.factor",
        "a_b",
        None,
    ],
)
def test_an_edit_of_what_a_lambda_uses_gives_the_new_result(cases, start, lab, monkeypatch, edited):
    before = images(start(dataset(cases, lab())))
    if edited:
        Path(edited).touch()
        Path(edited).write_text(Path(edited).read_text().replace("1", "20"))
    else:
        monkeypatch.setenv("LAB_FACTOR", "20")
    after = images(start(dataset(cases, lab())))
    assert torch.equal(after, images(dataset(cases, lab(), kind=Dataset))) and not torch.equal(after, before)


def test_a_change_to_an_id_that_a_lambda_refers_to_gives_the_new_result(cases, start):
    def served(factor):
        parser = parsed(it="$lambda x: x * @factor", factor=factor)
        return images(start(dataset(cases, on_image(parser.get_parsed_content("it"))), parser))

    assert torch.equal(2 * served(1), served(2))


def test_a_run_spares_the_entries_of_a_live_one_and_fails_where_its_own_code_does(cases, start, monkeypatch):
    def build():
        return dataset(cases, on_image(lambda x: x * float(os.environ["_".join(["UNSEEN", "FACTOR"])])))

    monkeypatch.setenv("UNSEEN_FACTOR", "1")
    before = images(live := start(build()))
    monkeypatch.setenv("UNSEEN_FACTOR", "2")
    assert torch.equal(images(start(build())), 2 * before) and torch.equal(images(live), before)
    monkeypatch.delenv("UNSEEN_FACTOR")
    with pytest.raises(RuntimeError, match="applying transform"):
        start(build())


def test_the_label_functions_that_bt_writes_are_cached_by_their_text(cases, start):
    def served(*texts):
        parser = parsed(steps=[{"_target_": "Lambdad", "keys": "label", "func": text} for text in texts])
        steps = parser.get_parsed_content("steps")
        found = start(dataset(cases, *steps), parser)
        assert_same(found[0], dataset(cases, *steps, kind=Dataset)[0])
        return found

    written = [
        served(code.encode_overlapping([0, 1])),
        served(code.encode_overlapping([1, 0])),
        served(code.encode_regions([[1], [0, 1]])),
        served(code.encode_regions([[1], [0, 1]]), code.LENT_BACKGROUND[0]),
        served(code.encode_regions([[1], [0, 1]]), *code.LENT_BACKGROUND),
    ]
    assert len({each.keys[0] for each in written}) == len(written) and not any(each.rest for each in written)
    assert type(served(code.encode_overlapping([0, 1]) + " * 2")) is CacheDataset
    assert code.is_label_function(code.encode_class([3, -1])) and not code.is_label_function("$lambda x: x[@first:]")


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A planned bundle's script under another name, and a function that builds its transform as a new run would."""
    file = Path(shutil.copy(transforms.__file__, tmp_path / "planned_steps.py"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build():
        sys.modules.pop(file.stem, None)
        return importlib.import_module(file.stem).ScaleChannelIntensityd("image", [{"low": 0, "high": 1}])

    yield file, build
    sys.modules.pop(file.stem, None)


def test_a_planned_bundles_script_is_cached_until_it_is_edited(cases, start, script, monkeypatch):
    file, build = script
    served = start(dataset(cases, build()))
    assert isinstance(served, CachedDataset) and not served.rest
    before = images(served)
    file.write_text(file.read_text().replace("return 4 *", "return float(__import__('os').environ['TOP']) *"))
    for top in (8, 16):
        monkeypatch.setenv("TOP", str(top))
        assert torch.equal(images(start(dataset(cases, build()))), before * top / 4)


def test_the_scripts_that_bt_writes_today_will_be_known_to_later_releases():
    """After a change to one of them, add its new fingerprint."""
    assert {fingerprint(Path(each.__file__)) for each in (sampling, transforms)} <= set(keys._RELEASED_SCRIPTS)


@pytest.mark.parametrize(
    ("factor", "notice"), [(1.0000002, None), (2, "now give another result"), (None, "can no longer be computed")]
)
def test_an_entry_is_not_used_once_a_patch_of_monai_does_more_than_round(
    cases, start, heard, monkeypatch, factor, notice
):
    start(dataset(cases, mt.Flipd("image"), kind=Dataset))
    flip = mt.Flip.__call__
    monkeypatch.setattr(mt.Flip, "__call__", lambda self, x, lazy: flip(self, x, lazy) * factor)
    own = dataset(cases, mt.Flipd("image"), kind=Dataset)
    assert (start(own) is own) == bool(notice)
    assert notice in heard.text if notice else "not used" not in heard.text
