"""A stand-in for CUDA or MPS on a CPU build of torch: real values, and a device's rules.

    STANDIN=cuda:2 PYTHONPATH=tests/standin bt train ./bundle --gpus 0,1

A "device" tensor is an ordinary CPU tensor whose *storage* carries a tag, so views, Parameters and MetaTensors keep it.
One TorchFunctionMode answers .device/.is_cuda/.to/.cpu, passes the tag on, and raises as the device would for: mixed
devices, .numpy(), use after fork, pinning a device tensor, CPU tensors in NCCL collectives, float64 on MPS.
Autocast and GradScaler run on the CPU's kernels. Streams do nothing. STANDIN_LOG=<prefix> lists the host's waits.
It cannot show stream races, real memory, speed, cuDNN, NCCL itself, Inductor or CUDA's own autocast lists.
A PrivateUse1 backend cannot be named "cuda", and MetaTensor rejects wrapper subclasses and FakeTensors.
"""

import atexit
import collections
import contextlib
import os
import sys
import threading
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

KIND, _, _count = os.environ.get("STANDIN", "cuda:1").partition(":")
COUNT, CPU, T = int(_count or 1), torch.device("cpu"), torch.Tensor
state = types.SimpleNamespace(current=0, started=False, bad_fork=False)
waits = collections.Counter()
_raw = torch._C.DisableTorchFunction
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "unique", "equal", "__format__"}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "new_tensor",
            "is_same_size", "__setitem__", "backward", "grad", "_foreach_copy_"}  # fmt: skip


def _storage(tensor):
    with _raw():
        return tensor.untyped_storage()


def where(tensor):
    return getattr(_storage(tensor), "standin", CPU)


def _use():
    if state.bad_fork:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    state.started = True


