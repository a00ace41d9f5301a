import gc
import os
from pathlib import Path

import pytest
from forked import Forked
from support import flat_config, nested_config, overlay, write_bundle, write_scans

# The tests' tensors are too small to gain from threads, and the suite runs on every core.
os.environ["OMP_NUM_THREADS"] = "1"
REAL_DATA = Path(os.environ.get("BT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")).absolute()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and MONAI. Leave their million objects out of every search for garbage, as `bt` does."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """A run that tests share is trained before `_isolated` applies, and must stay out of the user's cache too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BT_CACHE_DIR", str(tmp_path_factory.mktemp("shared_cache")))
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("BT_SEED", "BT_DETERMINISTIC", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("set BT_TEST_DATA to the folder of real scans")
    return REAL_DATA


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """A datalist of ten tiny cases. Shared, so never changed."""
    return write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="session")
def forked():
    """`bt` at a fraction of its cost. Only a test of how a process starts or is signalled needs `support.bt`."""
    with Forked() as command:
        yield command


@pytest.fixture
def nested(tmp_path):
    return write_bundle(tmp_path / "nested", nested_config(), multi_gpu=overlay())


@pytest.fixture
def flat(tmp_path):
    return write_bundle(tmp_path / "flat", flat_config(), suffix="yaml")


@pytest.fixture
def heard():
    """A listener for `on_event` that keeps what it is told."""

    class Heard(list):
        __call__ = list.append

        def __bool__(self):
            return True

        @property
        def text(self):
            return "\n".join(event.text for event in self)

    return Heard()
