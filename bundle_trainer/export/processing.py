"""State, as plain data, every step between an image's file and the network, and from there to the result."""

import json
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.inference import Parts
from bundle_trainer.bundle.transforms import PER_KEY, Step, chain, step_at
from bundle_trainer.model import Model

# In the metadata: the images' `file_type`, the steps `before` and `after` the network, and the `inferer`.
PROCESSING = "processing"
# There too, where the model needs pictures at the scale of training: the least longer side, and the most shorter one.
PICTURE_SIDES = "picture_sides"
# And the channels that are CT.
HOUNSFIELD = "hounsfield_channels"
PAINTING = "PaintRegions"
# These arguments only connect the steps, or say where a file goes.
_WIRING = ("_", "keys", "orig_keys", "source_key", "transform", "allow_missing_keys", "output_", "separate_folder")
_COMPUTED = object()


def describe_processing(config: Config, parts: Parts, ending: str) -> dict[str, Any]:
    """Each step has its class as `name`, beside the arguments that the config gives it."""
    after = chain(config, parts.postprocessing)
    inferer = config.source(parts.inferer)
    return {
        "file_type": ending,
        "before": [_described(step) for step in chain(config, parts.preprocessing)],
        "inferer": _described(step_at(config, inferer)) if config.kind(inferer) else _code(config.get(inferer)),
        "after": [_described(step) for step in after if not step.name.startswith("Save") or step.argument("resample")],
    }


def window_of(model: Model) -> list[int] | None:
    """Return the size of what the network gets, where the inference config fixes it."""
    config, parts = Config(model.inference.config), model.inference.parts
    resizes = [id for id in config.components(parts.preprocessing) if config.kind(id) == "Resized"]
    for id in (f"{parts.inferer}#roi_size", *(f"{resize}#spatial_size" for resize in resizes[-1:])):
        size = config.value(id)
        if isinstance(size, list) and size and all(isinstance(each, int) and each > 0 for each in size):
            return size
    return None


def _described(step: Step) -> dict[str, Any]:
    if not step.config.kind(step.id):
        return _code(step.node)
    if layers := code.painted_layers(step.node.get("func")):
        return {"name": PAINTING, "values": layers[0], "channels": layers[1]}
    used = [id for id in code.references_within(step.node.get("func")) if id in step.config]
    if len(used) == 1 and step.node["func"] == code.untraced(used[0]):
        inner = _described(step_at(step.config, used[0]))
        return inner | {"name": f"{inner['name']}d"}
    names = [name for name in step.node if not name.startswith(_WIRING) or name == "transforms"]
    arguments = {name: _value(step.config, f"{step.id}#{name}") for name in names if name != "name"}
    for name in arguments.keys() & PER_KEY:
        if isinstance(arguments[name], list) and len(arguments[name]) == 1:
            arguments[name] = arguments[name][0]
    where = {"where": {id: _value(step.config, id) for id in sorted(used)}} if step.kind == "Lambda" and used else {}
    return {"name": step.node["_target_"], **arguments, **where}


def _code(node: Any) -> dict[str, Any]:
    return {"name": "SimpleInferer"} if node is None else {"name": "code", "code": _text(node)}


def _value(config: Config, id: str) -> Any:
    """What only running the config would tell is given as it is written."""
    value = config.value(id, _COMPUTED)
    if value is _COMPUTED:
        return _text(config[config.source(id)])
    return code.metadata_text(value) if isinstance(value, str) else value


def _text(node: Any) -> str:
    return code.metadata_text(code.as_python(node) if isinstance(node, str) else json.dumps(node))
