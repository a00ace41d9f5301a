"""An exported cross-validation: an inference config whose inferer averages the folds, and the list of their weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config

_INFERER, _FILES, _WEIGHTS = "fold_inferer", "fold_files", "fold_weights"


def weight_files(count: int) -> list[str]:
    """The first fold's have the usual name, so that whatever takes a bundle's weights finds some."""
    return ["models/model.pt", *(f"models/fold_{fold}.pt" for fold in range(1, count))]


def listed_weights(metadata: Mapping[str, Any]) -> list[str]:
    provenance = metadata.get("provenance")
    folds = provenance.get("folds") if isinstance(provenance, dict) else None
    return weight_files(len(folds)) if isinstance(folds, list) and folds else []


def average_folds(config: Config, inferer: str, files: Sequence[str]) -> None:
    """Let the inferer at this id run the network with the weights in each of the bundle's `files`."""
    config.update(
        {
            _FILES: list(files),
            _WEIGHTS: code.weights_in(_FILES),
            _INFERER: config[inferer],
            inferer: code.averaging_over(_WEIGHTS, _INFERER),
        }
    )


def undo_averaging(config: Config) -> None:
    """Make it the config of one network again, as a fine-tuning needs it, and as `bt` runs each fold."""
    averaging = code.averaging_over(_WEIGHTS, _INFERER)
    for id in [id for id, node in config.walk() if node == averaging]:
        config[id] = config[_INFERER]
        for name in (_INFERER, _FILES, _WEIGHTS):
            del config.content[name]
