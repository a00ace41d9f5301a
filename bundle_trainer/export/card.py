"""Write an export's model card from its metadata."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bundle_trainer.bundle import head
from bundle_trainer.bundle.label_reading import LabelReading
from bundle_trainer.data.case import FieldOfView
from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.data.names import PICTURES
from bundle_trainer.export.card_steps import step_list
from bundle_trainer.export.contents import FILES, PACKAGES
from bundle_trainer.export.inputs import InputLayout
from bundle_trainer.export.processing import HOUNSFIELD, PICTURE_SIDES, PROCESSING
from bundle_trainer.export.programs import FORMATS
from bundle_trainer.export.usage import CHANNEL, IMAGES, RESULTS, Usage
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents
from bundle_trainer.wording import as_markdown, plural

_METRIC_NAMES = {"dice": "Dice", "f1": "F1", "auc": "AUC", "mae": "MAE"}


def model_card(metadata: dict[str, Any], labels: LabelSchema, usage: Usage) -> str:
    paragraphs = [
        f"# {as_markdown(metadata['name'])} {as_markdown(metadata['version'])}",
        as_markdown(metadata["description"]),
        _failed_proof(metadata["provenance"]),
        _class_table(metadata, labels),
        "## Training",
        _folds(metadata) if "folds" in metadata["provenance"] else _training(metadata),
        _postprocessing(metadata),
        _label_reading(LabelReading.of(metadata), labels),
        _partial_masks(metadata["provenance"]),
        "## Use",
        *_prediction(metadata, labels, usage),
        _packages(metadata),
        *_script(usage),
        _field_of_view(metadata),
        "Give CT in Hounsfield units, with air near -1,000." if HOUNSFIELD in metadata.get(PROCESSING, ()) else "",
        "To fine-tune it with `bundle_trainer`:",
        _command(usage.train_command),
        _placeholders(usage),
        "If your masks leave slices or classes undrawn, add `--undrawn`." if labels.are_masks else "",
        "## Files",
        _table({"File": (f"`{file}`" for file in metadata[FILES]), "Holds": metadata[FILES].values()}),
        _programs(metadata, usage),
        *step_list(metadata),
        "## Terms",
        as_markdown(metadata.get("intended_use") or "For research. Not for diagnosis."),
        _credit(metadata["provenance"]),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _failed_proof(provenance: dict[str, Any]) -> str:
    faults = " ".join(map(as_markdown, provenance.get("proof_faults", ())))
    return faults and f"**This bundle does not predict as it was validated, so the scores below do not hold.** {faults}"


def _class_table(metadata: dict[str, Any], labels: LabelSchema) -> str:
    names, made = head.output_names(metadata, None), metadata["provenance"]
    if not names:
        return ""
    if labels.numbered:
        return f"The network's outputs are {', '.join(names)}. The postprocessing numbers the objects, from 1."
    values = head.described(metadata, "outputs").get("label_values") or range(len(names))
    if regions := head.regions(metadata):
        values = [" + ".join(map(str, region)) for region in regions]
    metric = _METRIC_NAMES.get(made["class_metric"], made["class_metric"])
    columns: dict[str, Iterable[Any]] = {
        "Output": range(len(names)),
        "Class": map(as_markdown, names),
        "Label value": values,
    }
    if labels.are_columns:
        columns = {"Output": range(len(names)), "Name": map(as_markdown, names)}
    columns[f"Validation {metric}"] = ["" if score is None else f"{score:.3f}" for score in made["class_scores"]]
    return _table(columns)


def _table(columns: Mapping[str, Iterable[Any]]) -> str:
    header, *rows = (f"| {' | '.join(map(str, row))} |" for row in (columns, *zip(*columns.values(), strict=False)))
    return "\n".join([header, "|---" * len(columns) + "|", *rows])


def _training(metadata: dict[str, Any]) -> str:
    made = metadata["provenance"]
    lines = [f"The weights are those of epoch {made['weights_epoch']} of {made['epochs']}."]
    for metric, value in metadata["eval_metrics"].items():
        before = "" if made["before"] is None else f", against {made['before']:.4f} before training"
        cases = plural(made["validation_cases"], "validation case")
        lines += [
            f"Their {as_markdown(metric)} is {value:.4f}{before}, on {cases}.",
            "Those cases also chose the epoch, so expect less on new ones, and above all on other scanners.",
        ]
    return "\n".join(lines)


def _folds(metadata: dict[str, Any]) -> str:
    made = metadata["provenance"]
    count, cases = len(made["folds"]), plural(made["validation_cases"], "case")
    lines = [f"The inference config averages the outputs of {count} networks, the folds of a cross-validation."]
    for metric, value in metadata["eval_metrics"].items():
        lines += [
            f"Their mean {as_markdown(metric)} is {value:.4f}, each on those of the {cases} that it has not seen.",
            "Those cases also chose the epochs. The average itself has no score here, as it has seen every case.",
        ]
    lines += [
        "`models/model.pt` holds the first fold alone, and a fine-tuning starts from that.",
        "Once other weights take its place, as after training in MONAI Label, they predict alone.",
    ]
    return "\n".join(lines)


def _postprocessing(metadata: dict[str, Any]) -> str:
    kept = KeptComponents.of_export(metadata["provenance"].get("postprocessing"), head.output_names(metadata, None))
    needed = "scikit-image" if kept.keeps_largest else "SciPy"
    return f"A mask keeps only {as_markdown(kept)}. That step needs {needed}." if kept else ""


def _partial_masks(provenance: dict[str, Any]) -> str:
    sentences = []
    if count := provenance.get("unlabelled_scans"):
        sentences.append(f"Training also learnt from {plural(count, 'scan')} without a mask.")
    if undrawn := provenance.get("undrawn"):
        sentences.append(f"The masks left {' and '.join(undrawn)} undrawn, which no score counts.")
    return " ".join(sentences)


def _label_reading(reading: LabelReading, labels: LabelSchema) -> str:
    lines = []
    if pairs := str(LabelMap(reading.label_map)).replace("=", " as ").replace(",", ", "):
        lines.append(f"Training read the label {pairs}. `bt` does the same by itself, to fine-tune and to evaluate.")
    if reading.ignore_label is not None:
        lines.append(
            f"{'Voxels' if labels.are_masks else 'Cases'} with the label {reading.ignore_label} were left out of the "
            "loss and the scores. `bt` leaves them out too. Stock MONAI cannot, so give it none of those."
        )
    return "\n".join(lines)


def _prediction(metadata: dict[str, Any], labels: LabelSchema, usage: Usage) -> list[str]:
    if not usage.configs:
        return []
    command = ["From this folder, with MONAI:", _command(usage.predict_command)]
    if not usage.layout:
        return [*command, "The config says which files it reads and writes.", _reading(usage)]
    results = f"The results go into the folder `{RESULTS}`."
    if usage.layout.ending in PICTURES and labels.are_masks:
        results += " Where a mask is written as NIfTI, its array has the columns first: transpose it for an overlay."
    if len(usage.configs) > 1:
        results += " Without the second config, the first finds images as the parent bundle did."
    return [*command, _images(metadata, usage.layout), _reading(usage), results]


def _packages(metadata: dict[str, Any]) -> str:
    names = ", ".join(as_markdown(name) for name in metadata.get(PACKAGES) or ())
    return names and f"Beside MONAI and PyTorch, it needs these packages: {names}."


def _script(usage: Usage) -> list[str]:
    if not (usage.has_script and usage.layout):
        return []
    packages = "SciPy, nibabel and Pillow" if usage.layout.ending in PICTURES else "SciPy and nibabel"
    return [f"Or for one case, with only onnxruntime, NumPy, {packages}:", _command(usage.script_command("CASE"))]


def _placeholders(usage: Usage) -> str:
    if not any(each.startswith(CHANNEL) for each in usage.images):
        return ""
    return f"For each `{CHANNEL}N`, give the pattern or column of that channel's files."


def _programs(metadata: dict[str, Any], usage: Usage) -> str:
    if not usage.formats:
        return ""
    files = " and ".join(f"`{FORMATS[name].file}`" for name in usage.formats)
    lines = [f"The input of {files} is float32, with the batch first and then the channels."]
    if PROCESSING in metadata:
        lines.append("The steps below are not included, and the results are wrong without them.")
    if "ONNX" in usage.formats:
        lines.append("In ONNX, the input is named `image` and the output `pred`.")
    if "TorchScript" in usage.formats and usage.configs:
        lines.append("Give MONAI Deploy this folder, or `model.ts` with this folder on `PYTHONPATH`.")
    return "\n".join(lines)


def _field_of_view(metadata: dict[str, Any]) -> str:
    if sides := metadata.get(PROCESSING, {}).get(PICTURE_SIDES):
        return (
            "It segments rightly only at the scale of its training pictures. Resize one whose longer side is under "
            f"{sides[0]:.0f} pixels, or whose shorter side is over {sides[1]:.0f}. MONAI does not check that."
        )
    if not (view := head.described(metadata, "inputs").get("field_of_view")):
        return ""
    return f"It measures rightly only in a field of view of {FieldOfView(**view)}. MONAI does not check that."


def _reading(usage: Usage) -> str:
    """Say what a file must be like for MONAI to read it as the model's training did. Name none of the run's files."""
    ending, lines = usage.layout.ending if usage.layout else "", []
    if ending in PICTURES:
        lines.append(
            "MONAI takes a picture's pixels as they are stored, so save it upright, without an EXIF orientation or a "
            "palette, and with only those channels. Only a picture in grey keeps 16 bits."
        )
    elif ending.startswith(".nii"):
        lines.append(
            "MONAI ignores a header's units, so give sizes in mm. Let sform, qform and pixdim agree, and leave out "
            "axes of length 1 that the model does not take."
        )
    if reasons := sorted(set(usage.misread.values())):
        lines.append(f"In training, images were read {', and '.join(reasons)}. This bundle does not do that.")
    if "from .dcm files" in reasons:
        lines.append("Convert DICOM with its rescale and palette applied, and with MONOCHROME1 inverted.")
    if usage.align_images:
        lines.append("Resample each further modality onto the grid of the first, linearly.")
    return "\n".join(lines)


def _images(metadata: dict[str, Any], layout: InputLayout) -> str:
    channels = list(head.described(metadata, "inputs").get("channel_def", {}).values())
    if len(channels) != layout.channels:
        channels = [f"channel {number}" for number in range(layout.channels)]
    if not layout.is_numbered:
        held = "one channel" if layout.channels == 1 else f"these channels: {', '.join(map(as_markdown, channels))}"
        return f"`{IMAGES}` is a folder with one `{layout.ending}` file for each case. A file holds {held}."
    lines = [f"`{IMAGES}` is a folder with these files for each case:", ""]
    for field, names in layout.names("CASE").items():
        contents = channels if field == "image" and len(names) == len(channels) > 1 else [field] * len(names)
        lines += [f"- `{name}`: {as_markdown(content)}" for name, content in zip(names, contents, strict=True)]
    return "\n".join(lines)


def _credit(provenance: dict[str, Any]) -> str:
    parent, credit = provenance["parent"], provenance["parent_credit"]
    name = as_markdown(f"{parent['name']} {parent['version'] or ''}")
    authors = credit.get("authors", "Not stated")
    by = (
        ""
        if authors == "Not stated"
        else f" by {as_markdown(', '.join(authors) if isinstance(authors, list) else authors)}"
    )
    return f"Derived from {name}{by}, whose licence applies. {as_markdown(credit.get('copyright', ''))}".strip()


def _command(words: Sequence[str]) -> str:
    """A list of files reads better in double quotes than as `shlex` would write it."""
    return "    " + " ".join(f'"{word}"' if word.startswith("['configs/") else shlex.quote(word) for word in words)
