import pytest
from support import BOTH, LOAD, STATS, last_weights, nested_config, rows, write_bundle, write_scans

from bundle_trainer import api


@pytest.fixture
def bundle(tmp_path):
    """A bundle in which every optimisation for the CPU finds something to replace."""
    config = nested_config()
    spacing = {"_target_": "Spacingd", "keys": BOTH, "pixdim": [0.35, 0.35, 0.35], "mode": ["bilinear", "nearest"]}
    crop = {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [32, 32, 32]}
    config["train"] |= {"load": [*LOAD, spacing], "augment": [crop]}
    config["train"]["dataloader"]["num_workers"] = 1
    config["validate"]["evaluator"]["inferer"]["roi_size"] = [32, 32, 32]
    config["optimizer"]["_target_"] = "torch.optim.SGD"  # Adam would blow rounding up where a gradient is zero.
    return write_bundle(tmp_path / "b", config)


def losses(run):
    return [row["train_loss"] for row in run.metrics]


def units(run):
    return [line.partition("Speed: ")[2] for line in run.log.read_text().splitlines() if "Speed: " in line]


def test_safe_gives_the_losses_of_off_and_lists_what_it_did(bundle, scans):
    off = api.train(bundle, data=scans, speed="off")
    assert units(off) == [] and api.cache().entries == 0
    cold, warm = (api.train(bundle, data=scans) for _ in range(2))
    for unit in (
        "validation case is let go",
        "disk cache",
        "crop centres",
        "axis by axis",
        "argmax",
        "quicker routes",
        "no metadata inside",
        "batches without metadata",
        "folded",
    ):
        assert any(unit in line for line in units(cold)), unit
    assert rows(cold.folder) == rows(warm.folder) and last_weights(cold.folder) == last_weights(warm.folder)
    for found, expected in zip(rows(cold.folder), rows(off.folder), strict=True):
        assert found["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-5)
        assert found["val_mean_dice"] == pytest.approx(expected["val_mean_dice"], abs=1e-3)
    assert {"start-up", "data", "compute", "validation", "saving"} <= {
        name for name, s in cold.record.seconds.items() if s
    }


@pytest.mark.parametrize("reader", ["handler", "callback"])
def test_code_that_may_read_a_batchs_metadata_gets_it(scans, tmp_path, reader):
    config, seen = nested_config(), []

    class Looks:
        def on_batch_begin(self, loop):
            seen.append(loop.batch["image"].meta["filename_or_obj"])

    if reader == "handler":
        config["train"]["handlers"][2] = STATS | {"output_transform": "$lambda x: x[0]['image'].meta['dim'][0]"}
    callbacks = [Looks()] if reader == "callback" else []
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=1, callback=callbacks)
    assert "training batches without metadata" not in units(run) and (seen or reader == "handler")


def test_a_changed_scan_is_not_served_from_the_cache(nested, tmp_path):
    datalist = write_scans(tmp_path / "scans")
    before = api.train(nested, data=datalist, epochs=1, val_split=0)
    write_scans(tmp_path / "scans", size=14)
    after, uncached = (
        api.train(nested, data=datalist, epochs=1, val_split=0, speed=speed) for speed in ("safe", "off")
    )
    assert rows(after.folder) == rows(uncached.folder) != rows(before.folder)


def test_randomness_in_a_lambda_gives_the_losses_of_off(scans, tmp_path):
    config = nested_config()
    noise = {"_target_": "Lambdad", "keys": "image", "func": {"_target_": "RandGaussianNoise", "prob": 0.5, "std": 1}}
    config["train"]["load"] = [*LOAD, noise]
    config["train"]["dataset"]["_target_"] = "Dataset"
    config["validate"]["preprocessing"]["transforms"] = LOAD
    bundle = write_bundle(tmp_path / "b", config)
    assert losses(api.train(bundle, data=scans)) == pytest.approx(losses(api.train(bundle, data=scans, speed="off")))


