"""The state of the pretended devices: which is current, what lies on them, and where the host has waited for them."""

import collections
import os
import sys
import types
from pathlib import Path

import torch

KIND, _, _count = os.environ.get("STANDIN", "cuda:1").partition(":")
COUNT = int(_count or 1)
BYTES = int(os.environ.get("STANDIN_BYTES", 2**34))
_FAULTS = {
    "driver": "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver.",
    "kernels": "CUDA error: no kernel image is available for execution on the device",
}
FAULT = _FAULTS.get(os.environ.get("STANDIN_FAULT"))
CPU = torch.device("cpu")

state = types.SimpleNamespace(current=0, started=False, is_bad_fork=False, used=0, allowed=BYTES)
_waits = collections.Counter()


def use():
    if state.is_bad_fork:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    state.started = True


def note_fork():
    state.is_bad_fork = state.started


def named(device):
    """Return the device that a number, a text or a device without an index stands for."""
    device = torch.device(KIND, device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return CPU
    if device.type != KIND:
        return device
    use()
    if (device.index or 0) >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if FAULT and (FAULT is _FAULTS["driver"] or (device.index or 0) == COUNT - 1):
        raise RuntimeError(FAULT)
    return torch.device(KIND, state.current if device.index is None else device.index)


class Allocation:
    """The tag on a storage, which lives as long as that does. Only what the forward pass makes has one."""

    def __init__(self, device, size):
        self.device, self.size, self.is_streamed = device, size, False
        state.used += size

    def __del__(self):
        state.used -= self.size
        # CUDA's allocator records an event when it frees memory that a second stream has used, which a fork cannot.
        if self.is_streamed and state.is_bad_fork:
            os.write(2, b"terminate called: CUDA error: initialization error (freed in a forked process)\n")
            os.abort()


def place(storage, device):
    if hasattr(storage, "standin"):
        storage.standin.device = device
    elif state.used + storage.nbytes() > state.allowed:
        raise torch.OutOfMemoryError(f"{KIND.upper()} out of memory")
    else:
        storage.standin = Allocation(device, storage.nbytes())


def wait(what):
    """Count a wait against the innermost line that is neither torch's nor the stand-in's."""
    frame = sys._getframe(1)
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/torch/", "/standin/", "meta_tensor")):
        frame = frame.f_back
    _waits[f"{what} {'/'.join(Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno}"] += 1


def write_waits():
    if (prefix := os.environ.get("STANDIN_LOG")) and state.started and "-c" not in sys.orig_argv:
        lines = (f"{count:6} {place}\n" for place, count in _waits.most_common())
        Path(f"{prefix}.{os.environ.get('RANK', 'main')}").write_text("".join(lines))
