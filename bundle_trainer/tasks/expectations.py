"""Read from a bundle's config and metadata what it takes as data for its task."""

import re
import shlex
from dataclasses import replace
from typing import Any

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.expectations import Expectations, channel_axis, numbers, patch_of
from bundle_trainer.bundle.transforms import Step, steps_and_functions
from bundle_trainer.data.descriptions import described_ignore, described_regions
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


def expectations(bundle: Bundle, task: Task) -> Expectations:
    config, ids = bundle.config, bundle.ids
    steps = steps_and_functions(config, ids.train_loader)
    loads = [step for step in steps if step.kind == "LoadImage"]
    loaded = tuple(dict.fromkeys(key for step in loads for key in step.keys or ()))
    required = [key for step in loads[:1] if step is steps[0] and _insists(step) for key in step.keys or ()]
    on_image = [step for step in steps if step.changes("image")]
    on_label = _without_round_trip([step for step in steps if step.changes("label")])
    plain_batches = takes_plain_batches(bundle)
    plain_image = "image" in loaded and plain_batches and all(map(_keeps_layout, on_image))

    inputs, outputs = (head.described(bundle.metadata, side) for side in ("inputs", "outputs"))
    losses = config.components(f"{ids.trainer}#loss_function")
    described_as_mask = outputs.get("format") in ("segmentation", "labels")
    # A mask that prompts the network is checked as one too, though its values are not the classes.
    is_mask = task.label_is_mask or ("label" in loaded and (described_as_mask or outputs.get("format") == "classes"))
    if task.label_kind and loaded and all(step.keys is not None and (step.kind or _is_scaling(step)) for step in steps):
        required.append("label")

    count = _network_number(bundle, *head.OUTPUTS)
    described = max(_whole(outputs.get("num_channels")) or 0, len(bundle.classes))
    has_classes = task.label_is_mask or task.label_is_class
    values, certain, remapped = _values(on_label, count or described) if has_classes else (None, False, False)
    if task.label_is_mask and not described_as_mask and any("BCE" in str(config.kind(id)) for id in losses):
        certain = False  # This loss also learns maps of probabilities.
    named = not remapped and len(bundle.classes) == (count or described) > 1
    classes = dict(enumerate(bundle.classes)) if named else {}
    # Written by `--classes` and `bt export`: the label value behind each output.
    if values and isinstance(own := outputs.get("label_values"), list) and len(own) == len(bundle.classes) == count:
        values, certain = frozenset([*own, *[0] * is_mask]), True
        classes = dict(zip(own, bundle.classes, strict=True))
    regions = dict(zip(bundle.classes, head.regions(bundle.metadata), strict=False))
    if values and regions:
        values, classes = frozenset([0]).union(*regions.values()), {}
    one_hot = any(config.value(f"{id}#to_onehot_y") is True for id in losses)
    shape = inputs.get("spatial_shape")
    dimensions = _network_number(bundle, "spatial_dims") or (len(shape) if isinstance(shape, list) else None)
    channels = _network_number(bundle, *head.INPUTS) or _whole(inputs.get("num_channels"))
    return replace(
        _scaling_and_spacing(on_image, dimensions),
        planned_spacing=numbers(inputs.get("typical_spacing"), dimensions or 3),
        fields=tuple(required),
        loaded=loaded,
        label_is_mask=is_mask or not (loaded or task.label_kind),
        classes=classes,
        values=values,
        values_certain=certain and plain_batches and bool(count or one_hot),
        regions=regions,
        whole_classes=task.label_is_class and not task.overlap,
        label_kind=task.label_kind,
        columns=_columns(bundle.classes, count) if task.label_has_columns else (),
        converts_labels=bool(changing_values(on_label)),
        mask_channels=1 if one_hot and certain and not remapped else None,
        channels=channels if plain_image else None,
        channel_axis=channel_axis(on_image) if plain_image else None,
        dimensions=dimensions if plain_image and dimensions in (2, 3) else None,
        patch=next((patch for step in steps if (patch := patch_of(step, steps, dimensions or 3))), None),
    )


def _columns(names: list[str], count: int | None) -> tuple[str, ...]:
    return tuple(names) if count in (None, len(names)) else ("",) * (count or 0)


def inference_expectations(config: Config, network: str, steps: list[Step]) -> Expectations:
    """Return what a bundle without a training config takes as its image. `steps` are its preprocessing."""
    on_image = [step for step in steps if step.changes("image")]
    dimensions = head.size(config, network, ["spatial_dims"])
    expected = _scaling_and_spacing(on_image, dimensions)
    if not all(map(_keeps_layout, on_image)):
        return expected
    channels = head.size(config, network, head.INPUTS)
    return replace(expected, channels=channels, channel_axis=channel_axis(on_image), dimensions=dimensions)


def _scaling_and_spacing(steps: list[Step], dimensions: int | None) -> Expectations:
    scaling = next((step for step in steps if "Intensity" in step.kind and not step.kind.startswith("Rand")), None)
    return Expectations(
        orientation=_first(steps, "Orientation", "axcodes"),
        spacing=numbers(_first(steps, "Spacing", "pixdim"), dimensions or 3),
        window=_window(scaling),
        spacing_id=next((step.source("pixdim") for step in steps if step.kind == "Spacing"), ""),
        window_ids=(scaling.source("a_min"), scaling.source("a_max")) if scaling and _window(scaling) else (),
        scales_each_image=bool(scaling and scaling.kind in _OWN_SCALE and scaling.argument("subtrahend") is None)
        or any(map(_is_scaling, steps)),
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


def _keeps_layout(step: Step) -> bool:
    converts = step.kind == "LoadImage" and any(name in step.config[step.id] for name in ("converter", "channel_dim"))
    return bool(_GEOMETRY.fullmatch(step.kind) or _INTENSITY.fullmatch(step.kind) or _is_scaling(step)) and not converts


def _is_scaling(step: Step) -> bool:
    """Tell the step by which a self-configured bundle gives each channel its own rule."""
    return step.name == "ScaleChannelIntensityd"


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


def as_described(settings: Settings, bundle: Bundle | None) -> Settings:
    """Return the settings with the `--ignore-label` and `--regions` that the data's description asks for."""
    task = decide_task(bundle, settings.task) if bundle else None
    segments = not task or task.label_is_mask
    loads_mask = segments or (bundle and task and "label" in (expectations(bundle, task).loaded or ()))
    found = {
        "ignore_label": described_ignore(settings) if loads_mask else None,
        "regions": described_regions(settings) if segments else None,
    }
    new = {name: value for name, value in found.items() if value not in (None, getattr(settings, name))}
    for name, value in new.items():
        emit("notice", f"The data's description asks for {flag(name)} {shlex.quote(str(value))}, so that applies.")
    return settings.replace(**new) if new else settings
