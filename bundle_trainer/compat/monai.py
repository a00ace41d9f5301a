"""Reach into MONAI: its config parser, engines, transforms and datasets."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ignite.engine import Engine
from monai.bundle import ComponentLocator, ConfigComponent, ConfigExpression, ConfigParser, ReferenceResolver
from monai.bundle.scripts import _get_fake_spatial_shape
from monai.data import MetaTensor
from monai.engines import IterationEvents, SupervisedTrainer
from monai.engines.workflow import Workflow
from monai.inferers.utils import _get_scan_interval
from monai.transforms import Compose, LoadImaged, RandomizableTransform, RandShiftIntensity
from torch.utils.data import DataLoader

from bundle_trainer.compat.ignite import find_handler
from bundle_trainer.compat.patching import replaced_attribute

# Inside a config's expression, this name is MONAI's table of all that it has built.
BUILT_TABLE: str = ReferenceResolver._vars
# The attributes in which image readers note the last file that they read.
READER_NOTES = frozenset({"filenames", "has_series", "_has_series"})
# The attribute in which a CacheDataset holds its transformed cases.
CACHED_ITEMS = "_cache"


def own_step(engine: Engine) -> Callable[[Engine, Any], Any]:
    """Return the step of an engine's class, which an `iteration_update` takes the place of."""
    return engine._iteration


def takes_own_step(engine: Engine) -> bool:
    """Tell an engine that was given no `iteration_update`."""
    return bool(engine._process_function == engine._iteration)


def has_supervised_step(trainer: Engine) -> bool:
    return getattr(type(trainer), "_iteration", None) is SupervisedTrainer._iteration


def decollating_handler(engine: Engine) -> Callable[[Engine], None] | None:
    """Return the handler with which an engine splits a step's batch and output into items, if it does."""
    name = "Workflow._register_decollate.<locals>._decollate_data"
    return find_handler(engine, IterationEvents.MODEL_COMPLETED, name)


def postprocessing_of(engine: Engine) -> Any:
    """Return the transform that an engine applies to a step's output, or None."""
    name = "Workflow._register_postprocessing.<locals>._run_postprocessing"
    handler = find_handler(engine, IterationEvents.MODEL_COMPLETED, name)
    return inspect.getclosurevars(handler).nonlocals["posttrans"] if handler else None


def is_housekeeping(handler: Any) -> bool:
    """Tell the handlers that an engine adds for itself."""
    own = ("_decollate_data", "_run_postprocessing", "_compare_metrics", "set_sampler_epoch")
    return getattr(handler, "__qualname__", "").rpartition(".")[2] in own


def scan_interval(shape: Sequence[int], window: Sequence[int], overlap: Sequence[float]) -> tuple[int, ...]:
    """Return the step from one sliding window to the next, along each axis."""
    return _get_scan_interval(shape, window, len(shape), overlap)


def has_thread_workers(loader: DataLoader) -> bool:
    """Tell a `ThreadDataLoader` whose workers are threads."""
    return getattr(loader.multiprocessing_context, "_name", "") == "processthread"


def draws_yes(transform: RandomizableTransform) -> bool:
    """Let a random transform draw, and tell whether it is to be applied this time."""
    transform.randomize(None)
    return transform._do_transform


def drawn_offset(shifter: RandShiftIntensity) -> float:
    shifter.randomize()
    return float(shifter._offset)


def may_be_lazy(compose: Compose) -> bool:
    return compose._lazy is not False


def readers_of(load: LoadImaged) -> list[Any]:
    return load._loader.readers


def attributes_with_history(tensor: MetaTensor, operations: list[Any]) -> dict[str, Any]:
    """Return a MetaTensor's attributes, with `operations` as those that have been applied to it."""
    return vars(tensor) | {"_applied_operations": operations}


def example_shape(spatial_shape: Sequence[str | int]) -> tuple[int, ...]:
    """Return sizes that fit a `spatial_shape` of the metadata, which may hold `*` or expressions in `n` and `p`."""
    return _get_fake_spatial_shape(spatial_shape, p=6, n=4, any=64)


def item_being_cached(error: BaseException) -> tuple[Any, int] | None:
    """Return the CacheDataset that an error arose in while it filled itself, and the index of the case."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "_load_cache_item" and "idx" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["idx"]
    return None


@contextmanager
def watching_builds(after_build: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `after_build` with the id and the result of each component or expression that a config parser resolves.

    An engine is also shown without an id before its handlers are attached, since they may change it.
    """

    def reporting(build: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(build)
        def report(item: Any, /, *args: Any, **kwargs: Any) -> Any:
            built = build(item, *args, **kwargs)
            if is_watching:  # The block may have ended inside this very call.
                after_build(item.get_id(), built)
            return built

        return report

    def register_handlers(engine: Engine, handlers: Any) -> None:
        after_build("", engine)
        stock_register(engine, handlers)

    is_watching, stock_register = True, Workflow._register_handlers
    with (
        replaced_attribute(ConfigComponent, "instantiate", reporting(ConfigComponent.instantiate)),
        replaced_attribute(ConfigExpression, "evaluate", reporting(ConfigExpression.evaluate)),
        replaced_attribute(Workflow, "_register_handlers", register_handlers),
    ):
        try:
            yield
        finally:
            is_watching = False


class _Locator(ComponentLocator):
    def _find_module_names(self) -> list[str]:
        """MONAI walks `sys.modules` itself, which fails if another thread imports anything meanwhile."""
        return [name for name in list(sys.modules) if name.startswith(self.MOD_START)]


_LOCATOR = _Locator()


def new_parser(config: Any, names: dict[str, Any]) -> ConfigParser:
    """Return a parser that any thread may build with, and that does not search all of MONAI for its classes anew."""
    parser = ConfigParser(config, globals=names)
    parser.locator = _LOCATOR
    return parser
