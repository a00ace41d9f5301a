"""Decide what `--classes`, `--regions` and `--channels` mean for these cases."""

import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.data.case import Split
from bundle_trainer.data.formats.segments import segment_key
from bundle_trainer.data.labels import BACKGROUND, NUMBERED, LabelMap, LabelSchema, table_of
from bundle_trainer.errors import InputError
from bundle_trainer.runs.record import Adaptation
from bundle_trainer.settings import Settings
from bundle_trainer.settings.values import read_regions
from bundle_trainer.tasks import Task, task_of_masks
from bundle_trainer.tasks.spec import spec_of
from bundle_trainer.wording import listed

# More values than this are intensities or instances, not classes.
_MOST_MASK_CLASSES = 256


def choose_adaptation(bundle: Bundle, task: Task, split: Split, settings: Settings) -> Adaptation:
    """Return the new outputs and inputs. `split` has been checked, so that its profile tells what the files hold."""
    config, network, expected = bundle.config, bundle.ids.network, spec_of(bundle, task).expected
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
    if settings.classes is None and not settings.regions:
        return Adaptation(channels=channels)

    count = head.size(config, network, head.OUTPUTS)
    if count is None:
        raise InputError(_no_argument(network, head.OUTPUTS, "give other classes"))
    if settings.regions:
        if not task.labels.are_masks:
            raise InputError(
                f"--regions needs a bundle that segments, but this one's task is {task}. Name it with --task."
            )
        _refuse_other_choice(settings)
        return Adaptation.to(regions_of(settings.regions), head.output_names(bundle.metadata, count), channels)
    if expected.values is None:
        raise InputError("--classes needs a bundle that learns a class for each voxel or image. Use --set instead.")
    masks = task.labels.are_masks
    if task.labels.overlap and not masks:
        raise InputError("--classes cannot change a classifier whose classes may overlap. Use --set instead.")
    classes = _enough_classes(split, settings, masks)
    if task.labels.overlap:
        del classes[0]
    return Adaptation.to(_named(task.labels, classes), head.output_names(bundle.metadata, count), channels)


def classes_of_masks(split: Split, settings: Settings) -> LabelSchema:
    """Return the outputs that checked cases call for, where there is no bundle to begin from."""
    if task_of_masks(settings.task).labels.numbered:
        labels = NUMBERED
    elif settings.regions:
        _refuse_other_choice(settings)
        labels = regions_of(settings.regions)
    else:
        labels = _named(LabelSchema("masks"), _enough_classes(split, settings, masks=True))
    in_files = split.profile.raw_values if split.profile else ()
    return replace(
        labels,
        label_map=LabelMap(settings.label_map),
        in_files=in_files,
        segment_values=split.profile.segment_values if split.profile else (),
        ignored=settings.ignore_label,
        undrawn=settings.undrawn,
    )


def classes_of_images(split: Split, settings: Settings) -> LabelSchema:
    return _named(LabelSchema("classes"), _enough_classes(split, settings, masks=False))


def _named(labels: LabelSchema, classes: Mapping[int, str]) -> LabelSchema:
    return replace(labels, names=head.distinct(list(classes.values())), values=tuple(classes))


def _enough_classes(split: Split, settings: Settings, masks: bool) -> dict[int, str]:
    classes = _classes(split, settings, masks)
    if len(classes) < 2 or (masks and len(classes) > _MOST_MASK_CLASSES):
        raise InputError(
            f"The labels hold {listed(classes, {}) or 'no values'}, which cannot be the classes: there must be at "
            f"least 2, and in masks at most {_MOST_MASK_CLASSES}. Check them with `bt check`, or use --label-map."
        )
    return classes


def _refuse_other_choice(settings: Settings) -> None:
    if settings.classes not in (None, "auto") or settings.task == "exclusive-segmentation":
        other = "--classes" if settings.classes else "--task exclusive-segmentation"
        raise InputError(f"--regions and {other} both choose the classes. Drop one.")


def regions_of(text: str) -> LabelSchema:
    """Unless `--regions` tells it, a region is painted with its value that the fewest other regions share."""
    regions = read_regions(text)
    table = table_of([region.values for region in regions])
    return LabelSchema(
        "masks",
        names=tuple(region.name for region in regions),
        values=tuple(each.painted or min(each.values, key=lambda value: len(table[value])) for each in regions),
        overlap=True,
        regions=tuple(region.values for region in regions),
        painted_in_order=regions[0].painted is not None,
    )


def _classes(split: Split, settings: Settings, masks: bool) -> dict[int, str]:
    """Return the name of each label value, in the order of the outputs."""
    named = LabelMap(settings.label_map).names(split.classes)
    fixed = {0: BACKGROUND} if masks else {}
    present = {share.value for share in split.profile.classes} if split.profile else set()
    # A point or a line of an RTSTRUCT has a name and encloses nothing.
    values = sorted({*fixed, *present, *(() if split.segments and present else named)})
    wanted = settings.classes
    if isinstance(wanted, tuple):
        if masks and BACKGROUND in map(segment_key, wanted):
            raise InputError("--classes names the structures alone. Leave out the background.")
        own = {value: named.get(value) for value in values if value not in fixed}
        return fixed | dict(sorted(_numbered(wanted, own, first=len(fixed)).items()))
    if isinstance(wanted, int) and wanted != len(values):
        values = list(range(wanted))
    return {value: fixed.get(value) or named.get(value, f"class_{value}") for value in values}


def _numbered(wanted: Sequence[str], own: Mapping[int, str | None], first: int) -> dict[int, str]:
    """Give each name the label value that the data has for it, in any spelling. The others take the rest, in order."""
    free = {segment_key(name): value for value, name in own.items() if name}
    values = {name: free.pop(key) for name in wanted if (key := segment_key(name)) in free}
    for name in wanted:
        if name not in values and (near := _other_spelling(segment_key(name), list(free))):
            values[name] = free.pop(near)
    rest = [name for name in wanted if name not in values]
    left = [value for value in own if value not in values.values()]
    if rest and len(rest) != len(left):
        if values and left:
            raise InputError(
                f"--classes: the data has no class named {', '.join(rest)}, and it is not clear which of "
                f"{listed(left, {value: name for value, name in own.items() if name})} is meant. "
                "Use the data's names, or name all of its classes."
            )
        left = list(itertools.islice((n for n in itertools.count(first) if n not in values.values()), len(rest)))
    values |= dict(zip(rest, left, strict=False))
    return {value: name for name, value in values.items()}


def _other_spelling(name: str, known: Sequence[str]) -> str | None:
    """Return the one known name that is nearly this one, or holds it. `rib1` is no spelling of `rib2`."""
    same_numbers = [each for each in known if re.findall(r"\d+", each) == re.findall(r"\d+", name)]
    near = difflib.get_close_matches(name, same_numbers, cutoff=0.8)
    near = near or [each for each in same_numbers if name in each or each in name]
    return near[0] if len(near) == 1 else None


def _no_argument(network: str, names: tuple[str, ...], aim: str) -> str:
    return (
        f"`{network}` has no whole number for {' or '.join(names)}, so `bt` cannot make it {aim}. "
        "Write that argument into the config, or change the network with --set."
    )
