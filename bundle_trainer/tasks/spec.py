"""A bundle's task, labels, channels and grid, read from its config once and then carried."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.inference import Parts
from bundle_trainer.bundle.label_reading import LabelReading
from bundle_trainer.bundle.statement import Roles, Statement, role_of
from bundle_trainer.bundle.transforms import Step, channel_axis, numbers, patch_of, steps_and_functions, steps_of
from bundle_trainer.data.columns import UNKNOWN
from bundle_trainer.data.descriptions import described_ignore, described_regions
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.labels import LabelMap, LabelSchema
from bundle_trainer.events import emit
from bundle_trainer.settings import Settings, flag
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.guess import decide_task, takes_plain_batches

# Transforms that keep a mask's values, and the number of channels and dimensions.
_GEOMETRY = re.compile(
    r"LoadImage|EnsureChannelFirst|EnsureType|CastToType|To(Tensor|Numpy|Device)|Orientation|Spacing|Resize|Identity"
    r"|CropForeground|(?!.*Box).*(Crop|Pad).*|(Rand)?(Flip|AxisFlip|Rotate|Rotate90|Zoom|Affine|GridDistortion)"
    r"|Rand([23]DElastic|SmoothDeform)|(FgBg|Classes)ToIndices|(Select|Delete|Copy)Items"
)
# These turn a label, or only read it.
_ABOUT_LABELS = re.compile(
    r"(Transpose|FindAllValidSlices|AddInitialSeedPoint|AddLabelNames|SignedDistanceMap|BorderWeights|DataStats).*"
)
_INTENSITY = re.compile(r".*(Intensity|Noise|Smooth|Sharpen|Contrast|Histogram|BiasField|Coarse|LowResolution).*")
_ONLY_ARGMAX = {"_target_", "keys", "argmax"}
_OWN_SCALE = ("NormalizeIntensity", "ScaleIntensity", "ScaleIntensityRangePercentiles", "HistogramNormalize")


@dataclass(frozen=True)
class BundleSpec:
    """`roles` tells what those parts of the pipeline do that are the bundle's own code, as far as it states that.

    A bundle that `fits_columns` takes findings or measurements as a list has them, and leaves unknown ones out.
    """

    task: Task
    expected: Expectations
    roles: Roles
    fits_columns: bool = False

    @property
    def labels(self) -> LabelSchema:
        return self.expected.labels


def spec_of(bundle: Bundle, task: Task) -> BundleSpec:
    roles = Statement.of(bundle.metadata).roles
    fits_columns = head.described(bundle.metadata, "outputs").get("unknown_label") == UNKNOWN
    return BundleSpec(task, _expectations(bundle, task, roles), roles, fits_columns)


def inference_spec(config: Config, parts: Parts, metadata: Mapping[str, Any], task: Task) -> BundleSpec:
    """Return what can be told of a bundle without a training config, which is what it takes as its image."""
    roles = Statement.of(metadata).roles
    on_image = [step for step in steps_of(config, parts.preprocessing) if step.changes("image")]
    dimensions = head.size(config, parts.network, ["spatial_dims"])
    expected = _scaling_and_spacing(on_image, dimensions, roles)
    if all(_keeps_layout(step, roles) for step in on_image):
        channels = head.size(config, parts.network, head.INPUTS)
        expected = replace(expected, channels=channels, channel_axis=channel_axis(on_image), dimensions=dimensions)
    return BundleSpec(task, expected, roles)


def _expectations(bundle: Bundle, task: Task, roles: Roles) -> Expectations:
    config, ids, labels = bundle.config, bundle.ids, task.labels
    steps = steps_and_functions(config, ids.train_loader)
    loads = [step for step in steps if step.kind == "LoadImage"]
    loaded = tuple(dict.fromkeys(key for step in loads for key in step.keys or ()))
    required = [key for step in loads[:1] if step is steps[0] and _insists(step) for key in step.keys or ()]
    on_image = [step for step in steps if step.changes("image")]
    on_label = _without_round_trip([step for step in steps if step.changes("label")])
    plain_batches = takes_plain_batches(bundle)
    plain_image = "image" in loaded and plain_batches and all(_keeps_layout(step, roles) for step in on_image)

    inputs, outputs = (head.described(bundle.metadata, side) for side in ("inputs", "outputs"))
    losses = config.components(f"{ids.trainer}#loss_function")
    described_as_mask = outputs.get("format") in ("segmentation", "labels")
    # A mask that prompts the network is checked as one too, though its values are not the classes.
    is_mask = labels.are_masks or ("label" in loaded and (described_as_mask or outputs.get("format") == "classes"))
    if (
        labels.listed_kind
        and loaded
        and all(step.keys is not None and (step.kind or _scales(step, roles)) for step in steps)
    ):
        required.append("label")

    count = _network_number(bundle, *head.OUTPUTS)
    described = max(_whole(outputs.get("num_channels")) or 0, len(bundle.classes))
    has_classes = labels.are_masks or labels.are_classes
    values, certain, remapped = _values(on_label, count or described) if has_classes else (None, False, False)
    if labels.are_masks and not described_as_mask and any("BCE" in str(config.kind(id)) for id in losses):
        certain = False  # This loss also learns maps of probabilities.
    named = not remapped and len(bundle.classes) == (count or described) > 1
    classes = dict(enumerate(bundle.classes)) if named else {}
    # Written by `--classes` and `bt export`: the label value behind each output.
    if values and isinstance(own := outputs.get("label_values"), list) and len(own) == len(bundle.classes) == count:
        values, certain = frozenset([*own, *[0] * is_mask]), True
        classes = dict(zip(own, bundle.classes, strict=True))
    labels = replace(labels, names=tuple(classes.values()), values=tuple(classes))
    if values and (regions := dict(zip(bundle.classes, head.regions(bundle.metadata), strict=False))):
        values = frozenset([0]).union(*regions.values())
        labels = replace(
            labels,
            names=tuple(regions),
            values=(),
            regions=tuple(regions.values()),
            named=head.label_names(bundle.metadata),
        )
    one_hot = any(config.value(f"{id}#to_onehot_y") is True for id in losses)
    shape = inputs.get("spatial_shape")
    dimensions = _network_number(bundle, "spatial_dims") or (len(shape) if isinstance(shape, list) else None)
    channels = _network_number(bundle, *head.INPUTS) or _whole(inputs.get("num_channels"))
    return replace(
        _scaling_and_spacing(on_image, dimensions, roles),
        planned_spacing=numbers(inputs.get("typical_spacing"), dimensions or 3),
        fields=tuple(required),
        loaded=loaded,
        label_is_mask=is_mask or not (loaded or labels.listed_kind),
        labels=labels,
        values=values,
        values_certain=certain and plain_batches and bool(count or one_hot),
        whole_classes=labels.are_classes and not task.overlap,
        columns=_columns(bundle.classes, count) if labels.are_columns else (),
        converts_labels=bool(changing_values(on_label)),
        mask_channels=1 if (one_hot and certain) or labels.regions else None,
        takes_unlabelled=Statement.of(bundle.metadata).takes_teacher,
        takes_pixel_sizes=inputs.get("takes_pixel_sizes") is True,
        channels=channels if plain_image else None,
        channel_axis=channel_axis(on_image) if plain_image else None,
        dimensions=dimensions if plain_image and dimensions in (2, 3) else None,
        patch=next((patch for step in steps if (patch := patch_of(step, steps, dimensions or 3))), None),
    )


def _columns(names: list[str], count: int | None) -> tuple[str, ...]:
    return tuple(names) if count in (None, len(names)) else ("",) * (count or 0)


def _scaling_and_spacing(steps: list[Step], dimensions: int | None, roles: Roles) -> Expectations:
    scaling = next((step for step in steps if "Intensity" in step.kind and not step.kind.startswith("Rand")), None)
    return Expectations(
        orientation=_first(steps, "Orientation", "axcodes"),
        spacing=numbers(_first(steps, "Spacing", "pixdim"), dimensions or 3),
        window=_window(scaling),
        resizes=any(
            step.kind in ("Resize", "Zoom") or (step.is_foreign and not role_of(step.node, roles)) for step in steps
        ),
        reads_header=any(f"{step.id}#{name}" in step.config for step in steps for name in ("pixdim", "axcodes")),
        crops_foreground=any(step.kind == "CropForeground" for step in steps),
        spacing_id=next((step.source("pixdim") for step in steps if step.kind == "Spacing"), ""),
        window_ids=(scaling.source("a_min"), scaling.source("a_max")) if scaling and _window(scaling) else (),
        scales_each_image=bool(scaling and scaling.kind in _OWN_SCALE and scaling.argument("subtrahend") is None)
        or any(_scales(step, roles) for step in steps),
    )


def changing_values(steps: list[Step]) -> list[Step]:
    """Return the steps that may change what the values of a label mean."""
    return list(filter(_changes_values, _without_round_trip([step for step in steps if step.changes("label")])))


def _changes_values(step: Step) -> bool:
    harmless = _GEOMETRY.fullmatch(step.kind) or _ABOUT_LABELS.fullmatch(step.name) or _only_encodes(step)
    return not harmless and not step.kind.startswith("Rand")


def _values(steps: list[Step], count: int) -> tuple[frozenset[int] | None, bool, bool]:
    """Return the label values that are taken, whether no others can be, and whether the transforms change them."""
    values = frozenset(range(max(count, 2))) if count else None
    changing = [step for step in steps if not _GEOMETRY.fullmatch(step.kind) and not _only_encodes(step)]
    if not changing:
        return values, True, False
    first = changing[0]
    if first.kind == "ConvertToMultiChannelBasedOnBratsClasses":
        enhancing = _whole(first.argument("et_label", default=4))
        return frozenset({0, 1, 2, enhancing or 4}), bool(enhancing), True
    if first.kind == "ScaleIntensity" and values:
        return values | {255}, False, True
    if first.kind == "MapLabelValue" and (mapped := numbers(first.argument("orig_labels"), 1)) and values:
        return values | set(map(int, mapped)), len(changing) == 1, True
    return values, False, False


def _without_round_trip(steps: list[Step]) -> list[Step]:
    """Leave out an argmax that only undoes a one-hot encoding, as around a resampling."""
    first = next((place for place, step in enumerate(steps) if _only_encodes(step)), len(steps))
    undoing = [step for step in steps[first:] if step.kind == "AsDiscrete" and step.node.keys() == _ONLY_ARGMAX]
    return [step for step in steps if step not in undoing]


def _only_encodes(step: Step) -> bool:
    return step.kind == "AsDiscrete" and set(step.config[step.id]) <= {"_target_", "keys", "to_onehot"}


def _keeps_layout(step: Step, roles: Roles) -> bool:
    converts = step.kind == "LoadImage" and any(name in step.config[step.id] for name in ("converter", "channel_dim"))
    return (
        bool(_GEOMETRY.fullmatch(step.kind) or _INTENSITY.fullmatch(step.kind) or _scales(step, roles)) and not converts
    )


def _scales(step: Step, roles: Roles) -> bool:
    return role_of(step.node, roles) == "intensity"


def _insists(load: Step) -> bool:
    return load.argument("allow_missing_keys", default=False) is False


def _network_number(bundle: Bundle, *names: str) -> int | None:
    config, network = bundle.config, bundle.ids.network
    owners = [id for id in config.components(network) if any(name in config[id] for name in names)]
    if len(owners) != 1 or owners[0] != config.components(network)[0]:
        return None  # The numbers of a part, such as a backbone, are not the network's.
    return next((number for name in names if (number := _whole(config.value(f"{owners[0]}#{name}")))), None)


def _window(step: Step | None) -> tuple[float, float] | None:
    if step is None or step.kind != "ScaleIntensityRange":
        return None
    ends = numbers([step.argument("a_min"), step.argument("a_max")], 2)
    return (ends[0], ends[1]) if ends and ends[0] < ends[1] else None


def _first(steps: list[Step], kind: str, name: str) -> Any:
    return next((step.argument(name) for step in steps if step.kind == kind), None)


def _whole(value: Any) -> int | None:
    return value if isinstance(value, int) and not isinstance(value, bool) and value > 0 else None


def as_described(settings: Settings, bundle: Bundle | None, goes_on: bool = False) -> Settings:
    """Return the settings with what the data's description asks for, and what an export says of its labels.

    A run that `goes_on` from another has taken the latter over, or has other classes by now.
    """
    task = decide_task(bundle, settings.task) if bundle else None
    segments = not task or task.labels.are_masks
    if segments or (bundle and task and "label" in (spec_of(bundle, task).expected.loaded or ())):
        settings = _with_described(settings, "ignore_label", described_ignore(settings))
    if bundle and not (goes_on or settings.classes or settings.regions) and (segments or settings.data):
        settings = as_exported(settings, bundle.metadata)
    return _with_described(settings, "regions", described_regions(settings)) if segments else settings


def _with_described(settings: Settings, name: str, value: object) -> Settings:
    if value in (None, getattr(settings, name)):
        return settings
    emit("notice", f"The data's description asks for {flag(name)} {shlex.quote(str(value))}, so that applies.")
    return settings.replace(**{name: value})


def as_exported(settings: Settings, metadata: Mapping[str, Any]) -> Settings:
    """Return the settings that read labels as the run behind an export did."""
    new = LabelReading.of(metadata).after(settings)
    told = [f"--label-map {LabelMap(new.label_map)}"] * (new.label_map != settings.label_map)
    if told := told + [f"--ignore-label {new.ignore_label}"] * (new.ignore_label != settings.ignore_label):
        emit("notice", f"The labels are read as in the bundle's own training, with {' '.join(told)}.")
    return new
