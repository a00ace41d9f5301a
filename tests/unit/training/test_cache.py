import gc
import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import monai.transforms as mt
import numpy as np
import pytest
import torch
from monai.data import CacheDataset, Dataset
from sameness import assert_same
from support import BOTH, write_scans

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.errors import TrainingError
from bundle_trainer.training.cache import entry, keys
from bundle_trainer.training.cache.dataset import CachedDataset
from bundle_trainer.training.cache.keys import Unkeyable, code_key
from bundle_trainer.training.cache.store import Store
from bundle_trainer.training.speed import caching
from bundle_trainer.training.speed.cuda import fits_on_device


@pytest.fixture
def cases(tmp_path):
    datalist = write_scans(tmp_path / "scans", count=3)
    listed = json.loads(datalist.read_text())["training"]
    return [{key: str(datalist.parent / case[key]) for key in BOTH} | {"box": [[1, 2.5]]} for case in listed]


@pytest.fixture
def store():
    store = Store.default()
    store.create()
    return store


def dataset(cases, *more, pixdim=0.8, kind=Dataset):
    fixed = [mt.LoadImaged(BOTH, ensure_channel_first=True), mt.Flipd(BOTH), mt.Spacingd(BOTH, pixdim, mode="nearest")]
    return kind(cases, mt.Compose([*fixed, *more]))


def test_a_hit_equals_a_miss_and_stock_with_metadata_and_inversion(cases, store):
    stock, again = dataset(cases), dataset(cases)
    miss = CachedDataset(dataset(cases), store, "")[0]
    hit = CachedDataset(again, store, "")
    assert hit.is_stored(0) and not hit.is_stored(1)
    assert_same(miss, stock[0])
    assert_same(hit[0], stock[0])
    assert_same(again.transform.inverse(hit[0]), stock.transform.inverse(stock[0]))


@pytest.mark.parametrize(
    "crop",
    [
        lambda: mt.RandCropByPosNegLabeld(BOTH, "label", 4, num_samples=3, image_key="image"),
        lambda: mt.RandCropByPosNegLabeld(BOTH, "label", 4, num_samples=3),
        lambda: mt.RandCropByLabelClassesd(BOTH, "label", 4, num_classes=2, num_samples=3),
    ],
)
@pytest.mark.parametrize("held", [False, True])
def test_listed_places_give_the_stock_crops(cases, store, crop, held):
    stock, cached = dataset(cases, crop()), CachedDataset(dataset(cases, crop()), store, "")
    assert cached.lists_places
    if held:
        cached.hold_on(torch.device("cpu"))
    for seed in range(3):
        for each in (stock, cached):
            each.transform.set_random_state(seed)
        assert_same(cached[1], stock[1])


def test_a_crop_that_searches_the_label_itself_gets_it_in_its_own_type(cases, store):
    crop = partial(mt.RandCropByPosNegLabeld, BOTH, "label", 4, 0, 1, 3, fg_indices_key="no", bg_indices_key="none")
    stock, cached = dataset(cases, crop()), CachedDataset(dataset(cases, crop()), store, "")
    for each in (stock, cached):
        each.transform.set_random_state(0)
    assert_same(cached[1], stock[1])


@pytest.mark.parametrize(("factor", "stored_as"), [(255, torch.uint8), (-300, torch.int16), (0.5, torch.float32)])
@pytest.mark.parametrize("then", [lambda: [], lambda: [mt.RandSpatialCropd(BOTH, 4)], lambda: [mt.RandFlipd(BOTH, 1)]])
def test_a_label_is_stored_in_the_smallest_type_that_holds_it_and_comes_back_as_it_was(
    cases, store, factor, stored_as, then
):
    stock, own = (dataset(cases, mt.ScaleIntensityd("label", None, None, factor - 1), *then()) for _ in range(2))
    cached = CachedDataset(own, store, "")
    for each in (stock, cached):
        each.transform.set_random_state(0)
    assert_same(cached[0], stock[0])
    assert cached.prepared(0)["label"].dtype == stored_as and cached[0]["label"].dtype == torch.float32


def test_of_a_held_case_only_the_crop_is_copied_and_may_be_written_to(cases, store):
    cached = CachedDataset(dataset(cases, mt.RandSpatialCropd(BOTH, 4)), store, "")
    cached.hold_on(torch.device("cpu"))
    for _ in range(30):
        image = cached[0]["image"]
        assert image.untyped_storage().nbytes() == 4 * 4**3 and image.all() and len(image.applied_operations) == 3
        image.zero_()


def test_cases_are_held_on_a_device_only_where_they_fit(cases, store):
    cached = CachedDataset(dataset(cases, mt.RandFlipd(BOTH)), store, "")
    list(map(cached.prepared, range(3)))
    assert fits_on_device(cached, 10**9) and not fits_on_device(cached, 10**4)


@pytest.mark.parametrize("pixdim", [0.8, 0.15])
def test_writing_into_an_item_does_not_reach_the_cache(cases, store, pixdim):
    cached = CachedDataset(dataset(cases, pixdim=pixdim), store, "")
    cached[0]["image"].zero_()
    assert cached[0]["image"].any()


