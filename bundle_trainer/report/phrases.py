"""Put MONAI's, torch's and the planner's components into the words of a paper. Any other keeps its class name."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from string import Formatter
from typing import Any, TypeGuard

from bundle_trainer.report.parts import Part
from bundle_trainer.report.references import Work
from bundle_trainer.wording import times

# By class name: what it is, and the details to add where their arguments are written as numbers or plain words.
Phrases = Mapping[str, tuple[str, ...]]

_NETWORKS: Phrases = {
    "UNet|Unet": (
        f"U-Net {Work.UNET}",
        " with {channels:,} channels",
        " and {num_res_units} residual units in a block",
    ),
    "Basic(UNet|Unet)": (f"U-Net {Work.UNET}",),
    "DynUNet|DynUnet": (f"U-Net {Work.UNET} in the layout of nnU-Net {Work.NNUNET}", " with {filters:,} channels"),
    "AttentionUnet": (f"Attention U-Net {Work.ATTENTION_UNET}", " with {channels:,} channels"),
    "SegResNet(DS|VAE)?": (f"SegResNet {Work.SEGRESNET}", " with {init_filters} initial filters"),
    "SwinUNETR": (f"Swin UNETR {Work.SWIN_UNETR}", " with a feature size of {feature_size}"),
    "UNETR": (f"UNETR {Work.UNETR}",),
    "VNet": (f"V-Net {Work.DICE}",),
    r"Dense[Nn]et(\d*)": (f"DenseNet# {Work.DENSENET}",),
    r"(?:ResNet|resnet)(\d*)": (f"ResNet# {Work.RESNET}",),
    "EfficientNet(?:BN)?": (f"EfficientNet {Work.EFFICIENTNET}", ", in the variant {model_name}"),
}
_LOSSES: Phrases = {
    "GeneralizedDiceLoss": (f"the generalised Dice loss {Work.GENERALISED_DICE}",),
    "TverskyLoss": (f"the Tversky loss {Work.TVERSKY}", " with alpha {alpha}", " and beta {beta}"),
    "FocalLoss": (f"the focal loss {Work.FOCAL}", " with gamma {gamma}"),
    "CrossEntropyLoss": (
        "cross-entropy",
        " with class weights {weight:,}",
        ", with label smoothing of {label_smoothing}",
    ),
    "BCE(?:WithLogits)?Loss": ("binary cross-entropy",),
    "MSELoss": ("the mean squared error",),
    "L1Loss": ("the mean absolute error",),
    "SmoothL1Loss": ("the smooth L1 loss",),
    "HuberLoss": ("the Huber loss",),
}
_OWN_LOSSES = {
    "scripts.targets.FindingLoss": "binary cross-entropy over the labels that were known",
    "scripts.targets.MeasurementLoss": "the smooth L1 loss, in units of each measurement's scale",
    "bundle_trainer.components.losses.BoundaryLoss": f"the boundary loss {Work.BOUNDARY_LOSS}",
}
# These only hand a loss its arguments.
_ROUTING = re.compile(r"bundle_trainer\..*\.(RouteLoss|ColumnLoss)")
_DECAY = " and a weight decay of {weight_decay}"
_OPTIMISERS: Phrases = {
    "Adam": (f"Adam {Work.ADAM}", _DECAY),
    "AdamW": (f"AdamW {Work.ADAMW}", _DECAY),
    "SGD": ("stochastic gradient descent", " with a momentum of {momentum}", _DECAY),
    "RMSprop|Novograd": ("", _DECAY),
}
_BY_FACTOR = " by a factor of {gamma}"
_SCHEDULES: Phrases = {
    "CosineAnnealingLR": (f"cosine annealing {Work.COSINE}", " over {T_max} {unit}"),
    "CosineAnnealingWarmRestarts": (f"cosine annealing with warm restarts {Work.COSINE}",),
    "WarmupCosineSchedule": (f"cosine annealing {Work.COSINE}", " after a linear warm-up of {warmup_steps} {unit}"),
    "StepLR": ("a stepwise decay", _BY_FACTOR, " every {step_size} {unit}"),
    "MultiStepLR": ("a stepwise decay", _BY_FACTOR, " after {milestones:,} {unit}"),
    "PolynomialLR": ("a polynomial decay", " of power {power}", " over {total_iters} {unit}"),
    "ReduceLROnPlateau": ("a decay on plateaus", " by a factor of {factor}"),
    "OneCycleLR": ("a one-cycle schedule", " with a peak of {max_lr}"),
    "LambdaLR": ("a custom schedule",),
}
_WARM_UP_AND_DECAY = re.compile(
    r"lambda step: min\(1, \(step \+ 1\) / min\((\d+), @total_steps\)\) \* max\(0, 1 - step / @total_steps\)"
)
_PREPROCESSING: Phrases = {
    "Orientation": ("reoriented", " to {axcodes}"),
    "CropForeground": ("cropped to their foreground",),
    "ScaleIntensityRangePercentiles": ("scaled in intensity", " between the percentiles {lower} and {upper}"),
    "Resize": ("resized", " to {spatial_size}"),
    "SpatialPad": ("padded", " to at least {spatial_size}"),
    "DivisiblePad": ("padded", " to a multiple of {k}"),
    "ResizeWithPadOrCrop": ("padded or cropped", " to {spatial_size}"),
    "CenterSpatialCrop": ("cropped at the centre", " to {roi_size}"),
    "GaussianSmooth": ("smoothed with a Gaussian filter",),
}
_AUGMENTATION: Phrases = {
    "RandCropByPosNegLabel": ("crops", " of {spatial_size}", " on foreground and background at a ratio of {pos}:{neg}"),
    "RandCropByLabelClasses": ("crops centred on each class", " of {spatial_size}"),
    "RandSpatialCrop(?:Samples)?": ("crops", " of {roi_size}"),
    "Rand(?:Axis)?Flip": ("flips",),
    "RandRotate90": ("rotations by multiples of 90 degrees",),
    "RandRotate": ("rotations",),
    "RandZoom": ("scaling", " by factors of {min_zoom} to {max_zoom}"),
    "RandAffine": ("affine transformations",),
    "Rand[23]DElastic": ("elastic deformations",),
    "RandGaussianNoise": ("Gaussian noise",),
    "RandRicianNoise": ("Rician noise",),
    "RandGaussianSmooth": ("Gaussian blur",),
    "RandGaussianSharpen": ("sharpening",),
    "RandScaleIntensity(?:FixedMean)?": ("intensity scaling",),
    "Rand(?:Std)?ShiftIntensity": ("intensity shifts",),
    "RandAdjustContrast": ("gamma correction",),
    "RandBiasField": ("bias fields",),
    "RandSimulateLowResolution": ("loss of resolution",),
    "RandCoarseDropout": ("coarse dropout",),
}
_POSTPROCESSING: Phrases = {
    "KeepLargestConnectedComponent": ("keeping only the largest connected components",),
    "FillHoles": ("filling holes",),
    "RemoveSmallObjects": ("removing small objects",),
    "LabelFilter": ("keeping only some of the classes",),
}


def listed(texts: Iterable[str]) -> str:
    *most, last = dict.fromkeys(texts)
    return f"{', '.join(most)} and {last}" if most else last


def network(part: Part) -> str | None:
    given = part.arguments
    if part.role == "network" and part.name == "UNet":
        return _planned_unet(given)
    if part.role == "network" and part.name == "ResNetPyramid":
        decoder = f"a feature pyramid{_filled(' of {widths:,} channels', given)}"
        return f"a 2D ResNet encoder {Work.RESNET} with {decoder} as its decoder{_by_slices(given)}"
    if not (phrase := _phrase(part, _NETWORKS, trusted=part.role == "network")):
        return None
    if given.get("spatial_dims") in (1, 2, 3):
        return f"a {given['spatial_dims']}D {phrase}"
    return f"{'an' if phrase[0] in 'AE' else 'a'} {phrase}"


def _planned_unet(given: Mapping[str, Any]) -> str:
    layout = _filled(
        " with {widths:,} channels at its levels, {norm} normalisation and additive skip connections", given
    )
    if given.get("slice_axis") is None:
        return f"a{_filled(' {spatial_dims}D', given)} U-Net {Work.UNET}{layout}"
    return f"a 2D U-Net {Work.UNET}{layout}{_by_slices(given)}"


def _by_slices(given: Mapping[str, Any]) -> str:
    beside = _filled(" together with {neighbours} on either side", given)
    return "" if given.get("slice_axis") is None else f", applied to each slice{beside}"


def loss(parts: Sequence[Part]) -> str:
    """The first part holds the others."""
    outer, *inner = [part for part in parts if not _ROUTING.fullmatch(part.target)] or parts
    if not inner:
        return _loss_term(outer)
    if outer.target == "bundle_trainer.components.losses.LossSum":
        return f"a weighted sum of these terms: {'; '.join(dict.fromkeys(map(_loss_term, inner)))}"
    if outer.is_stock and outer.name == "DeepSupervisionLoss":
        return f"{loss(inner)}, under deep supervision"
    return f"{outer.name}, built from {listed(map(_loss_term, inner))}"


def _loss_term(part: Part) -> str:
    if not (part.is_stock and part.name in ("DiceLoss", "DiceCELoss", "DiceFocalLoss")):
        return _OWN_LOSSES.get(part.target) or _phrase(part, _LOSSES) or part.name
    given = part.arguments
    dice = "the soft Jaccard loss" if given.get("jaccard") is True else f"the soft Dice loss {Work.DICE}"
    dice += " over the foreground classes" * (given.get("include_background") is False)
    dice += ", pooled over the batch" * (given.get("batch") is True)
    if part.name == "DiceLoss":
        return dice
    other, weight = "cross-entropy", given.get("lambda_ce", 1)
    if part.name == "DiceFocalLoss":
        is_plain = given.get("gamma") == 0 and given.get("sigmoid") is True
        other = "binary cross-entropy" if is_plain else f"the focal loss {Work.FOCAL}"
        weight = given.get("lambda_focal", 1)
    weights = weight, given.get("lambda_dice", 1)
    if weights.count(0) == 1:
        return dice if weight == 0 else other
    weighted = f", with weights of {weights[0]} and {weights[1]}" * (weights != (1, 1))
    return f"the sum of {other} and {dice}{weighted}"


def optimiser(part: Part, observed: Mapping[str, Any]) -> str:
    """`observed` has the arguments of the built object, and so its defaults too."""
    phrase = _phrase(part, _OPTIMISERS, observed) or part.name
    return phrase.replace("a momentum", "a Nesterov momentum") if part.arguments.get("nesterov") is True else phrase


def schedule(part: Part) -> str:
    if (own := _WARM_UP_AND_DECAY.fullmatch(str(part.arguments.get("lr_lambda")))) and part.unit:
        return f"a linear warm-up of up to {own[1]} {part.unit} and a linear decay towards zero"
    return _phrase(part, _SCHEDULES, {"unit": part.unit}) or f"the schedule {part.name}"


def preprocessing(parts: Sequence[Part], unit: str) -> Iterator[str]:
    """`unit` is that of a spacing. Neighbouring steps that have no words are named together."""
    steps = [
        (_preprocessing_step(part, unit), part.title) for part in parts if part.title not in ("CastToType", "ToNumpy")
    ]
    for words, alike in groupby(steps, key=lambda step: step[0]):
        yield words or f"passed through {' and '.join(title for _, title in alike)}"


def _preprocessing_step(part: Part, unit: str) -> str | None:
    given = part.arguments
    if part.role == "intensity" and isinstance(rules := given.get("rules"), list):
        return _channel_rules(rules)
    own: Mapping[str, Callable[[], str]] = {
        "ScaleIntensity": lambda: "scaled in intensity" if "factor" in given else "min-max scaled",
        "Spacing": lambda: _resampled(given.get("pixdim"), unit) + _unless_kept(given, unit),
        "ScaleIntensityRange": lambda: _window(given.get("a_min"), given.get("a_max"), given.get("clip") is True),
        "NormalizeIntensity": lambda: _normalised(given),
    }
    if part.is_stock and part.title in own:
        return own[part.title]()
    if part.is_stock and part.title == "Resize" and given.get("size_mode") == "longest":
        return "resized" + _filled(" to a longest side of {spatial_size} pixels", given)
    return _phrase(part, _PREPROCESSING, trusted=part.role == "orientation")


def _channel_rules(rules: Sequence[Mapping[str, Any]]) -> str:
    told = list(map(_channel_rule, rules))
    if len(set(told)) == 1:
        return told[0]
    places = {words: [at for at, own in enumerate(told) if own == words] for words in told}
    return ", ".join(f"{words} in {channels(own)}" for words, own in places.items())


def channels(places: Sequence[int]) -> str:
    return f"channel{'s' * (len(places) > 1)} {listed(str(place + 1) for place in places)}"


def _channel_rule(rule: Mapping[str, Any]) -> str:
    if "low" in rule:
        return _window(rule["low"], rule.get("high"), clips=True)
    if rule.get("fixed"):
        return "left unscaled apart from clipping extreme values"
    within = "nonzero voxels" if rule.get("nonzero") or rule.get("root") else "foreground"
    return f"z-score normalised by each image's {within}{' after a square root' * bool(rule.get('root'))}"


def _window(low: Any, high: Any, clips: bool) -> str:
    window = f"[{low:g}, {high:g}]" if _is_number(low) and _is_number(high) else "a fixed range"
    return f"windowed to {window}" if clips else f"rescaled from {window}"


def _normalised(given: Mapping[str, Any]) -> str:
    if "subtrahend" in given or "divisor" in given:
        return "normalised with fixed values"
    return "z-score normalised" + " over their nonzero voxels" * (given.get("nonzero") is True)


def _resampled(spacing: Any, unit: str) -> str:
    sizes = spacing if isinstance(spacing, list) else [spacing]
    if not (all(map(_is_number, sizes)) and (fixed := [size for size in sizes if size > 0])):
        return "resampled"
    return f"resampled to {'an in-plane' if len(fixed) == 2 < len(sizes) else 'a'} spacing of {times(fixed)} {unit}"


def _unless_kept(given: Mapping[str, Any], unit: str) -> str:
    """MONAI leaves an axis as it is if its spacing lies within the bounds. One that is not given is the target."""
    sizes: Any = given.get("pixdim")
    low, high = (given.get(name) or sizes for name in ("min_pixdim", "max_pixdim"))
    if low == sizes == high:
        return ""
    bounds = "near that"
    if all(isinstance(each, list) and all(map(_is_number, each)) for each in (sizes, low, high)):
        ends = ([end for end, size in zip(each, sizes, strict=False) if size > 0] for each in (low, high))
        bounds = f"between {' and '.join(map(times, ends))} {unit}"
    return f" (an axis kept its own spacing if that was {bounds})"


def augmentation(part: Part) -> str:
    return _phrase(part, _AUGMENTATION) or part.title


def postprocessing(part: Part) -> str:
    if part.role == "postprocessing":
        return "removing connected components that are small beside the largest of their class"
    return _phrase(part, _POSTPROCESSING) or part.title


def metric(name: str) -> str:
    known = {
        "mean_dice": "mean Dice",
        "dice": "Dice",
        "object_f1": "F1 of objects at an IoU of 0.5",
        "auc": "AUC",
        "accuracy": "accuracy",
        "mae": "mean absolute error",
    }
    return known.get(name.removeprefix("val_"), name)


def _phrase(part: Part, phrases: Phrases, more: Mapping[str, Any] = {}, trusted: bool = False) -> str | None:
    """A bundle's own class may have the name of a stock one, and do anything. `#` stands for a number in its name."""
    for names, (words, *details) in phrases.items() if part.is_stock or trusted else ():
        if match := re.fullmatch(names, part.title):
            depth = next((f"-{each}" for each in match.groups() if each and each.isdecimal()), "")
            told = "".join(_filled(detail, {**part.arguments, **more}) for detail in details)
            return (words or part.title).replace("#", depth) + re.sub("^ and", " with", told)
    return None


def _filled(detail: str, given: Mapping[str, Any]) -> str:
    """Return nothing if an argument is absent, code or off. A list is a size, or with `:,` a series."""
    text = ""
    for words, name, series, _ in Formatter().parse(detail):
        text += words
        value = given.get(name) if name else ""
        if isinstance(value, list) and value and all(_is_number(each) and each > 0 for each in value):
            text += ", ".join(f"{each:g}" for each in value) if series else times(value)
        elif _is_number(value) and value > 0:
            text += f"{value:g}"
        elif isinstance(value, str) and (not name or re.fullmatch(r"[\w-]+", value)):
            text += value
        else:
            return ""
    return text


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
