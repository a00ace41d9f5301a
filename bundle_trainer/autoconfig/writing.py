"""Write a recipe as a bundle that names nothing of `bt`."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from bundle_trainer.autoconfig.cohort import Cohort
from bundle_trainer.autoconfig.recipe import Choice, Recipe
from bundle_trainer.autoconfig.starters import STARTERS
from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.statement import KEY, ORIENTING, Roles, Statement
from bundle_trainer.data.columns import UNKNOWN
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.rewriting.adapt import adapt_metadata
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.tasks import Classification, Measurement, MultiLabel, Segmentation, Task
from bundle_trainer.tasks.instances import SEPARATING
from bundle_trainer.tasks.segmentation.postprocessing import SAVER, wide_enough
from bundle_trainer.tasks.values import PostprocessingContext
from bundle_trainer.wording import plural

_TEMPLATE = Path(__file__).parent / "template"
_FROM_STARTER = ("LICENSE", "configs/logging.conf", "configs/evaluate.yaml", "scripts/muon.py")
_SCRIPTS = ("__init__", "augmentation", "precision", "transforms")
_ONLY_IN_TRAINING = ("Scribbles", "Augmentation", "Other scanners", "Mirroring", "Length")
_UNSHARED = ("near_class", "batch_size", "val_interval", "balanced")
_ROLES: Roles = {
    "scripts.network.UNet": "network",
    "scripts.pyramid.ResNetPyramid": "network",
    "scripts.resnet.ResNet": "network",
    "scripts.transforms.ScaleChannelIntensityd": "intensity",
    ORIENTING: "orientation",
    "scripts.sampling.Crops": "crops",
    "scripts.augmentation.Augmentation": "augmentation",
    "scripts.transforms.KeepLargestConnectedComponentd": "postprocessing",
    SEPARATING: "postprocessing",
}
_WHOLE_IMAGE_TASKS = {"classes": Classification(), "findings": MultiLabel(), "measurements": Measurement()}


def write_bundle(
    folder: Path,
    recipe: Recipe,
    cohort: Cohort,
    classes: LabelSchema,
    channels: Sequence[str],
    task: Task | None = None,
    largest_value: int = 0,
) -> None:
    """Fill an empty folder. `classes` has the outputs' names and label values, and `channels` the inputs' names.

    A `task` that builds on segmentation has configs and a script of its name, and may write a `largest_value`.
    """
    configs, own = (task.name, [task.name]) if task else ("configs", [])
    task, patch = task or Segmentation(classes.overlap), recipe.values["patch_size"]
    given = {
        "task": task.name,
        "network": recipe.network,
        "network_ids": next(choice.values for choice in recipe.choices if choice.topic == "Network"),
        "smooths_labels": recipe.smooths_labels,
        "regions": classes.regions,
        "lent_background": code.LENT_BACKGROUND,
        "encoder": classes.encoder,
        "decoder": classes.decoder,
        "saver": SAVER | wide_enough([*classes.values, largest_value]),
    }
    scripts = ("network", recipe.network.script.partition(".")[0], "sampling", *own)
    _render(folder, configs, scripts, recipe.choices, cohort, given)
    metadata = _metadata("seg3d", task, f"A {recipe.network.name}", cohort, classes, channels, patch)
    head.described(metadata, "outputs")["spatial_shape"] = patch
    _write_metadata(folder, metadata)


def write_whole_image_bundle(
    folder: Path,
    choices: Sequence[Choice],
    cohort: Cohort,
    outputs: LabelSchema,
    channels: Sequence[str],
) -> None:
    kind = str(outputs.kind)
    task, by_topic = _WHOLE_IMAGE_TASKS[kind], {choice.topic: choice.values for choice in choices}
    ending = PostprocessingContext((), (), (), "preprocessing", "image", outputs, relabels=True)
    given = {
        "task": task.name,
        "kind": kind,
        "network_ids": [*by_topic["Network"], "bfloat16_on", *(("offset", "scale") if kind == "measurements" else ())],
        "encoder": outputs.encoder,
        "metric": "auc" if kind != "measurements" else "mae" if len(outputs.names) == 1 else "scaled_mae",
        "ending": task.postprocessing(ending),
        "saver": task.savers()[0],
    }
    _render(folder, "whole_images", ("resnet", "targets"), choices, cohort, given)
    metadata = _metadata("classify2d", task, "A ResNet", cohort, outputs, channels, by_topic["Size"]["image_size"])
    if kind == "measurements" and cohort.has_spacing:
        head.described(metadata, "inputs")["takes_pixel_sizes"] = True
    if outputs.are_columns:
        head.described(metadata, "outputs").update(task.output_format(), unknown_label=UNKNOWN)
    _write_metadata(folder, metadata)


def _render(
    folder: Path, configs: str, scripts: Sequence[str], choices: Sequence[Choice], cohort: Cohort, given: dict[str, Any]
) -> None:
    """`configs` is the template's folder of them, and `scripts` are those that only this kind of bundle has."""
    for name in ("configs", "docs", "scripts"):
        (folder / name).mkdir()
    for name in _FROM_STARTER:
        shutil.copyfile(STARTERS / "seg3d" / name, folder / name)
    for name in (*_SCRIPTS, *scripts):
        shutil.copyfile(_TEMPLATE / "scripts" / f"{name}.py", folder / "scripts" / f"{name}.py")
    shared = (id for choice in choices if choice.topic not in _ONLY_IN_TRAINING for id in choice.values)
    given = given | {
        "chosen": choices,
        "values": {id: value for choice in choices for id, value in choice.values.items()},
        "shared": [id for id in shared if id not in _UNSHARED],
        "cases": plural(len(cohort.extents), "training case"),
        "rank": cohort.rank,
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"flow": _flow, "comment": _comment}
    sources = {f"configs/{name}": f"{configs}/{name}" for name in ("train.yaml", "inference.yaml")}
    for name, source in (sources | {"docs/README.md": "docs/README.md"}).items():
        (folder / name).write_text(templates.get_template(f"{source}.jinja").render(given), encoding="utf-8")


