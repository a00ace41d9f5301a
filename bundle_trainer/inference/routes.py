"""Which items a model was trained to read, give and be scored against, where those are not `image` and `label`."""

from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError
from bundle_trainer.inference.model import Model
from bundle_trainer.plan.updates import routed


def chosen(model: Model, name: str) -> list[str | int]:
    config, engines = (model.bundle.config, model.bundle.ids.engines[::-1]) if model.bundle else (Config({}), [])
    return routed(config, engines, model.run.record.settings if model.run else None, name)


def require_image_alone(model: Model) -> None:
    if (inputs := chosen(model, "inputs")) != ["image"]:
        raise InputError(
            f"The network was trained on the inputs {', '.join(map(str, inputs))}, but `bt` predicts from `image` "
            "alone. Give its weights to bundle_trainer.Trainer, and call infer()."
        )


def require_label(model: Model) -> None:
    if (truth := chosen(model, "truth")[0]) != "label":
        raise InputError(
            f"The network was trained against `{truth}`, but `bt evaluate` scores against `label`. "
            "The run's own scores are in its report; for other cases, use bundle_trainer.Trainer's evaluate()."
        )
