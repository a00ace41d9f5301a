"""Write an export's metadata: what the new model is, with the parent's credit under `provenance`."""

import copy
import hashlib
import re
from dataclasses import asdict, dataclass, replace
from datetime import date
from statistics import fmean
from typing import Any

from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.ensemble import weight_files
from bundle_trainer.bundle.label_reading import LABEL_READING
from bundle_trainer.data.case import Profile
from bundle_trainer.data.labels import LabelSchema
from bundle_trainer.export.contents import FILES
from bundle_trainer.export.labels import reading_of
from bundle_trainer.export.processing import PROCESSING, window_of
from bundle_trainer.model import TRAINING_PROFILE, Model
from bundle_trainer.rewriting.adapt import adapt_metadata
from bundle_trainer.runs import VALIDATION, Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.wording import plural

# What the parent's authors said of themselves and their work, and what they said of their data and weights.
_CREDIT = ("authors", "copyright", "task", "description", "references")
_STALE = ("data_source", "data_type", "eval_metrics", "image_classes", "label_classes", "pred_classes")
_DERIVED = "Derived from a work with this notice: "
# A CT scan holds air, at -1000 Hounsfield units. Other scanners give no such values.
_AIR = -900


@dataclass(frozen=True)
class BundleIdentity:
    """What the user says of the new bundle."""

    name: str
    version: str | None = None
    authors: str | None = None


def new_metadata(
    model: Model, labels: LabelSchema, trained: Run | CrossValidation, identity: BundleIdentity
) -> dict[str, Any]:
    run = trained.runs[0]
    record, parent, provenance = run.record, model.metadata, _provenance(model, run)
    if isinstance(trained, CrossValidation):
        provenance |= _provenance_of_folds(model, trained)
    scores = [best.value for each in trained.runs if (best := each.record.best)]
    dropped = (*_CREDIT, *_STALE, PROCESSING, FILES)
    metadata = {key: value for key, value in copy.deepcopy(parent).items() if key not in dropped}
    if model.task.known and model.classes:
        metadata = adapt_metadata(metadata, Adaptation())  # It adds the entries that the metadata lacks.
        _describe_outputs(head.described(metadata, "outputs"), model)
        _describe_reading(head.described(metadata, "outputs"), labels)
        _describe_size(metadata, model)
        inputs = head.described(metadata, "inputs")
        if not model.needs_position:  # A fine-tuning may have had no pixel sizes.
            inputs.pop("takes_pixel_sizes", None)
        if view := model.distribution.field_of_view:
            inputs["field_of_view"] = asdict(view)
        inputs.pop(TRAINING_PROFILE, None)
        if model.profile:
            inputs[TRAINING_PROFILE] = asdict(_shareable(model.profile, model.labels))
    if run.split.train:
        _describe_modality(head.described(metadata, "inputs"), model)

    how = "Fine-tuned" if record.weights.source else "Trained from scratch"
    count = provenance["training_cases"]
    summary = f"{how} on {plural(count, 'case')}." if count else f"{how}."
    if "folds" in provenance:
        summary += f" It averages the {len(provenance['folds'])} folds of a cross-validation."
    task = model.task.describe(model.classes)
    version = identity.version or _next_version(parent.get("version"))
    history = parent["changelog"] if isinstance(parent.get("changelog"), dict) else {}
    notice = str(parent.get("copyright") or "").removeprefix(_DERIVED)
    return metadata | {
        "name": code.metadata_text(identity.name),
        "version": version,
        "changelog": {version: summary} | {key: text for key, text in history.items() if key != version},
        "task": task or identity.name.lstrip("$@%"),
        "description": f"{task} {summary}".strip(),
        "authors": code.metadata_text(identity.authors or "Not stated"),
        "copyright": _DERIVED + notice if notice else "Not stated",
        "monai_version": record.versions["monai"],
        "pytorch_version": record.versions["torch"],
        "numpy_version": record.versions["numpy"],
        "eval_metrics": {record.best.metric: round(fmean(scores), 4)} if record.best else {},
        "provenance": provenance,
    }


def _provenance(model: Model, run: Run) -> dict[str, Any]:
    record, split, said = run.record, run.read("split.json"), model.metadata
    parent = {"name": str(said.get("name") or model.name), "version": said.get("version")}
    if record.weights.source:  # The data behind the starting weights keeps its credit.
        parent |= {key: said[key] for key in ("data_source", "provenance") if key in said}
    return {
        "parent": parent,
        "parent_credit": {key: said[key] for key in _CREDIT if key in said},
        "pretrained": record.weights.source is not None,
        "exported": date.today().isoformat(),
        "training_cases": len(split["train"]),
        "validation_cases": len(split["val"]),
        **({"unlabelled_scans": len(split["unlabelled"])} if "unlabelled" in split else {}),
        **({"undrawn": list(record.settings.undrawn)} if set(record.settings.undrawn) - {"none"} else {}),
        **_weights_of(run),
        "image_format": model.image_format,
        "seed": record.seed,
        "before": record.before,
        **_class_scores(model, run.scores(VALIDATION)),
        **({"postprocessing": chosen.for_export(model.classes)} if (chosen := run.kept_components) else {}),
        "versions": record.versions,
    } | (
        {"proof_faults": list(map(code.metadata_text, model.proof.faults))}
        if model.proof and model.proof.faults
        else {}
    )


