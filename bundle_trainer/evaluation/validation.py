"""Run a bundle's own validation on any cases, for its loss and its metrics."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.data import MetaTensor
from monai.engines.utils import IterationEvents

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import array_loader, loader_transforms
from bundle_trainer.compat.monai import postprocessing_of
from bundle_trainer.compat.old_bundles import cast_whole_labels
from bundle_trainer.compat.torch import map_leaves
from bundle_trainer.components.ignoring import KeptVoxelsLoss, ignored_in, score_kept_voxels, undrawn_in
from bundle_trainer.components.losses import LossSum
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.stacking import patients_by_image
from bundle_trainer.errors import InputError
from bundle_trainer.inference.predictor import Predictor
from bundle_trainer.model import Model
from bundle_trainer.model.building import built_steps, parser_for
from bundle_trainer.model.ground_truth import reading_cases
from bundle_trainer.optimizations.transforms import argmax_by_max, quick_gzip, read_in_order, resample_by_axis
from bundle_trainer.rewriting.metrics import fit_columns, score_patients
from bundle_trainer.scores.dice import without_outputs
from bundle_trainer.settings import Settings
from bundle_trainer.tasks.values import Validated
from bundle_trainer.tensors import bare, numbers

_KEYS = ("image", "pred", "label")
Watcher = Callable[[Case, Validated], None]


def can_validate(model: Model) -> bool:
    bundle = model.bundle
    return bool(
        bundle and bundle.ids.val_loader and bundle.config.kind(str(bundle.ids.evaluator)) == "SupervisedEvaluator"
    )


def has_same_inferer(model: Model) -> bool:
    """Tell whether prediction would only repeat what validation computes from the same input."""

    def described(config: Config, id: str) -> Any:
        node = config.get(id := config.source(id)) or {"_target_": "SimpleInferer"}
        return {name: config.value(f"{id}#{name}", node[name]) for name in node} if isinstance(node, dict) else object()

    assert model.training
    validated = described(Config(model.training.config), f"{model.training.ids.evaluator}#inferer")
    return bool(validated == described(Config(model.inference.config), model.inference.parts.inferer))


class EvaluatorOutputs:
    """Tells what an evaluator has made of each case of its latest batch."""

    def __init__(self, evaluator: Engine) -> None:
        self._evaluator = evaluator
        self._logits: Any = None
        self._labels: Any = None
        evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._note_logits)

    def _note_logits(self) -> None:
        self._logits, self._labels = map(self._evaluator.state.output.get, ("pred", "label"))

    def take(self) -> list[Validated]:
        items, logits, self._logits = self._evaluator.state.output, bare(self._logits), None
        if isinstance(items, dict):  # The evaluator does not take its batches apart.
            columns = (bare(items[key]) for key in _KEYS)
            items = [dict(zip(_KEYS, each, strict=True)) for each in zip(*columns, strict=True)]
        ignored, labels = (
            bare(batch) if isinstance(batch, torch.Tensor) else [None] * len(items)
            for batch in (ignored_in(self._evaluator.state.batch), self._labels)
        )
        self._labels = None
        if (undrawn := undrawn_in(self._evaluator.state.batch)) is not None:
            pairs = zip(items, undrawn.tolist(), strict=True)
            items = [item | {key: without_outputs(item[key], own) for key in _KEYS[1:]} for item, own in pairs]
        return [
            Validated(item["image"], own, item["pred"], item["label"], ignored[place], labels[place])
            for place, (item, own) in enumerate(zip(items, logits, strict=True))
        ]


def validate(predictor: Predictor, split: Split, settings: Settings, watch: Watcher) -> dict[str, Any]:
    """Return the bundle's metrics on `split.val`, with `loss`: the mean over batches, weighted by their sizes."""
    model, cases = predictor.model, split.val
    assert model.training
    config, ids = _config(model, split, settings), model.training.ids
    fields = [dict(case.fields) for case in cases]
    names = {
        "bt_cases": fields,
        "bt_network": predictor.backend.networks[0],
        "bt_patients": patients_by_image(cases, 2),
    }
    parser = parser_for(config, model, predictor.device, **names)
    evaluator = parser.get_parsed_content(str(ids.evaluator))
    # A loss of several outputs or truths cannot be given the one pair that is scored.
    has_loss = f"{ids.trainer}#loss_function" in config and max(len(model.routes.outputs), len(model.routes.truth)) < 2
    loss = _MeanLoss(parser.get_parsed_content(f"{ids.trainer}#loss_function") if has_loss else None)
    score_kept_voxels(evaluator)
    if predictor.pipeline.quick:
        steps = built_steps(evaluator.data_loader.dataset.transform)
        read_in_order(steps)
        resample_by_axis(steps)
        argmax_by_max(built_steps(postprocessing_of(evaluator)))
    inferer = evaluator.inferer

    def infer(inputs: Any, _: torch.nn.Module) -> torch.Tensor:
        logits = predictor.backend.logits(inputs, inferer)
        if predictor.backend.stitches_on_cpu:  # The label must follow the outputs there.
            evaluator.state.device = logits.device
            evaluator.state.output.update(map_leaves(torch.Tensor, lambda each: each.cpu(), evaluator.state.output))
        return _like(inputs, logits)

    evaluator.inferer = infer
    evaluator.amp = evaluator.amp and predictor.device.type == "cuda"
    following, pending = EvaluatorOutputs(evaluator), list(reversed(cases))

    def after_batch() -> None:
        batch = following.take()
        if len(batch) != min(evaluator.data_loader.batch_size, len(pending)):
            raise InputError("It validates on several patches of each case.")
        for validated in batch:
            watch(pending.pop(), validated)

    evaluator.add_event_handler(IterationEvents.FORWARD_COMPLETED, loss.add)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, after_batch)
    evaluator.logger.disabled = True  # Ignite logs an error before it raises it.
    try:
        with quick_gzip() if predictor.pipeline.quick else nullcontext():
            evaluator.run()
    finally:
        evaluator.logger.disabled = False
    return numbers(evaluator.state.metrics | loss.result())


