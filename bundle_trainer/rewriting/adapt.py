"""Change all in a config and its metadata that depends on the classes or on the input channels."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from bundle_trainer.bundle import Bundle, code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.label_reading import LABEL_READING
from bundle_trainer.bundle.transforms import channel_axis, inserted, loader_transforms, steps_of
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.rewriting import labels, regions
from bundle_trainer.rewriting.draft import Change, rewrite, warning
from bundle_trainer.runs.record import Adaptation

_COUNTS = ("to_onehot", "num_classes", "n_classes")
_PER_CLASS = ("weight", "ce_weight", "focal_weight", "class_weight", "pos_weight", "ratios", "class_thresholds")
_PER_CHANNEL = ("subtrahend", "divisor")
# The metadata's prose about the old classes.
_STALE = ("label_classes", "pred_classes", "eval_metrics")


def adapt(bundle: Bundle, adaptation: Adaptation | None) -> tuple[Bundle, list[Change]]:
    """Return the bundle as if it had been written for these classes and channels, and what that took."""
    if adaptation is None:
        return bundle, []
    config, ids = bundle.config.copy(), bundle.ids
    pipelines = [loader_transforms(config, loader) for loader in (ids.train_loader, ids.val_loader)]
    changes = adapt_config(config, adaptation, ids.network, pipelines)
    return replace(bundle, config=config, metadata=adapt_metadata(bundle.metadata, adaptation)), changes


def adapt_config(
    config: Config,
    adaptation: Adaptation,
    network: str,
    pipelines: Sequence[Sequence[str]],
    labelled: bool = True,
) -> list[Change]:
    """Edit any config of a bundle in place. Each of `pipelines` lists the ids of transforms that load a case."""
    passes = []
    if adaptation.names:
        passes += [_per_class(config, adaptation), _counts(config, adaptation, network), _named_outputs(config)]
        passes += [labels.encode(config, adaptation.labels, pipeline) for pipeline in pipelines if labelled]
    if adaptation.regions:
        passes.append(regions.overlapping_outputs(config, pipelines))
    if adaptation.channels:
        passes.append(_channels(config, adaptation.channels, network, pipelines))
    return rewrite(config, passes)


def adapt_metadata(metadata: dict[str, Any], adaptation: Adaptation) -> dict[str, Any]:
    metadata = copy.deepcopy(metadata)
    formats = metadata.setdefault("network_data_format", {})
    for side, key in (("inputs", "image"), ("outputs", "pred")):
        formats[side] = formats.get(side) or {key: {"num_channels": None}}
    inputs, outputs = head.described(metadata, "inputs"), head.described(metadata, "outputs")
    if count := adaptation.channels:
        names = {str(number): "image" if count == 1 else f"channel_{number}" for number in range(count)}
        inputs.update(num_channels=count, channel_def=names)
        metadata.pop("image_classes", None)
    if count := len(adaptation.names):
        outputs.update(num_channels=count, channel_def=head.channel_def(adaptation.names))
        for key in ("label_values", "label_regions", "label_names", "painted_in_order", LABEL_READING):
            outputs.pop(key, None)
        if adaptation.regions:
            listed = [list(region) for region in adaptation.regions]
            outputs.update(label_regions=listed, painted_in_order=adaptation.painted_in_order)
        if adaptation.values != tuple(range(count)):
            outputs["label_values"] = list(adaptation.values)
        if outputs.get("value_range") not in ([], [0, 1]):
            outputs["value_range"] = []
        if not adaptation.masks and isinstance(shape := outputs.get("spatial_shape"), list):
            outputs["spatial_shape"] = [count if size == len(adaptation.before) else size for size in shape]
        for key in _STALE:
            metadata.pop(key, None)
    return metadata


def kept_rows(before: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return, for each name, the place of the class with that name in `before`."""
    places = {segment_key(name): place for place, name in enumerate(before)}
    return [places.get(segment_key(name)) for name in names]


def _arguments(config: Config, names: Sequence[str]) -> list[str]:
    components = [id for id, _ in config.walk() if config.kind(id)]
    return [f"{id}#{name}" for id in components for name in names if config[id].get(name) is not None]