def _flow(value: Any) -> str:
    """Spell a value as YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]


def _comment(text: str) -> str:
    """A reason may hold the user's names. No line break of theirs may end the comment, in any locale."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text.replace("×", "x"))
    plain = printable.encode("ascii", "backslashreplace").decode()
    return textwrap.fill(plain, 120, initial_indent="# ", subsequent_indent="# ")


def _metadata(
    starter: str,
    task: Task,
    network: str,
    cohort: Cohort,
    outputs: LabelSchema,
    channels: Sequence[str],
    size: list[int],
) -> dict[str, Any]:
    metadata = json.loads((STARTERS / starter / "configs" / "metadata.json").read_bytes())
    metadata |= {
        "name": "auto",
        "changelog": {"0.1.0": "Planned, and untrained"},
        "task": f"{cohort.rank}D {task.name}",
        "description": f"{network} that was planned from its training scans.",
        KEY: Statement(
            task=task.name, roles=_ROLES, takes_teacher=outputs.are_masks and not outputs.numbered
        ).model_dump(),
    }
    metadata["required_packages_version"]["scipy"] = "1.12"
    metadata = adapt_metadata(metadata, Adaptation.to(outputs, channels=len(cohort.channels)))
    inputs = head.described(metadata, "inputs")
    inputs["spatial_shape"] = size
    if cohort.has_spacing:
        inputs["typical_spacing"] = [round(each, 4) for each in cohort.spacing]
    if len(channels) == len(cohort.channels):
        inputs["channel_def"] = head.channel_def(channels)
    return metadata


def _write_metadata(folder: Path, metadata: dict[str, Any]) -> None:
    (folder / "configs" / "metadata.json").write_text(json.dumps(metadata, indent=4) + "\n", encoding="utf-8")
