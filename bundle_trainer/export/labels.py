"""Let an export read labels as its run did: in its training config for MONAI, and in its metadata for `bt`."""

from dataclasses import replace
from typing import Any

from bundle_trainer.bundle import Bundle
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.label_reading import STOPS_AT_ZERO, LabelReading
from bundle_trainer.bundle.transforms import inserted, loader_steps, loader_transforms
from bundle_trainer.data.labels import LabelSchema, mapping
from bundle_trainer.rewriting.draft import rewrite
from bundle_trainer.rewriting.labels import encode


def reading_of(labels: LabelSchema) -> LabelReading:
    """Return `--label-map` and `--ignore-label` in terms of the values that the export writes."""
    mapped = labels.label_map
    if not (labels.are_masks or labels.are_classes):  # Such a label has no values but those of its cells.
        return LabelReading()
    written, ignored = dict(labels.restored), None
    if labels.overlap and mapped(0) in (0, labels.ignored):  # Its background is no output, and so has no value but 0.
        written[0] = 0
    if labels.ignored is not None:
        own = [mapped.undo([labels.ignored], labels.in_files)[labels.ignored], labels.ignored, *mapped.pairs]
        usable = (value for value in own if mapped(value) == labels.ignored and (value or labels.are_classes))
        written[labels.ignored] = ignored = next(usable, max([*own, *written.values(), *labels.in_files]) + 1)
    pairs = {old: written[new] for old, new in mapped.pairs.items() if written.get(new, old) != old}
    return LabelReading(label_map=pairs, ignore_label=ignored)


def convert_labels(config: Config, bundle: Bundle, labels: LabelSchema) -> None:
    """Edit the training config, so that it takes the values that the export writes."""
    loaders = bundle.ids.train_loader, bundle.ids.val_loader
    if labels.are_masks:
        for step in _mask_steps(labels)[::-1]:  # Each goes ahead of the one before.
            for load in {id for loader in loaders for id in _loading_label(config, loader)[:1]}:
                config.update(inserted(config, load, step, after=True))
    elif labels.are_classes and (written := tuple(map(labels.restored.__getitem__, labels.values))) != labels.values:
        own = replace(labels, values=written)
        rewrite(config, [encode(config, own, loader_transforms(config, loader)) for loader in loaders])


def _mask_steps(labels: LabelSchema) -> list[dict[str, Any]]:
    pairs, steps, ignored = dict(labels.label_map.pairs), [], reading_of(labels).ignore_label
    if ignored is not None and pairs.get(0) == labels.ignored:
        del pairs[0]
        steps.append(mapping("label", {0: ignored}) | {"_desc_": STOPS_AT_ZERO})
    return [*steps, mapping("label", pairs)] if pairs else steps


def _loading_label(config: Config, loader: str | None) -> list[str]:
    return [step.id for step in loader_steps(config, loader) if step.kind == "LoadImage" and step.changes("label")]
