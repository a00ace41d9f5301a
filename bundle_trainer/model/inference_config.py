"""Write a model's inference config: the network, transforms and inferer of its training, in the bundle's own frame."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import Bundle, code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import config_file
from bundle_trainer.bundle.ensemble import undo_ensemble
from bundle_trainer.bundle.inference import Parts, find_parts, frame, unwrapped
from bundle_trainer.bundle.merge import Merged, merge
from bundle_trainer.bundle.transforms import Step, chain
from bundle_trainer.bundle.transplant import Transplant
from bundle_trainer.errors import InputError
from bundle_trainer.model import Inference, Model
from bundle_trainer.model.preprocessing import UNUSED, hide_from_inversion, preprocessing_of
from bundle_trainer.rewriting.adapt import adapt_config
from bundle_trainer.tasks.values import PostprocessingContext

_SIMPLE = {"_target_": "SimpleInferer"}
# These decide the memory and the time, and not the result.
_RESOURCES = ("sw_batch_size", "device", "sw_device", "cpu_thresh", "buffer_steps", "buffer_dim", "progress")
# These decide how windows are joined, and not what the network gets.
_STITCHING = ("overlap", "mode", "sigma_scale")
_DEFAULT_OVERLAP = 0.25
_OF_ONE_MACHINE = re.compile(r"device|.*(_root|_dir|_path|_file)")


def inferer_of(bundle: Bundle, config: Config, id: str, patch: Sequence[int] | None, transplant: Transplant) -> Any:
    """`id` is the inferer in the inference `config`. `patch` is what the network gets, if never a whole image."""
    source, own, own_kind = bundle.config, config[id], config.kind(id)
    trained = source.source(f"{bundle.ids.evaluator}#inferer")
    if source.get(trained) is None or source.kind(trained) == "SimpleInferer":
        if own_kind == "SliceInferer":  # The bundle learns from slices, and its own config predicts for volumes.
            config[name := config.free_id("volume_inferer")] = own
            return code.for_volumes_only(name)
        if patch:
            window = {"_target_": "SlidingWindowInferer", "roi_size": list(patch)}
            return own | {"roi_size": list(patch)} if own_kind == "SlidingWindowInferer" else window
        return own if own and not bundle.ids.evaluator else _SIMPLE
    inferer = transplant.carry(source[trained])
    if not own_kind or own_kind != source.kind(trained):
        return inferer
    kept = [name for name in own if name in _RESOURCES or (name in _STITCHING and name not in inferer)]
    overlaps = config.value(f"{id}#overlap", _DEFAULT_OVERLAP), source.value(f"{trained}#overlap", _DEFAULT_OVERLAP)
    if "overlap" in own and all(isinstance(each, int | float) for each in overlaps) and overlaps[0] > overlaps[1]:
        kept.append("overlap")
    chosen = [name for name in kept if set(bundle.overridden) & {trained, *source.reachable(f"{trained}#{name}")}]
    return inferer | {name: own[name] for name in kept if name not in chosen}


def inference_of(model: Model) -> Inference:
    """Return the inference config of a model that has a training side."""
    bundle = model.bundle
    assert bundle
    own = _own(model)
    if not own.config and not model.task.known:
        return own
    config, parts = (Config(own.config), own.parts) if own.config else (frame(), Parts())
    if model.adaptation:
        adapt_config(config, model.adaptation, parts.network, [], labelled=False)
    places = (parts.network, parts.preprocessing, parts.inferer)
    used_before = config.reachable(*places)
    transplant = Transplant(bundle.config, config, _shared_ids(bundle, parts), places)
    changed = _take_network(model, bundle, config, parts, transplant)
    inference = own.model_copy(update={"notes": (*own.notes, *changed)})
    if model.task.known:
        trained = preprocessing_of(model, bundle, chain(config, parts.preprocessing), transplant)
        config[parts.inferer] = inferer_of(bundle, config, parts.inferer, trained.patch, transplant)
        config[parts.preprocessing] = {"_target_": "Compose", "transforms": trained.transforms}
        validated = chain(bundle.config, f"{bundle.ids.evaluator}#postprocessing")
        _finish(model, config, parts, validated)
        if not own.config:
            config["evaluator#val_handlers"] += model.task.savers()
        inference = inference.model_copy(update={"omitted": trained.omitted})
    _drop_unused(config, used_before, parts)
    return inference.model_copy(update={"config": config.content, "fields": _fields(config, parts)})


def inference_alone(model: Model, config: Config, parts: Parts, file: str) -> Inference:
    """Return the inference config of a bundle that has no other."""
    if model.task.known:
        _finish(model, config, parts, validated=chain(config, parts.postprocessing))
    return Inference(config=config.content, parts=parts, file=file, fields=_fields(config, parts))


def own_config(model: Model, file: Path) -> Merged:
    """Read the bundle's inference config. `--set` reaches an id that it shares with training, or leaves open too."""
    merged = merge([file], {}, model.root)
    if training := model.training:
        config, trained = merged.config, Config(training.config)
        for id, before in training.defaults.items():
            is_shared = config[id] == before if id in config else id in code.references_within(config.content)
            is_whole = all(target in config for target in code.references_within(trained.get(id)))
            if is_shared and is_whole and id in trained and not _OF_ONE_MACHINE.fullmatch(id):
                config[id] = trained[id]
    return merged


