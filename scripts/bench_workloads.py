"""The benchmark's workloads: a bundle, its cases, and the same split for every contender."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
from phantoms import phantom, write_phantoms
from scipy import ndimage

BOTH = ["image", "label"]


@dataclass(frozen=True)
class Workload:
    name: str
    bundle: Path
    train: list[dict[str, str]]
    val: list[dict[str, str]]
    epochs: int = 3


def paint_ct(mask_file: Path, folder: Path) -> dict[str, str]:
    """Paint a synthetic CT around a real mask: air, a body of soft tissue, a brighter organ, and noise."""
    target = folder / f"synthetic_{mask_file.name}"
    if not target.exists():
        mask = nib.load(mask_file)
        organ, random = np.asarray(mask.dataobj) > 0, np.random.default_rng(0)
        x, y = np.meshgrid(*(np.linspace(-1, 1, size) for size in organ.shape[:2]), indexing="ij")
        body = ((x / 0.85) ** 2 + (y / 0.65) ** 2 < 1)[..., None] | organ
        tissue = ndimage.zoom(
            random.normal(0, 60, (16, 16, organ.shape[2])), (*(np.array(organ.shape[:2]) / 16), 1), order=1
        )
        voxels = np.where(body, np.where(organ, 110, tissue) + random.normal(0, 15, organ.shape), -1024)
        folder.mkdir(parents=True, exist_ok=True)
        nib.save(nib.Nifti1Image(voxels.round().astype(np.float32), mask.affine), target)
    return {"image": str(target), "label": str(mask_file)}


def spleen_on_synthetic(spleen: Path, data: Path, folder: Path) -> Workload:
    masks = sorted((data / "spleen_labels" / "labelsTr").glob("spleen_*.nii.gz"))[:8]
    cases = [paint_ct(mask, folder / "synthetic_ct") for mask in masks]
    return Workload("A", spleen, cases[:6], cases[6:])


def generated_cts(folder: Path, count: int) -> list[dict[str, str]]:
    """Paint CTs of the Decathlon's usual size around an ellipsoid."""
    mask = phantom(np.random.default_rng(0), (128, 128, 90), classes=2)[1].repeat(4, 0).repeat(4, 1)
    files = [folder / f"mask_{number}.nii.gz" for number in range(count)]
    for number, file in enumerate(files):
        nib.save(nib.Nifti1Image(np.roll(mask, 2 * number, 0), np.diag([0.8, 0.8, 5, 1])), file)
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(partial(paint_ct, folder=folder / "synthetic_ct"), files))


