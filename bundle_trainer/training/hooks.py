"""Check a run's callbacks before it starts, and list them."""

from collections.abc import Sequence
from pathlib import Path

from bundle_trainer.bundle import Bundle
from bundle_trainer.components import user_callbacks
from bundle_trainer.components.callbacks import listing
from bundle_trainer.devices.outer_launch import outer_launch
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings
from bundle_trainer.training.plan import Plan


def require_objects(settings: Settings, compute: Compute, objects: Sequence[object]) -> None:
    """An object reaches the worker only where that runs in the calling process."""
    here = not settings.slurm and (compute.world_size == 1 or outer_launch(settings) is not None)
    user_callbacks.require_objects(settings.callback, objects, here)


def preview(
    bundle: Bundle, settings: Settings, compute: Compute, objects: Sequence[object]
) -> tuple[list[object], list[str]]:
    """Return the user's callbacks as far as they can be read without the bundle's code, and the others' names."""
    require_objects(settings, compute, objects)
    found, unread = user_callbacks.preview(settings.callback, objects, Path.cwd(), bundle.root)
    config = bundle.config
    handlers = [id for id in config.components(*bundle.ids.engines) if config.kind(id) == "CallbackHandler"]
    return found, [*(f"those of `{id}`" for id in handlers), *unread]


def hooks_of(plan: Plan) -> dict[str, list[str]]:
    from bundle_trainer.training.callbacks import built_in_classes

    return listing([*built_in_classes(plan.record), *plan.callbacks])
