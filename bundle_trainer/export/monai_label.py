"""Fit a training config to MONAI Label's training task, without changing how it trains elsewhere.

That task looks into each of `train#handlers` as a mapping, and gives its epochs to `train#trainer#max_epochs` alone.
"""

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.merge import AS_MAPPING

_HANDLERS, _EPOCHS = "train#handlers", "train#trainer#max_epochs"
_LAST = "Validates and so saves the last epoch, where the interval would miss it"


def fit_to_monai_label(config: Config) -> None:
    if _EPOCHS not in config or not isinstance(config.get(_HANDLERS), list):
        return
    _follow_the_trainers_epochs(config)
    _validate_the_last_epoch(config)
    for id in config.steps(_HANDLERS):
        if isinstance(config[id], str):
            config[id] = {**AS_MAPPING, "val": config[id]}


def _follow_the_trainers_epochs(config: Config) -> None:
    """The trainer still takes them from their own id, so a schedule follows whichever of the two is set."""
    if (source := config.source(_EPOCHS)) == _EPOCHS:
        return
    leading_there = config.reachable(_EPOCHS)
    for id, node in list(config.walk()):
        if source in code.references(node) and id not in leading_there:
            config[id] = code.redirected(node, source, _EPOCHS)


def _validate_the_last_epoch(config: Config) -> None:
    handlers = config[_HANDLERS]
    if _LAST in repr(handlers) or any(code.refers_by_position(node, _HANDLERS) for _, node in config.walk()):
        return
    for place, id in enumerate(config.steps(_HANDLERS)):
        if config.kind(id) == "ValidationHandler" and config.value(f"{id}#epoch_level", True) is True:
            if config.value(f"{id}#interval") != 1 and "_disabled_" not in config[id]:
                last = {"_target_": config[id]["_target_"], "_desc_": _LAST, "validator": config[id].get("validator")}
                disabled = code.is_multiple(_EPOCHS, config[id]["interval"])
                handlers.insert(place + 1, last | {"_disabled_": disabled, "interval": code.reference(_EPOCHS)})
            return
