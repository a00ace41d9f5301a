"""Plan the ten tasks of the Medical Segmentation Decathlon for GPUs, and print each plan beside nnU-Net's.

    python scripts/decathlon_plans.py decathlon_fingerprints.json

The fingerprints have no masks, so the planner knows nothing of the structures' sizes. Memory is counted, not measured:
it is what autograd keeps of one step's network and loss, with the input, on torch's meta device.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from monai.losses import DiceCELoss

from bundle_trainer.autoconfig.cohort import Channel, Cohort
from bundle_trainer.autoconfig.device import ASSUMED_GPU_PACE, network_and_batch
from bundle_trainer.autoconfig.planner import plan_recipe
from bundle_trainer.autoconfig.recipe import Budget, Recipe
from bundle_trainer.wording import times

GIGABYTES = (8, 24, 80)
# nnU-Net's default training takes about this long on such a card.
HOURS = 16


def cohort_of(task: dict[str, Any]) -> Cohort:
    """The fingerprints list z first, and the planner last."""
    spacings = [tuple(spacing[::-1]) for spacing in task["spacings"]]
    shapes = [shape[::-1] for shape in task["shapes_after_crop"]]
    channels = []
    for number, name in task["channels"].items():
        found = task["foreground_intensities"][number]
        foreground = found["percentile_00_5"], found["percentile_99_5"]
        channels.append(Channel(name, "ct" if name == "CT" else "other", foreground))
    kept = task["median_share_kept_by_crop"]
    return Cohort(
        spacings=tuple(spacings),
        extents=tuple(tuple(map(math.prod, zip(*case, strict=True))) for case in zip(shapes, spacings, strict=True)),
        channels=tuple(channels),
        outputs=len(task["labels"]),
        filled=kept if kept < 0.75 else None,
        names=tuple(task["labels"])[1:],
    )


def plan_for(task: dict[str, Any], gigabytes: int) -> Recipe:
    return plan_recipe(
        cohort_of(task), Budget("cuda", ASSUMED_GPU_PACE, gigabytes * 2**30, 3600 * HOURS, bfloat16=True)
    )


def kept_bytes(recipe: Recipe) -> int:
    """Count each tensor once that the backward pass needs, with the network in bfloat16 and the loss in float32."""
    network, shape = network_and_batch(recipe)
    kept: dict[torch.UntypedStorage, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = network.to("meta", torch.bfloat16)(torch.empty(shape, dtype=torch.bfloat16, device="meta")).float()
        DiceCELoss(to_onehot_y=True, softmax=True, include_background=False, batch=True)(
            outputs, outputs[:, :1].detach()
        )
    return sum(kept.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fingerprints", type=Path)
    tasks = json.loads(parser.parse_args().fingerprints.read_bytes())
    sizes = " | ".join(f"{gigabytes} GB" for gigabytes in GIGABYTES)
    print(f"| Task | nnU-Net: spacing; patches | `bt`: spacing | {sizes} |\n{'|---' * (3 + len(GIGABYTES))}|")
    for name, task in tasks.items():
        theirs, recipes = task["nnunet"], [plan_for(task, gigabytes) for gigabytes in GIGABYTES]
        order = [theirs["transpose"].index(axis) for axis in (2, 1, 0)]
        spacing, patch = ([theirs[key][axis] for axis in order] for key in ("spacing", "patch"))
        cells = [name, f"{times(round(size, 2) for size in spacing)}; {theirs['batch']} of {times(patch)}"]
        cells.append(" or ".join(dict.fromkeys(times(recipe.values["spacing"]) for recipe in recipes)))
        for recipe in recipes:
            step = f"{recipe.values['batch_size']} of {times(recipe.values['patch_size'])}"
            cells.append(f"{step}, {kept_bytes(recipe) / 2**30:.1f} GB")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