def _own(model: Model) -> Inference:
    """Return the bundle's own inference config, or none with the reason why it cannot serve."""
    if not (file := config_file(model.root, "inference")):
        return Inference()
    name = f"configs/{file.name} of {model.name}"
    instead = " Predictions and exports use one made from validation instead." if model.task.known else ""
    try:
        config, _, migrations = own_config(model, file)
    except InputError as error:
        return Inference(warnings=(f"{name} cannot be read.{instead}\n{error}",))
    undo_ensemble(config)
    if not (parts := find_parts(config)):
        reason = f"{name} has no evaluator with a network and transforms, so `bt` cannot bring it up to date."
        return Inference(warnings=(reason + instead,))
    used = config.reachable(parts.evaluator or parts.postprocessing, stop=[parts.network, parts.preprocessing])
    if broken := [(id, target) for id in used for target in code.references(config[id]) if target not in config]:
        id, target = broken[0]
        return Inference(warnings=(f"In {name}, `{id}` refers to `{target}`, which it lacks.{instead}",))
    return Inference(config=config.content, parts=parts, file=file.name, warnings=migrations)


def _shared_ids(bundle: Bundle, parts: Parts) -> dict[str, str]:
    devices = [bundle.config.source(f"{engine}#device") for engine in bundle.ids.engines]
    networks = [bundle.ids.network, unwrapped(bundle.config, bundle.ids.network)]
    return (
        {"bundle_root": "bundle_root"}
        | dict.fromkeys(["device", *devices], "device")
        | dict.fromkeys(networks, parts.network)
    )


def _take_network(model: Model, bundle: Bundle, config: Config, parts: Parts, transplant: Transplant) -> list[str]:
    """Put the trained network in place, and return a note if the inference config had another."""
    own = Config(config.content)
    if model.evidence.network == "trained":
        config[parts.network] = transplant.carry(bundle.config[unwrapped(bundle.config, bundle.ids.network)])
    for id in config.components(parts.network):  # The model's weights replace those of any download.
        config.update({f"{id}#pretrained": False} if config.value(f"{id}#pretrained") is True else {})
        config.update({f"{id}#pretrained_url": None} if config.get(f"{id}#pretrained_url") else {})
    if not (own.kind(parts.network) and config.kind(parts.network)):
        return []
    arguments = dict.fromkeys([*config[parts.network], *own[parts.network]])
    ids = {name: f"{parts.network}#{name}" for name in arguments if not name.startswith("pretrained")}
    differing = [name for name, id in ids.items() if own.value(id) != config.value(id)]
    return [f"The network takes {', '.join(differing)} from the training config."] if differing else []


def _finish(model: Model, config: Config, parts: Parts, validated: Sequence[Step]) -> None:
    """Make the postprocessing end in the user's label values."""
    task, fields = model.task, _fields(config, parts)
    table = model.labels.table
    # Where the labels are the classes as they stand, the bundle's own postprocessing may write what it likes.
    are_converted = bool(table) and (task.overlap or any(row != (value,) for value, row in table.items()))
    are_known = are_converted or bool(model.adaptation and model.adaptation.names)
    own = chain(config, parts.postprocessing)
    if model.evidence.postprocessing != "own":
        own = [step for step in own if step.kind == "SaveImage"]
    context = PostprocessingContext(
        own=own,
        validated=validated,
        preprocessing=chain(config, parts.preprocessing),
        preprocessing_id=parts.preprocessing,
        image_key="image" if "image" in fields else fields[0],
        labels=model.labels,
        relabels=are_known,
        invert=model.evidence.postprocessing != "resampled",
    )
    transforms = task.postprocessing(context)
    if transforms != [step.node for step in chain(config, parts.postprocessing)]:
        config[parts.postprocessing] = {"_target_": "Compose", "transforms": transforms}
    if any(config.kind(id) == "Invertd" for id in config.components(parts.postprocessing)):
        hide_from_inversion(config, parts.preprocessing)
    if "output_dir" in code.references_within(transforms):
        config.content.setdefault("output_dir", frame()["output_dir"])


def _fields(config: Config, parts: Parts) -> tuple[str, ...]:
    load = next((step for step in chain(config, parts.preprocessing) if step.kind == "LoadImage"), None)
    return tuple(key for key in (load and load.keys) or ["image"] if key != UNUSED)


def _drop_unused(config: Config, used_before: Sequence[str], parts: Parts) -> None:
    """Remove the components that only the replaced parts had used, lest a reader take them for the model's."""
    candidates = [id for id in used_before if id in config.content and config.components(id, stop=_others(config, id))]
    needed = config.reachable(
        *(id for id in config.content if id not in candidates), *filter(None, vars(parts).values())
    )
    for id in candidates:
        if not any(each == id or each.startswith(f"{id}#") for each in needed):
            del config.content[id]


def _others(config: Config, id: str) -> list[str]:
    return [other for other in config.content if other != id]
