"""Before the first step, prove on one real case that the stored model predicts as validation does."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from monai.transforms import Compose

from bundle_trainer.compat.ignite import run_one_step
from bundle_trainer.compat.process_state import own_generators
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.names import case_files, new_case, scan_suffix
from bundle_trainer.errors import InputError, quiet_libraries
from bundle_trainer.events import emit
from bundle_trainer.model import Model, store_model, stored_model
from bundle_trainer.model.building import built_steps, inside
from bundle_trainer.model.pipeline import require_usable
from bundle_trainer.runs import Run
from bundle_trainer.verification.proof import Validation, prove

# Of these first cases, the smallest is taken.
_CANDIDATES = 32


def check_consistency(run: Run, network: torch.nn.Module, evaluator: Engine | None, device: torch.device) -> None:
    """Store the proved model, and say what was found. Whatever goes wrong here, the run still trains."""
    if not run.record.stores_model or (model := stored_model(run)).proof:
        return
    try:
        require_usable(model)
    except InputError:
        return
    try:
        with own_generators(), quiet_libraries():
            proved = _prove(run, model, network, evaluator, device)
    except Exception:
        logging.getLogger("bundle_trainer").info("The model was not proved.", exc_info=True)
        emit(
            "notice", "Could not check that prediction matches validation. `bt evaluate` compares them after training."
        )
        return
    store_model(run, proved)
    assert proved.proof
    for note in proved.inference.notes:
        emit("notice", note)
    for fault in proved.proof.faults:
        refusal = " Training goes on, but predict, evaluate and export will refuse the model without --force."
        emit("warning", fault + refusal * proved.task.known)
    if not proved.proof.faults:
        held = "Prediction agrees with validation" if evaluator else "Prediction uses the network as it is trained"
        emit("notice", f"{held}, on {proved.proof.case}.")


def _prove(run: Run, model: Model, network: torch.nn.Module, evaluator: Engine | None, device: torch.device) -> Model:
    if any(map(torch.nn.parameter.is_lazy, network.parameters())):
        raise ValueError("A first call would give the network its weights, from other random numbers than training's.")
    split = run.split
    dataset = evaluator.data_loader.dataset if evaluator else None
    cases = _cases(split, dataset)
    index = _smallest(cases, split)
    validation = _validation(evaluator, index, model) if evaluator else None
    with inside(model):  # The run's copy of the bundle must be enough, so its code is imported anew.
        return prove(model, replace(split, val=(cases[index],)), run.record.settings, network, validation, device)


def _cases(split: Split, dataset: Any) -> list[Case]:
    """Return the cases in the order of the evaluator's dataset, which may have found them by itself."""
    if dataset is None:
        return list(split.train)
    if not isinstance(dataset.data, list | tuple):
        return list(split.val)
    names = {str(dict(case.fields)): case.name for case in split.val}
    found = [new_case(_with_whole_paths(fields)) for fields in dataset.data[:_CANDIDATES]]
    return [replace(case, name=names.get(str(case.fields), case.name)) for case in found]


def _with_whole_paths(fields: Mapping[str, Any]) -> dict[str, Any]:
    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return [whole(each) for each in value]
        return os.path.abspath(value) if isinstance(value, str | Path) and scan_suffix(value) else value  # noqa: PTH100

    return {key: whole(value) for key, value in fields.items()}


def _smallest(cases: list[Case], split: Split) -> int:
    """Return the position of a case that costs little, and whose label shows something."""
    empty = {finding.case for finding in split.findings if finding.kind == "empty"}

    def cost(index: int) -> tuple[bool, int]:
        return cases[index].name in empty, sum(file.stat().st_size for file in case_files(cases[index].fields))

    return min(range(min(len(cases), _CANDIDATES)), key=cost)


def _validation(evaluator: Engine, index: int, model: Model) -> Validation:
    loader = evaluator.data_loader
    source, steps = loader.dataset.data[index], built_steps(loader.dataset.transform)
    kept = [step for step in steps if not _is_omitted(step, model)]
    item = loader.dataset[index] if kept == steps else Compose(kept)(copy.deepcopy(source))

    def call(item: dict[str, Any]) -> None:
        amp, evaluator.amp = evaluator.amp, False
        evaluator.state.batch = loader.collate_fn([item])
        try:
            run_one_step(evaluator, evaluator.state.batch)
        finally:
            evaluator.amp, evaluator.state.batch, evaluator.state.output = amp, None, None

    return Validation(source, kept, item, evaluator.network, call)


def _is_omitted(step: Any, model: Model) -> bool:
    crops_by_image = getattr(step, "source_key", None) in model.inference.fields
    return type(step).__name__ in model.inference.omitted and not crops_by_image