def test_the_key_covers_files_transforms_and_scripts(cases, store, tmp_path):
    def key(**options):
        return CachedDataset(dataset(cases, **options), store, code_key(tmp_path)).keys[0]

    found = [key(), key(pixdim=0.9)]
    assert key() == found[0]
    (tmp_path / "script.py").write_text("x = 1")
    found.append(key())
    before = os.stat(cases[0]["label"])  # noqa: PTH116
    with open(cases[0]["label"], "r+b") as file:  # noqa: PTH123
        file.write(b"\0")
    os.utime(cases[0]["label"], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({*found, key()}) == 4


def test_the_key_covers_bts_own_code_wherever_it_lies(tmp_path, monkeypatch):
    package = shutil.copytree(
        Path(bundle_trainer.__file__).parent, tmp_path / "package", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(keys, "_PACKAGE", package)
    (package / "moved_here").mkdir()
    found = [code_key(tmp_path / "bundle")]
    for name in ("tensors.py", "compat/nibabel.py", "data/grid.py", "moved_here/reader.py"):
        with (package / name).open("a") as file:
            file.write("edited = True\n")
        keys._installed_code.cache_clear()  # As in a new process.
        found.append(code_key(tmp_path / "bundle"))
    assert len(set(found)) == len(found) and code_key(tmp_path / "bundle") == found[-1]


def test_lazy_transforms_are_left_alone(cases, store):
    with pytest.raises(Unkeyable):
        CachedDataset(Dataset(cases, mt.Compose([mt.LoadImaged(BOTH)], lazy=True)), store, "")


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-500], lambda data: data[:-900] + b"\1" * 900])
def test_a_damaged_entry_is_rebuilt(cases, store, damage):
    first = CachedDataset(dataset(cases), store, "")
    expected, path = first[0]["label"].clone(), store.path(first.keys[0])
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    assert torch.equal(CachedDataset(dataset(cases), store, "")[0]["label"], expected) and path.read_bytes() == sound


def test_runs_that_write_the_same_entries_at_once_agree(cases, store):
    with ThreadPoolExecutor(4) as pool:
        items = list(pool.map(lambda _: CachedDataset(dataset(cases), store, "")[0], range(8)))
    assert all(torch.equal(item["image"], items[0]["image"]) for item in items)
    assert [path.suffix for path in store.folder.iterdir()] == [".case"]


def test_the_limit_evicts_the_longest_unused_and_never_this_runs_own(cases, store):
    old = CachedDataset(dataset(cases[:2]), store, "old")
    old[0], old[1]
    os.utime(store.path(old.keys[1]), (0, 0))
    size = store.path(old.keys[0]).stat().st_size
    new = CachedDataset(dataset(cases), Store(store.folder, int(2.5 * size)), "new")
    new[0]
    assert [store.path(key).exists() for key in old.keys] == [True, False]
    new[1]
    assert_same(new[2], dataset(cases)[2])
    assert {path.stem for path in store.entries()} == set(new.keys[:2]) and b"limit" in new.trouble.value


def test_a_folder_that_vanishes_costs_only_time(cases, store):
    cached = CachedDataset(dataset(cases), store, "")
    shutil.rmtree(store.folder)
    assert_same(cached[0], dataset(cases)[0])
    assert b"cannot be written" in cached.trouble.value


def test_the_cache_is_private_and_clearing_spares_other_files(cases, store):
    CachedDataset(dataset(cases), store, "")[0]
    (store.folder / "notes.txt").touch()
    assert store.folder.stat().st_mode & 0o777 == 0o700
    assert (api.cache().entries, api.cache(clear=True).entries) == (1, 0)
    assert (store.folder / "notes.txt").exists()


def test_many_cases_are_cached_by_processes_which_name_a_case_that_fails(cases, store, monkeypatch):
    monkeypatch.delattr(caching, "_threads")
    many = [case | {"copy": number} for number in range(6) for case in cases]
    waiting, alone = partial(CacheDataset, runtime_cache="threads"), SimpleNamespace(size=1, rank=0)
    cached = CachedDataset(original := dataset(many, kind=waiting), store, "")
    assert cached.may_fork
    caching.fill(cached, original, alone, cores=2)
    assert all(map(cached.is_stored, range(len(many))))
    assert_same(cached[17], dataset(many)[17])

    store.clear()
    os.truncate(cases[1]["image"], 10)
    with pytest.raises(TrainingError, match=f"LoadImaged failed on .*{cases[1]['image'].rpartition('/')[2]}"):
        caching.fill(cached, original, alone, cores=2)


def test_what_may_use_the_gpu_is_not_forked(cases, store):
    direct = Dataset(cases, mt.Compose([mt.LoadImaged(BOTH)]))
    direct.transform.transforms[0]._loader.readers[-1].to_gpu = True
    assert not CachedDataset(direct, store, "").may_fork


def test_a_caching_process_that_dies_is_an_error_and_no_hang(cases, store, monkeypatch):
    many = dataset(cases * 6, kind=partial(CacheDataset, runtime_cache="threads"))
    monkeypatch.setattr(CachedDataset, "prepared", lambda self, index: index == 3 and os._exit(1))
    with pytest.raises(TrainingError, match="process died"):
        caching.fill(CachedDataset(many, store, ""), many, SimpleNamespace(size=1, rank=0), cores=2)


def test_a_case_is_let_go_without_a_garbage_collection(tmp_path):
    gc.disable()
    try:
        image = np.ones(2**20, np.float32)
        written = weakref.ref(image)
        (tmp_path / "case").write_bytes(b"".join(entry.encode({"image": image})))
        image = entry.read(tmp_path / "case", verify=True)["image"]
        mapping = weakref.ref(image.base)
        del image
        assert written() is None and mapping() is None
    finally:
        gc.enable()
