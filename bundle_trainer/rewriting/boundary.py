"""The pass behind `--boundary-loss`: distance maps in the training transforms, and a loss that reads them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import (
    CHOOSERS,
    MOVING,
    PER_KEY,
    Step,
    carrying,
    inserted,
    loader_steps,
    loader_transforms,
    steps_of,
)
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change, Draft, warning
from bundle_trainer.rewriting.statements import before_trainer
from bundle_trainer.rewriting.updates import routed

_COMPONENTS = "bundle_trainer.components"
_FIELD, _MAPS = "bt_distance", "bt_distance_maps"
_LEAVES = re.compile(r"EnsureType|CastToType|To(Tensor|Numpy|Device)|Identity|(FgBg|Classes)ToIndices")
_TAKE_PROBABILITIES = ("DiceLoss", "GeneralizedDiceLoss", "TverskyLoss")
# Each class adds a float32 copy of the whole scan to the cache.
_MOST_CACHED_CLASSES = 16


def add_boundary_loss(draft: Draft) -> Iterator[Change]:
    if (share := draft.settings.boundary_loss) is None:
        return
    config, ids, bundle = draft.config, draft.ids, draft.bundle
    loss, expected = f"{ids.trainer}#loss_function", draft.spec.expected
    count = head.size(config, ids.network, head.OUTPUTS) or len(bundle.classes)
    described = head.described(bundle.metadata, "outputs").get("format") == "segmentation"
    pipeline = loader_transforms(config, f"{ids.train_loader}#dataset")
    if not (config.get(loss) and pipeline and count and expected.label_is_mask and (expected.values or described)):
        raise InputError(
            "--boundary-loss needs a trainer with a loss_function that learns classes from the mask in the field "
            "`label`, and this bundle has none. Drop --boundary-loss."
        )
    if routed(config, [ids.trainer], draft.settings, "truth") != ["label"]:
        raise InputError("--boundary-loss takes its maps from `label`, but the run has another truth. Drop one.")
    if any(config.kind(id) == "BoundaryLoss" for id in config.components(loss)):
        raise InputError("The bundle has a boundary loss already. Drop --boundary-loss, and weigh it with --set.")

    overlap = count > 1 and draft.labels.overlap
    maps = {"_target_": f"{_COMPONENTS}.maps.SignedDistanceMapd", "keys": _FIELD, "num_classes": max(count, 2)}
    yield from _add_maps(draft, pipeline, maps | {"include_background": overlap})

    activation = "sigmoid" if overlap or count == 1 else "softmax"
    boundary = {
        "_target_": f"{_COMPONENTS}.losses.BoundaryLoss",
        "activation": None if _is_activated(config, loss) else activation,
        "include_background": overlap,
    }
    terms = [
        {"loss": config[loss], "weight": [1, 1 - share]},
        {"loss": boundary, "reads": _FIELD, "weight": [0, share]},
    ]
    if config.kind(loader := str(ids.train_loader)) == "MixedLoader":
        terms = [term | {"source": config.value(f"{loader}#name", "main")} for term in terms]
        others = config[config.source(f"{loader}#others")]
        if not isinstance(others, dict):
            raise InputError(f"--boundary-loss must know the sources. Write `{loader}#others` as loaders by name.")
        terms += [{"loss": code.reference(f"{loss}#terms#0#loss"), "source": name} for name in others]
    edits = {loss: {"_target_": f"{_COMPONENTS}.losses.LossSum", "terms": terms}}
    edits |= before_trainer(draft, code.call_on(loss, "attach", ids.trainer))
    yield Change(f"the boundary loss, whose weight rises from 0 to {share:g} by the last step", edits)


def _is_activated(config: Config, loss: str) -> bool:
    """Tell whether the bundle's loss takes the network's outputs as probabilities."""
    id = config.source(loss)
    return config.kind(id) in _TAKE_PROBABILITIES and not any(map(config[id].get, ("softmax", "sigmoid", "other_act")))


def _add_maps(draft: Draft, pipeline: Sequence[str], maps: dict[str, Any]) -> Iterator[Change]:
    """Compute the maps before the first random transform, where they are cached, if all after it can carry them."""
    config, steps = draft.config, steps_of(draft.config, *pipeline)
    parts = config.reachable(*pipeline)
    blind = [step.id for step in steps if _loses_geometry(step)]
    too_late = {*blind, *(step.id for step in steps if step.kind.startswith("Rand"))}
    first = next((id for id in parts if id in too_late or config.kind(id) in CHOOSERS), None)
    later = [step for step in steps if first and parts.index(step.id) >= parts.index(first) and step.changes("label")]
    # A call in an expression may make transforms that the config does not show.
    calls = [id for id in config.reachable(*pipeline, stop=[step.id for step in steps]) if code.has_call(config[id])]
    obstacles = [step.id for step in later if not _is_followed(step)] + calls
    if first and not obstacles and maps["num_classes"] <= _MOST_CACHED_CLASSES:
        shared = {step.id for step in loader_steps(config, draft.ids.val_loader)}
        carriers = {step.id: carrying(step, _FIELD, step.id in shared) for step in later if MOVING.fullmatch(step.kind)}
        yield Change("the distance maps move with the label", carriers)
        yield Change("distance maps, computed once for each case", inserted(config, first, maps))
        return
    edits = {_MAPS: maps} | _appended(config, pipeline[-1])
    if blind:
        yield warning(f"The distance maps do not follow the voxels' sizes, which `{blind[0]}` loses.")
    if first or obstacles:
        why = f"`bt` cannot follow the label through `{obstacles[0]}`" if obstacles else "there are many classes"
        yield warning(f"The distance maps are computed anew for each sample, which is slower, because {why}.", edits)
    else:
        yield Change("distance maps, computed once for each case", edits)


def _loses_geometry(step: Step) -> bool:
    """Tell whether the label has no affine after a step, or one that is out of date."""
    plain = step.argument("track_meta") is False or step.argument("data_type") == "numpy"
    return step.changes("label") and (plain or step.kind in ("ToNumpy", "Transpose", "FromMetaTensor"))


def _is_followed(step: Step) -> bool:
    if step.config.kind(step.id) == "CheckSampled" or _LEAVES.fullmatch(step.kind):
        return True
    written = [name for name in PER_KEY if name in step.config[step.id]] if step.kind else []
    known = all(step.argument(name) is not None for name in written)
    return bool(step.keys and known and MOVING.fullmatch(step.kind))


def _appended(config: Config, transform: str) -> dict[str, Any]:
    """End a pipeline with the maps. A `Compose` around it would hide its first steps from a `CacheDataset`."""
    id = config.source(transform)
    id = f"{id}#transforms" if config.kind(id) == "Compose" else transform
    if isinstance(node := config[id], str):
        return {id: code.followed_by(node, _MAPS)}
    return {id: [*(node if isinstance(node, list) else [node]), code.reference(_MAPS)]}
