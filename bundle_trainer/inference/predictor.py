"""Build a model's inference pipeline, and run one case through it."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.inferers import SimpleInferer

from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config, literal
from bundle_trainer.bundle.expectations import channel_axis
from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.bundle.transforms import steps_of
from bundle_trainer.compat.old_bundles import migrated
from bundle_trainer.components.steps import RouteOutputs
from bundle_trainer.data.grid import Scan, resample
from bundle_trainer.data.names import PICTURES, paths, scan_suffix
from bundle_trainer.errors import BtError, InputError
from bundle_trainer.inference import routes
from bundle_trainer.inference.config import network_id
from bundle_trainer.inference.model import Model
from bundle_trainer.runtime import failures
from bundle_trainer.runtime.weights import match_weights, read_weights

_OUR_LOADER = "bundle_trainer.components.loading.LoadScansd"
_RELABELLERS = (transforms.Lambdad, transforms.MapLabelValued)


@dataclass(frozen=True)
class Prediction:
    """On the image's own grid: `mask` holds the user's label values, and `outputs` the network's classes."""

    mask: Scan | None = None
    outputs: np.ndarray | None = None
    probabilities: list[float] | None = None


@contextmanager
def inside(model: Model) -> Iterator[None]:
    """Let a bundle's code and relative paths work, and explain what fails in them."""
    migrations = migrated(model.root, allow_pickle=bool(model.run and model.run.record.settings.allow_pickle))
    with one_bundle(model.root), migrations, chdir(model.root), warnings.catch_warnings(action="ignore"):
        import_from(str(model.root))
        try:
            yield
        except (BtError, OSError):
            raise
        except Exception as error:
            raise InputError(f"The bundle {model.root.name} failed. {failures.cause(error)}") from error


def parser_for(config: Config, model: Model, device: torch.device, **names: Any) -> ConfigParser:
    content = config.content | {"bundle_root": literal(str(model.root)), "device": f"$torch.device('{device}')"}
    return ConfigParser(content, globals=names)


def build_network(config: Config, model: Model, device: torch.device) -> torch.nn.Module:
    """Return the network with every one of its tensors from the model's weights."""
    config = Config(config.content)
    config.update({f"{id}#pretrained": False for id in config.components("network_def") if "pretrained" in config[id]})
    if (id := network_id(config)) not in config:
        raise InputError(f"The inference config of {model.root.name} has no `network_def` or `network`. Add one.")
    network = parser_for(config, model, device).get_parsed_content(id)
    match = match_weights(read_weights(model.weights), network)
    if match.skipped:
        raise InputError(
            f"{model.weights} does not fit the network of the inference config.{match.describe_gaps()}\n"
            "Make that network the same as the trained one."
        )
    network.load_state_dict(match.tensors, strict=False)
    return network.to(device).eval()


def plain(tensor: Any) -> torch.Tensor:
    return torch.as_tensor(tensor).as_subclass(torch.Tensor)


def flatten(transform: Any) -> list[Any]:
    if isinstance(transform, list | tuple) or type(transform) is transforms.Compose:
        return [step for each in getattr(transform, "transforms", transform) for step in flatten(each)]
    return [] if transform is None else [transform]


def _grid(meta: Mapping[str, Any]) -> Scan:
    shape = [int(size) for size in meta["spatial_shape"]]
    return Scan(np.broadcast_to(0, (1, *shape)), to_affine_nd(3, np.asarray(meta.get("original_affine", np.eye(4)))))


