"""The commands that use an export. Its card shows them, and its trial runs them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import chain, loader_transforms
from bundle_trainer.data.channels.naming import each_label, is_name
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.data.names import PICTURES
from bundle_trainer.export.configs import FOLDER_OVERLAY, dump, inference_name
from bundle_trainer.export.inference import mask_savers
from bundle_trainer.export.inputs import InputLayout, layout_of, load_step, misread_files
from bundle_trainer.export.script import SCRIPT
from bundle_trainer.model import Model
from bundle_trainer.model.preprocessing import UNUSED
from bundle_trainer.runs import Run
from bundle_trainer.settings import Settings

IMAGES, RESULTS, CHANNEL = "DATA", "RESULTS", "CHANNEL_"


@dataclass(frozen=True)
class Usage:
    """`configs` are the files that predict. Without a `layout`, only the parent's config knows what they read.

    `stage` is the training config where it is not the default one, and `ids` are the run's `--id`. `misread` has
    the run's files that MONAI's own readers would take otherwise, each with how `bt` reads it. `images`,
    `label_columns` and the `cell_options` are what a fine-tuning must be told again. `formats` are those of the
    network's further files.
    """

    configs: tuple[str, ...]
    layout: InputLayout | None
    stage: str | None
    ids: Mapping[str, str]
    misread: Mapping[str, str]
    align_images: bool
    label_columns: tuple[str, ...]
    images: tuple[str, ...]
    cell_options: tuple[str, ...]
    formats: tuple[str, ...] = ()
    has_script: bool = False

    @property
    def predict_command(self) -> list[str]:
        return self.predicting_with()

    def predicting_with(self, *overlays: str) -> list[str]:
        files = [f"configs/{name}" for name in (*self.configs, *overlays)]
        listed = files[0] if len(files) == 1 else str(files).replace(" ", "")
        folders = ["--dataset_dir", IMAGES, "--output_dir", RESULTS] if self.layout else []
        return ["python", "-m", "monai.bundle", "run", "--config_file", listed, *folders]

    def script_command(self, case: str) -> list[str]:
        assert self.layout
        images = [f"{IMAGES}/{name}" for name in self.layout.names(case)["image"]]
        mask = f"{RESULTS}/{case}{'.png' if self.layout.ending in PICTURES else '.nii.gz'}"
        return ["python", SCRIPT, *images, mask]

    @property
    def train_command(self) -> list[str]:
        stage = ["--config", self.stage] if self.stage else []
        ids = [word for part, id in self.ids.items() for word in ("--id", f"{part}={id}")]
        columns = [word for name in self.label_columns for word in ("--labels", name)]
        aligning = ["--align-images"] * self.align_images
        images = [word for each in self.images for word in ("--images", each)]
        return ["bt", "train", ".", *stage, *ids, *images, *columns, *self.cell_options, *aligning, "--data", "CASES"]


def write_usage(model: Model, run: Run, inference: Config | None, training_file: Path) -> Usage:
    """Return the usage, and write the overlay that it may need.

    The inference config goes on finding images as the parent's did, since scripts may rely on that.
    """
    configs, layout = [inference_name(model)] if inference else [], None
    if inference and model.task.known and model.inference.parts.evaluator and model.routes.inputs == ("image",):
        layout = layout_of(model, run.split)
        overlay = _folder_overlay(inference, model, layout) | _without_labels(inference, model)
        if overlay := overlay | _upright_masks(inference, model, layout):
            dump(overlay, training_file.with_name(FOLDER_OVERLAY))
            configs.append(FOLDER_OVERLAY)
    stage = None if training_file.stem == "train" else training_file.name
    misread = misread_files(model, [case.fields for case in (*run.split.train, *run.split.val)]) if inference else {}
    settings = run.record.settings
    # A pattern or a path may tell of the user's files, and would fit nobody else's.
    named = each_label(model.chosen_labels)
    columns = named if all(map(is_name, named)) else ()
    columns = model.classes if model.labels.are_columns and named else columns
    images = tuple(each if _tells_nothing(each) else f"{CHANNEL}{at}" for at, each in enumerate(model.chosen_images))
    cells = () if model.labels.are_masks or model.labels.are_classes else _cell_options(settings)
    return Usage(tuple(configs), layout, stage, settings.id, misread, model.align_images, columns, images, cells)


def _cell_options(settings: Settings) -> tuple[str, ...]:
    """Findings and measurements have no label values, in terms of which the metadata could state these."""
    mapping = [f"--label-map={LabelMap(settings.label_map)}"] if settings.label_map else []
    return (*mapping, *([] if settings.ignore_label is None else [f"--ignore-label={settings.ignore_label}"]))


def _tells_nothing(selector: str) -> bool:
    """Tell a column, or a pattern such as `*_t2.nii.gz`, from one that names the user's folders or cases."""
    return is_name(selector) or (selector.startswith("*") and "/" not in selector.removeprefix("*/"))


def _folder_overlay(config: Config, model: Model, layout: InputLayout) -> dict[str, Any]:
    """Return the overlay that reads every case in `dataset_dir`, or nothing if the config does that itself."""
    loader = config.source(f"{model.inference.parts.evaluator}#val_data_loader")
    dataset = loader_transforms(config, loader)[0].removesuffix("#transform")
    displaced = config.reachable(f"{dataset}#data")
    if not layout.is_numbered and any(code.lists_every_file(config[id], "dataset_dir") for id in displaced):
        return {}
    overlay: dict[str, Any] = {"folder_imports": [code.import_of("pathlib")]}
    if layout.is_numbered:
        numbers = {field: each[0] if len(each) == 1 else each for field, each in layout.numbers.items()}
        cases = code.numbered_cases("dataset_dir", numbers)
    else:
        overlay["folder_images"] = code.files_in("dataset_dir")
        cases = code.cases_of("folder_images")
    overlay[dataset] = {"_target_": "Dataset", "data": cases, "transform": config[f"{dataset}#transform"]}
    # Such a statement closes the parent's list of cases, which is no longer opened.
    unused = set(displaced) - {"bundle_root", "dataset_dir"}
    stale = [step for step in config.steps("finalize") if unused.intersection(code.references(config[step]))]
    return overlay | dict.fromkeys(stale, code.NOTHING)


def _without_labels(config: Config, model: Model) -> dict[str, Any]:
    """Some inference configs also score their cases, but a folder of images has no labels."""
    if "label" in model.inference.fields:
        return {}
    parts = model.inference.parts
    metrics = [f"{parts.evaluator}#{name}" for name in ("key_val_metric", "additional_metrics")]
    overlay: dict[str, Any] = {id: None for id in metrics if config.get(id)}
    for step in chain(config, parts.postprocessing):
        if step.keys and "label" in step.keys:
            keys = [UNUSED if key == "label" else key for key in step.keys]
            overlay[step.id] = step.node | {"keys": keys, "allow_missing_keys": True}
    return overlay


def _upright_masks(config: Config, model: Model, layout: InputLayout) -> dict[str, Any]:
    """MONAI's saver expects a picture's columns first, even where its loader gave the rows first."""
    load = load_step(model)
    if layout.ending not in PICTURES or not load or load.argument("reverse_indexing") is not False:
        return {}
    swap = {"_target_": "Transposed", "keys": "pred", "indices": [0, 2, 1]}
    return {step.id: {"_target_": "Compose", "transforms": [swap, step.node]} for step in mask_savers(config, model)}
