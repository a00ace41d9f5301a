"""Load a model for a caller in Python, whose process stays as it was. A bundle that could change it gets its own."""

import os
import re
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.importing import import_apart
from bundle_trainer.bundle.requirements import is_local
from bundle_trainer.compat.old_bundles import with_current_names
from bundle_trainer.data.case import Case
from bundle_trainer.devices import choose_device
from bundle_trainer.errors import BtError, Bug
from bundle_trainer.inference.opening import caveats, open_models, proof_faults
from bundle_trainer.inference.predictor import Extras, Outcome, Predictor, Read
from bundle_trainer.model import Model
from bundle_trainer.model.building import explaining, inside, require_root
from bundle_trainer.model.pipeline import require_usable
from bundle_trainer.runs.folder import Target
from bundle_trainer.settings import Settings, Speed

_PROGRAM = "import sys; from bundle_trainer.inference.loading import serve; serve(int(sys.argv[1]))"
# Building a network draws random numbers, and two loads at once would put back each other's seeds.
_loading = threading.Lock()


def load_predictor(target: Target, settings: Settings, mirror: bool, force: bool) -> Predictor:
    with _loading, torch.random.fork_rng(devices=[]):
        models, device = open_models(target, settings, force), choose_device(settings)
        models = [each.replace(align_images=each.align_images or settings.align_images) for each in models]
        model, predictor, how = models[0], None, (device, mirror, settings.speed)
        require_root(model)
        require_usable(model)
        if (targets := _self_contained(model)) is not None:
            with explaining(model):
                imported = import_apart(model.root, targets)
                predictor = Predictor([each.replace(imported=imported) for each in models], *how)
                predictor.pipeline.build()
    predictor = predictor or _InOwnProcess(models, *how)
    predictor.force = force
    predictor.doubts = [*caveats(target), *proof_faults(models)]
    return predictor


def _self_contained(model: Model) -> set[str] | None:
    """Return the targets in a planned bundle's scripts, or None if prediction may need the bundle's folder or code."""
    config, parts = Config(model.inference.config), model.inference.parts
    # MONAI runs every import of a config, whatever it is asked to build.
    imports = [id for id, node in config.walk() if code.is_import(node)]
    used = config.reachable(parts.network, parts.preprocessing, parts.inferer, parts.postprocessing, *imports)
    saving = tuple(f"{id}#" for id in used if str(config.kind(id)).startswith("Save"))
    targets = set()
    for id, text in ((id, config[id]) for id in used if isinstance(config[id], str) and not id.startswith(saving)):
        if id.endswith("_target_") and text in model.spec.roles:
            targets.add(text)
        elif id != "bundle_root" and _leads_into_bundle(text, id.endswith("_target_") or id in imports, model):
            return None
    scripts = (file.read_bytes() for file in model.root.glob("scripts/*.py") if targets)
    return None if any(re.search(rb"(import|from) scripts\b", script) for script in scripts) else targets


def _leads_into_bundle(text: str, names_code: bool, model: Model) -> bool:
    if names_code:
        return any(is_local(model.root, name) for name in re.findall(r"(?<![.\w])\w+", text))
    if code.is_expression(text):
        return code.reads_files(text) or with_current_names(text) != text
    return bool(text.strip(".")) and os.path.isfile(os.path.join(model.root, text))  # noqa: PTH113, PTH118


class _InOwnProcess(Predictor):
    """Has a `Predictor` in a child, which works in the bundle's folder and ends when this object or process does."""

    def __init__(self, models: Sequence[Model], device: torch.device, mirror: bool, speed: Speed) -> None:
        self._know(models, device)
        self._recipe = (models, device, mirror, speed)
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._owner = os.getpid()
        self._stop = weakref.finalize(self, _stop, self._child, self._connection, self._owner)
        self._ask(self._recipe)

    def outcome(self, case: Case, extras: Extras, read: Callable[[], Read] | None = None) -> Outcome:
        with self._turn:
            if not self._stop.alive or self._owner != os.getpid():  # A fork must not take its parent's answers.
                self._stop()
                self._start()
            outcome: Outcome = self._ask((case, extras, self.force))
            return outcome

    def _ask(self, question: Any) -> Any:
        try:
            self._connection.send(question)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self._stop()
            name, ending = self.model.name, self._child.returncode
            raise BtError(f"The process of {name} ended with code {ending}. The next call starts another.") from None
        except BaseException:  # The answer that is still to come would pass for that of the next question.
            self._stop()
            raise
        if isinstance(answer, BtError):
            self._stop()
            raise answer
        return answer


def _stop(child: "subprocess.Popen[bytes]", connection: Connection, owner: int) -> None:
    connection.close()
    if os.getpid() == owner:
        child.kill()
        child.wait()


def serve(handle: int) -> None:
    """Answer the parent's questions until it has gone. What becomes of an interrupt is the parent's to decide."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = Connection(handle)
    try:
        models, device, mirror, speed = parent.recv()
        with inside(models[0]), suppress(EOFError, ConnectionError):
            predictor = Predictor(models, device, mirror, speed)
            predictor.pipeline.build()
            parent.send(None)
            while True:
                case, extras, predictor.force = parent.recv()
                parent.send(replace(predictor.outcome(case, extras), case=Case(case.name, {})))
    except Exception as error:
        with suppress(ConnectionError):
            parent.send(error if isinstance(error, BtError) else Bug.of(traceback.format_exc()))