class Predictor:
    """Averages the logits of several models that share a pipeline, and with `mirror` those of every flip."""

    def __init__(self, models: Sequence[Model], device: torch.device, mirror: bool) -> None:
        self.model, self.device, self.mirror = models[0], device, mirror
        config = self.model.inference
        if not self.model.task.known or "preprocessing" not in config:
            raise InputError(
                f"{self.model.root.name} neither segments nor classifies images in a way that `bt` can follow. "
                "Run its own inference config with: python -m monai.bundle run"
            )
        routes.require_image_alone(self.model)
        self._output = self.model.run.record.settings.outputs[:1] if self.model.run else ()
        self.networks = [build_network(config, model, device) for model in models]
        self._steps = steps_of(config, "preprocessing")
        self._load = next((step for step in self._steps if step.kind == "LoadImage" and step.keys), None)
        self.fields = [key for key in (self._load and self._load.keys) or ["image"] if key != "label"]
        self._parsers: dict[bool, ConfigParser] = {}
        self._inferer = self._parser(False).get_parsed_content("inferer") if config.get("inferer") else SimpleInferer()
        self._amp = device.type == "cuda" and config.value("evaluator#amp") is True
        # Hears each case as the network got it, and its logits as a batch of one.
        self.watch: Callable[[Any, torch.Tensor], None] = lambda data, logits: None

    def _parser(self, our_readers: bool) -> ConfigParser:
        if our_readers not in self._parsers:
            config = Config(self.model.inference.content)
            for id in (id for id, _ in list(config.walk()) if str(config.kind(id)).startswith("Save")):
                config[f"{id}#_disabled_"] = True
                config.update({f"{id}#{name}": None for name in config[id].keys() - {"_target_", "_disabled_"}})
            if our_readers and self._load:
                axes = {key: channel_axis([step for step in self._steps if step.changes(key)]) for key in self.fields}
                channels = head.size(config, network_id(config), head.INPUTS)
                config[self._load.id] |= {"_target_": _OUR_LOADER, "read": axes, "channels": channels}
            self._parsers[our_readers] = parser_for(config, self.model, self.device)
        return self._parsers[our_readers]

    def _needs_our_readers(self, files: list[str]) -> bool:
        """Read as training does: with `bt`'s readers, unless the bundle chose its own or takes arrays as they lie."""
        if not self._load or any(self._load.config[self._load.id].get(name) for name in ("reader", "converter")):
            return False
        suffixes = {scan_suffix(file) for file in files}
        channels_last = channel_axis(self._steps) == -1 and suffixes <= {".nii", ".nii.gz"}
        return ".npy" not in suffixes and not channels_last

    def logits(self, inputs: torch.Tensor, inferer: Callable[..., Any] | None = None) -> torch.Tensor:
        inputs, axes = plain(inputs).to(self.device), range(2, inputs.ndim if self.mirror else 2)
        flips = [flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)]
        total: Any = 0
        # Inside the inferer, as in training: a sliding window would put named outputs into another order.
        infer = RouteOutputs(self._output or None, inferer or self._inferer)
        with torch.no_grad(), torch.autocast("cuda", enabled=self._amp):
            for network, flip in itertools.product(self.networks, flips):
                output = infer(inputs.flip(flip) if flip else inputs, network)
                if not isinstance(output, torch.Tensor) or output.ndim != (
                    inputs.ndim if self.model.task.label_is_mask else 2
                ):
                    raise InputError("The network gives neither a class for each voxel nor one for the image.")
                total = total + (output.flip(flip) if flip and self.model.task.label_is_mask else output).float()
        return total / (len(flips) * len(self.networks))

    def __call__(self, fields: Mapping[str, Any], known: tuple[torch.Tensor, torch.Tensor] | None = None) -> Prediction:
        """Predict one case. `known` is an input with its logits, which are used if the input is the same."""
        files = paths([fields.get(key) for key in self.fields])
        parser = self._parser(self._needs_our_readers(files))
        loading = transforms.Compose(parser.get_parsed_content("preprocessing"))
        data = loading({key: value for key, value in fields.items() if key != "label"})
        image = data["image" if "image" in data else self.fields[0]]
        if not plain(image).isfinite().all():
            raise InputError("the image has NaN or infinite voxels. Replace them.")
        same = known is not None and torch.equal(known[0].cpu(), plain(image).cpu())
        logits = (known[1] if known and same else self.logits(image[None])[0]).cpu()
        self.watch(data, logits[None])
        if not self.model.task.label_is_mask:
            binary = self.model.task.overlap or len(logits) == 1
            return Prediction(probabilities=(logits.sigmoid() if binary else logits.softmax(0)).tolist())

        grid = _grid(image.meta)
        data["pred"] = MetaTensor(logits, meta=copy.deepcopy(image.meta))
        outputs, decided = None, False
        for step in flatten(parser.get_parsed_content("postprocessing")):
            if decided and outputs is None and isinstance(step, _RELABELLERS):
                outputs = self._placed(data["pred"], grid, files)
            data = step(data)
            decided = decided or isinstance(step, transforms.AsDiscreted)
        mask = self._placed(data["pred"], grid, files)
        outputs = mask if outputs is None else outputs
        if len(mask) > 1:
            mask = (mask * np.arange(1, len(mask) + 1).reshape(-1, *[1] * (mask.ndim - 1))).max(0, keepdims=True)
        has_place = not any(scan_suffix(file) in (*PICTURES, ".npy") for file in files)
        return Prediction(Scan(mask, grid.affine if has_place else None), outputs)

    def _placed(self, pred: Any, grid: Scan, files: list[str]) -> np.ndarray:
        """Return a mask on the image's grid, also where the bundle's postprocessing does not go back there."""
        affine = to_affine_nd(3, pred.affine.numpy()) if isinstance(pred, MetaTensor) else grid.affine
        array = resample(Scan(plain(pred).cpu().numpy().round().astype(np.int32), affine), grid).array
        if array.shape[1:] != grid.shape:
            raise InputError(f"the bundle's postprocessing gives {list(array.shape)}, which is no mask of the image.")
        rows_first = self._load and self._load.argument("reverse_indexing") is False
        return array.swapaxes(1, 2) if rows_first and scan_suffix(files[0]) in PICTURES else array
