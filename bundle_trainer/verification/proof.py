"""Send one case through validation's path and through prediction's, and mend the model where the two differ.

Each part of the inference config can be written in a few ways. The first that agrees with validation is kept.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import torch
from monai.networks.utils import eval_mode

from bundle_trainer import failures
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.transforms import chain
from bundle_trainer.components.steps import RouteOutputs, pick
from bundle_trainer.data.case import Split
from bundle_trainer.data.formats.scans import read_image
from bundle_trainer.model import Model, Network, Postprocessing, Proof, Transforms
from bundle_trainer.model.building import build_inferer, build_network
from bundle_trainer.model.ground_truth import GroundTruth, UntracedLabel
from bundle_trainer.model.making import completed
from bundle_trainer.model.pipeline import Pipeline
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Task
from bundle_trainer.tasks.values import Loaded
from bundle_trainer.tensors import bare
from bundle_trainer.verification.harness import Call, differs, first_call, first_difference, step_name
from bundle_trainer.wording import times

Check = Callable[[Model], str | None]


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

    @property
    def adds_clicks(self) -> bool:
        """Tell whether it draws clicks from the label, which it adds to the image as further channels."""
        return any("Guidance" in type(step).__name__ and getattr(step, "number_intensity_ch", 0) for step in self.steps)


def prove(
    model: Model,
    split: Split,
    settings: Settings,
    network: torch.nn.Module,
    validation: Validation | None,
    device: torch.device,
) -> Model:
    """Return the model with its proof, on the one case of `split.val`. Without `validation`, of the network alone."""
    prover = _Prover(split, settings, network, validation, device)
    model = prover.mended(model)
    return model.replace(proof=Proof(case=prover.case.name, faults=tuple(prover.faults)))


class _Prover:
    """Each `_check` returns what differs, or None. Each builds on what the checks before it have loaded."""

    def __init__(
        self,
        split: Split,
        settings: Settings,
        network: torch.nn.Module,
        validation: Validation | None,
        device: torch.device,
    ) -> None:
        self.case = split.val[0]
        self.faults: list[str] = []
        self._split, self._settings = split, settings
        self._network, self._validation, self._device = network, validation, device
        self._pipeline: Pipeline
        self._loaded: Loaded
        # What the trained network gets and gives for the first window of the case.
        self._trained_call: Call | None = None
        self._label: Any = None

    def mended(self, model: Model) -> Model:
        """Return the model with each part in a way that agrees with validation, as far as there is one."""
        ways = [way for way in get_args(Transforms) if self._validation or way != "blank label"]
        with_same_input = self._mend(model, "transforms", ways, self._check_input)
        if not with_same_input:
            return model
        model = self._mend(with_same_input, "network", get_args(Network), self._check_network) or with_same_input
        if not self._trained_call:
            return model
        model = self._fitted_to_outputs(model, self._trained_call)
        has_truth = self._validation and "label" in self._validation.item and model.routes.truth[0] == "label"
        if not (model.task.known and has_truth):
            return model
        if fault := _outcome(self._check_truth, model):
            self.faults.append(fault)
        return self._mend(model, "postprocessing", get_args(Postprocessing), self._check_postprocessing) or model

    def _mend(self, model: Model, part: str, ways: Iterable[str], check: Check) -> Model | None:
        """Return the first model that passes `check`. If there is none, note the fault of the one that was given."""
        fault = _outcome(check, model)
        if not fault:
            return model
        tried = [model.inference.config]
        for way in ways:
            other = completed(model, **{part: way})
            if not other.inference.config or other.inference.config in tried:
                continue
            tried.append(other.inference.config)
            if not _outcome(check, other):
                notes = (*model.inference.notes, f"{fault} That was corrected.")
                return other.replace(inference=other.inference.model_copy(update={"notes": notes}))
        self.faults.append(fault)
        return None

    def _fitted_to_outputs(self, model: Model, call: Call) -> Model:
        """Return the model with the task and the number of classes that its network's real output allows."""
        output = pick(call.output, model.routes.outputs[0], "the output") if model.routes.outputs else call.output
        if not isinstance(output, torch.Tensor):
            return model
        if not model.task.fits(output, call.inputs[0]):
            shapes = f"{times(output.shape)} for {times(call.inputs[0].shape)}"
            self.faults.append(
                f"The network gives {shapes}, which is no {model.task.name}. Its task counts as unknown."
            )
            return completed(model.replace(task=Task()))
        outputs = output.shape[1] if output.ndim > 1 else 1
        if model.task.class_count(outputs) == len(model.classes):
            return model
        task = replace(model.task, overlap=True) if outputs == 1 else model.task
        return completed(model.replace(task=task), outputs=outputs)

    def _load(self, model: Model) -> None:
        self._pipeline = Pipeline(model, self._device, quick=True)
        self._loaded = self._pipeline.load(self.case.fields)

    def _check_input(self, model: Model) -> str | None:
        self._load(model)
        if not (validation := self._validation):
            return None
        channels = slice(1) if validation.adds_clicks else slice(None)
        if not differs(validation.item["image"][channels], self._loaded.image[channels]):
            return None
        given = self._pipeline.given(self.case.fields)
        steps = self._pipeline.steps(self.case.fields)
        step = first_difference(validation.source, validation.steps, given, steps)
        return f"Prediction gives the network another image than validation does, from validation's {step} on."

    def _check_network(self, model: Model) -> str | None:
        network = build_network(model, self._device, self._network.state_dict())
        image = bare(self._loaded.image)[None].to(self._device)
        infer = RouteOutputs(None, build_inferer(self._pipeline.model, self._device))
        predicted = first_call(network, lambda: infer(image, network))
        trained = self._trained_call = self._call_trained_network(predicted)
        if len(trained.inputs) != len(predicted.inputs):
            return (
                f"Validation gives the network {len(trained.inputs)} inputs, and prediction gives it the image alone."
            )
        if differs(trained.inputs, predicted.inputs):
            theirs, ours = (times(call.inputs[0].shape[1:]) for call in (trained, predicted))
            return (
                f"From the same image, validation's step gives the network another input ({theirs}) "
                f"than prediction's inferer does ({ours})."
            )
        if differs(trained.output, predicted.output):
            return "With the same weights and input, prediction's network gives other outputs than the trained one."
        return None

    def _call_trained_network(self, predicted: Call) -> Call:
        with eval_mode(self._network):
            if not (validation := self._validation):
                return first_call(self._network, lambda: self._network(*predicted.inputs))
            item = validation.item | {"image": self._loaded.image} if validation.adds_clicks else validation.item
            return first_call(validation.network, lambda: validation.call(item))

    def _check_truth(self, model: Model) -> str | None:
        assert self._validation
        labels = GroundTruth(model, self._split, self._settings)
        try:
            self._label = labels.converted(self.case, labels.given(self.case, read_image(self._loaded.files[0])))
        except UntracedLabel as error:
            return f"Prediction's masks will be misaligned: {error}"
        validated, decode = self._validation.item["label"], partial(self._pipeline.decode, loaded=self._loaded)
        difference = model.task.truth_difference(validated, self._label, self._loaded, len(model.classes), decode)
        if not difference:
            return None
        on_label = [step for step in self._validation.steps if "label" in getattr(step, "keys", ["label"])]
        names = ", ".join(map(step_name, on_label))
        if difference == "turned":
            return (
                f"After {names}, the label is flipped or rotated against its file, and prediction does not map its "
                "masks back. It can undo Flipd, Rotate90d and Transposed, so write that step with those."
            )
        return f"After {names}, validation scores against another label than `bt evaluate` finds for the case."

    def _check_postprocessing(self, model: Model) -> str | None:
        assert self._validation
        if model.inference.config != self._pipeline.model.inference.config:
            self._load(model)
        steps = chain(Config(model.inference.config), model.inference.parts.postprocessing)
        applied = [each.get("class") for each in getattr(self._loaded.image, "applied_operations", ())]
        if "NormalizeIntensity" in applied and any("Invertd" in str(step.node) for step in steps):
            return "Prediction's Invertd would undo NormalizeIntensity on the network's outputs."
        validated, decode = self._validation.item["label"], partial(self._pipeline.decode, loaded=self._loaded)
        if model.task.decodes_truth(validated, self._label, self._loaded, len(model.classes), decode):
            return None
        names = ", ".join(step.name for step in steps)
        return f"Given the case's own label as the network's output, prediction's postprocessing ({names}) loses it."


def _outcome(check: Check, model: Model) -> str | None:
    try:
        return check(model)
    except Exception as error:
        step = failures.failed_transform(error)
        where = f" in {step}" if step else ""
        return f"Prediction fails{where}. {failures.cause(error).rstrip('.')}."
