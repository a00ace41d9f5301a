"""Take the trial's cases through each further file of an export: TorchScript, ONNX and the script."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.export.configs import dump
from bundle_trainer.export.programs import FORMATS
from bundle_trainer.export.script import SCRIPT
from bundle_trainer.export.stock import run_stock
from bundle_trainer.export.usage import RESULTS, Usage
from bundle_trainer.model import Model

_OVERLAY, _INFERER, _PROGRAM = "trial.json", "trial_inferer", "trial_program"


def further_files(usage: Usage) -> Iterator[str]:
    yield from (FORMATS[name].file for name in usage.formats)
    yield from [SCRIPT] if usage.has_script else []


def predict_with(file: str, model: Model, usage: Usage, cases: Iterable[str], root: Path, device: torch.device) -> None:
    """Replace the results in `root`. A network's file runs between the steps of the export's own config."""
    shutil.rmtree(root / RESULTS)
    (root / RESULTS).mkdir()
    if file == SCRIPT:
        for case in cases:
            run_stock(usage.script_command(case), root, device, without=("torch", "monai"))
        return
    kind, parts = next(each for each in FORMATS.values() if each.file == file), model.inference.parts
    overlay = {
        "trial_imports": [code.import_of(module) for module in kind.imports],
        _PROGRAM: kind.loading(file),
        _INFERER: Config(model.inference.config).get(parts.inferer) or {"_target_": "SimpleInferer"},
        f"{parts.evaluator}#inferer": code.inferring_with(_INFERER, _PROGRAM),
    }
    dump(overlay, root / "configs" / _OVERLAY)
    run_stock(usage.predicting_with(_OVERLAY), root, device)
