"""Give a bundle's own code, and no other, what NumPy, torch and MONAI have since taken away."""

import pickle
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from bundle_trainer.compat import removed_transforms
from bundle_trainer.compat.monai import BUILT_TABLE
from bundle_trainer.compat.patching import replaced_attribute, replaced_item
from bundle_trainer.compat.unpickling import plain_data, refused_class
from bundle_trainer.errors import InputError
from bundle_trainer.events import current_listener, emit, listening

# Where an export has its copy of `removed_transforms`.
SHIPPED_TRANSFORMS = "scripts.removed_transforms"
_REMOVED = {
    name: f"{removed_transforms.__name__}.{name}"
    for name in vars(removed_transforms)
    if re.match("(Add|As|Split)Channel", name)
}
# Each other removed name was a mere alias of the one beside it, or has moved there.
# MONAI's come from its releases since 1.0, without those whose successor behaves otherwise.
ALIASES = {
    **{f"monai.transforms{part}": _REMOVED for part in ("", ".utility.array", ".utility.dictionary")},
    "numpy": {
        "product": "numpy.prod",
        "cumproduct": "numpy.cumprod",
        "alltrue": "numpy.all",
        "sometrue": "numpy.any",
        "round_": "numpy.round",
        "row_stack": "numpy.vstack",
        "trapz": "numpy.trapezoid",
        "float_": "numpy.float64",
        "Inf": "numpy.inf",
        "NaN": "numpy.nan",
        **{name: f"builtins.{name}" for name in ("int", "float", "complex", "object", "str")},
    },
    **{
        module: {"IgniteMetric": f"{module}.IgniteMetricHandler"}
        for module in ("monai.handlers", "monai.handlers.ignite_metric")
    },
    **{module: {"IgniteInfo": "monai.utils.IgniteInfo"} for module in ("monai.config", "monai.config.deviceconfig")},
    "monai.metrics": {"compute_meandice": "monai.metrics.compute_dice", "compute_meaniou": "monai.metrics.compute_iou"},
    "monai.metrics.meandice": {"compute_meandice": "monai.metrics.compute_dice"},
    "monai.metrics.meaniou": {"compute_meaniou": "monai.metrics.compute_iou"},
    "monai.transforms.transform": {"MultiSampleTrait": "monai.transforms.MultiSampleTrait"},
    "monai.losses.perceptual": {"PercetualNetworkType": "monai.losses.perceptual.PerceptualNetworkType"},
    "monai.visualize.occlusion_sensitivity": {"default_upsampler": "monai.visualize.visualizer.default_upsampler"},
}
_TAKES_NORM = ("squared_pred", "soft_label")
IsOwn = Callable[[FrameType], bool]
Announce = Callable[[str], None]
OnRead = Callable[[Any, Any], None]
# What a config may call a module without importing it.
_GIVEN_NAMES = {"numpy": ["np"]}


@contextmanager
def migrated(root: Path, allow_pickle: bool = False, on_read: OnRead | None = None) -> Iterator[None]:
    """`on_read` is told of each file that `torch.load` reads, and of its content."""

    def is_own(caller: FrameType) -> bool:
        in_config = BUILT_TABLE in caller.f_globals
        file = Path(caller.f_code.co_filename)
        # A virtual environment may lie inside the bundle.
        return in_config or (file.is_relative_to(root) and "site-packages" not in file.relative_to(root).parts)

    listener = current_listener()

    @cache
    def announce(text: str) -> None:
        with listening(listener):  # A thread that fills a cache would have none.
            emit("warning", text)

    with ExitStack() as stack:
        for name in ALIASES:
            names = vars(import_module(name))
            lookup = _lookup(name, names.get("__getattr__"), is_own, announce)
            stack.enter_context(replaced_item(names, "__getattr__", lookup))
        stack.enter_context(
            replaced_attribute(torch, "load", _load(torch.load, allow_pickle, is_own, announce, on_read))
        )
        yield


