"""Turn validation's transforms into those for a new image, which has no label."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from bundle_trainer.bundle import Bundle, code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import (
    CHOOSERS,
    PER_KEY,
    Step,
    array_loader,
    as_transform,
    chain,
    loader_steps,
    loader_transforms,
    patch_of,
    steps_of,
)
from bundle_trainer.bundle.transplant import Transplant
from bundle_trainer.data.names import texts
from bundle_trainer.model import Model

# Takes the place of the label among a transform's keys, where taking it out might shift the other arguments.
UNUSED = "unused"
_NEVER_PER_KEY = (
    *("keys", "spatial_size", "roi_size", "roi_start", "roi_end", "spatial_axis", "spatial_axes"),
    *("pixdim", "min_pixdim", "max_pixdim"),
)
# `bt`'s own steps that derive a field from the label, each with that field's usual name.
_MAPS = {"SignedDistanceMapd": "distance", "BorderWeightsd": "weight", "BackgroundLabeld": "label"}
_CONVERSIONS = re.compile(r"EnsureType|CastToType|To(Tensor|Numpy|Device)|(Select|Delete)Items|Identity")
_NOTHING = {"_target_": "Identityd", "keys": UNUSED, "allow_missing_keys": True}


@dataclass(frozen=True)
class Preprocessing:
    """`omitted` names the steps that are left out by design, and `patch` is the size that one of those cuts."""

    transforms: list[Any]
    omitted: tuple[str, ...]
    patch: tuple[int, ...] | None


def preprocessing_of(model: Model, bundle: Bundle, own: Sequence[Step], transplant: Transplant) -> Preprocessing:
    """`own` are the steps of the bundle's inference config, if it has one."""
    config, loader = bundle.config, bundle.ids.val_loader or bundle.ids.train_loader
    steps = loader_steps(config, loader)
    # A mask that points at what to classify is part of a new case too.
    needs_label = not model.labels.kind
    spare = set() if needs_label else _spare_fields(bundle, steps)
    omitted = [step for step in steps if _is_for_training_only(step, bundle, own, spare)]
    if not model.labels.are_masks:  # Windows cannot stand in for a classifier's crop.
        omitted = [step for step in omitted if not _is_fixed_crop(step)]
    way = model.evidence.transforms or ("merged" if _knows_more(own, steps, needs_label) else "trained")

    # The steps change where they are written, so that an expression that slices or chooses among them still holds.
    edited = Config(config.content)
    for step in steps:
        if step in omitted or _is_idle(step, spare):
            edited[step.id] = _NOTHING
        elif not (way == "blank label" and step.is_foreign):
            edited[step.id] = _without(step, spare)
    ids = loader_transforms(config, loader)
    choosers = [id for id in config.components(*ids) if config.kind(id) in CHOOSERS]
    edited.update(dict.fromkeys(reversed(choosers), _NOTHING))
    trained = [step for id in ids for step in chain(edited, id) if step.node != _NOTHING]

    carry = transplant.drawing_on(edited).carry
    if way == "own" and own:
        transforms = [as_transform(step) for step in own]
    elif way == "merged" and own:
        transforms = [
            as_transform(step) if step in own else carry(as_transform(step)) for step in _merged(trained, own)
        ]
    else:
        transforms = carry([*_with_blank_label(trained)] if way == "blank label" else [*map(as_transform, trained)])
        transforms = [*filter(None, [array_loader(config, loader, ["image"])]), *transforms]
    _keep_meta_dict(transforms, own)
    dimensions = head.size(config, bundle.ids.network, ["spatial_dims"]) or 3
    patches = (patch_of(step, steps, dimensions) for step in omitted if model.labels.are_masks)
    names = [*(step.name for step in omitted), *(str(config.kind(id)) for id in choosers)]
    return Preprocessing(transforms, tuple(names), next((patch.size for patch in patches if patch), None))


def hide_from_inversion(config: Config, preprocessing: str) -> None:
    """Rewrite the steps that `Invertd` would undo on a prediction, though they say nothing of where it lies."""
    steps = steps_of(config, preprocessing)
    last_change = max((place for place, step in enumerate(steps) if not _CONVERSIONS.fullmatch(step.kind)), default=0)
    for place, step in enumerate(steps):
        own = {key: step.node[key] for key in ("keys", "allow_missing_keys") if step.kind and key in step.node}
        if step.kind == "NormalizeIntensity":  # Since MONAI 1.6, it would scale the prediction like the image.
            arguments = {key: value for key, value in step.node.items() if key not in own}
            function = arguments | {"_target_": "NormalizeIntensity"}
            name = "normalize" if config.get("normalize") == function else config.free_id("normalize")
            config.update({name: function, step.id: {"_target_": "Lambdad", **own, "func": code.untraced(name)}})
        elif step.kind == "ToTensor" or (step.kind in ("ToNumpy", "EnsureType") and place > last_change):
            # Undoing the first gives an array, and the others may drop the record of all earlier steps.
            kept = {key: step.node[key] for key in ("dtype", "device") if key in step.node}
            config[step.id] = {"_target_": "EnsureTyped", **own, **kept}


