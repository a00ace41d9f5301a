"""Tiny slices of a few patients in parallel folders, and a bundle small enough to train on them at once."""

import numpy as np
from PIL import Image
from support import BOTH, nested_config, network, write_bundle

SPACING = (0.5, 2.0, 3.0)  # x, y, z


def write_slices(root, patients=4, slices=(1, 2, 10), shape=(16, 32), value=255):
    """Write noisy pictures with one bright box each, whose size differs much from slice to slice."""
    random = np.random.default_rng(0)
    for patient in range(patients):
        for place, number in enumerate(slices):
            label, scribble = np.zeros((2, *shape), np.uint8)
            y, x = random.integers(1, 6, 2)
            label[y : y + 2 + 3 * place, x : x + 3 + 6 * place] = value
            scribble[y, x : x + 2] = value
            image = (60 + 100 * (label > 0) + random.normal(0, 30, shape)).clip(0, 255).astype(np.uint8)
            for folder, pixels in (("img", image), ("gt", label), ("scribbles", scribble)):
                (root / folder).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(root / folder / f"p{patient}_{number}.png")
    rows = (",".join(map(str, (f"p{patient}", *SPACING))) for patient in range(patients))
    (root / "spacing.csv").write_text("\n".join(["name,x,y,z", *rows]) + "\n")
    return root


def slice_config(augment=({"_target_": "RandFlipd", "keys": BOTH, "prob": 0.5},)):
    config = nested_config() | {"network_def": network(spatial_dims=2)}
    config["train"] |= {"augment": list(augment)}
    config["train"]["load"] = [*config["train"]["load"], {"_target_": "NormalizeIntensityd", "keys": "image"}]
    config["validate"]["evaluator"]["inferer"] = {"_target_": "SimpleInferer"}
    return config


def write_slice_bundle(root, config, **options):
    metadata = write_bundle(root, config, **options) / "configs" / "metadata.json"
    metadata.write_text(metadata.read_text().replace("[8, 8, 8]", "[8, 8]"))
    return root
