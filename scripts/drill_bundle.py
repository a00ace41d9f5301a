"""The fault drill's bundle: as small as can be, with every kind of state that a resume must bring back."""

import json
from pathlib import Path

from phantoms import write_phantoms

_BOTH = ["image", "label"]
_LOAD = {"_target_": "LoadImaged", "keys": _BOTH, "ensure_channel_first": True}
_CROP = {"_target_": "RandSpatialCropd", "keys": _BOTH, "roi_size": [6, 6, 6]}
_DICE = {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
_CONFIG = {
    "epochs": 3,
    "device": "$torch.device('cpu')",
    "network": {
        "_target_": "UNet",
        "spatial_dims": 3,
        "in_channels": 1,
        "out_channels": 2,
        "channels": [4, 4],
        "strides": [2],
        "norm": "batch",
        "dropout": 0.1,
    },
    "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.05},
    "schedule": {
        "_target_": "torch.optim.lr_scheduler.CosineAnnealingLR",
        "optimizer": "@optimizer",
        "T_max": "@epochs",
    },
    "train_set": {"_target_": "CacheDataset", "data": [], "transform": [_LOAD, _CROP]},
    "val_set": {"_target_": "CacheDataset", "data": [], "transform": [_LOAD]},
    "evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": {"_target_": "DataLoader", "dataset": "@val_set"},
        "network": "@network",
        "postprocessing": {
            "_target_": "AsDiscreted",
            "keys": ["pred", "label"],
            "argmax": [True, False],
            "to_onehot": 2,
        },
        "key_val_metric": {"dice": _DICE},
    },
    "trainer": {
        "_target_": "SupervisedTrainer",
        "device": "@device",
        "max_epochs": "@epochs",
        "train_data_loader": {"_target_": "DataLoader", "dataset": "@train_set", "batch_size": 2, "shuffle": True},
        "network": "@network",
        "loss_function": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
        "optimizer": "@optimizer",
        "train_handlers": [
            {"_target_": "LrScheduleHandler", "lr_scheduler": "@schedule"},
            {"_target_": "ValidationHandler", "validator": "@evaluator", "interval": 1},
        ],
    },
    "run": ["$@trainer.run()"],
}


def write_inputs(folder: Path) -> None:
    """Write `bundle` and `scans`. Six cases train, so an epoch has three batches."""
    configs = folder / "bundle" / "configs"
    configs.mkdir(parents=True)
    (configs / "train.json").write_text(json.dumps(_CONFIG))
    (configs / "metadata.json").write_text(json.dumps({"name": "Drill", "version": "1.0.0"}))
    write_phantoms(folder / "scans", 8, (8, 8, 8), classes=2)