def _spare_fields(bundle: Bundle, steps: Sequence[Step]) -> set[str]:
    """Return the label and what is made of it, and any further field if nothing could bring it to the network."""
    spare = {"label"}
    for step in steps:
        if step.name in _MAPS:
            spare |= {*(step.keys or [_MAPS[step.name]])}
        elif step.keys and spare.issuperset(step.keys):
            made = [step.argument(name) for name in ("names", "overwrite", "name")]
            spare |= {name for name in texts(made) if name != "image"}
    others = [step for step in steps if not _is_idle(step, spare)]
    if bundle.config.get(f"{bundle.ids.evaluator or bundle.ids.trainer}#prepare_batch"):
        return spare
    if not all(
        step.kind and step.keys and step.kind not in ("ConcatItems", "CopyItems", "SplitDim") for step in others
    ):
        return spare
    named = [step.argument(name) for step in others for name in step.node if name.endswith("_key")]
    fields = {key for step in others for key in step.keys or ()}
    return spare | {key for key in fields - {"image"} if key not in named} if "image" in fields else spare


def _is_idle(step: Step, spare: set[str]) -> bool:
    """Tell whether a step does nothing for the image."""
    return step.name in ("CheckSampled", *_MAPS) or bool(step.keys and spare.issuperset(step.keys))


def _is_for_training_only(step: Step, bundle: Bundle, own: Sequence[Step], spare: set[str]) -> bool:
    """Tell whether a step is random, crops by the label, or only spares validation the whole image."""
    if step.kind.startswith("Rand"):
        return True
    if "Crop" in step.kind and step.argument("source_key", "label_key") in list(spare):
        return True
    if not (step.kind.startswith("Center") and own):
        return False
    config, ids = bundle.config, bundle.ids
    in_windows = "Window" in str(config.kind(config.source(f"{ids.evaluator}#inferer")))
    return in_windows and all(other.kind != step.kind for other in (*own, *loader_steps(config, ids.train_loader)))


def _is_fixed_crop(step: Step) -> bool:
    is_centred = step.kind == "RandSpatialCrop" and step.argument("random_center") is False
    return is_centred and not step.argument("random_size")


def _knows_more(own: Sequence[Step], steps: Sequence[Step], needs_label: bool) -> bool:
    """Tell whether training has code that may need the label, and the inference config its own way around that."""
    if not own or needs_label:
        return False
    names = {step.name for step in steps}
    has_own_code = any(step.is_foreign and step.name not in names for step in own)
    on_label = [step for step in steps if step.is_foreign and step.changes("label") and step.name not in _MAPS]
    unknown = [step for step in on_label if step.keys is None and all(step.name != each.name for each in own)]
    return bool(unknown or (on_label and has_own_code))


def _merged(trained: Sequence[Step], own: Sequence[Step]) -> Iterator[Step]:
    """Yield training's steps, but of other code than MONAI's only what the inference config has, in its places."""
    matcher = SequenceMatcher(a=[step.name for step in trained], b=[step.name for step in own], autojunk=False)
    for relation, start, end, own_start, own_end in matcher.get_opcodes():
        if relation == "equal":
            yield from trained[start:end]
        else:
            yield from (step for step in own[own_start:own_end] if step.is_foreign)
            yield from (step for step in trained[start:end] if step.keys is not None)


def _with_blank_label(steps: Sequence[Step]) -> Iterator[Any]:
    """Yield the steps with a stand-in for the label before each one that may insist on it."""
    for place, step in enumerate(steps):
        if step.is_foreign and step.changes("label"):
            yield code.ADD_BLANK_LABEL if place else code.ADD_PATH_AS_LABEL
        yield as_transform(step)


def _without(step: Step, spare: set[str]) -> Any:
    """Return a transform as it applies to a case that lacks the `spare` fields."""
    node, keys = copy.deepcopy(step.node), step.keys
    if not keys or spare.isdisjoint(keys):
        return node
    kept = [place for place, key in enumerate(keys) if key not in spare]
    arguments = [name for name in node if name not in _NEVER_PER_KEY and not name.startswith("_")]
    written = {name: step.config[step.config.source(f"{step.id}#{name}")] for name in arguments}
    lists = {name: items for name, items in written.items() if isinstance(items, list) and len(items) == len(keys)}
    computed = [name for name in arguments if code.may_be_list(written[name])]
    if not step.is_foreign and (computed or lists.keys() - set(PER_KEY)):
        return node | {"keys": [UNUSED if key in spare else key for key in keys], "allow_missing_keys": True}
    cut = {name: [items[place] for place in kept] for name, items in lists.items() if name in PER_KEY}
    return node | cut | {"keys": [keys[place] for place in kept]}


def _keep_meta_dict(transforms: list[Any], own: Sequence[Step]) -> None:
    """The savers of the bundle's inference config may read the file's name from a field of its own."""
    if any(step.kind == "LoadImage" and step.argument("image_only") is False for step in own):
        for node in transforms:
            if isinstance(node, dict) and str(node.get("_target_")).endswith("LoadImaged"):
                node["image_only"] = False
