"""Find the user's callbacks: classes that the settings name, and objects that only this process has."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from bundle_trainer.bundle.requirements import is_local
from bundle_trainer.components.callbacks import Callbacks, check
from bundle_trainer.errors import BtError, InputError, suggest
from bundle_trainer.settings.callback_specs import Spec, is_spec, is_stand_in, stand_in


def set_objects_apart(options: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return `options` with a stand-in for each callback object, since settings hold only text, and those objects."""
    given = options.get("callback")
    if given is None:
        return options, []
    items = list(given) if isinstance(given, Iterable) and not is_spec(given) else [given]
    objects = Callbacks(each for each in items if not is_spec(each))
    return options | {"callback": [each if is_spec(each) else stand_in(each) for each in items]}, list(objects)


def require_objects(texts: Sequence[str], objects: Sequence[Any], in_this_process: bool) -> None:
    """Refuse to go on without a callback that was given as an object."""
    wanted = [text for text in texts if is_stand_in(text)]
    names = ", ".join(text[1:-1] for text in wanted)
    if wanted and not in_this_process:
        raise InputError(
            f"Callback objects ({names}) cannot be sent to other processes. Name their classes instead, as in "
            "callback='file.py:Class(every=2)', or start your script itself with torchrun."
        )
    if wanted and wanted != [stand_in(each) for each in objects]:
        raise InputError(
            f"The run was given callback objects from Python ({names}), and needs them again in that order: "
            "api.resume(run, callback=[...]). A callback named as file.py:Class needs no such help."
        )


def build(texts: Sequence[str], objects: Sequence[Any], folder: Path) -> list[Any]:
    """Return the callbacks, with `objects` in the places of their stand-ins. A module may also lie in `folder`."""
    require_objects(texts, objects, in_this_process=True)
    remaining, finder = iter(objects), _Finder(folder)
    return [next(remaining) if is_stand_in(text) else finder.construct(Spec.read(text)) for text in texts]


def preview(texts: Sequence[str], objects: Sequence[Any], folder: Path, bundle: Path) -> tuple[list[Any], list[str]]:
    """Check the callbacks without constructing any. Return their classes, and those that are the bundle's code."""
    remaining = iter(objects)
    finder = _Finder(None if folder.resolve().is_relative_to(bundle) else folder)
    found, unread = [], []
    for text in texts:
        if is_stand_in(text):
            found.append(next(remaining))
            continue
        spec = Spec.read(text)
        in_bundle = spec.file.resolve().is_relative_to(bundle) if spec.file else is_local(bundle, spec.source)
        if in_bundle:
            unread.append(text)
            continue
        try:
            found.append(finder.find(spec))
        except InputError as error:
            missing = error.__cause__.name if isinstance(error.__cause__, ImportError) else None
            if not (missing and is_local(bundle, missing)):
                raise
            unread.append(text)  # It imports from the bundle, which is not on the path yet.
    return found, unread


def failure(error: BaseException) -> str:
    """Return an error of the user's code in a line, with its place."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith("<")]
    own = [each for each in frames if Path(__file__).parents[1] not in Path(each.filename).parents]
    place = f"\n  at {own[0].filename}:{own[0].lineno}" if own and not isinstance(error, ImportError) else ""
    return f"{type(error).__name__}: {error}{place}"


class _Finder:
    """Runs each file once, so that its callbacks share its variables."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._run_file = folder, cache(_run_file)

    def find(self, spec: Spec) -> type:
        if spec.file and not spec.file.is_file():
            raise InputError(f"--callback {spec}: there is no file {spec.file}. Correct the path.")
        try:
            with _on_path(spec.file.parent if spec.file else self._folder):
                module = self._run_file(spec.file) if spec.file else importlib.import_module(spec.source)
        except (Exception, SystemExit) as error:
            hint = "Correct the file." if spec.file else "Correct or install it, or name its file as file.py:Class."
            raise InputError(f"--callback {spec}: importing it failed. {failure(error)}\n{hint}") from error
        if not isinstance(found := getattr(module, spec.name, None), type):
            classes = [name for name, value in vars(module).items() if isinstance(value, type)]
            hint = suggest(spec.name, classes) if classes else "Check that the file was saved."
            raise InputError(f"--callback {spec}: it holds no class {spec.name}. {hint}")
        check(found)
        try:
            (signature := inspect.signature(found)).bind(**spec.arguments)
        except TypeError as error:
            raise InputError(f"--callback {spec}: {error}. It takes {spec.name}{signature}.") from None
        for name, value in spec.arguments.items():
            if isinstance(value, str) and (kind := _non_text_kind(signature.parameters.get(name))):
                raise InputError(f"--callback {spec}: {name} is text here, but must be {kind}, without quotes.")
        return found

    def construct(self, spec: Spec) -> Any:
        found = self.find(spec)
        try:
            return found(**spec.arguments)
        except BtError:
            raise
        except Exception as error:
            raise InputError(f"--callback {spec}: constructing it failed. {failure(error)}") from error


def _non_text_kind(parameter: inspect.Parameter | None) -> str | None:
    """Tell from an argument's annotation, or else its default, that it takes no text. As text, `no` would be true."""
    if parameter is None:
        return None
    kind = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    return {"int": "a number", "float": "a number", "bool": "true or false"}.get(getattr(kind, "__name__", str(kind)))


def _run_file(file: Path) -> ModuleType:
    """Unlike an import, this leaves no `__pycache__`, and cannot take the place of a module of the same name."""
    module = ModuleType(name := f"bt_callback_{file.stem}")
    module.__file__, sys.modules[name] = str(file), module  # Dataclasses look their module up.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


@contextmanager
def _on_path(folder: Path | None) -> Iterator[None]:
    added = [str(folder)] if folder and str(folder) not in sys.path else []
    sys.path += added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each not in added]
