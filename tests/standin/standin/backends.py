"""Answer for `torch.cuda` and `torch.mps`. Streams do nothing, and mixed precision runs on the CPU's kernels."""

import contextlib
import os
import types

import torch

from standin import machine
from standin.machine import BYTES, state
from standin.tensors import storage_of


class Stream:
    def __init__(self, *_, **__):
        machine.use()

    def wait_stream(self, other):
        pass

    def synchronize(self):
        machine.wait("synchronize")

    def is_capturing(self):
        return False


class Event:
    """Waiting for the newest one leaves the device with nothing to do. An older one has work queued behind it."""

    newest = None

    def record(self):
        Event.newest = self

    def synchronize(self):
        if self is Event.newest:
            machine.wait("event")


def _nothing():
    return lambda *_, **__: None  # A new function each time: torch's compiler lists them by identity.


def _set_device(device):
    state.current = machine.named(device).index


def _allow(fraction, device=None):
    state.allowed = fraction * BYTES


def _record_stream(tensor, stream):
    storage_of(tensor).standin.is_streamed = True


def install_mps():
    torch.backends.mps.is_available = lambda: True
    vars(torch.mps).update(manual_seed=_nothing(), set_per_process_memory_fraction=_allow)


def install_cuda():
    major = int(os.environ.get("STANDIN_MAJOR", 8))
    facts = types.SimpleNamespace(major=major, minor=0, name="Stand-in", total_memory=BYTES, multi_processor_count=80)
    facts.uuid = "stand-in"
    vars(torch.cuda).update(
        is_available=lambda: os.environ.get("STANDIN_FAULT") != "driver",
        is_initialized=lambda: state.started,
        device_count=lambda: machine.COUNT,
        current_device=lambda: state.current,
        set_device=_set_device,
        get_device_properties=lambda *_: facts,
        get_device_name=lambda *_: facts.name,
        get_device_capability=lambda *_: (major, 0),
        _check_bf16_tensor_supported=lambda _: True,
        mem_get_info=lambda *_: (BYTES - state.used, BYTES),
        memory_reserved=lambda *_: state.used,
        set_per_process_memory_fraction=_allow,
        empty_cache=_nothing(),
        Stream=Stream,
        Event=Event,
        current_stream=lambda *_: Stream(),
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda *_: machine.wait("synchronize"),
        manual_seed=_nothing(),
        manual_seed_all=_nothing(),
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
    )
    vars(torch.accelerator).update(
        is_available=lambda: True,
        current_accelerator=lambda *_, **__: torch.device("cuda"),
        current_device_index=lambda: state.current,
        set_device_index=_nothing(),
        current_stream=lambda *_: Stream(),
    )
    torch.backends.cuda.is_built = lambda: True
    torch.Tensor.record_stream = _record_stream
    autocast = torch.autocast.__init__

    def on_cpu(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        autocast(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = on_cpu
