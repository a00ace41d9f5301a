"""A tensor on the device is one on the CPU whose storage has a tag, which views, parameters and MetaTensors keep.

One mode answers for `.device` and `.to`, passes the tag on, and raises as the device would: for mixed devices,
`.numpy()`, use after a fork, pinning a device's tensor, and float64 on MPS.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from standin import machine
from standin.machine import CPU, KIND

without_rules = torch._C.DisableTorchFunction
_READS = ("item", "tolist", "equal", "allclose", "__bool__", "__float__", "__int__", "__index__", "__format__")
# The host must learn the size of their results.
_SIZED_BY_VALUES = ("nonzero", "argwhere", "unique", "masked_select", "bincount")
_MAY_MIX = (
    *("copy_", "_foreach_copy_", "__set__", "__setitem__", "backward", "grad", "new_tensor"),
    *("view_as", "expand_as", "reshape_as", "is_same_size", "_has_compatible_shallow_copy_type"),
)


def storage_of(tensor):
    with without_rules():
        return tensor.untyped_storage()


def where(tensor):
    tag = getattr(storage_of(tensor), "standin", None)
    return tag.device if tag else CPU


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            if isinstance(each, Tensor | list | tuple):
                yield from tensors_in(each)


def _put(result, device, inputs=()):
    """Tag what is new in a result."""
    for each in tensors_in(result) if device.type == KIND else ():
        if not any(storage_of(each) is storage_of(other) for other in inputs):
            with without_rules():
                if KIND == "mps" and each.dtype == torch.float64:
                    raise TypeError("Cannot convert a MPS Tensor to float64 dtype as MPS doesn't support float64.")
            machine.place(storage_of(each), device)
    return result


def _wait_for_copy(target):
    machine.wait("to host" if target == CPU else "blocking upload")


class DeviceRules(TorchFunctionMode):
    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return _attribute(func, args[0], args)
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, args[0], args[1:], kwargs)
        if name == "get_device":
            return -1 if where(args[0]) == CPU else where(args[0]).index
        if name == "is_pinned":
            return getattr(storage_of(args[0]), "pinned", False)
        if name == "pin_memory":
            return _pin(args[0])
        target = None if kwargs.get("device") is None else machine.named(kwargs["device"])
        if target and target.type == KIND:
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor", "asarray"):
            return _convert(func, args[0] if args else kwargs.pop("data"), args[1:], kwargs, target)
        return _compute(func, name, args, kwargs, target)


def _attribute(getter, tensor, args):
    name = getattr(getter.__self__, "__name__", "")
    if name == "device" and where(tensor) != CPU:  # torch's exporter has tensors on the meta device.
        return where(tensor)
    if name in ("is_cpu", "is_cuda", "is_mps"):
        return where(tensor).type == name.removeprefix("is_")
    result = getter(*args)
    return _put(result, where(tensor)) if isinstance(result, Tensor) else result


def _move(name, tensor, args, kwargs):
    options = {key: kwargs[key] for key in ("memory_format", "copy") if key in kwargs}
    device, dtype = {"cpu": CPU, "cuda": "cuda"}.get(name), kwargs.get("dtype")
    non_blocking = kwargs.get("non_blocking", next((each for each in args if isinstance(each, bool)), False))
    for each in (*args, kwargs.get("device"), kwargs.get("other")):
        if isinstance(each, Tensor):
            device, dtype = where(each), each.dtype
        elif isinstance(each, torch.dtype):
            dtype = each
        elif not isinstance(each, bool | None):
            device = each
    device = where(tensor) if device is None else machine.named(device)
    if device.type == "meta":
        return Tensor.to(tensor, device)
    if where(tensor) != device:
        options["copy"] = True
        if not non_blocking:
            _wait_for_copy(device)
    return _put(Tensor.to(tensor, dtype or tensor.dtype, **options), device)


def _pin(tensor):
    if where(tensor) != CPU:
        raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
    machine.use()
    pinned = Tensor.clone(tensor)
    storage_of(pinned).pinned = True
    return pinned


def _convert(func, data, args, kwargs, target):
    result, source = func(data, *args, **kwargs), where(data) if isinstance(data, Tensor) else CPU
    if target and target != source and target.type != "meta":
        _wait_for_copy(target)
        with without_rules():
            result = Tensor.clone(result).as_subclass(type(result))
            vars(result).update(vars(data) if isinstance(data, Tensor) else {})
    return _put(result, target or source)


def _compute(func, name, args, kwargs, target):
    inputs = list(tensors_in([args, list(kwargs.values())]))
    devices = {where(each) for each in inputs} - {CPU}
    if not devices:
        return _put(func(*args, **kwargs), target or CPU, inputs)
    machine.use()
    device = where(args[0]) if name == "__getitem__" else next(iter(devices))
    if name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
    with without_rules():
        on_host = [each for each in inputs if where(each) == CPU and (each.ndim or name in ("stack", "cat"))]
        may_index = name == "__getitem__" and (device != CPU or all(each.ndim == 0 for each in inputs[1:]))
        is_masked = name == "__getitem__" and any(each.dtype == torch.bool for each in inputs[1:])
    if (on_host or len(devices) > 1) and name not in _MAY_MIX and not may_index:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} and cpu! ({name})")
    if name in _READS or name in _SIZED_BY_VALUES or is_masked:
        machine.wait(name)
    if KIND == "mps" and name == "grid_sample" and args[0].ndim == 5 and kwargs.get("mode") == "nearest":
        raise RuntimeError("grid_sampler_3d: Unsupported Nearest interpolation")
    if name == "interpolate" and torch.is_autocast_enabled("cpu"):  # CUDA's autocast does so, and the CPU's does not.
        args = (args[0].float(), *args[1:])
    if name in ("conv2d", "conv3d", "conv_transpose3d") and torch.is_autocast_enabled("cpu"):
        return _put(_in_float32(func, args, kwargs), device, inputs)
    return _put(func(*args, **kwargs), target or device, inputs)


def _in_float32(convolve, args, kwargs):
    """Many CPUs are slow in either half precision, and in bfloat16 they are wrong for thin volumes."""
    dtype = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        return convolve(args[0].float(), *args[1:], **kwargs).to(dtype)
