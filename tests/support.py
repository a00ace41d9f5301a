"""Tiny bundles in the zoo's layouts, tiny scans, and a way to run the real `bt`."""

import hashlib
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import yaml

BT = [sys.executable, "-m", "bundle_trainer"]
BOTH = ["image", "label"]


def bt(*arguments, code=0, cwd=None, env=None):
    """Run `bt` and check its exit code. No failure may show a traceback."""
    done = subprocess.run(
        [*BT, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=os.environ | (env or {}), timeout=600
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr and "bug in `bt`" not in done.stderr, done.stderr
    return done


def start_bt(*arguments, **options):
    return subprocess.Popen(
        [*BT, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def write_scans(folder, count=10, name="case{}", size=12):
    """Write noisy volumes with one bright box each, and return their Decathlon datalist."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    cases = []
    for number in range(count):
        label = np.zeros((size,) * 3, np.uint8)
        x, y, z = random.integers(1, size - 6, 3)
        label[x : x + 5, y : y + 4 + number % 3, z : z + 5] = 1
        image = (label + random.normal(0, 0.4, label.shape)).astype(np.float32)
        cases.append({key: f"{name.format(number)}_{key}.nii.gz" for key in BOTH})
        for key, voxels in zip(BOTH, (image, label), strict=True):
            nib.save(nib.Nifti1Image(voxels, np.eye(4)), folder / cases[-1][key])
    (folder / "dataset.json").write_text(json.dumps({"training": cases}))
    return folder / "dataset.json"


def swap_labels(folder):
    """Make each mask's box the background and the rest the box. A second call undoes it, byte for byte."""
    for file in folder.glob("*_label.nii.gz"):
        nib.save(nib.Nifti1Image(1 - np.asarray(nib.load(file).dataobj), np.eye(4)), file)


def zero_block(file):
    """Zero the start of the largest tensor in a file of torch's, which torch still loads."""
    with zipfile.ZipFile(file) as archive:
        tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
        start = max(tensors, key=lambda entry: entry.file_size).header_offset + 256
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(bytes(512))


def network(**changes):
    return {
        "_target_": "UNet",
        "spatial_dims": 3,
        "in_channels": 1,
        "out_channels": 2,
        "channels": [4, 8],
        "strides": [2],
        "num_res_units": 1,
        "norm": "batch",
        "dropout": 0.1,
    } | changes


LOAD = [{"_target_": "LoadImaged", "keys": BOTH}, {"_target_": "EnsureChannelFirstd", "keys": BOTH}]
AUGMENT = [
    {"_target_": "RandSpatialCropd", "keys": BOTH, "roi_size": [8, 8, 8]},
    {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1.0},
]
POST = {"_target_": "AsDiscreted", "keys": ["pred", "label"], "argmax": [True, False], "to_onehot": 2}
DICE = {
    "_target_": "MeanDice",
    "include_background": False,
    "output_transform": "$monai.handlers.from_engine(['pred', 'label'])",
}
STATS = {"_target_": "StatsHandler", "output_transform": "$monai.handlers.from_engine(['loss'], first=True)"}
COMMON = {
    "imports": ["$import glob", "$import os"],
    "bundle_root": "/an/authors/path",
    "dataset_dir": "/an/authors/data",
    "images": "$sorted(glob.glob(@dataset_dir + '/*_image.nii.gz'))",
    "pairs": "$[{'image': i, 'label': i.replace('_image.', '_label.')} for i in @images]",
    "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
    "loss": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
}


def nested_config():
    """The layout of most of the zoo: `train` and `validate` blocks, and a saver that aims at the bundle's weights."""
    return COMMON | {
        "ckpt_dir": "$@bundle_root + '/models'",
        "output_dir": "$@bundle_root + '/eval'",
        "epochs": 2,
        "val_interval": 1,
        "network_def": network(),
        "network": "$@network_def.to(@device)",
        "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.02},
        "lr_scheduler": {
            "_target_": "torch.optim.lr_scheduler.CosineAnnealingLR",
            "optimizer": "@optimizer",
            "T_max": "@epochs",
        },
        "train": {
            "load": LOAD,
            "augment": AUGMENT,
            "preprocessing": {"_target_": "Compose", "transforms": "$@train#load + @train#augment"},
            "dataset": {"_target_": "CacheDataset", "data": "$@pairs[:-2]", "transform": "@train#preprocessing"},
            "dataloader": {"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 2, "shuffle": True},
            "handlers": [
                {"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"},
                {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": "@val_interval"},
                STATS,
                {"_target_": "TensorBoardStatsHandler", "log_dir": "@output_dir", "iteration_log": False},
            ],
            "trainer": {
                "_target_": "SupervisedTrainer",
                "device": "@device",
                "max_epochs": "@epochs",
                "train_data_loader": "@train#dataloader",
                "network": "@network",
                "loss_function": "@loss",
                "optimizer": "@optimizer",
                "train_handlers": "@train#handlers",
                "amp": True,
            },
        },
        "validate": {
            "preprocessing": {"_target_": "Compose", "transforms": "%train#load"},
            "dataset": {"_target_": "CacheDataset", "data": "$@pairs[-2:]", "transform": "@validate#preprocessing"},
            "dataloader": {"_target_": "DataLoader", "dataset": "@validate#dataset", "batch_size": 1},
            "handlers": [
                {
                    "_target_": "CheckpointSaver",
                    "save_dir": "@ckpt_dir",
                    "save_dict": {"model": "@network"},
                    "save_key_metric": True,
                    "key_metric_filename": "model.pt",
                }
            ],
            "evaluator": {
                "_target_": "SupervisedEvaluator",
                "device": "@device",
                "val_data_loader": "@validate#dataloader",
                "network": "@network",
                "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8, 8, 8], "sw_batch_size": 8},
                "postprocessing": POST,
                "key_val_metric": {"val_mean_dice": DICE},
                "val_handlers": "@validate#handlers",
            },
        },
        "initialize": ["$monai.utils.set_determinism(seed=123)"],
        "run": ["$@train#trainer.run()"],
    }


def overlay(keep=-2):
    """A multi-GPU overlay as the zoo writes them: NCCL, CUDA, and handlers cut by position."""
    sampler = {"_target_": "DistributedSampler", "even_divisible": True}
    return {
        "device": "$torch.device('cuda:' + os.environ['LOCAL_RANK'])",
        "network": {
            "_target_": "torch.nn.parallel.DistributedDataParallel",
            "module": "$@network_def.to(@device)",
            "device_ids": ["@device"],
        },
        "train#dataloader#sampler": sampler | {"dataset": "@train#dataset", "shuffle": True},
        "train#dataloader#shuffle": False,
        "train#trainer#train_handlers": f"$@train#handlers[: {keep} if dist.get_rank() > 0 else None]",
        "validate#dataloader#sampler": sampler | {"dataset": "@validate#dataset", "shuffle": False},
        "validate#evaluator#val_handlers": "$None if dist.get_rank() > 0 else @validate#handlers",
        "initialize": [
            "$import torch.distributed as dist",
            "$dist.init_process_group(backend='nccl')",
            "$torch.cuda.set_device(@device)",
            "$monai.utils.set_determinism(seed=123)",
        ],
        "finalize": ["$dist.destroy_process_group()"],
    }


def flat_config():
    """Flat ids of unusual names, the run id `training`, a loader of its own, and no overlay."""
    return COMMON | {
        "num_epochs": 2,
        "size": 2,
        "rate": 0.02,
        "start": "$@bundle_root + '/models/model.pt'",
        "net": network(),
        "opt": {"_target_": "torch.optim.SGD", "params": "$@net.parameters()", "lr": "@rate", "momentum": 0.9},
        "fit_cases": "$@pairs[:-2]",
        "fit_set": {"_target_": "Dataset", "data": "@fit_cases", "transform": LOAD + AUGMENT},
        "fit_loader": {"_target_": "ThreadDataLoader", "dataset": "@fit_set", "batch_size": "@size", "repeats": 2},
        "test_set": {"_target_": "Dataset", "data": "$@pairs[-2:]", "transform": LOAD},
        "scorer": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@test_set"},
            "network": "@net",
            "postprocessing": POST,
            "key_val_metric": {"dice": DICE},
        },
        "fitter": {
            "_target_": "SupervisedTrainer",
            "device": "@device",
            "max_epochs": "@num_epochs",
            "train_data_loader": "@fit_loader",
            "network": "@net",
            "loss_function": "@loss",
            "optimizer": "@opt",
            "train_handlers": [
                {
                    "_target_": "CheckpointLoader",
                    "_disabled_": "$not os.path.exists(@start)",
                    "load_path": "@start",
                    "load_dict": {"model": "@net"},
                },
                {"_target_": "ValidationHandler", "validator": "@scorer", "interval": 50},
                {
                    "_target_": "CheckpointSaver",
                    "save_dir": "./results",
                    "save_dict": {"net": "@net"},
                    "save_final": True,
                },
                STATS,
            ],
        },
        "training": ["$monai.utils.set_determinism(seed=7)", "$@fitter.run()"],
    }


def write_bundle(root, config, *, suffix="json", multi_gpu=None, scripts=None):
    """Write a bundle. `scripts` is the source of its `scripts` package."""
    (root / "configs").mkdir(parents=True)
    config = json.loads(json.dumps(config))
    if scripts:
        (root / "scripts").mkdir()
        (root / "scripts" / "__init__.py").write_text(scripts)
        config["imports"] = [*config.get("imports", []), "$import scripts"]
    dump = json.dumps if suffix == "json" else lambda content: yaml.safe_dump(content, sort_keys=False)
    (root / "configs" / f"train.{suffix}").write_text(dump(config))
    if multi_gpu:
        (root / "configs" / f"multi_gpu_train.{suffix}").write_text(dump(multi_gpu))
    formats = {
        "inputs": {"image": {"type": "image", "num_channels": 1, "spatial_shape": [8, 8, 8]}},
        "outputs": {
            "pred": {"format": "segmentation", "num_channels": 2, "channel_def": {"0": "background", "1": "box"}}
        },
    }
    metadata = {"name": "Tiny", "version": "1.0", "description": "Finds boxes.", "network_data_format": formats}
    (root / "configs" / "metadata.json").write_text(json.dumps(metadata))
    return root


def with_handler(config, name, **arguments):
    """Add a handler from the bundle's scripts to a nested config, where no overlay cuts it off."""
    config["train"]["handlers"].insert(0, {"_target_": f"scripts.{name}", **arguments})
    return config


def snapshot(folder):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).rglob("*")}


def rows(folder):
    """Return a run's metrics without the timings."""
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def weights(path):
    import torch

    return {name: value.tolist() for name, value in torch.load(path, weights_only=True).items()}


def last_weights(folder):
    import torch

    newest = sorted((Path(folder) / "checkpoints").glob("*.pt"))[-1]
    return {name: value.tolist() for name, value in torch.load(newest, weights_only=True)["parts"]["network"].items()}
