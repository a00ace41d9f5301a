"""Send one case through validation's path and through prediction's, and mend the model where the two differ.

Each part of the inference config can be written in a few ways. The first that agrees with validation is kept.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from monai.networks.utils import eval_mode

from bundle_trainer import failures
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import chain
from bundle_trainer.components.steps import RouteOutputs, pick
from bundle_trainer.data.case import Case, Split
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.data.wording import times
from bundle_trainer.model.building import build_network, built_steps
from bundle_trainer.model.labels import Labels
from bundle_trainer.model.pipeline import Pipeline
from bundle_trainer.model.tracing import Call, differs, first_call, first_difference
from bundle_trainer.plan.model import completed
from bundle_trainer.runs.model import Model, Network, Postprocessing, Proof, Transforms
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.values import Loaded
from bundle_trainer.tensors import bare


@dataclass(frozen=True)
class Validation:
    """One case as the run's evaluator takes it.

    `item` is what `steps` make of `source`. `call` runs the evaluator's own step on such an item.
    """

    source: Any
    steps: list[Any]
    item: dict[str, Any]
    network: torch.nn.Module
    call: Callable[[dict[str, Any]], object]


class _Prover:
    def __init__(
        self, case: Case, network: torch.nn.Module, validation: Validation | None, device: torch.device
    ) -> None:
        self.case, self.network, self.validation, self.device = case, network, validation, device
        self.faults: list[str] = []
        self._pipeline: Pipeline
        self._loaded: Loaded
        # What the trained network gives for the first window of the prediction.
        self.call: Call | None = None

    def mend(self, model: Model, part: str, ways: Iterable[str], check: Callable[[Model], str | None]) -> Model | None:
        """Return the first model that passes `check`. If there is none, note the fault of the one that was given."""
        if not (fault := _outcome(check, model)):
            return model
        tried = [model.inference.config]
        for way in ways:
            other = completed(model, **{part: way})
            if other.inference.config and other.inference.config not in tried:
                tried.append(other.inference.config)
                if not _outcome(check, other):
                    note = f"{fault} That is mended."
                    notes = {"notes": (*model.inference.notes, note)}
                    return other.model_copy(update={"inference": other.inference.model_copy(update=notes)})
        self.faults.append(fault)
        return None

    def check_input(self, model: Model) -> str | None:
        self._pipeline = Pipeline(model, self.device)
        self._loaded = self._pipeline.load(self.case.fields)
        if not self.validation or not differs(self._compared(self.validation.item["image"]), self._image()):
            return None
        steps = built_steps(self._pipeline.transforms(self.case.fields))
        step = first_difference(
            self.validation.source, self.validation.steps, self._pipeline.given(self.case.fields), steps
        )
        return f"Prediction gives the network another image than validation does, from validation's {step} on."

    def check_network(self, model: Model) -> str | None:
        network = build_network(model, self.device, self.network.state_dict())
        inputs = bare(self._loaded.image)[None].to(self.device)
        predicted = first_call(network, lambda: RouteOutputs(None, self._pipeline.inferer)(inputs, network))
        with eval_mode(self.network):
            if validation := self.validation:
                item = validation.item | {"image": self._as_prompted(validation.item["image"])}
                self.call = first_call(validation.network, lambda: validation.call(item))
            else:
                self.call = first_call(self.network, lambda: self.network(*predicted.inputs))
        if len(self.call.inputs) != len(predicted.inputs):
            return (
                f"Validation gives the network {len(self.call.inputs)} inputs, and prediction gives it the image alone."
            )
        if differs(self.call.inputs, predicted.inputs):
            sizes = [times(call.inputs[0].shape[1:]) for call in (self.call, predicted)]
            return (
                f"From the same image, validation's step gives the network another input ({sizes[0]}) "
                f"than prediction's inferer does ({sizes[1]})."
            )
        if differs(self.call.output, predicted.output):
            return "With the same weights and input, prediction's network gives other outputs than the trained one."
        return None

    def check_truth(self, model: Model, split: Split, settings: Settings) -> str | None:
        assert self.validation
        labels = Labels(model, split, settings)
        label = labels.converted(self.case, labels.given(self.case, read_image(self._loaded.files[0])))
        if model.task.same_truth(self.validation.item["label"], label, self._loaded, len(model.classes)):
            return None
        steps = ", ".join(
            type(step).__name__ for step in self.validation.steps if "label" in getattr(step, "keys", ["label"])
        )
        return f"After {steps}, validation scores against another label than `bt evaluate` finds for the case."

    def check_postprocessing(self, model: Model) -> str | None:
        assert self.validation
        if model.inference.config != self._pipeline.model.inference.config:
            self._pipeline = Pipeline(model, self.device)
            self._loaded = self._pipeline.load(self.case.fields)
        label, count = self.validation.item["label"], len(model.classes)
        inverts = "Invertd" in str(model.inference.config)
        applied = [each.get("class") for each in getattr(self._loaded.image, "applied_operations", ())]
        if (
            inverts
            and model.task.label_is_mask
            and model.evidence.postprocessing != "resampled"
            and "NormalizeIntensity" in applied
        ):
            return "Prediction's Invertd would undo NormalizeIntensity on the network's outputs."
        if model.task.decodes_truth(
            label, self._loaded, count, lambda ideal: self._pipeline.decode(ideal, self._loaded)
        ):
            return None
        steps = ", ".join(
            step.name for step in chain(Config(model.inference.config), model.inference.parts.postprocessing)
        )
        return f"Given the case's own label as the network's output, prediction's postprocessing ({steps}) loses it."

    def _is_prompted(self) -> bool:
        """Tell whether validation draws clicks from the label, which it adds to the image as further channels."""
        assert self.validation
        return any(
            "Guidance" in type(step).__name__ and getattr(step, "number_intensity_ch", 0)
            for step in self.validation.steps
        )

    def _image(self) -> Any:
        return self._compared(self._loaded.image)

    def _compared(self, image: Any) -> Any:
        return image[:1] if self._is_prompted() else image

    def _as_prompted(self, image: Any) -> Any:
        return self._loaded.image if self._is_prompted() else image


def prove(
    model: Model,
    split: Split,
    settings: Settings,
    network: torch.nn.Module,
    validation: Validation | None,
    device: torch.device,
) -> Model:
    """Return the model with its proof, on the one case of `split.val`. Without `validation`, of the network alone."""
    prover = _Prover(split.val[0], network, validation, device)

    def proved(model: Model) -> Model:
        return model.model_copy(update={"proof": Proof(case=prover.case.name, faults=tuple(prover.faults))})

    ways = [way for way in get_args(Transforms) if validation or way != "blank label"]
    if not (mended := prover.mend(model, "transforms", ways, prover.check_input)):
        return proved(model)
    model = prover.mend(mended, "network", get_args(Network), prover.check_network) or mended
    if prover.call is None:
        return proved(model)
    output = (
        pick(prover.call.output, model.routes.outputs[0], "the output") if model.routes.outputs else prover.call.output
    )
    if not isinstance(output, torch.Tensor):
        return proved(model)
    if not model.task.fits(output, prover.call.inputs[0]):
        shapes = f"{times(output.shape)} for {times(prover.call.inputs[0].shape)}"
        prover.faults.append(f"The network gives {shapes}, which is no {model.task.name}. Its task counts as unknown.")
        return proved(completed(model.model_copy(update={"task": Task()})))
    outputs = output.shape[1] if output.ndim > 1 else 1
    if model.task.class_count(outputs) != len(model.classes):
        task = replace(model.task, overlap=True) if outputs == 1 else model.task
        model = completed(model.model_copy(update={"task": task}), outputs=outputs)
    if validation and "label" in validation.item and model.routes.truth[0] == "label":
        if fault := _outcome(lambda each: prover.check_truth(each, split, settings), model):
            prover.faults.append(fault)
        model = prover.mend(model, "postprocessing", get_args(Postprocessing), prover.check_postprocessing) or model
    return proved(model)


def _outcome(check: Callable[[Model], str | None], model: Model) -> str | None:
    try:
        return check(model)
    except Exception as error:
        step = failures.failed_transform(error)
        return f"Prediction fails{f' in {step}' if step else ''}. {failures.cause(error).rstrip('.')}."
