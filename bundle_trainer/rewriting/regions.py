"""Rewrite a config so that its outputs answer yes or no each by itself, as `--regions` needs."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import CHOOSERS, Step, inserted, step_at, steps_of
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change

_ACTIVATING_LOSSES = re.compile(r"(Generalized)?Dice(CE|Focal)?Loss|TverskyLoss|(Log)?HausdorffDTLoss")
_CLEAN_UPS = ("KeepLargestConnectedComponent", "FillHoles", "LabelFilter", "RemoveSmallObjects")
_GUIDED_CROPS = ("RandCropByPosNegLabel", "RandCropByLabelClasses")
_INDEXERS = ("FgBgToIndices", "ClassesToIndices")
_DECIDING = [
    {"_target_": "Activationsd", "keys": "pred", "sigmoid": True},
    {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.5},
]


def overlapping_outputs(config: Config, pipelines: Sequence[Sequence[str]]) -> Iterator[Change]:
    """Each change is applied before the next is made."""
    yield from _losses(config)
    yield from _decisions(config)
    yield from _metrics(config)
    for pipeline in pipelines:
        yield from _crops(config, pipeline)


def _components(config: Config) -> list[str]:
    return [id for id, _ in config.walk() if config.kind(id) and config.value(f"{id}#_disabled_") is not True]


def _is_monai(config: Config, id: str) -> bool:
    target = config[id]["_target_"]
    return "." not in target or target.startswith("monai.")


def _losses(config: Config) -> Iterator[Change]:
    for id in _components(config):
        kind = str(config.kind(id))
        if not _is_monai(config, id) or not (_ACTIVATING_LOSSES.fullmatch(kind) or kind == "FocalLoss"):
            continue
        dropped = ("softmax", "use_softmax", "to_onehot_y", "include_background", "label_smoothing")
        node: dict[str, Any] = {name: value for name, value in config[id].items() if name not in dropped}
        if kind != "FocalLoss":
            if not any(config.value(f"{id}#{name}") for name in ("softmax", "sigmoid")):
                raise InputError(
                    f"Regions need a sigmoid for each output, but `{id}` takes the outputs as the network gives them. "
                    f"If those are logits, pass --set '{id}#sigmoid=true'."
                )
            node["sigmoid"] = True
        if kind == "DiceCELoss":  # Its cross-entropy makes the outputs compete. Without `gamma`, the focal loss is BCE.
            node = {{"lambda_ce": "lambda_focal"}.get(name, name): value for name, value in node.items()}
            node |= {"_target_": "DiceFocalLoss", "gamma": 0.0}
        if node != config[id]:
            yield Change("the loss takes each region by itself, through a sigmoid", {id: node})


def _decisions(config: Config) -> Iterator[Change]:
    """Replace an argmax by a threshold, and drop the steps that take one class for each voxel."""
    steps = [step_at(config, id) for id in _components(config)]
    on_outputs = [step for step in steps if step.keys and "pred" in step.keys]
    is_exclusive = any(_has(step, "argmax") or _has(step, "softmax") for step in on_outputs)
    edits: dict[str, Any] = {}
    for step in steps:
        if step.kind == "AsDiscrete" and step.keys == ("label",) and _has(step, "to_onehot"):
            edits[f"{step.id}#_disabled_"] = True
        elif step.kind == "AsDiscrete" and step.keys == ("label",) and _has(step, "argmax"):
            edits[step.id] = {"_target_": "AsDiscreted", "keys": "label", "threshold": 0.5}
    for step in on_outputs if is_exclusive else ():
        if step.kind == "AsDiscrete" and (_has(step, "argmax") or _has(step, "threshold")):
            edits[step.id] = {"_target_": "Compose", "transforms": [dict(each) for each in _DECIDING]}
        elif step.kind in ("Activations", "AsDiscrete") or step.name.startswith(_CLEAN_UPS):
            edits[f"{step.id}#_disabled_"] = True
    if edits:
        yield Change("each region is decided by itself, and no step takes one class for each voxel", edits)


def _has(step: Step, name: str) -> bool:
    written = step.node.get(name) if step.kind in ("AsDiscrete", "Activations") else None
    return any(each is not None and each is not False for each in (written if isinstance(written, list) else [written]))


def _metrics(config: Config) -> Iterator[Change]:
    """The first output is a region now, and MONAI's distances leave that out unless they are told."""
    edits: dict[str, Any] = {}
    for id in _components(config):
        is_distance = config.kind(id) in ("HausdorffDistance", "SurfaceDistance") and _is_monai(config, id)
        is_metric = "output_transform" in config[id] or str(config.kind(id)).endswith("Metric")
        if is_distance or (is_metric and "include_background" in config[id]):
            edits |= {} if config.value(f"{id}#include_background") is True else {f"{id}#include_background": True}
    if edits:
        yield Change("the metrics score every region", edits)


def _crops(config: Config, pipeline: Sequence[str]) -> Iterator[Change]:
    """MONAI's crops take a label's first channel for its background, so they are lent one."""
    before, after = (
        {"_target_": "Lambdad", "keys": "label", "func": func, "track_meta": False} for func in code.LENT_BACKGROUND
    )
    steps = steps_of(config, *pipeline)
    for place, step in reversed(list(enumerate(steps))):
        is_guided = step.kind in _GUIDED_CROPS and step.argument("label_key") == "label"
        if not (is_guided or (step.kind in _INDEXERS and step.changes("label"))):
            continue
        reason = "the crops look for every region"
        if step.node.get("ratios") is not None:
            yield Change("the crops take each region and the background equally often", {f"{step.id}#ratios": None})
        if place and steps[place - 1].node == before:
            continue  # Training and validation share this step, or an earlier run has been here.
        if config.kind(step.id.rsplit("#", 2)[0]) in CHOOSERS:
            yield Change(reason, {step.id: {"_target_": "Compose", "transforms": [before, step.node, after]}})
        else:
            yield Change(reason, inserted(config, step.id, dict(after), after=True))
            yield Change("a background channel for the crops", inserted(config, step.id, dict(before)))
