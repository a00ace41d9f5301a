"""Small images whose class, findings and measurement can be seen in them, with a table of those."""

import csv
from pathlib import Path

import numpy as np
from scan_files import save


def write_table(root, shape=(20, 16), count=48, blanks=False):
    """A bar is `width` pixels wide. A `spot` lies in a corner and a `band` along an edge. A patient has two images."""
    random, rows = np.random.default_rng(0), []
    for number in range(count):
        spot, band, width = number // 2 % 2, number // 4 % 2, 2 + number % 7
        image = random.integers(0, 30, shape)
        image[6 : 6 + width, 6:10] += 120
        image[1:5, 1:5] += 200 * spot
        image[:, -4:-1] += 90 * band
        name = f"images/i{number}{'.png' if len(shape) == 2 else '.nii.gz'}"
        save(Path(root, name), image.astype(np.uint8), np.diag([1.0, 1.0, 2.0, 1.0]))
        told = "" if blanks and number % 5 == 0 else ("no", "yes")[band]
        cells = {"kind": ("plain", "spotted")[spot], "spot": spot, "band": told, "width_mm": 10 * width + 100}
        rows.append({"image": name, "patient": f"p{number // 2}", **cells})
    return save_rows(Path(root, "cases.csv").absolute(), rows)


def save_rows(file, rows):
    with file.open("w", newline="") as table:
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def read_rows(file):
    with Path(file).open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))


def whole_image_config(outputs, loss, metric):
    """A bundle as a user writes it: nothing in it knows of blank cells, or of a label's shape."""
    steps = [{"_target_": name, "keys": "image"} for name in ("LoadImaged", "EnsureChannelFirstd", "ScaleIntensityd")]
    network = {"in_shape": [1, 20, 16], "out_shape": [outputs], "channels": [8, 8], "strides": [2, 2], "norm": "batch"}

    def loader():
        dataset = {"_target_": "Dataset", "data": [], "transform": {"_target_": "Compose", "transforms": steps}}
        return {"_target_": "DataLoader", "dataset": dataset, "batch_size": 4}

    engine = {"device": "@device", "network": "@network"}
    return {
        "device": "$torch.device('cpu')",
        "network": {"_target_": "Regressor", **network},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "val_data_loader": loader(),
            "key_val_metric": metric,
            **engine,
        },
        "trainer": {
            "_target_": "SupervisedTrainer",
            "max_epochs": 25,
            "train_data_loader": loader() | {"shuffle": True},
            "loss_function": {"_target_": loss},
            "optimizer": {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.01},
            "train_handlers": [{"_target_": "ValidationHandler", "validator": "@evaluator", "interval": 25}],
            **engine,
        },
        "run": ["$@trainer.run()"],
    }
