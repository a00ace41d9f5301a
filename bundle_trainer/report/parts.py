"""Name the components that a run's config has trained with, and the arguments that it gave them."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import Ids
from bundle_trainer.bundle.inference import unwrapped
from bundle_trainer.bundle.statement import Role, Roles
from bundle_trainer.bundle.transforms import CHOOSERS, Step, chain, loader_transforms, step_at, steps_of
from bundle_trainer.model import Inference

_UNKNOWN = object()
# These only read, convert or check, and are no part of a method.
_PLUMBING = re.compile(r"Load|Save|Ensure|To(Tensor|Device)|(Select|Delete|Copy)Items|Check|Identity|\w+ToIndices")
_NOT_ARGUMENTS = ("keys", "allow_missing_keys", "device", "sw_device", "progress", "verbose")
_WRAPPERS = "bundle_trainer.components.partial_patches."
_LONGEST_VALUE = 160
_OWN_CODE = "the bundle's own code"


@dataclass(frozen=True)
class Part:
    """`arguments` are all but other components. It has `keys` only if it leaves the image and the prediction alone."""

    name: str
    arguments: dict[str, Any]
    # A MONAI transform's name without the `d` of its dictionary form, or else the name itself.
    title: str
    target: str = ""
    role: Role | None = None
    # What a schedule's steps are, if that is known: epochs or iterations.
    unit: str | None = None

    @property
    def is_stock(self) -> bool:
        """Tell whether it is MONAI's or torch's, which MONAI also assumes of a bare name."""
        return bool(self.target) and self.target.rpartition(".")[0].partition(".")[0] in ("", "monai", "torch")

    def __str__(self) -> str:
        spelled = [f"{name}={_spelled(value)}" for name, value in self.arguments.items()]
        return f"{self.name}({', '.join(spelled)})" if spelled else self.name


@dataclass(frozen=True)
class TrainedParts:
    network: list[Part]
    preprocessing: list[Part]
    augmentation: list[Part]
    loss: list[Part]
    optimiser: list[Part]
    schedule: list[Part]
    validation: list[Part]
    prediction: list[Part]


def parts_of(config: Config, ids: Ids, inference: Inference | None, roles: Roles) -> TrainedParts:
    """`config` is the one that ran, with all that the planner has changed. `inference` is the stored model's."""
    trainer = ids.trainer
    transforms = _transforms(config, *loader_transforms(config, ids.train_loader))
    # A bundle may also cut and augment in its loader's collation, or in a handler of the trainer.
    elsewhere = config.components(f"{ids.train_loader}#collate_fn")
    idle = [id for id, _ in config.walk() if config.is_disabled(id)]
    handlers = config.components(f"{trainer}#train_handlers", stop=[*idle, str(ids.evaluator), str(ids.train_loader)])
    elsewhere += [id for id in handlers if "augment" in str(config.kind(id)).lower()]
    # What `bt` wraps these in for unknown voxels is no augmentation of its own.
    elsewhere = [id for id in elsewhere if not str(config[id]["_target_"]).startswith(_WRAPPERS)]
    schedules = [
        id
        for id in config.components(trainer, stop=idle)
        if id != trainer
        and config.source(f"{id}#optimizer") in ids.optimizers
        and "Handler" not in str(config.kind(id))
    ]
    units = {
        config.source(f"{id}#lr_scheduler"): "iterations" if config.value(f"{id}#epoch_level") is False else "epochs"
        for id in handlers
        if config.kind(id) == "LrScheduleHandler"
    }
    parts = TrainedParts(
        network=_at(config, unwrapped(config, ids.network)),
        preprocessing=[part for part in transforms if not _is_random(part)],
        augmentation=[*filter(_is_random, transforms), *(_part(step_at(config, id)) for id in elsewhere)],
        loss=_at(config, f"{trainer}#loss_function", nested=True),
        optimiser=[part for id in ids.optimizers for part in _at(config, id)],
        schedule=[replace(part, unit=units.get(id)) for id in schedules for part in _at(config, id)],
        validation=_deciding(config, f"{ids.evaluator}#inferer", f"{ids.evaluator}#postprocessing"),
        prediction=(
            _deciding(Config(inference.config), inference.parts.inferer, inference.parts.postprocessing)
            if inference
            else []
        ),
    )
    return TrainedParts(*([replace(part, role=roles.get(part.target)) for part in own] for own in vars(parts).values()))


def _deciding(config: Config, inferer: str, postprocessing: str) -> list[Part]:
    return [*_at(config, inferer), *_transforms(config, postprocessing)]


def _is_random(part: Part) -> bool:
    wrapped = str(part.arguments.get("name"))  # One of torchvision's, inside MONAI's adapter.
    return "Rand" in part.name or "prob" in part.arguments or wrapped.startswith(("Random", "ColorJitter"))


def _at(config: Config, id: str, nested: bool = False) -> list[Part]:
    """With `nested`, the components inside follow, such as the terms of a sum of losses."""
    if config.get(id := config.source(id)) is None:
        return []
    if not config.kind(id):
        return [_own_code(config[id])]
    inside = [each for each in config.components(id)[1:] if "Loss" in str(config.kind(each))] if nested else []
    # Only a transform has a dictionary form: SGD keeps its last letter.
    return [replace(part, title=part.name) for part in (_part(step_at(config, each)) for each in (id, *inside))]


def _transforms(config: Config, *ids: str) -> list[Part]:
    """Code that may take only some of the transforms that it refers to is shown as it is written."""
    parts: list[Part] = []
    for step in (step for id in ids for step in chain(config, id)):
        if config.kind(step.id) in ("Compose", *CHOOSERS) or code.only_seeds(step.node):
            parts += map(_part, steps_of(config, step.id))
        else:
            parts.append(_part(step))
    return [part for part in parts if not _PLUMBING.match(part.name) and part.arguments.get("prob") != 0]


def _part(step: Step) -> Part:
    config = step.config
    if not config.kind(step.id):
        return _own_code(step.node)
    arguments = {}
    for name in (name for name in step.node if not name.startswith("_") and name not in _NOT_ARGUMENTS):
        id = config.source(f"{step.id}#{name}")
        value = config.value(id, _UNKNOWN)
        if value is _UNKNOWN and (code.is_lambda(config[id]) or not config.components(id)):
            value = code.as_python(config[id])
        if value is not _UNKNOWN and not code.holds_absolute_path(value):
            arguments[name] = value
    if step.keys and not {"image", "pred"}.intersection(step.keys):
        arguments["keys"] = list(step.keys)
    return Part(step.name, arguments, step.kind or step.name, str(step.node["_target_"]))


def _own_code(node: Any) -> Part:
    return Part(_OWN_CODE, {"code": code.as_python(node)}, _OWN_CODE)


def _spelled(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
