"""An exported cross-validation: an inference config whose inferer averages the folds, and the list of their weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config

# The `_desc_` of the steps that a cross-validation has added to the postprocessing.
CHOSEN = "Chosen on the out-of-fold masks"
_INFERER, _FILES, _WEIGHTS = "fold_inferer", "fold_files", "fold_weights"


def weight_files(count: int) -> list[str]:
    """The first fold's have the usual name, so that whatever takes a bundle's weights finds some."""
    return ["models/model.pt", *(f"models/fold_{fold}.pt" for fold in range(1, count))]


def provenance_of(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what an export says of its `folds` and its `postprocessing`. Any other bundle says nothing."""
    provenance = metadata.get("provenance")
    return provenance if isinstance(provenance, dict) and isinstance(provenance.get("folds"), list) else {}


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


def undo_ensemble(config: Config) -> None:
    """Make it the config of one network again, without the steps that were chosen for the folds' own data.

    That is what a fine-tuning starts from. To predict, `bt` adds the other folds and those steps from the metadata.
    """
    for steps in [node for _, node in config.walk() if isinstance(node, list)]:
        steps[:] = [step for step in steps if not (isinstance(step, dict) and step.get("_desc_") == CHOSEN)]
    averaging = code.averaging_over(_WEIGHTS, _INFERER)
    for id in [id for id, node in config.walk() if node == averaging]:
        config[id] = config[_INFERER]
        for name in (_INFERER, _FILES, _WEIGHTS):
            del config.content[name]
