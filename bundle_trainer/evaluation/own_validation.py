"""Score a model of a task that `bt` does not know, by running its bundle's own evaluator on the user's cases."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from ignite.engine import Events
from monai.utils import set_determinism

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.data.case import Split
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.failures import errors_of_threads
from bundle_trainer.files import write_json
from bundle_trainer.model import Model
from bundle_trainer.model.building import inside, load_whole, parser_for
from bundle_trainer.rewriting.cases import inject_cases
from bundle_trainer.rewriting.draft import RUN_FOLDER, Draft
from bundle_trainer.rewriting.paths import redirect_outputs
from bundle_trainer.rewriting.repairs import repair_loading
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings
from bundle_trainer.tensors import numbers
from bundle_trainer.wording import plural


def require_evaluator(model: Model) -> None:
    if not (model.training and model.training.ids.evaluator):
        raise InputError(
            f"{model.name} has no evaluator in a training config, and `bt` has no scores of its own for its task. "
            "If it segments, classifies or measures, name that with --task."
        )


def own_scores(model: Model, split: Split, settings: Settings, device: torch.device) -> dict[str, Any]:
    """Return the evaluator's metrics on `split.val`, as a table of scores that has only means."""
    assert model.training
    ids = model.training.ids
    with TemporaryDirectory(prefix="bt-") as scratch, inside(model):
        cases = [dict(case.fields) for case in split.val]
        write_json(Path(scratch, "split.json"), {"train": cases, "val": cases})
        set_determinism(seed=0)  # Its validation may draw at random.
        try:
            parser = parser_for(_config(model, split, settings, Path(scratch)), model, device)
            evaluator = parser.get_parsed_content(str(ids.evaluator))
            load_whole(model, parser.get_parsed_content(ids.network))
            evaluator.amp = getattr(evaluator, "amp", False) and device.type == "cuda"
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, _tell_progress)
            evaluator.add_event_handler(Events.EXCEPTION_RAISED, _reraise)  # Ignite would log it first.
            with errors_of_threads():
                evaluator.run()
        finally:
            set_determinism(seed=None)
    metrics = numbers(evaluator.state.metrics)
    if not (mean := {name: value for name, value in metrics.items() if not isinstance(value, list)}):
        raise InputError(f"The evaluator of {model.name} gives no metric. Add a key_val_metric to its config.")
    steps = plural(evaluator.state.iteration, "step")
    return {
        "task": model.task.name,
        "cases": [{"case": case.name} for case in split.val],
        "mean": mean,
        "interval": {},
        "classes": {},
        "units": {},
        "bundle_metrics": metrics,
        "notes": [f"These are the metrics of the bundle's own evaluator, after {steps}. It gives none for each case."],
    }


def _config(model: Model, split: Split, settings: Settings, folder: Path) -> Config:
    """Return the training config with the cases on both sides, and with an evaluator that acts on nothing."""
    bundle = model.bundle
    assert bundle
    config, ids = Config(bundle.config.content), bundle.ids
    config.content |= {RUN_FOLDER: code.literal(str(folder)), "bt_imports": [*map(code.import_of, ("json", "pathlib"))]}
    draft = Draft(bundle, model.spec, settings, Compute(), replace(split, train=split.val), folder, config)
    draft.apply(inject_cases, repair_loading, redirect_outputs)
    config.update({f"{ids.evaluator}#val_handlers": None})
    if f"{ids.val_loader}#batch_size" in config and config.get(f"{ids.evaluator}#epoch_length"):
        config[f"{ids.val_loader}#batch_size"] = 1  # A length in whole batches would leave the last cases out.
    for name in (name for name in ("drop_last", "shuffle") if f"{ids.val_loader}#{name}" in config):
        config[f"{ids.val_loader}#{name}"] = False
    return config


def _tell_progress(evaluator: Any) -> None:
    emit("progress", "Evaluating", done=evaluator.state.iteration, total=evaluator.state.epoch_length)


def _reraise(evaluator: Any, error: BaseException) -> None:
    raise error
