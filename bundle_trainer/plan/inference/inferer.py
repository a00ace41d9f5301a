"""Choose a model's inferer: validation's, with what only the bundle's inference config knows about stitching."""

from collections.abc import Sequence
from typing import Any

from bundle_trainer.bundle import Bundle, code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transplant import Transplant

_SIMPLE = {"_target_": "SimpleInferer"}
# These decide the memory and the time, and not the result.
_RESOURCES = ("sw_batch_size", "device", "sw_device", "cpu_thresh", "buffer_steps", "buffer_dim", "progress")
# These decide how windows are joined, and not what the network gets.
_STITCHING = ("overlap", "mode", "sigma_scale")
_DEFAULT_OVERLAP = 0.25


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
