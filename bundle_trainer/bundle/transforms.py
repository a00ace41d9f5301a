"""List the transforms that a data loader applies, as the config writes them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.statement import ORIENTING, Roles, role_of

CHOOSERS = ("OneOf", "SomeOf", "RandomOrder")
# Arguments that may hold a value for each of a transform's keys.
PER_KEY = ("mode", "padding_mode", "align_corners", "dtype", "anti_aliasing", "anti_aliasing_sigma")
# Transforms that can take another field wherever they take the label.
MOVING = re.compile(
    r"Orientation|Transpose|Spacing|Resize|SelectItems|(?!.*Box).*(Crop|Pad).*|Rand[23]DElastic"
    r"|(Rand)?(Flip|AxisFlip|Rotate|Rotate90|Zoom|Affine|GridDistortion)"
)
_CONTAINERS = ("Compose", *CHOOSERS)
# Transforms of `monai.apps` that configs name without their module.
_APPS = re.compile(r".*(Guidance|Click|SeedPoint|ValidSlices|LabelsInDataset|LabelNames|SplitLabel|SetLabelClass)")
_CROPS = ("RandCropByPosNegLabel", "RandCropByLabelClasses", "RandWeightedCrop", "RandSpatialCrop")
# `bt`'s own transforms that do to a case what one of MONAI's does.
_STAND_INS = {"bundle_trainer.components.checks.CheckSampled": "Identity", ORIENTING: "Orientation"}


@dataclass(frozen=True)
class Step:
    """One transform. `kind` is a MONAI class without its ending `d`, and empty for any other code.

    `keys` is None where the config does not tell which fields it changes.
    """

    config: Config
    id: str
    kind: str
    keys: tuple[str, ...] | None

    def argument(self, *names: str, default: Any = None) -> Any:
        """Return the first of these arguments that is written: its value if that is static, else None."""
        written = [id for name in names if (id := f"{self.id}#{name}") in self.config]
        return self.config.value(written[0]) if written else default

    def source(self, *names: str) -> str:
        """Return the id that holds the value of the first of these arguments that is written."""
        ids = [f"{self.id}#{name}" for name in names]
        return self.config.source(next((id for id in ids if id in self.config), ids[0]))

    @property
    def node(self) -> Any:
        return self.config[self.id]

    @property
    def name(self) -> str:
        """The class as a user knows it, or else the start of the code."""
        return self.config.kind(self.id) or str(self.node)[:60]

    @property
    def is_foreign(self) -> bool:
        """Tell whether this is other code than one of MONAI's general transforms."""
        return not self.kind or str(self.node["_target_"]).startswith("monai.apps.") or bool(_APPS.match(self.kind))

    def changes(self, key: str) -> bool:
        return self.keys is None or key in self.keys


def loader_steps(config: Config, loader: str | None) -> list[Step]:
    """Return a loader's transforms in the order in which they run."""
    return steps_of(config, *loader_transforms(config, loader))


def steps_and_functions(config: Config, loader: str | None) -> list[Step]:
    """Return a loader's transforms together with the bare functions among them, which may change any field."""
    ids = loader_transforms(config, loader)
    written = [step for id in ids for step in chain(config, id)]
    functions = [step for step in written if not step.kind and not config.components(step.id)]
    steps = {step.id: step for step in (*steps_of(config, *ids), *functions)}
    return [steps[id] for id in config.reachable(*ids) if id in steps]


def loader_transforms(config: Config, loader: str | None) -> list[str]:
    """Return the id of each of a loader's datasets' `transform`, the innermost first."""
    # The other sources of a MixedLoader have cases of their own.
    parts = config.components(loader, stop=[f"{loader}#others"]) if loader else []
    datasets = [id for id in parts if "transform" in config[id]]
    return [f"{dataset}#transform" for dataset in reversed(datasets)]


def mirrored_axes(config: Config, trainer: str, loader: str | None, roles: Roles) -> tuple[int, ...]:
    """Return the spatial axes that training flips each by itself. A last axis counts from the end, as in MONAI."""
    axes: list[Any] = []
    for id in (id for id in config.components(trainer) if role_of(config[id], roles) == "augmentation"):
        axes += config.value(f"{id}#mirror_axes") or ()
    for step in loader_steps(config, loader):
        if step.kind in ("RandFlip", "RandAxisFlip") and step.changes("image") and step.argument("prob") != 0:
            own = step.argument("spatial_axis")
            # Several axes at once are a half turn, which swaps no hand.
            axes += (
                [0, 1, 2]
                if step.kind == "RandAxisFlip"
                else [own]
                if isinstance(own, int)
                else own
                if own and len(own) == 1
                else ()
            )
    return tuple(sorted(set(axes)))


def steps_of(config: Config, *ids: str, stop: Iterable[str] = ()) -> list[Step]:
    steps: list[Step] = []
    for id in config.reachable(*ids, stop=stop):
        if any(id.startswith(f"{step.id}#") for step in steps):
            continue
        if (kind := config.kind(id)) and kind not in _CONTAINERS:
            steps.append(_step(config, id, kind))
        elif code.builds_object(config[id]):
            steps.append(Step(config, id, "", None))
    return [step for step in steps if not config.is_disabled(step.id)]