def _provenance_of_folds(model: Model, folds: CrossValidation) -> dict[str, Any]:
    """Return what differs from the first fold's. Each case has trained some folds, and validated one."""
    runs, components = folds.runs, folds.kept_components
    sides = [run.split for run in runs]
    return {
        "training_cases": len({case.name for split in sides for case in split.train}),
        "validation_cases": len({case.name for split in sides for case in split.val}),
        **({"unlabelled_scans": len(scans)} if (scans := {c.name for own in sides for c in own.unlabelled}) else {}),
        "before": None,
        **_class_scores(model, folds.pooled_scores()),
        "folds": [
            {"weights": file, **_weights_of(run), "score": (best := run.record.best) and best.value}
            for run, file in zip(runs, weight_files(len(runs)), strict=True)
        ],
        "postprocessing": components.for_export(model.classes) if components else None,
    }


def _weights_of(run: Run) -> dict[str, Any]:
    with run.model.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"epochs": run.record.epochs_done, "weights_epoch": run.weights_epoch, "weights_sha256": checksum}


def _class_scores(model: Model, validation: dict[str, Any] | None) -> dict[str, Any]:
    metric, scores = model.task.class_metric or "f1", validation["classes"] if validation else {}
    means = [scores.get(name, {}).get("mean", {}).get(metric) for name in model.classes]
    return {"class_metric": metric, "class_scores": means}


def _describe_outputs(outputs: dict[str, Any], model: Model) -> None:
    outputs.update(num_channels=len(model.classes), channel_def=head.channel_def(model.classes))
    outputs.update(model.task.output_format())
    written = [model.labels.restored[value] for value in model.values]
    if written != list(model.task.default_values(len(written))) or "label_values" in outputs:
        outputs["label_values"] = written
    if model.labels.regions:
        mapped = model.labels.label_map
        in_files = {*model.labels.restored.values(), *model.labels.in_files}
        outputs["label_regions"] = [
            sorted(old for old in in_files if mapped(old) in each) for each in model.labels.regions
        ]
        if named := model.labels.named:
            outputs["label_names"] = {str(old): named[mapped(old)] for old in sorted(in_files) if mapped(old) in named}


def _describe_reading(outputs: dict[str, Any], labels: LabelSchema) -> None:
    outputs.pop(LABEL_READING, None)
    if stated := reading_of(labels).model_dump(mode="json", exclude_defaults=True):
        outputs[LABEL_READING] = stated


def _shareable(profile: Profile, labels: LabelSchema) -> Profile:
    """Name no case, and give each class the value that the export writes for it."""
    classes = (
        replace(share, value=labels.restored[share.value], name=None, example=None)
        for share in profile.classes
        if share.value in labels.restored
    )
    return replace(profile, classes=tuple(classes), raw_values=(), segment_values=(), palette=())


def _describe_size(metadata: dict[str, Any], model: Model) -> None:
    """Replace a fixed size with the trained one. A rule such as `8*n` still holds."""
    window = window_of(model)
    for side in ("inputs", "outputs") if model.labels.are_masks else ("inputs",):
        described = head.described(metadata, side)
        shape = described.get("spatial_shape")
        is_fixed = isinstance(shape, list) and all(isinstance(size, int) for size in shape)
        if window and is_fixed and len(described["spatial_shape"]) == len(window):
            described["spatial_shape"] = window


def _describe_modality(inputs: dict[str, Any], model: Model) -> None:
    """The parent's modality holds for other data only where that shows it."""
    intensity = model.profile.intensity if model.profile else None
    if intensity and intensity.median[0] <= _AIR and str(inputs.get("modality")).upper() == "CT":
        return
    if inputs.get("modality", "any") != "any":
        inputs["modality"] = "unknown"
    if inputs.get("format") == "hounsfield":
        inputs["format"] = "magnitude"
    if inputs.get("num_channels") == 1 and not model.channels:
        inputs["channel_def"] = head.channel_def(["image"])


def _next_version(version: Any) -> str:
    match = re.match(r"(\d+)\.(\d+)", str(version))
    return f"{match[1]}.{int(match[2]) + 1}.0" if match else "0.1.0"
