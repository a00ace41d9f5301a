"""Decide a bundle's task, unless it states one, from its config and metadata. Without evidence, it stays unknown."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bundle_trainer.bundle import Bundle, code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.statement import Statement
from bundle_trainer.bundle.transforms import Step, array_loader, chain, loader_steps
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.tasks import Classification, Instances, Measurement, MultiLabel, Segmentation, Task
from bundle_trainer.tasks.segmentation.postprocessing import activates, threshold_of

_CLASS_LOSSES = re.compile(r"Dice|CrossEntropy|cross_entropy|Focal|Tversky|NLL|nll_loss|BCE")
_MASK_MEASURES = re.compile(r"Dice|Tversky|IoU|Hausdorff|SurfaceDistance")
_CLASS_MEASURES = re.compile(r"Accuracy|ROCAUC")
_MEASURE_LOSSES = re.compile(r"MSELoss|L1Loss|HuberLoss|mse_loss|l1_loss")
_WHOLE_IMAGE_NETWORKS = re.compile(
    r"(?i)(\b|\.)(resnet|densenet|efficientnet|senet|seresne|regressor|classifier|vit\b)"
)
# What `bt` itself writes into the metadata of such a bundle.
_OWN_FORMATS = ("findings", "measurement")
_MASK_FORMATS = ("segmentation", "labels")
_CLASS_FORMATS = ("classes", "classification")


def decide_task(bundle: Bundle, chosen: str | None = None) -> Task:
    """Return the task of a bundle that trains. `chosen` is the value of `--task`."""
    config, ids = bundle.config, bundle.ids
    steps = loader_steps(config, ids.train_loader)
    loss = _text_of(config, f"{ids.trainer}#loss_function")
    stated = Statement.of(bundle.metadata).task
    if chosen and (chosen == Instances.name) != (stated == Instances.name):
        raise InputError(
            f"--task {chosen} does not fit this bundle: only one that `bt` has planned for instances finds those, "
            "and it does nothing else. Drop --task, or leave out the bundle."
        )
    chosen = chosen or stated
    task = _task(chosen or _guess(bundle, steps, loss), config, ids.network, steps, loss)
    task = _with_described_thresholds(task, bundle.metadata)
    if isinstance(task, Classification) and task.overlap:
        return replace(task, threshold=_threshold(task, chain(config, f"{ids.evaluator}#postprocessing")))
    return task


def task_of_run(bundle: Bundle, settings: Settings) -> Task:
    """Return the task that a bundle has under a run's settings: regions overlap, whatever its own classes did.

    Several columns of labels make findings of a classifier's outputs.
    """
    task = decide_task(bundle, settings.task)
    if task.labels.are_classes and isinstance(settings.labels, tuple):
        if not task.overlap:
            raise InputError(
                "--labels is repeated, which gives several findings for an image, but the bundle chooses one class. "
                "Give --labels once, or train without a bundle."
            )
        return MultiLabel(activated=task.activated)
    return replace(task, overlap=True) if settings.regions and task.labels.are_masks else task


def decide_inference_task(config: Config, network: str, metadata: Mapping[str, Any], chosen: str | None) -> Task:
    """Return the task of a bundle that has only an inference config."""
    described = head.described(metadata, "outputs").get("format")
    guess = "segmentation" if described in _MASK_FORMATS else "classification" if described in _CLASS_FORMATS else None
    guess = described if described in _OWN_FORMATS else guess
    guess = Instances.name if Statement.of(metadata).task == Instances.name else guess
    return _with_described_thresholds(_task(chosen or guess, config, network, [], loss=""), metadata)


def _with_described_thresholds(task: Task, metadata: Mapping[str, Any]) -> Task:
    listed = head.described(metadata, "outputs").get("thresholds")
    return task.after_validation({"thresholds": dict(enumerate(listed))}) if isinstance(listed, list) else task


def takes_plain_batches(bundle: Bundle) -> bool:
    """Tell whether the trainer takes its input and its truth from `image` and `label`, in MONAI's own step."""
    return not any(f"{bundle.ids.trainer}#{name}" in bundle.config for name in ("prepare_batch", "iteration_update"))


