"""Which items a model was trained to read, give and be scored against, where those are not `image` and `label`."""

from bundle_trainer.errors import InputError
from bundle_trainer.inference.model import Model

_DEFAULTS = {"inputs": "image", "truth": "label"}


def chosen(model: Model, name: str) -> list[str | int]:
    """Return the run's `--inputs` or `--truth`, or those of the bundle's `RouteBatch`, or else the default."""
    keys = list(getattr(model.run.record.settings, name)) if model.run else []
    for engine in reversed(model.bundle.ids.engines) if model.bundle and not keys else ():
        config = model.bundle.config  # type: ignore[union-attr]
        if not keys and config.kind(id := config.source(f"{engine}#prepare_batch")) == "RouteBatch":
            own = config.value(f"{id}#{name}")
            keys = own if isinstance(own, list) else [] if own is None else [own]
    return keys or [_DEFAULTS[name]]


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
