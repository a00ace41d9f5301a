"""Do work on a GPU in a child process, so that the parent of the ranks holds none of its memory."""

import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from bundle_trainer.errors import BtError, Bug, TrainingError
from bundle_trainer.events import Event, forward, listening
from bundle_trainer.machine import run_captured

Result = TypeVar("Result")
_PROGRAM = "import sys; from bundle_trainer.devices.child import serve; serve(sys.argv[1])"


def in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a module's function in a new interpreter. A fork could not use CUDA, and `spawn` reruns the user's script.

    A process that has started CUDA already does the work itself: a GPU in exclusive mode would admit no second one.
    """
    import torch

    if torch.cuda.is_initialized():
        return function(*arguments)
    with tempfile.TemporaryDirectory(prefix="bt-") as scratch:
        Path(scratch, "call").write_bytes(pickle.dumps((function, arguments)))
        done = run_captured(
            [sys.executable, "-P", "-c", _PROGRAM, scratch],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        if not (answer := Path(scratch, "answer")).exists():
            last = "".join(done.stderr.strip().splitlines()[-1:])
            raise TrainingError(f"The process that tried the GPU ended with code {done.returncode}. {last}".strip())
        result, error, events = pickle.loads(answer.read_bytes())
    for event in events:
        forward(event)
    if error:
        raise error
    return result


def serve(scratch: str) -> None:
    function, arguments = pickle.loads(Path(scratch, "call").read_bytes())
    result, error, events = None, None, list[Event]()
    try:
        with listening(events.append):
            result = function(*arguments)
    except BtError as explained:
        error = explained
    except Exception:
        error = Bug.of(traceback.format_exc())
    Path(scratch, "answer").write_bytes(pickle.dumps((result, error, events)))
