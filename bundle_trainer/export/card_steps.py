"""List, for the model card, the steps around the network that the metadata states."""

import json
from typing import Any

from bundle_trainer.export.processing import PAINTING, PROCESSING

# What the usual steps do. MONAI's manual has the others, and the bundle's scripts its own.
_MEANINGS = {
    "LoadImaged": "Read the file",
    "EnsureChannelFirstd": "Put the channels first",
    "Orientationd": "Reorient the axes",
    "scripts.transforms.OrientScansd": "Reorient the axes, with thick slices along `slice_axis` if that is given",
    "CropForegroundd": "Crop to the foreground, which by default is all above zero",
    "ScaleIntensityRanged": "Map the intensity window `a` onto the range `b`",
    "NormalizeIntensityd": "Standardise the intensities",
    "scripts.transforms.ScaleChannelIntensityd": (
        "Scale each channel by its rule: map a window from `low` to `high` onto 0 to 4, keep what is `fixed`, "
        "or else standardise by the body's mean and standard deviation"
    ),
    "Spacingd": "Resample to this spacing in mm, unless it is -1 or the image's own lies within any bounds given",
    "Resized": "Resize",
    "ResizeWithPadOrCropd": "Pad or crop around the centre",
    "SimpleInferer": "Give the network the whole image",
    "SlidingWindowInferer": "Give the network windows of this size, where -1 is the whole side, and blend the outputs",
    "Activationsd": "Turn the outputs into probabilities",
    "Invertd": "Undo the spatial steps above, back to the file's grid",
    "AsDiscreted": "Decide on the classes",
    "scripts.transforms.KeepLargestConnectedComponentd": "Drop what is small beside the largest connected component",
    "KeepLargestConnectedComponentd": "Keep the largest connected component",
    PAINTING: "Write each value, in turn, where all its channels are on",
    "MapLabelValued": "Give each class its label value",
}


def step_list(metadata: dict[str, Any]) -> list[str]:
    if not (stated := metadata.get(PROCESSING)):
        return []
    steps = [*stated["before"], stated["inferer"], *stated["after"]]
    return [
        "## From a file to the result",
        "\n".join(f"{number}. {_line(step)}" for number, step in enumerate(steps, 1)),
        f"An argument that is not named has its default. `{PROCESSING}` in `configs/metadata.json` has the same list.",
    ]


def _line(step: dict[str, Any]) -> str:
    arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in step.items() if name != "name")
    call, meaning = f"{step['name']}({arguments})".replace("`", "'"), _MEANINGS.get(step["name"])
    return f"{meaning}: `{call}`" if meaning else f"`{call}`"