def _named(device):
    device = torch.device(KIND, device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return CPU
    if device.type != KIND:
        return device
    _use()
    if (device.index or 0) >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch.device(KIND, state.current if device.index is None else device.index)


def _tensors(value):
    if isinstance(value, T):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            if isinstance(each, T | list | tuple):
                yield from _tensors(each)


def _put(result, device, inputs=()):
    if device.type == KIND:
        for each in _tensors(result):
            if not any(_storage(each) is _storage(other) for other in inputs):
                with _raw():
                    if KIND == "mps" and each.dtype == torch.float64:
                        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as MPS doesn't support float64.")
                _storage(each).standin = device
    return result


def _wait(what):
    frame = sys._getframe(2)
    while frame.f_back and ("/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
        frame = frame.f_back
    waits[f"{what} {'/'.join(frame.f_code.co_filename.split('/')[-3:])}:{frame.f_lineno}"] += 1


def _move(tensor, device, dtype=None, copy=False, non_blocking=False, **options):
    if where(tensor) == device:
        return _put(T.to(tensor, dtype or tensor.dtype, copy=copy, **options), device)
    if not non_blocking:
        _wait("to host" if device == CPU else "blocking upload")
    return _put(T.to(tensor, dtype or tensor.dtype, copy=True, **options), device)


class Device(TorchFunctionMode):
    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "device":
                return where(args[0])
            if attribute in ("is_cpu", "is_cuda", "is_mps"):
                return where(args[0]).type == attribute[3:]
            result = func(*args)
            return _put(result, where(args[0])) if isinstance(result, T) else result
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, args[0], args[1:], kwargs)
        if name == "get_device":
            return -1 if where(args[0]) == CPU else where(args[0]).index
        if name == "is_pinned":
            return getattr(_storage(args[0]), "pinned", False)
        if name == "pin_memory":
            if where(args[0]) != CPU:
                raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
            _use()
            _storage(result := T.clone(args[0])).pinned = True
            return result
        inputs = list(_tensors([args, list(kwargs.values())]))
        target = None
        if kwargs.get("device") is not None and (target := _named(kwargs["device"])).type == KIND:
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor", "asarray"):
            data = args[0] if args else kwargs.pop("data")
            if not isinstance(data, T):
                return (
                    _put(T.clone(func(data, *args[1:], **kwargs)), target)
                    if target and target != CPU
                    else func(data, *args[1:], **kwargs)
                )
            result = func(data, *args[1:], **kwargs)
            if target is not None and target != where(data):
                _wait("to host" if target == CPU else "blocking upload")
                with _raw():
                    result = T.clone(result).as_subclass(type(result))
                    result.__dict__.update(data.__dict__)
            return _put(result, target or where(data))
        placed = {where(each) for each in inputs} - {CPU}
        if not placed:
            return _put(func(*args, **kwargs), target or CPU, inputs)
        _use()
        device = next(iter(placed))
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
        with _raw():
            host = [each for each in inputs if where(each) == CPU and (each.ndim or name in ("stack", "cat"))]
        indexed = name == "__getitem__" and where(args[0]) != CPU
        scalar_index = name == "__getitem__" and all(each.ndim == 0 for each in inputs[1:])
        if (host or len(placed) > 1) and name not in _MAY_MIX and not indexed and not scalar_index:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {placed} and cpu! ({name})")
        if name in _WAITS:
            _wait(name)
        if name == "__getitem__":
            device = where(args[0])
        return _put(func(*args, **kwargs), target or device, inputs)

    def move(self, name, tensor, args, kwargs):
        options = {key: kwargs[key] for key in ("memory_format", "copy", "non_blocking") if key in kwargs}
        device, dtype = {"cpu": CPU, "cuda": "cuda"}.get(name), kwargs.get("dtype")
        for each in (*args, kwargs.get("device"), kwargs.get("other")):
            if isinstance(each, T):
                device, dtype = where(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, bool):
                options.setdefault("non_blocking", each)
            elif each is not None:
                device = each
        device = where(tensor) if device is None else _named(device)
        return T.to(tensor, device) if device.type == "meta" else _move(tensor, device, dtype, **options)


class _Streamed:
    """CUDA's allocator records an event when it frees memory that a second stream used, which a fork cannot."""

    def __del__(self):
        if state.bad_fork:
            os.write(2, b"terminate called: CUDA error: initialization error (freed in a forked process)\n")
            os.abort()


class Stream:
    def __init__(self, *_, **__):
        _use()

    def wait_stream(self, other): ...
    def synchronize(self): ...


def _set_device(device):
    state.current = _named(device).index


def _nothing():
    return lambda *_, **__: None  # A new function each time: torch's compiler lists them by identity.


def _cuda():
    major = int(os.environ.get("STANDIN_MAJOR", 8))
    facts = types.SimpleNamespace(major=major, minor=0, name="Stand-in", total_memory=2**34, multi_processor_count=80)
    vars(torch.cuda).update(
        is_available=lambda: True, device_count=lambda: COUNT, current_device=lambda: state.current,
        set_device=_set_device, get_device_properties=lambda *_: facts, get_device_name=lambda *_: facts.name,
        get_device_capability=lambda *_: (major, 0), mem_get_info=lambda *_: (2**34, 2**34), Stream=Stream,
        current_stream=lambda *_: Stream(), stream=lambda _: contextlib.nullcontext(),
        synchronize=_nothing(), empty_cache=_nothing(),
        manual_seed=_nothing(), manual_seed_all=_nothing(), is_current_stream_capturing=lambda: False,
        _check_bf16_tensor_supported=lambda _: True,
    )  # fmt: skip
    T.record_stream = lambda self, stream: vars(_storage(self)).setdefault("streamed", []).append(_Streamed())
    torch.backends.cuda.is_built = lambda: True
    vars(torch.accelerator).update(
        is_available=lambda: True, current_accelerator=lambda *_, **__: torch.device("cuda"),
        current_device_index=lambda: state.current, set_device_index=_nothing(), current_stream=lambda *_: Stream(),
    )  # fmt: skip
    Stream.is_capturing = lambda self: False
    autocast = torch.autocast.__init__

    def on_cpu(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        autocast(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = on_cpu


def _nccl():
    """The default group is gloo, but is called NCCL and takes only this rank's device tensors."""
    init, backend, ddp = dist.init_process_group, dist.get_backend, torch.nn.parallel.DistributedDataParallel
    asked = []

    def is_nccl(group):
        return asked[-1:] == ["nccl"] and group in (None, dist.group.WORLD)

    def checked(function):
        def call(*args, **kwargs):
            group = kwargs.get("group") or next((a for a in args if isinstance(a, dist.ProcessGroup)), None)
            for each in _tensors([args, list(kwargs.values())]) if is_nccl(group) else ():
                if where(each) != torch.device(KIND, state.current):
                    raise RuntimeError(f"No backend type associated with device {where(each)} ({function.__name__})")
            return function(*args, **kwargs)

        return call

    dist.init_process_group = lambda backend=None, **kwargs: (asked.append(backend), init("gloo", **kwargs))[1]
    dist.get_backend = lambda group=None: "nccl" if is_nccl(group) else backend(group)
    dist.is_nccl_available = lambda: True
    for name in ("all_reduce", "broadcast", "all_gather", "reduce", "gather", "all_gather_into_tensor"):
        setattr(dist, name, checked(getattr(dist, name)))
    ddp_init = ddp.__init__

    def wrap(self, module, device_ids=None, output_device=None, **kwargs):
        if device_ids and {where(each) for each in module.parameters()} != {_named(device_ids[0])}:
            raise ValueError("DistributedDataParallel's device_ids are not where the module is.")
        with _raw():
            ddp_init(self, module, **kwargs)

    ddp.__init__ = wrap


def _restore(storage, location):
    if location.startswith(KIND):
        storage.standin = _named(location)
        return storage
    return None


def _report():
    if (prefix := os.environ.get("STANDIN_LOG")) and waits:
        with Path(f"{prefix}.{os.environ.get('RANK', 0)}").open("w") as file:
            file.writelines(f"{count:6} {place}\n" for place, count in waits.most_common())


def install():
    if KIND == "cuda":
        _cuda()
        _nccl()
        os.register_at_fork(after_in_child=lambda: setattr(state, "bad_fork", state.started))
    else:
        torch.backends.mps.is_available = lambda: True
        torch.mps.manual_seed = _nothing()
    torch.serialization.register_package(1, lambda s: str(s.standin) if hasattr(s, "standin") else None, _restore)
    bootstrap = threading.Thread._bootstrap_inner

    def in_thread(self):  # Modes belong to a thread.
        with Device():
            bootstrap(self)

    threading.Thread._bootstrap_inner = in_thread
    atexit.register(_report)
    Device().__enter__()