def chain(config: Config, id: str) -> list[Step]:
    """Return exactly what runs at `id`, in order.

    Unlike `steps_of`, this never looks into code. An expression that slices or chooses is one step of unknown kind.
    """
    id = config.source(id)
    node = config.get(id)
    if node is None or config.is_disabled(id):
        return []
    if isinstance(node, list):
        inner = [f"{id}#{place}" for place in range(len(node))]
    elif config.kind(id) == "Compose" and not node.keys() - {"_target_", "transforms", "_desc_", "log_stats"}:
        inner = [f"{id}#transforms"]
    elif code.joins_references(node):
        inner = code.references(node)
    elif (kind := config.kind(id)) and kind not in _CONTAINERS:
        return [_step(config, id, kind)]
    else:
        return [Step(config, id, "", None)]
    return [step for each in inner for step in chain(config, each)]


def as_transform(step: Step) -> Any:
    """Return a step as an item of a list of transforms. Code may give a list itself."""
    if isinstance(step.node, str) and not code.is_lambda(step.node):
        return {"_target_": "Compose", "transforms": step.node}
    return step.node


def array_loader(config: Config, loader: str | None, keys: Iterable[str]) -> dict[str, Any] | None:
    """Return the transform that reads files for a loader whose own dataset holds arrays. Any other needs none."""
    holds_arrays = any(config.kind(id) == "NPZDictItemDataset" for id in config.components(*filter(None, [loader])))
    if holds_arrays and not any(step.kind == "LoadImage" for step in loader_steps(config, loader)):
        return {"_target_": "LoadImaged", "keys": list(keys), "dtype": None}
    return None


def step_at(config: Config, id: str) -> Step:
    """Return any component as a step."""
    return _step(config, id, str(config.kind(id)))


def _step(config: Config, id: str, kind: str) -> Step:
    target = config[id]["_target_"]
    match = re.fullmatch(r"(\w+?)(d|D|Dict)", kind) if target == kind or target.startswith("monai.") else None
    keys = config.value(f"{id}#keys")
    keys = [keys] if isinstance(keys, str) else keys
    known = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    return Step(config, id, match[1] if match else _STAND_INS.get(target, ""), tuple(keys) if known else None)


def carrying(step: Step, field: str, optional: bool) -> dict[str, Any]:
    """Return a transform that treats another field just as it treats the label. Cases may lack an `optional` one."""
    keys = list(step.keys or ())
    node = step.node | {"keys": [*keys, field]} | ({"allow_missing_keys": True} if optional else {})
    for name in (*PER_KEY, "func", "device"):
        written = step.config[step.config.source(f"{step.id}#{name}")] if name in step.node else None
        values = written if isinstance(written, list) else step.argument(name)
        if isinstance(values, list) and len(values) == len(keys):
            node[name] = [*values, values[keys.index("label")]]
    return dict(node)


def inserted(config: Config, id: str, transform: dict[str, Any], after: bool = False) -> dict[str, Any]:
    """Put a transform beside another: in its list, where it can be cached, unless something counts places there."""
    parent, _, place = id.rpartition("#")
    counted = any(code.refers_by_position(node, parent) for _, node in config.walk())
    if isinstance(config[parent], list) and not counted:
        position = int(place) + 1 if after else int(place)
        return {parent: [*config[parent][:position], transform, *config[parent][position:]]}
    return {id: {"_target_": "Compose", "transforms": [config[id], transform] if after else [transform, config[id]]}}


@dataclass(frozen=True)
class Patch:
    """The crop that training takes. `padded` tells that the bundle itself pads what is smaller. `id` sets it."""

    size: tuple[int, ...]
    padded: bool
    trimmed_first: bool
    id: str = ""


def channel_axis(steps: list[Step]) -> int | None:
    """Return the axis that these transforms take for channels. None: they ask the file, or expect no channels."""
    for step in steps:
        if step.kind == "EnsureChannelFirst":
            axis = step.argument("channel_dim")
            return axis if isinstance(axis, int) else None
        if step.kind == "LoadImage" and step.argument("ensure_channel_first", default=False) is not False:
            return None
    return 0


def patch_of(crop: Step, steps: list[Step], dimensions: int) -> Patch | None:
    """Return the patch that a step cuts, unless it is no random crop or follows a resize."""
    size = numbers(crop.argument("spatial_size", "roi_size"), dimensions) if crop.kind.startswith(_CROPS) else None
    before = steps[: steps.index(crop)]
    if not size or any(step.kind == "Resize" for step in before):
        return None
    tolerant = crop.kind.startswith("RandSpatialCrop") or crop.argument("allow_smaller")
    pads = [
        numbers(step.argument("spatial_size"), len(size))
        for step in (steps if tolerant else before)
        if step.kind in ("SpatialPad", "ResizeWithPadOrCrop")
    ]
    padded = any(pad is None or all(one >= other for one, other in zip(pad, size, strict=False)) for pad in pads)
    trimmed = any(step.kind == "CropForeground" for step in before)
    return Patch(tuple(map(int, size)), padded, trimmed, crop.source("spatial_size", "roi_size"))


def numbers(value: Any, repeat: int) -> tuple[float, ...] | None:
    items = value if isinstance(value, list | tuple) else [value] * repeat
    return tuple(items) if items and all(isinstance(item, int | float) for item in items) else None