def spleen_on_generated(spleen: Path, folder: Path, count: int, epochs: int) -> Workload:
    cases, validated = generated_cts(folder, count), max(1, count // 6)
    return Workload("A", spleen, cases[validated:], cases[:validated], epochs)


def phantoms_to_plan_for(folder: Path, rank: int, side: int, count: int) -> list[dict[str, str]]:
    """Return volumes, or pictures, that are a few times `side` across."""
    if rank == 3:
        return _phantom_cases(folder, side, count)
    random = np.random.default_rng(0)
    cases = [{key: str(folder / f"{key}_{number}.nii.gz") for key in BOTH} for number in range(8 * count)]
    for case in cases:
        volumes = phantom(random, (5 * side, 5 * side, 5), classes=3)
        for file, volume in zip(case.values(), volumes, strict=True):
            nib.save(nib.Nifti1Image(volume[..., 2], np.eye(4)), file)
    return cases


def _phantom_cases(folder: Path, side: int, count: int) -> list[dict[str, str]]:
    listed = json.loads(write_phantoms(folder / "phantoms", count, (2 * side, 2 * side, side + side // 2)).read_bytes())
    return [{key: str(folder / "phantoms" / case[key]) for key in BOTH} for case in listed["training"]]


def unet_on_hippocampus(spleen: Path | None, data: Path, folder: Path) -> Workload:
    listed = json.loads((data / "hippocampus" / "dataset.json").read_bytes())["training"]
    cases = [{key: str(data / "hippocampus" / case[key]) for key in BOTH} for case in listed]
    bundle = _write_bundle(folder / "small_unet", _zoo_style_unet(side=32, channels=[16, 32, 64]))
    return Workload("B", bundle, cases[:208], cases[208:])


def unet_on_phantoms(folder: Path, side: int, count: int, epochs: int) -> Workload:
    """The network, patches and precision of the zoo's spleen bundle, on generated volumes. `side` is the patch's."""
    cases = _phantom_cases(folder, side, count)
    config = _zoo_style_unet(side, channels=[16, 32, 64, 128, 256], batch_size=2, crops=4, amp=True)
    validated = max(1, count // 6)
    return Workload("G", _write_bundle(folder / "unet", config), cases[validated:], cases[:validated], epochs)


def _write_bundle(folder: Path, config: dict[str, object]) -> Path:
    (folder / "configs").mkdir(parents=True, exist_ok=True)
    (folder / "configs" / "train.json").write_text(json.dumps(config, indent=2))
    (folder / "configs" / "metadata.json").write_text("{}")
    return folder


def _zoo_style_unet(
    side: int, channels: list[int], batch_size: int = 4, crops: int = 1, amp: bool = False
) -> dict[str, object]:
    """A config as the zoo writes them: CacheDataset, four workers, a metric and logs for every training step."""
    patch, outputs = [side] * 3, "$monai.handlers.from_engine(['pred', 'label'])"
    loss = "$monai.handlers.from_engine(['loss'], first=True)"
    fixed = [
        {"_target_": "LoadImaged", "keys": BOTH},
        {"_target_": "EnsureChannelFirstd", "keys": BOTH},
        {"_target_": "Orientationd", "keys": BOTH, "axcodes": "RAS"},
        {"_target_": "Spacingd", "keys": BOTH, "pixdim": [1, 1, 1], "mode": ["bilinear", "nearest"]},
        {"_target_": "NormalizeIntensityd", "keys": "image"},
        {"_target_": "SpatialPadd", "keys": BOTH, "spatial_size": patch},
    ]
    crop = {"label_key": "label", "spatial_size": patch, "num_samples": crops}
    random = [
        {"_target_": "RandCropByPosNegLabeld", "keys": BOTH, **crop},
        {"_target_": "RandFlipd", "keys": BOTH, "spatial_axis": 0, "prob": 0.5},
        {"_target_": "RandShiftIntensityd", "keys": "image", "offsets": 0.1, "prob": 0.5},
    ]
    discrete = {"_target_": "AsDiscreted", "keys": ["pred", "label"], "argmax": [True, False], "to_onehot": 3}
    after = {
        "_target_": "Compose",
        "transforms": [{"_target_": "Activationsd", "keys": "pred", "softmax": True}, discrete],
    }

    def supply(name: str, transforms: list[dict[str, object]], batch_size: int) -> dict[str, object]:
        compose = {"_target_": "Compose", "transforms": transforms}
        loader = {"dataset": f"@{name}#dataset", "batch_size": batch_size, "shuffle": name == "train", "num_workers": 4}
        return {
            "dataset": {"_target_": "CacheDataset", "data": [], "transform": compose, "num_workers": 4},
            "dataloader": {"_target_": "DataLoader", **loader},
        }

    saver = {"save_dir": "@ckpt_dir", "save_dict": {"model": "@network"}, "key_metric_filename": "model.pt"}
    return {
        "bundle_root": ".",
        "ckpt_dir": "$@bundle_root + '/models'",
        "output_dir": "$@bundle_root + '/eval'",
        "epochs": 3,
        "amp": amp,
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network_def": {
            "_target_": "UNet",
            **{"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "norm": "batch"},
            **{"channels": channels, "strides": [2] * (len(channels) - 1), "num_res_units": 2},
        },
        "network": "$@network_def.to(@device)",
        "loss": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
        "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.002},
        "train": supply("train", fixed + random, batch_size)
        | {
            "trainer": {
                "_target_": "SupervisedTrainer",
                **{"device": "@device", "max_epochs": "@epochs", "train_data_loader": "@train#dataloader"},
                **{"network": "@network", "loss_function": "@loss", "optimizer": "@optimizer", "postprocessing": after},
                "amp": "@amp",
                "key_train_metric": {
                    "train_accuracy": {"_target_": "ignite.metrics.Accuracy", "output_transform": outputs}
                },
                "train_handlers": [
                    {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 1},
                    {"_target_": "StatsHandler", "output_transform": loss},
                    {"_target_": "TensorBoardStatsHandler", "log_dir": "@output_dir", "output_transform": loss},
                ],
            }
        },
        "validate": supply("validate", fixed, 1)
        | {
            "evaluator": {
                "_target_": "SupervisedEvaluator",
                **{"device": "@device", "val_data_loader": "@validate#dataloader", "network": "@network"},
                "inferer": {"_target_": "SlidingWindowInferer", "roi_size": patch, "sw_batch_size": 4},
                "postprocessing": after,
                "amp": "@amp",
                "key_val_metric": {
                    "val_mean_dice": {"_target_": "MeanDice", "include_background": False, "output_transform": outputs}
                },
                "val_handlers": [
                    {"_target_": "StatsHandler", "iteration_log": False},
                    {"_target_": "CheckpointSaver", "save_key_metric": True, **saver},
                ],
            }
        },
        "initialize": ["$monai.utils.set_determinism(seed=123)"],
        "run": ["$@train#trainer.run()"],
    }


WORKLOADS = {"A": spleen_on_synthetic, "B": unet_on_hippocampus}
