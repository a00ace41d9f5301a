"""Write a recipe as a bundle that names nothing of `bt`."""

import json
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from bundle_trainer.bundle import code, head
from bundle_trainer.data.wording import plural
from bundle_trainer.plan.adapt import adapt_metadata
from bundle_trainer.plan.labels import encoder
from bundle_trainer.recipes.auto.cohort import Cohort
from bundle_trainer.recipes.auto.recipe import Recipe
from bundle_trainer.recipes.starters import STARTERS
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.tasks import Segmentation
from bundle_trainer.tasks.masks.postprocessing import SAVER, mapping, painting, wide_enough
from bundle_trainer.tasks.values import table_of

_TEMPLATE = Path(__file__).parent / "template"
_FROM_STARTER = ("LICENSE", "configs/logging.conf", "configs/evaluate.yaml", "scripts/muon.py")
_ONLY_IN_TRAINING = ("Augmentation", "Mirroring", "Length")
_UNSHARED = ("near_class", "batch_size", "val_interval")


def write_bundle(folder: Path, recipe: Recipe, cohort: Cohort, classes: Adaptation, channels: Sequence[str]) -> None:
    """Fill an empty folder. `classes` has the outputs' names and label values, and `channels` the inputs' names."""
    for name in ("configs", "docs", "scripts"):
        (folder / name).mkdir()
    for name in _FROM_STARTER:
        shutil.copyfile(STARTERS / "seg3d" / name, folder / name)
    for script in (_TEMPLATE / "scripts").glob("*.py"):
        shutil.copyfile(script, folder / "scripts" / script.name)
    shared = (id for choice in recipe.choices if choice.topic not in _ONLY_IN_TRAINING for id in choice.values)
    given = {
        "recipe": recipe,
        "values": recipe.values,
        "shared": [id for id in shared if id not in _UNSHARED],
        "cases": plural(len(cohort.extents), "training case"),
        "rank": cohort.rank,
        "smooths_labels": recipe.smooths_labels,
        "regions": classes.regions,
        "lent_background": code.LENT_BACKGROUND,
        "encoder": encoder(classes.values, classes.overlap, regions=classes.regions),
        "decoder": _decoder(classes),
        "saver": SAVER | wide_enough(classes.values),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"flow": _flow, "comment": _comment}
    for name in ("configs/train.yaml", "configs/inference.yaml", "docs/README.md"):
        (folder / name).write_text(templates.get_template(f"{name}.jinja").render(given), encoding="utf-8")
    metadata = _metadata(recipe, cohort, classes, channels)
    (folder / "configs" / "metadata.json").write_text(json.dumps(metadata, indent=4) + "\n", encoding="utf-8")


def _flow(value: Any) -> str:
    """Spell a value as YAML on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6).strip()[1:-1]


def _comment(text: str) -> str:
    """A reason may hold the user's names. No line break of theirs may end the comment, in any locale."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text.replace("×", "x"))
    plain = printable.encode("ascii", "backslashreplace").decode()
    return textwrap.fill(plain, 120, initial_indent="# ", subsequent_indent="# ")


def _decoder(classes: Adaptation) -> dict[str, Any] | None:
    """Return the step from the outputs' numbers back to the label values."""
    if classes.regions:
        paint = painting(table_of(classes.regions), classes.values, classes.painted_in_order)
        return {"_target_": "Lambdad", "keys": "pred", "func": paint}
    changed = {output: value for output, value in enumerate(classes.values) if output != value}
    return mapping("pred", changed) if changed else None


def _metadata(recipe: Recipe, cohort: Cohort, classes: Adaptation, channels: Sequence[str]) -> dict[str, Any]:
    metadata = json.loads((STARTERS / "seg3d" / "configs" / "metadata.json").read_bytes())
    patch = recipe.values["patch_size"]
    metadata |= {
        "name": "auto",
        "changelog": {"0.1.0": "Planned, and untrained"},
        "task": f"{len(patch)}D segmentation",
        "description": f"A U-Net of {len(recipe.network.widths)} levels that was planned from its training scans.",
    }
    metadata["required_packages_version"]["scipy"] = "1.12"
    inputs = classes.model_copy(update={"channels": recipe.values["in_channels"]})
    metadata = adapt_metadata(metadata, Segmentation(classes.overlap), inputs)
    for side in ("inputs", "outputs"):
        head.described(metadata, side)["spatial_shape"] = patch
    if cohort.has_spacing:
        head.described(metadata, "inputs")["typical_spacing"] = [round(size, 4) for size in cohort.spacing]
    if channels:
        head.described(metadata, "inputs")["channel_def"] = head.channel_def(channels)
    return metadata
