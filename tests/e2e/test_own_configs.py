"""A task that `bt` does not know is scored and predicted by the bundle's own configs, with the run's weights."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from support import COMMON, nested_config, network, record, snapshot, write_bundle

from bundle_trainer import api
from bundle_trainer.errors import BtError, InputError


def inference(weights="$@bundle_root + '/models/model.pt'"):
    steps = [{"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True}]
    dataset = {
        "_target_": "Dataset",
        "data": "$[{'image': each} for each in @images]",
        "transform": {"_target_": "Compose", "transforms": steps},
    }
    loader = {"_target_": "CheckpointLoader", "load_path": weights, "load_dict": {"model": "@network"}}
    return COMMON | {
        "output_dir": "$@bundle_root + '/eval'",
        "network": network(),
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "ThreadDataLoader", "dataset": dataset},
            "network": "@network",
            "postprocessing": {"_target_": "SaveImaged", "keys": "pred", "output_dir": "@output_dir"},
            "val_handlers": [loader] if weights else None,
        },
        "run": ["$@evaluator.run()"],
    }


def trained(scans, **options):
    bundle = write_bundle(Path("b").absolute(), nested_config())
    (bundle / "configs" / "inference.json").write_text(json.dumps(inference(**options)))
    return api.train(bundle, data=scans, task="unknown", out="run")


def test_the_bundles_evaluator_repeats_the_best_score_and_takes_other_cases(scans):
    run = trained(scans)
    assert api.evaluate(run).scores["mean"] == {"val_mean_dice": pytest.approx(record("run")["best"]["value"])}
    assert len(api.evaluate(run, data=scans).scores["cases"]) == 10
    assert "val_mean_dice" in Path("run/report.html").read_text()


def test_the_bundles_inference_writes_the_outputs_of_the_runs_weights(scans):
    run, images = trained(scans), sorted(scans.parent.glob("*_image.nii.gz"))[:2]
    before = snapshot("b")
    files = api.predict(run, images, out="out").files
    net = ConfigParser({"net": network()}).get_parsed_content("net").eval()
    net.load_state_dict(torch.load(run.model))
    for image, file in zip(images, sorted(files), strict=True):
        expected = net(torch.tensor(nib.load(image).get_fdata()).float()[None, None])[0].detach().movedim(0, -1)
        assert np.allclose(nib.load(file).get_fdata(), expected, atol=1e-5)
    assert snapshot("b") == before
    with pytest.raises(InputError, match="exists already"):
        api.predict(run, images, out="out")
    with pytest.raises(InputError, match="Drop --mirror"):
        api.predict(run, images, out="other", mirror=True)


def test_results_of_a_config_that_never_loads_the_weights_are_dropped(scans):
    run = trained(scans, weights=None)
    with pytest.raises(InputError, match="No network of the inference config had the weights"):
        api.predict(run, scans.parent / "case0_image.nii.gz", out="out")
    assert not list(Path("out").iterdir())


def test_an_image_that_ends_the_loaders_thread_does_not_pass_for_predicted(scans):
    Path("z.nii.gz").write_text("damaged")
    with pytest.raises(BtError, match=r"z\.nii\.gz"):
        api.predict(trained(scans), [scans.parent / "case0_image.nii.gz", "z.nii.gz"], out="out")
    assert not list(Path("out").iterdir())
