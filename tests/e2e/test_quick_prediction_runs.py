"""`bt predict` and `bt evaluate` give the same with their quick ways and without."""

from unittest import mock

import nibabel as nib
import numpy as np
import pytest
from support import BOTH, LOAD, nested_config, write_bundle

from bundle_trainer import api
from bundle_trainer.inference import backend


def test_streamed_masks_and_scores_equal_those_of_monais_own_steps(tmp_path, scans):
    config = nested_config()
    config["train"]["load"] = [
        *LOAD,
        {"_target_": "Orientationd", "keys": BOTH, "axcodes": "SLP"},
        {"_target_": "Spacingd", "keys": BOTH, "pixdim": [0.7, 1.1, 0.9], "mode": ["bilinear", "nearest"]},
    ]
    run = api.train(write_bundle(tmp_path / "b", config), data=scans, epochs=6)
    masks, streamed = {}, {}
    for speed in ("safe", "off"):
        with mock.patch.object(backend, "slabs", wraps=backend.slabs) as slabs:
            files = api.predict(run.folder, scans, out=speed, speed=speed).files
        masks[speed], streamed[speed] = np.array([nib.load(file).get_fdata() for file in files]), slabs.call_count
    assert streamed == {"safe": 10, "off": 0}
    assert 0.01 < masks["off"].mean() < 0.5 and np.count_nonzero(masks["safe"] != masks["off"]) <= 1
    quick, plain = (api.evaluate(run.folder, speed=speed).scores["mean"] for speed in ("safe", "off"))
    assert quick == pytest.approx(plain, rel=1e-4)
