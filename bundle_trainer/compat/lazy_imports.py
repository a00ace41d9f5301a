"""Import MONAI without the large libraries that it only might use. This imports no torch.

MONAI imports MLflow, pandas, Matplotlib and more wherever they are installed. Here it gets a stand-in for each, which
imports the library when it is first used. No other package ever sees a stand-in.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

# Each library, and the names from it that MONAI neither subclasses nor compares with before it has called the library.
DEFERRED: Mapping[str, tuple[str, ...]] = {
    "mlflow": ("MlflowException", "SystemMetricsMonitor"),
    "pandas": ("DataFrame",),
    "matplotlib": ("pyplot",),
    "sklearn": ("silhouette_score", "LogisticRegression"),
    "scipy": ("hilbert", "iirnotch", "filtfilt", "linear_sum_assignment", "KDTree", "spsolve", "cg", "dijkstra"),
}


class _StandIn:
    """Its first use puts the real objects of its library into the namespace of the module that asked for them."""

    def __init__(self, library: str, load: Callable[[], Any], home: dict[str, Any]) -> None:
        self._library, self._load, self._home = library, load, home

    def _real(self) -> Any:
        for name, value in list(self._home.items()):
            if type(value) is _StandIn and value._library == self._library:
                self._home[name] = value._load()
        return self._load()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # Code that merely inspects a module asks for these.
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real()(*args, **kwargs)


def _is_deferred(library: str, name: str = "") -> bool:
    return library in DEFERRED and name in ("", *DEFERRED[library]) and bool(importlib.util.find_spec(library))


def _deferring(optional_import: Callable[..., tuple[Any, bool]]) -> Callable[..., tuple[Any, bool]]:
    @wraps(optional_import)
    def later(module: str, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        library, name = module.partition(".")[0], args[2] if len(args) > 2 else kwargs.get("name", "")
        if _HOOK not in sys.meta_path or not _is_deferred(library, name):
            return optional_import(module, *args, **kwargs)
        return _StandIn(library, lambda: optional_import(module, *args, **kwargs)[0], sys._getframe(1).f_globals), True

    return later


class _OptionalImports(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["optional_import"] = _deferring(module.optional_import)


class _Plots(SourceFileLoader):
    """For the one module that imports pyplot with a statement."""

    def exec_module(self, module: ModuleType) -> None:
        if "matplotlib" in sys.modules or not _is_deferred("matplotlib"):
            return super().exec_module(module)
        pyplot = _StandIn("matplotlib", partial(importlib.import_module, "matplotlib.pyplot"), vars(module))
        fakes: dict[str, Any] = {"matplotlib": SimpleNamespace(pyplot=pyplot), "matplotlib.pyplot": pyplot}
        sys.modules.update(fakes)
        try:
            super().exec_module(module)
        finally:
            for name in fakes:
                del sys.modules[name]


class _Hook:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        loader = {"monai.utils.module": _OptionalImports, "monai.utils.jupyter_utils": _Plots}.get(name)
        if loader and (spec := PathFinder.find_spec(name, path)) and type(spec.loader) is SourceFileLoader:
            spec.loader = loader(name, spec.loader.path)
            return spec
        return None


_HOOK = _Hook()


@contextmanager
def deferring() -> Iterator[None]:
    """Import MONAI in this block. Afterwards `optional_import` imports at once again, as a bundle expects."""
    sys.meta_path.insert(0, _HOOK)
    try:
        yield
    finally:
        sys.meta_path.remove(_HOOK)


def is_in_force() -> bool:
    return isinstance(getattr(sys.modules.get("monai.utils.module"), "__loader__", None), _OptionalImports)