def _counts(config: Config, adaptation: Adaptation, network: str) -> Iterator[Change]:
    """Set each count where it is written, so that whatever shares the variable follows."""
    old, new = len(adaptation.before), len(adaptation.names)
    places = [*filter(None, [head.size_id(config, network, head.OUTPUTS)]), *_arguments(config, _COUNTS)]
    items = [item for id in places for item in config.steps(config.source(id))]
    if edits := {config.source(id): new for id in items if type(config.value(id)) is int and config.value(id) == old}:
        yield Change(f"{new} outputs in place of {old}: {', '.join(adaptation.names)}", edits)


def _per_class(config: Config, adaptation: Adaptation) -> Iterator[Change]:
    """Carry each class's loss weight, crop ratio or tolerance by its name. A new class gets 1."""
    rows, old = kept_rows(adaptation.before, adaptation.names), len(adaptation.before)
    if rows == list(range(old)):
        return
    counts = {config.source(id) for id in _arguments(config, (*_COUNTS, *head.OUTPUTS))}
    for id in dict.fromkeys(map(config.source, _arguments(config, _PER_CLASS))):
        written = code.numbers_in(config[id])
        values = written or config.value(id)
        if isinstance(values, int | float) or counts.intersection(config.reachable(id)):
            continue
        if isinstance(values, list) and len(values) in (old, old - 1):
            skipped = old - len(values)  # The shorter list leaves out the background.
            kept = rows if adaptation.regions else rows[skipped:]
            new = [1.0 if row is None or row < skipped else values[row - skipped] for row in kept]
            yield Change("a value for each class", {id: code.with_numbers(config[id], new) if written else new})
        else:
            yield warning(f"`{id}` was written for the old classes, so all classes now count alike.", {id: None})
    for id in map(config.source, _arguments(config, ["mirror_axes"])):
        if None in rows and config.value(id) and id not in config.overridden.values():
            reason = (
                f"Mirroring was chosen for the old classes, so it is off. To keep it, pass --set '{id}={config[id]}'."
            )
            yield warning(reason, {id: []})
    for id in _arguments(config, ["applied_labels"]):
        if isinstance(values := config.value(id), list | int):
            kept = [
                place for place, row in enumerate(rows) if row in (values if isinstance(values, list) else [values])
            ]
            edits = {id: kept} if kept else {f"{id.rpartition('#')[0]}#_disabled_": True}
            yield Change("clean up only the classes that the bundle cleaned up", edits)


def _named_outputs(config: Config) -> Iterator[Change]:
    """Drop the metrics that each score one of the old outputs, under a name that `SplitDimd` gave it."""
    for id in _arguments(config, ["output_postfixes"]):
        step = id.rpartition("#")[0]
        if "pred" not in str(config.value(f"{step}#keys")) or not isinstance(endings := config.value(id), list):
            continue
        named = [f"pred_{ending}" for ending in endings]
        edits: dict[str, Any] = {f"{step}#_disabled_": True}
        for metric in _arguments(config, ["output_transform"]):
            owner, _, name = metric.removesuffix("#output_transform").rpartition("#")
            if code.mentions(config[metric], named) and isinstance(config[owner], dict):
                edits[owner] = {key: item for key, item in edits.get(owner, config[owner]).items() if key != name}
        yield Change("drop the metrics of single old classes", edits)


def _channels(config: Config, count: int, network: str, pipelines: Sequence[Sequence[str]]) -> Iterator[Change]:
    if id := head.size_id(config, network, head.INPUTS):
        yield Change(f"{count} input channels in place of {config.value(id)}", {config.source(id): count})
    for id in _arguments(config, _PER_CHANNEL):
        if isinstance(values := config.value(id), list) and len(values) != count:
            yield Change("one mean or scale for all channels", {id: [fmean(values)] * count})
    for pipeline in pipelines:
        steps = [step for step in steps_of(config, *pipeline) if step.changes("image")]
        # Several files stack to a channel axis by themselves, but one does not.
        if count == 1 and steps and steps[0].kind == "LoadImage" and channel_axis(steps) == 0:
            first = {"_target_": "EnsureChannelFirstd", "keys": "image"}
            yield Change("give the image its channel axis", inserted(config, steps[0].id, first, after=True))
