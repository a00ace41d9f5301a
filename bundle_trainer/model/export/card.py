"""Describe an exported model: in its metadata, and in a short model card."""

import copy
import hashlib
import re
from datetime import date
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config_files import config_file
from bundle_trainer.data.wording import plural
from bundle_trainer.plan.adapt import adapt_metadata
from bundle_trainer.runs import VALIDATION, Run
from bundle_trainer.runs.model import Model
from bundle_trainer.runs.record import Adaptation

# What the bundle's authors said of their own data and weights.
_STALE = ("data_source", "eval_metrics", "label_classes", "pred_classes")


def new_metadata(model: Model, run: Run, name: str, version: str | None) -> dict[str, Any]:
    record, split = run.record, run.read("split.json")
    metadata = {key: value for key, value in copy.deepcopy(model.metadata).items() if key not in _STALE}
    parent = {"name": str(metadata.get("name") or model.name), "version": metadata.get("version")}
    if record.weights.source:  # The data behind the starting weights keeps its credit.
        parent |= {key: model.metadata[key] for key in ("data_source", "provenance") if key in model.metadata}
    if model.task.known and model.classes:
        metadata = adapt_metadata(metadata, model.task, Adaptation())  # It adds the entries that the metadata lacks.
        outputs = head.described(metadata, "outputs")
        outputs.update(num_channels=len(model.classes), channel_def=head.channel_def(model.classes))
        written = [model.restored[value] for value in model.values]
        if written != list(model.task.default_values(len(written))) or "label_values" in outputs:
            outputs["label_values"] = written
    how = "Fine-tuned" if record.weights.source else "Trained from scratch"
    cases = f" on {plural(len(split['train']), 'case')}" if split["train"] else ""
    summary = f"{how}{cases}, from the bundle {parent['name']} {parent['version'] or ''}".strip() + "."
    task = model.task.describe(model.classes)
    version = version or _next_version(parent["version"])
    best, validation = record.best, run.scores(VALIDATION)
    metric = model.task.class_metric or "f1"
    with run.model.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return metadata | {
        "name": head.channel_def([name])["0"],
        "version": version,
        "changelog": {version: summary}
        | {key: text for key, text in metadata.get("changelog", {}).items() if key != version},
        "description": f"{task} {summary}".strip(),
        "monai_version": record.versions["monai"],
        "pytorch_version": record.versions["torch"],
        "numpy_version": record.versions["numpy"],
        "eval_metrics": {best.metric: round(best.value, 4)} if best else {},
        "provenance": {
            "parent": parent,
            "pretrained": record.weights.source is not None,
            "exported": date.today().isoformat(),
            "training_cases": len(split["train"]),
            "validation_cases": len(split["val"]),
            "epochs": record.epochs_done,
            "weights_epoch": run.weights_epoch,
            "weights_sha256": checksum,
            "seed": record.seed,
            "before": record.before,
            "class_metric": metric,
            "class_scores": [
                validation["classes"].get(name, {}).get("mean", {}).get(metric) if validation else None
                for name in model.classes
            ],
            "versions": record.versions,
        },
    }


def _next_version(version: Any) -> str:
    match = re.match(r"(\d+)\.(\d+)", str(version))
    return f"{match[1]}.{int(match[2]) + 1}.0" if match else "0.1.0"


def model_card(metadata: dict[str, Any], root: Path) -> str:
    made, outputs = metadata["provenance"], head.described(metadata, "outputs")
    lines = [f"# {_text(metadata['name'])} {_text(metadata['version'])}", "", _text(metadata["description"]), ""]
    if names := head.output_names(metadata, None):
        values = outputs.get("label_values") or range(len(names))
        metric = {"dice": "Dice", "f1": "F1"}[made["class_metric"]]
        lines += [f"| Output | Class | Label value | Validation {metric} |", "|---|---|---|---|"]
        for output, (name, value, score) in enumerate(zip(names, values, made["class_scores"], strict=False)):
            lines.append(f"| {output} | {_text(name)} | {value} | {'' if score is None else f'{score:.3f}'} |")
    lines += ["", "## Training", "", f"The weights are those of epoch {made['weights_epoch']} of {made['epochs']}."]
    for metric, value in metadata["eval_metrics"].items():
        before = "" if made["before"] is None else f", against {made['before']:.4f} before training"
        lines += [
            f"Their {_text(metric)} is {value:.4f}{before}, on {plural(made['validation_cases'], 'validation case')}.",
            "Those cases also chose the epoch, so expect less on new ones, and above all on other scanners.",
        ]
    if inference := config_file(root, "inference"):
        lines += [
            "",
            "## Use",
            "",
            "From this folder, with MONAI. The config's first lines say where it looks for images.",
            "",
        ]
        lines += [f"    python -m monai.bundle run --config_file configs/{inference.name} --dataset_dir DATA"]
    use = metadata.get("intended_use") or "For research. Not for diagnosis."
    lines += ["", "## Terms", "", _text(use), ""]
    lines += [
        f"Derived from {_text(made['parent']['name'])}, whose licence applies. {_text(metadata.get('copyright', ''))}"
    ]
    return "\n".join(lines).strip() + "\n"


def _text(value: Any) -> str:
    """Keep a name from acting as Markdown or HTML."""
    return re.sub(r"([\\`*|<>\[\]])", r"\\\1", " ".join(str(value).split()))
