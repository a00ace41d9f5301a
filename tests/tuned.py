"""Pretrained tiny bundles, and scans with other classes and channels than theirs."""

import json

import nibabel as nib
import numpy as np
import torch
from monai.networks.nets import UNet
from PIL import Image
from support import BOTH, LOAD, nested_config, network

KERNEL = "model.0.conv.unit0.conv.weight"
HEAD = "model.2.0.conv.weight"
OBLIQUE = np.array([[0, -1.5, 0, 20], [-1.25, 0, 0, 7], [0, 0, 2, -3], [0, 0, 0, 1.0]])


def resampling_config():
    config = nested_config()
    config["train"]["load"] = [
        *LOAD,
        {"_target_": "Orientationd", "keys": BOTH, "axcodes": "RAS"},
        {"_target_": "Spacingd", "keys": BOTH, "pixdim": [1.2, 1.2, 1.6], "mode": ["bilinear", "nearest"]},
        {"_target_": "NormalizeIntensityd", "keys": "image", "channel_wise": True},
    ]
    return config


def write_pictures(folder):
    """Write ten noisy pictures for each of three patterns. One class is named like a formula."""
    random, stripes = np.random.default_rng(0), np.tile(np.arange(32) // 4 % 2 * 150, (32, 1))
    for name, pattern in (("=rows", stripes.T), ("columns", stripes), ("plain", 0 * stripes)):
        (folder / name).mkdir(parents=True)
        for number in range(10):
            pixels = pattern + random.integers(0, 60, pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{name[1:]}{number}.png")
    return folder


def pretrain(bundle):
    state = UNet(**{key: value for key, value in network().items() if key != "_target_"}).state_dict()
    (bundle / "models").mkdir()
    torch.save(state, bundle / "models" / "model.pt")
    return state


def relabel(scans, folder, names=None, channels=1, affine=None, values=None):
    """Copy the scans, with the brighter half of each box as label 9."""
    folder.mkdir()
    listing = json.loads(scans.read_text())
    for case in listing["training"]:
        image, label = (np.asarray(nib.load(scans.parent / case[key]).dataobj) for key in ("image", "label"))
        label[np.cumsum(label, axis=0) * label > 3] = 9
        image = image + 2 * (label == 9).astype(np.float32)
        for old, new in (values or {}).items():
            label[label == old] = new
        image = image if channels == 1 else np.stack([image] * channels, -1)
        for key, voxels in (("image", image), ("label", label)):
            nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), folder / case[key])
    labels = {"0": "background"} | (names or {"1": "box", "9": "rim"})
    (folder / "dataset.json").write_text(json.dumps(listing | {"labels": labels}))
    return folder / "dataset.json"


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def own_inference(bundle, further=(), overlap=0.75, **ids):
    """Give a bundle an inference config with ids of its own, inline parts, more overlap and a clean-up."""
    steps = [step | {"keys": "image"} for step in LOAD]
    dataset = {"_target_": "Dataset", "data": "$[{'image': each} for each in @images]", "transform": [*steps, *further]}
    deciding = [
        {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
        {"_target_": "FillHolesd", "keys": "pred"},
        {"_target_": "SaveImaged", "keys": "pred", "output_dir": "results"},
    ]
    config = ids | {
        "imports": ["$import glob"],
        "dataset_dir": "data",
        "images": "$glob.glob(@dataset_dir + '/imagesTs/*.nii.gz')",
        "net": network(),
        "engine": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": {"_target_": "DataLoader", "dataset": dataset},
            "network": "@net",
            "inferer": {
                "_target_": "SlidingWindowInferer",
                "roi_size": [8] * 3,
                "sw_batch_size": 2,
                "overlap": overlap,
            },
            "postprocessing": {"_target_": "Compose", "transforms": deciding},
            "val_handlers": [
                {"_target_": "CheckpointLoader", "load_path": "models/model.pt", "load_dict": {"m": "@net"}}
            ],
        },
        "predicting": ["$@engine.run()"],
    }
    (bundle / "configs" / "inference.json").write_text(json.dumps(config))
    return config