def _lookup(module: str, stock: Callable[[str], Any] | None, is_own: IsOwn, announce: Announce) -> Callable[[str], Any]:
    """Return a module's `__getattr__`, which Python asks only for a name that the module lacks."""

    def lookup(name: str) -> Any:
        if (successor := ALIASES[module].get(name)) and is_own(sys._getframe(1)):
            shown = "a stand-in" if name in _REMOVED else successor.removeprefix("builtins.")
            announce(f"{module}.{name} has been removed, so {shown} takes its place.")
            return pkgutil.resolve_name(successor)
        if stock:
            return stock(name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return lookup


def _load(
    stock: Callable[..., Any], allow_pickle: bool, is_own: IsOwn, announce: Announce, on_read: OnRead | None
) -> Callable[..., Any]:
    """Return a `torch.load` for code that was written when it unpickled anything, and on a machine with a GPU."""

    @wraps(stock)
    def load(f: Any, map_location: Any = None, *arguments: Any, **options: Any) -> Any:
        content = (load_as_before if is_own(sys._getframe(1)) else stock)(f, map_location, *arguments, **options)
        if on_read:
            on_read(f, content)
        return content

    def load_as_before(f: Any, map_location: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.cuda.is_available() and (map_location is None or str(map_location).startswith("cuda")):
            map_location = "cpu"
        start = f.tell() if hasattr(f, "seek") else None

        def read(**more: Any) -> Any:
            if start is not None:
                f.seek(start)
            return stock(f, map_location, *arguments, **options | more)

        if arguments or options.keys() & {"weights_only", "pickle_module"}:
            return read()  # The bundle has made its own choice.
        with suppress(pickle.UnpicklingError):
            return read()
        try:
            with plain_data():
                content = read()
        except pickle.UnpicklingError as error:
            if not (name := refused_class(error)):
                raise
            if not allow_pickle:
                raise InputError(
                    f"The bundle loads {f}, which holds a {name} object, and reading that could run code. "
                    "If you trust the file, train with --allow-pickle."
                ) from None
            announce(f"--allow-pickle: unpickling {f}, which may run any code.")
            return read(weights_only=False)
        announce(f"torch.load no longer reads NumPy's values by itself, so they are allowed for {f}.")
        return content

    return load


def cast_whole_labels(loss: Any) -> None:
    """MONAI's losses once multiplied a label as it came. Now they subtract it or take its norm, which needs floats."""
    announce = cache(partial(emit, "warning"))

    def cast(part: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        labels = inputs[1] if len(inputs) > 1 else None
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or getattr(part, "to_onehot_y", False):
            return None
        if labels.dtype is not torch.bool and not any(getattr(part, name, False) for name in _TAKES_NORM):
            return None
        announce(f"MONAI's losses no longer take labels of {labels.dtype}, so they are passed as floats.")
        return inputs[0], labels.float(), *inputs[2:]

    for part in loss.modules() if isinstance(loss, torch.nn.Module) else ():
        if type(part).__module__.startswith("monai.losses"):
            part.register_forward_pre_hook(cast)


def with_current_names(python: str) -> str:
    """Return a script, or a config's expression, with the successor of each removed name."""
    for module, successors in ALIASES.items():
        renamed = re.findall(rf"\bimport {re.escape(module)} as (\w+)", python)
        spellings = "|".join(map(re.escape, [module, *_GIVEN_NAMES.get(module, []), *renamed]))
        for old, successor in successors.items():
            if old not in python or old in dir(import_module(module)):
                continue
            successor = successor.replace(removed_transforms.__name__, SHIPPED_TRANSFORMS)
            home, _, new = successor.rpartition(".")
            spelled = new if home == "builtins" else rf"\1.{new}" if home == module else successor
            if home == SHIPPED_TRANSFORMS:  # Nothing has imported that.
                spelled = f"__import__({home!r}, fromlist=[{new!r}]).{new}"
            python = re.sub(rf"(?<![\w.@])({spellings})\.{old}\b", spelled, python)
            imports = rf"from {re.escape(module)} import (\([^)]*\)|[^\n(;#]*[^\s(;#])"
            python = re.sub(imports, partial(_reimported, module, old, successor), python)
    return python


def _reimported(module: str, old: str, successor: str, statement: re.Match[str]) -> str:
    """Return a statement `from module import ...` that takes `old`, if it has that, from its successor."""
    home, _, new = successor.rpartition(".")
    names = [" ".join(each.split()) for each in re.sub(r"#.*|[()]", "", statement[1]).split(",") if each.strip()]
    if not (own := next((name for name in names if name.partition(" ")[0] == old), None)):
        return statement[0]
    known_as = own.rpartition(" ")[2]
    renamed = new if new == known_as else f"{new} as {known_as}"
    if home == module:
        return statement[0].replace(statement[1], re.sub(rf"(?<!as )\b{old}\b( as \w+)?", renamed, statement[1]))
    others = ", ".join(name for name in names if name != own)
    return f"from {home} import {renamed}" + (f"; from {module} import {others}" if others else "")