class _MeanLoss:
    def __init__(self, loss: Any) -> None:
        cast_whole_labels(loss)
        self._loss, self._total, self._cases = loss, 0.0, 0
        self._kept = KeptVoxelsLoss(loss)

    def add(self, evaluator: Engine) -> None:
        logits, labels = (bare(evaluator.state.output[key]) for key in ("pred", "label"))
        self._cases += len(logits)
        ignored, undrawn = ignored_in(evaluator.state.batch), undrawn_in(evaluator.state.batch)
        if isinstance(self._loss, LossSum):
            batch = evaluator.state.batch | {"label": labels}
            if self._loss.applies(batch) and ignored is None:
                self._total += float(self._loss.total(logits, batch)) * len(logits)
            else:
                self._loss = None  # It reads maps or sources that only training has, or cannot leave voxels out here.
        elif self._loss is not None:
            is_sum = getattr(self._loss, "reduction", None) == "sum"
            try:
                self._total += float(self._kept.without(logits, labels, ignored, undrawn).mean()) * (
                    1 if is_sum else len(logits)
                )
            except (RuntimeError, ValueError, TypeError, AssertionError, InputError):
                self._loss = None  # It takes what the network gives in training, or labels of training's form.

    def result(self) -> dict[str, float]:
        return {} if self._loss is None else {"loss": self._total / self._cases}


def _config(model: Model, split: Split, settings: Settings) -> Config:
    """Return the training config with an evaluator that reads each case once, in order, and acts on nothing."""
    draft = reading_cases(model, split, settings)
    config, ids = draft.config, draft.ids
    draft.apply(partial(score_patients, patients=code.expression("bt_patients")), fit_columns)
    steps = [
        {"_target_": "Compose", "transforms": code.reference(id)} for id in loader_transforms(config, ids.val_loader)
    ]
    steps = [*filter(None, [array_loader(draft.bundle.config, ids.val_loader, ["image", "label"])]), *steps]
    config["bt_loader"] = {
        "_target_": "DataLoader",
        "dataset": {"_target_": "Dataset", "data": code.expression("bt_cases"), "transform": steps},
        "batch_size": config.value(f"{ids.val_loader}#batch_size") or 1,
    }
    evaluator = {
        "val_data_loader": code.reference("bt_loader"),
        "network": code.expression("bt_network"),
        "val_handlers": None,
        "device": code.reference("device"),
    }
    config.update({f"{ids.evaluator}#{name}": value for name, value in evaluator.items()} | {"device": None})
    return config


def _like(inputs: Any, logits: torch.Tensor) -> torch.Tensor:
    return MetaTensor(logits).copy_meta_from(inputs) if isinstance(inputs, MetaTensor) else logits
