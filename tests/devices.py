"""Run `bt` on GPUs: real ones where the machine has them, and otherwise the stand-in of `tests/standin`."""

import os
from pathlib import Path

import pytest
import torch
from support import BOTH, bt, rows

from bundle_trainer import api

STANDIN = str(Path(__file__).parent / "standin")
# Taken before each test hides the GPUs.
REAL_GPUS, VISIBLE = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
CROP = {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, "label_key": "label", "spatial_size": [8, 8, 8]}
only_on_standin = pytest.mark.skipif(bool(REAL_GPUS), reason="only the stand-in can show this")


def with_standin(**variables):
    return {"PYTHONPATH": os.pathsep.join([STANDIN, os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep), **variables}


def gpus(count=1, **variables):
    """Return the environment of a machine with this many GPUs."""
    if count <= REAL_GPUS:
        return with_standin(CUDA_VISIBLE_DEVICES=VISIBLE or ",".join(map(str, range(count))), **variables)
    return with_standin(STANDIN=f"cuda:{count}", CUDA_VISIBLE_DEVICES="0,1,2,3", **variables)


def train(bundle, scans, *options, env, out="run", code=0):
    steady = ("--set", "network_def#dropout=0")  # What it draws depends on the device and the layout.
    return bt("train", bundle, "--data", scans, "--out", out, *steady, *options, env=env, code=code)


def losses(folder):
    return [row["train_loss"] for row in rows(Path(folder))]


def losses_on_cpu(bundle, scans):
    return losses(api.train(bundle, data=scans, device="cpu", set={"network_def#dropout": 0}).folder)


def log():
    return Path("run", "train.log").read_text()