@pytest.mark.long
def test_ranks_get_the_new_result_of_the_bundles_own_code(scans, tmp_path, monkeypatch):
    config = nested_config()
    # Only one case changes, and no key holds the variable.
    code = "$lambda x: x * float(os.getenv('_'.join('AB'))) if 'case1_' in x.meta['filename_or_obj'] else x"
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": "image", "func": code}]
    bundle = write_bundle(tmp_path / "b", config)

    def train(factor, **options):
        monkeypatch.setenv("A_B", factor)
        return losses(api.train(bundle, data=scans, epochs=1, val_split=0, **options))

    train("1")
    warm = train("-5", procs=2)
    assert api.cache().entries
    api.cache(clear=True)
    assert warm == train("-5", procs=2)


@pytest.mark.parametrize("kind", ["CacheDataset", "PersistentDataset"])
def test_the_bundles_own_cache_behind_the_disk_cache_gives_the_losses_of_off(scans, tmp_path, kind):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x * 2"}]
    config["train"]["dataset"] |= {"_target_": kind} | ({"cache_dir": "kept"} if kind == "PersistentDataset" else {})
    bundle = write_bundle(tmp_path / "b", config)
    run = api.train(bundle, data=scans, workers=1)
    assert "disk cache for the training cases, up to the bundle's own code" in units(run)
    assert not any("training workers that last" in line for line in units(run))
    assert losses(run) == pytest.approx(losses(api.train(bundle, data=scans, speed="off")))


@pytest.mark.parametrize("labels", [{}, {"regions": "box=1"}])
def test_a_planned_bundle_is_cached_whole_and_its_workers_last(scans, monkeypatch, labels):
    from bundle_trainer.training.cache.dataset import CachedDataset

    is_current, checks = CachedDataset.is_current, []

    def noting(self, files):
        checks.append((is_current(self, files), files, len(self.rest)))
        return checks[-1][0]

    monkeypatch.setattr(CachedDataset, "is_current", noting)
    told = units(api.train(data=scans, epochs=2, workers=1, set={"steps_per_epoch": 2}, **labels))
    for side in ("training", "validation"):
        assert {f"disk cache for the {side} cases", f"{side} workers that last while their dataset stays the same"} <= {
            *told
        }
    assert set(checks) == {(True, False, 0)}


@pytest.mark.parametrize("fault", [{"BT_CACHE_DIR": "/dev/null/cache"}, {"BT_CACHE_LIMIT": "1kB"}])
def test_without_a_usable_cache_training_goes_on_with_a_notice(nested, scans, monkeypatch, heard, fault):
    expected = rows(api.train(nested, data=scans, speed="off").folder)
    for name, value in fault.items():
        monkeypatch.setenv(name, value)
    assert rows(api.train(nested, data=scans, on_event=heard).folder) == expected
    assert heard.text.count("The cache in") == 1


def test_max_trains_and_resumes_on_the_cpu(nested, scans):
    run = api.resume(api.train(nested, data=scans, speed="max"), epochs=3)
    assert "fused optimizers" in units(run) and run.metrics[-1]["train_loss"] < run.metrics[0]["train_loss"]


def test_validation_gets_no_more_workers_than_its_scans_leave_room_for(nested, scans, monkeypatch):
    from bundle_trainer.training.speed import loading

    case = 2 * 4 * 12**3
    monkeypatch.setattr(loading, "_MOST_WAITING", 3 * case)
    told = units(api.train(nested, data=scans, workers=2, epochs=1))
    assert "2 training workers in place of 0" in told and "1 validation workers in place of 0" in told


def test_no_more_cases_are_prepared_at_once_than_slurm_gives_memory_for(nested, tmp_path, monkeypatch):
    from bundle_trainer.training.speed import caching

    monkeypatch.setattr(caching, "cores_of_rank", lambda _: 8)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3")
    run = api.train(nested, data=write_scans(tmp_path / "large", size=30), epochs=1, val_split=0)
    assert "caching with 2 threads" in units(run)
