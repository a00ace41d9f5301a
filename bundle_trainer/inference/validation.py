"""Run a bundle's own validation on any cases, for its loss and its metrics."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from ignite.engine import Engine
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.engines.utils import IterationEvents

from bundle_trainer.bundle import Bundle, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import loader_steps, loader_transforms
from bundle_trainer.compat.old_bundles import cast_whole_labels
from bundle_trainer.components.losses import LossSum
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.slices import patients_by_image
from bundle_trainer.errors import InputError
from bundle_trainer.inference.predictor import Predictor, parser_for, plain
from bundle_trainer.plan.draft import Draft
from bundle_trainer.plan.labels import converters, encoder
from bundle_trainer.plan.patients import score_patients
from bundle_trainer.plan.repairs import repair_loading
from bundle_trainer.runs.record import Compute
from bundle_trainer.scores.numbers import numbers
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task

# Hears each case, with the network's input and logits where inference would compute the same from that input.
Watcher = Callable[[Case, tuple[torch.Tensor, torch.Tensor] | None], None]


def can_validate(bundle: Bundle | None) -> bool:
    return bool(
        bundle and bundle.ids.val_loader and bundle.config.kind(str(bundle.ids.evaluator)) == "SupervisedEvaluator"
    )


def validate(predictor: Predictor, split: Split, settings: Settings, watch: Watcher) -> dict[str, Any]:
    """Return the bundle's metrics on `split.val`, with `loss`: the mean over batches, weighted by their sizes."""
    model, cases = predictor.model, split.val
    assert model.bundle
    config, ids = _config(model.bundle, model.task, split, settings), model.bundle.ids
    fields = [dict(case.fields) for case in cases]
    names = {"bt_cases": fields, "bt_network": predictor.networks[0], "bt_patients": patients_by_image(cases, 2)}
    parser = parser_for(config, model, predictor.device, **names)
    evaluator = parser.get_parsed_content(str(ids.evaluator))
    loss_id = f"{ids.trainer}#loss_function"
    # A loss of several outputs or truths cannot be given the one pair that is scored.
    several = model.run and max(map(len, (model.run.record.settings.outputs, model.run.record.settings.truth))) > 1
    loss = parser.get_parsed_content(loss_id) if loss_id in config and not several else None
    cast_whole_labels(loss)
    inferer, shared = evaluator.inferer, _same_inferer(config, f"{ids.evaluator}#inferer", model.inference)
    evaluator.inferer = lambda inputs, _: _like(inputs, predictor.logits(inputs, inferer))
    evaluator.amp = evaluator.amp and predictor.device.type == "cuda"
    done, total = 0, 0.0

    def after_forward(engine: Engine) -> None:
        nonlocal done, total, loss
        inputs, logits, labels = (plain(engine.state.output[key]) for key in ("image", "pred", "label"))
        if len(inputs) > min(engine.data_loader.batch_size, len(cases) - done):
            raise InputError("The bundle validates on several patches of each case, so they cannot be scored as cases.")
        if isinstance(loss, LossSum):
            batch = engine.state.batch | {"label": labels}
            if loss.applies(batch):
                total += float(loss.total(logits, batch)) * len(inputs)
            else:
                loss = None  # It reads maps or sources that only training has.
        elif loss is not None:
            total += float(loss(logits, labels).mean()) * (1 if _sums(loss) else len(inputs))
        for case, known in zip(cases[done:], zip(inputs, logits, strict=True), strict=False):
            watch(case, known if shared else None)
        done += len(inputs)

    evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, after_forward)
    evaluator.logger.disabled = True  # Ignite logs an error before it raises it.
    try:
        evaluator.run()
    finally:
        evaluator.logger.disabled = False
    return numbers(evaluator.state.metrics | ({} if loss is None else {"loss": total / done}))


def _config(bundle: Bundle, task: Task, split: Split, settings: Settings) -> Config:
    """Return the training config with an evaluator that reads each case once, in order, and acts on nothing."""
    config, ids = Config(bundle.config.content), bundle.ids
    draft = Draft(bundle, task, settings, Compute(), split, bundle.root, config)
    for change in chain(repair_loading(draft), score_patients(draft, "$bt_patients")):
        config.update(change.edits)
    steps = [{"_target_": "Compose", "transforms": f"@{id}"} for id in loader_transforms(config, ids.val_loader)]
    config["bt_loader"] = {
        "_target_": "DataLoader",
        "dataset": {"_target_": "Dataset", "data": "$bt_cases", "transform": steps},
        "batch_size": config.value(f"{ids.val_loader}#batch_size") or 1,
    }
    evaluator = {"val_data_loader": "@bt_loader", "network": "$bt_network", "val_handlers": None, "device": "@device"}
    config.update({f"{ids.evaluator}#{name}": value for name, value in evaluator.items()} | {"device": None})
    return config


def _like(inputs: Any, logits: torch.Tensor) -> torch.Tensor:
    return MetaTensor(logits).copy_meta_from(inputs) if isinstance(inputs, MetaTensor) else logits


def _sums(loss: Any) -> bool:
    return getattr(loss, "reduction", None) == "sum"


def _same_inferer(config: Config, id: str, inference: Config) -> bool:
    def described(config: Config, id: str) -> Any:
        node = config.get(id := config.source(id)) or {"_target_": "SimpleInferer"}
        return {name: config.value(f"{id}#{name}", node[name]) for name in node} if isinstance(node, dict) else object()

    return bool(described(config, id) == described(inference, "inferer"))


def label_converters(predictor: Predictor) -> Sequence[Callable[[dict[str, Any]], dict[str, Any]]]:
    """Return the transforms with which training turns a mask's values into the network's classes."""
    model = predictor.model
    if not (bundle := model.bundle):
        values = head.described(model.metadata, "outputs").get("label_values")
        if not values and model.task.overlap and len(model.names) > 1:
            raise InputError("The bundle's outputs overlap, and it has no training config to derive them from a mask.")
        step = encoder(values, model.task.overlap) if values else None
        return [ConfigParser({"step": step}).get_parsed_content("step")] if step else []
    steps = converters(
        loader_steps(bundle.config, bundle.ids.val_loader or bundle.ids.train_loader), model.task.overlap
    )
    parser = parser_for(bundle.config, model, predictor.device)
    return [parser.get_parsed_content(step.id) for step in steps]
