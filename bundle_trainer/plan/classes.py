"""Decide what `--classes` and `--channels` mean for these cases."""

from collections.abc import Mapping
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import loader_steps
from bundle_trainer.data.case import Split
from bundle_trainer.data.segments import segment_key
from bundle_trainer.data.wording import listed
from bundle_trainer.errors import InputError
from bundle_trainer.plan.labels import converters
from bundle_trainer.runs.record import Adaptation, Record
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.expectations import expectations

BACKGROUND = "background"
# More values than this are intensities or instances, not classes.
_MOST_MASK_CLASSES = 256


def choose_adaptation(bundle: Bundle, task: Task, split: Split, settings: Settings) -> Adaptation:
    """Return the new outputs and inputs. `split` has been checked, so that its profile tells what the files hold."""
    config, network, expected = bundle.config, bundle.ids.network, expectations(bundle, task)
    if "auto" in (settings.classes, settings.channels) and split.profile is None:
        raise InputError("`auto` takes the classes or channels from the cases. Add --data, or give their number.")
    channels = settings.channels
    if not isinstance(channels, int):
        found = split.profile.channels if split.profile and (channels or expected.channels) else ()
        channels = found[0] if len(found) == 1 else None
    if channels and channels == (head.size(config, network, head.INPUTS) or expected.channels):
        channels = None
    if channels and not head.size(config, network, head.INPUTS):
        raise InputError(_no_argument(network, head.INPUTS, f"take {channels} channels"))
    if settings.classes is None:
        return Adaptation(channels=channels)

    count = head.size(config, network, head.OUTPUTS)
    if count is None:
        raise InputError(_no_argument(network, head.OUTPUTS, "give other classes"))
    if expected.values is None:
        raise InputError("--classes needs a bundle that learns a class for each voxel or image. Use --set instead.")
    masks = task.label_is_mask
    if task.overlap and not masks:
        raise InputError("--classes cannot change a classifier whose classes may overlap. Use --set instead.")
    classes = _classes(split, settings, masks)
    if len(classes) < 2 or (masks and len(classes) > _MOST_MASK_CLASSES):
        raise InputError(
            f"The labels hold {listed(classes, {}) or 'no values'}, which cannot be the classes: there must be at "
            f"least 2, and in masks at most {_MOST_MASK_CLASSES}. Check them with `bt check`, or use --label-map."
        )
    if task.overlap:
        del classes[0]
    return Adaptation(
        names=head.distinct(list(classes.values())),
        values=tuple(classes),
        before=head.output_names(bundle.metadata, count),
        masks=masks,
        overlap=task.overlap,
        channels=channels,
    )


def mapped_names(names: Mapping[int, str], label_map: Mapping[int, int]) -> dict[int, str]:
    """Return the name of each value after `--label-map`. Merged classes join their names."""
    merged: dict[int, list[str]] = {}
    for value, name in sorted(names.items()):
        merged.setdefault(label_map.get(value, value), []).append(name)
    background = {0: names[0]} if 0 in names and label_map.get(0, 0) == 0 else {}
    return {value: " + ".join(parts) for value, parts in merged.items()} | background


def _classes(split: Split, settings: Settings, masks: bool) -> dict[int, str]:
    """Return the name of each label value, in the order of the outputs."""
    named = mapped_names(split.classes, settings.label_map)
    fixed = {0: BACKGROUND} if masks else {}
    present = {share.value for share in split.profile.classes} if split.profile else set()
    values = sorted({*fixed, *present, *named})
    wanted = settings.classes
    if isinstance(wanted, tuple):
        known = {segment_key(name): value for value, name in named.items() if value not in fixed}
        own = [value for value in values if value not in fixed]
        if all(segment_key(name) in known for name in wanted):
            own = [known[segment_key(name)] for name in wanted]
        elif len(own) != len(wanted):
            own = list(range(len(fixed), len(fixed) + len(wanted)))
        if masks and BACKGROUND in map(segment_key, wanted):
            raise InputError("--classes names the structures alone. Leave out the background.")
        return fixed | dict(sorted(zip(own, wanted, strict=True)))
    if isinstance(wanted, int) and wanted != len(values):
        values = list(range(wanted))
    return {value: fixed.get(value) or named.get(value, f"class_{value}") for value in values}


def _no_argument(network: str, names: tuple[str, ...], aim: str) -> str:
    return (
        f"`{network}` has no whole number for {' or '.join(names)}, so `bt` cannot make it {aim}. "
        "Write that argument into the config, or change the network with --set."
    )


def class_names(
    record: Record, metadata: Mapping[str, Any], task: Task, split: Split, config: Config, count: int | None
) -> tuple[str, ...]:
    """Return the names of a run's outputs. Where its data names a class, that is truer than the bundle's name."""
    names = head.output_names(metadata, count)
    converted = task.overlap or converters(loader_steps(config, record.ids.train_loader), lambdas=False)
    if (
        converted
        or "label_values" in head.described(metadata, "outputs")
        or (record.adaptation and record.adaptation.names)
    ):
        return names
    named = mapped_names(split.classes, record.settings.label_map) if not split.segments else {}
    return head.distinct([named.get(value, name) for value, name in enumerate(names)])