def _guess(bundle: Bundle, steps: list[Step], loss: str) -> str | None:
    config, ids = bundle.config, bundle.ids
    described = head.described(bundle.metadata, "outputs").get("format")
    metrics = _text_of(config, f"{ids.evaluator}#key_val_metric")
    learns_classes = bool(_CLASS_LOSSES.search(loss))
    measures_masks = bool(_MASK_MEASURES.search(loss + metrics)) or described in _MASK_FORMATS
    measures_classes = bool(_CLASS_MEASURES.search(metrics)) or described in _CLASS_FORMATS
    loaded = _loaded(steps)
    if described in _OWN_FORMATS:
        return str(described)
    if "label" in loaded:
        if described in _CLASS_FORMATS and _label_reaches_image(steps):
            return "classification"
        if any(step.kind == "SplitLabel" for step in steps) or "prompt" in str(config[ids.trainer]):
            return None  # The mask holds instances or gives prompts, so its values are not the network's classes.
        return "segmentation" if learns_classes or measures_masks else None
    if not takes_plain_batches(bundle):
        return None  # Its own code decides what the truth is.
    if loaded == {"image"} and _MEASURE_LOSSES.search(loss) and _gives_numbers(bundle, steps):
        return "classification" if measures_classes else "measurement"
    if loaded:
        # A further file may be a mask under another name.
        is_plausible = measures_classes or (learns_classes and len(loaded) == 1)
        return "classification" if is_plausible and not measures_masks else None
    if learns_classes and _loads_in_its_own_way(config, ids.train_loader, steps):
        return "segmentation" if measures_masks else "classification" if measures_classes else None
    return None


def _gives_numbers(bundle: Bundle, steps: list[Step]) -> bool:
    """Tell a network for whole images, whose label is the list's own and was not made from the image."""
    is_plain = all(step.kind and step.keys is not None and step.kind != "CopyItems" for step in steps)
    return is_plain and bool(_WHOLE_IMAGE_NETWORKS.search(_text_of(bundle.config, bundle.ids.network)))


def _task(name: str | None, config: Config, network: str, steps: list[Step], loss: str) -> Task:
    activated = bool(re.search(r"\bBCELoss", loss))
    overlap = activated or "BCEWithLogits" in loss or _uses_sigmoid(config)
    overlap = overlap or head.size(config, network, head.OUTPUTS) == 1
    match name:
        case "segmentation":
            return Segmentation(overlap, activated)
        case "exclusive-segmentation":
            return Segmentation(overlap=False)
        case "overlapping-segmentation":
            return Segmentation(overlap=True, activated=activated)
        case "instances":
            return Instances()
        case "classification":
            return Classification(overlap, activated, pointed="label" in _loaded(steps) and _label_reaches_image(steps))
        case "findings":
            return MultiLabel(activated=activated)
        case "measurement":
            return Measurement()
    return Task()


def _threshold(task: Task, validated: list[Step]) -> float | None:
    """Return the threshold of validation's postprocessing as a probability, also where it is one for logits."""
    threshold = threshold_of(validated)
    if threshold is None or task.activated or activates(validated):
        return threshold
    return 1 / (1 + math.exp(-threshold))


def _text_of(config: Config, id: str) -> str:
    """Return the classes and the code behind an id, since a loss or a metric may be written as either."""
    texts = ((each, config[each]) for each in config.reachable(id))
    return " ".join(
        text
        for each, text in texts
        if isinstance(text, str) and (each.endswith("_target_") or code.is_expression(text))
    )


def _uses_sigmoid(config: Config) -> bool:
    def says(name: str) -> bool:
        in_component = any(config.value(f"{id}#{name}") is True for id, _ in config.walk() if config.kind(id))
        in_code = any(code.switches_on(node, name) for _, node in config.walk())
        return in_component or in_code

    return says("sigmoid") and not says("to_onehot_y") and not says("softmax")


def _loaded(steps: list[Step]) -> set[str]:
    return {key for step in steps if step.kind == "LoadImage" for key in step.keys or ()}


def _label_reaches_image(steps: list[Step]) -> bool:
    """Tell whether a step on the image names the label in one of its other arguments."""
    on_image = [step for step in steps if step.keys and "image" in step.keys]
    return any(step.argument(name) == "label" for step in on_image for name in step.config[step.id] if name != "keys")


def _loads_in_its_own_way(config: Config, loader: str | None, steps: list[Step]) -> bool:
    """Tell whether cases arrive as arrays, or through a transform of the bundle's own."""
    return bool(array_loader(config, loader, [])) or not steps or not steps[0].kind
