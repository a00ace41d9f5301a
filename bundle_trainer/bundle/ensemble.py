"""An exported cross-validation: an inference config whose network averages the folds, and the list of their weights."""

import filecmp
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.inference import WEIGHTS

# The `_desc_` of the steps that a cross-validation has added to the postprocessing.
CHOSEN = "Chosen on the out-of-fold masks"
SCRIPT = "scripts/fold_ensemble.py"
_TARGET, _NETWORK = "scripts.fold_ensemble.FoldEnsemble", "fold_network"
# The ids of earlier exports, which average in their inferer.
_INFERER, _FILES, _WEIGHTS = "fold_inferer", "fold_files", "fold_weights"


def fold_files(count: int) -> list[str]:
    return [f"models/fold_{fold}.pt" for fold in range(count)]


def weight_files(count: int) -> list[str]:
    """The first fold's also have the usual name, so that whatever takes a bundle's weights finds some."""
    return [WEIGHTS, *fold_files(count)[1:]]


def was_trained_further(root: Path) -> bool:
    """Tell whether another program, such as MONAI Label, has replaced the first fold's weights."""
    files = [root / WEIGHTS, root / fold_files(1)[0]]
    return all(file.is_file() for file in files) and not filecmp.cmp(files[0], files[1], shallow=False)


def provenance_of(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what an export says of its `folds` and its `postprocessing`. Any other bundle says nothing."""
    provenance = metadata.get("provenance")
    return provenance if isinstance(provenance, dict) and isinstance(provenance.get("folds"), list) else {}


def average_folds(config: Config, network: str, count: int) -> None:
    """Let the network at this id stand for as many folds. The bundle needs `SCRIPT` and the `fold_files`."""
    _move_arguments(config, network, _NETWORK)
    ensemble = {"_target_": _TARGET, "network": code.reference(_NETWORK), "files": fold_files(count)}
    config.update({_NETWORK: config[network], network: ensemble})


def undo_ensemble(config: Config) -> None:
    """Make it the config of one network again, without the steps that were chosen for the folds' own data.

    That is what a fine-tuning starts from. To predict, `bt` adds the other folds and those steps from the metadata.
    """
    for steps in [node for _, node in config.walk() if isinstance(node, list)]:
        steps[:] = [step for step in steps if not (isinstance(step, dict) and step.get("_desc_") == CHOSEN)]
    for id, node in list(config.walk()):
        if isinstance(node, dict) and node.get("_target_") == _TARGET:
            config[id] = config.content.pop(_NETWORK)
            _move_arguments(config, _NETWORK, id)
        elif {_INFERER, _WEIGHTS} == set(code.references(node)):
            config[id] = config[_INFERER]
            for name in (_INFERER, _FILES, _WEIGHTS):
                del config.content[name]


def _move_arguments(config: Config, old: str, new: str) -> None:
    """Let the references to what is written inside `old` lead into `new`."""
    for id, node in list(config.walk()):
        for target in code.references(node):
            if target.startswith(f"{old}#"):
                config[id] = code.redirected(config[id], target, new + target.removeprefix(old))
