"""Complete a model's inference config for stock MONAI. `bt` itself uses neither its `run` nor its savers."""

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.inference import frame
from bundle_trainer.bundle.transforms import Step, chain
from bundle_trainer.data.case import Split
from bundle_trainer.data.names import PICTURES
from bundle_trainer.export.inputs import layout_of
from bundle_trainer.model import Model
from bundle_trainer.tasks.segmentation.postprocessing import SAVER, wide_enough

_CLASS_SAVERS = ("ClassificationSaver", "SaveClassificationd")


def inference_config(model: Model, split: Split) -> Config | None:
    if not model.inference.config:
        return None
    config, evaluator = Config(model.inference.config), model.inference.parts.evaluator
    if not evaluator:
        return config
    _name_the_run(config, evaluator)
    if model.labels.are_masks:
        _save_masks(config, model, layout_of(model, split).ending)
    elif model.task.known:
        _save_classes(config, model, evaluator)
    if model.task.known:
        _write_into_output_dir(config, evaluator)
    if model.routes.outputs:
        inferer = model.inference.parts.inferer
        name = config.free_id("inferer_of_all_outputs")
        config.update({name: config[inferer], inferer: code.inferring_one_output(name, model.routes.outputs[0])})
    return config


def mask_savers(config: Config, model: Model) -> list[Step]:
    steps = chain(config, model.inference.parts.postprocessing)
    return [step for step in steps if step.kind == "SaveImage" and step.changes("pred")]


def _name_the_run(config: Config, evaluator: str) -> None:
    """MONAI starts at the id `run`. Older bundles have another name for it, or none."""
    if "run" in config:
        return
    starts = (id for id in config.content for step in config.steps(id) if code.run_called_on(config[step]))
    own = next(starts, None)
    config["run"] = [code.reference(own) if own else code.call_on(evaluator, "run")]


def _save_masks(config: Config, model: Model, ending: str) -> None:
    """Make a saver write the label values as they are, in a format that keeps them and the image's position."""
    postprocessing = model.inference.parts.postprocessing
    if not mask_savers(config, model):
        saver = SAVER | wide_enough(list(model.labels.restored.values()))
        config[postprocessing] = {"_target_": "Compose", "transforms": [config[postprocessing], saver]}
    for step in mask_savers(config, model):
        step.node.pop("scale", None)  # It would write 255 for every class.
        written = step.argument("output_ext", default=".nii.gz")
        if ending in PICTURES and (written != ".png" and (written in PICTURES or not model.inference.file)):
            step.node["output_ext"] = ".png"
        elif ending not in PICTURES and written in PICTURES:
            step.node["output_ext"] = ".nii.gz"


def _save_classes(config: Config, model: Model, evaluator: str) -> None:
    if any(config.kind(id) in _CLASS_SAVERS for id in config.components(evaluator)):
        return
    handlers, (saver,) = f"{evaluator}#val_handlers", model.task.savers()
    name = config.free_id("class_saver")
    own = config.get(handlers) or []
    together = code.followed_by(own, name) if isinstance(own, str) else [*own, code.reference(name)]
    config.update({name: saver, handlers: together})


def _write_into_output_dir(config: Config, evaluator: str) -> None:
    """Make `--output_dir` decide where every saver writes."""
    savers = [id for id in config.components(evaluator) if "Save" in str(config.kind(id))]
    for id in savers:
        is_monai = config.kind(id) in ("SaveImaged", *_CLASS_SAVERS)
        if is_monai and "output_dir" not in config.reachable(f"{id}#output_dir"):
            config.content.setdefault("output_dir", config[id].get("output_dir", frame()["output_dir"]))
            if config["output_dir"] == code.reference("output_dir"):
                config["output_dir"] = frame()["output_dir"]
            config[f"{id}#output_dir"] = code.reference("output_dir")
