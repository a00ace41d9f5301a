"""Write a network as TorchScript or ONNX, for every size that it takes, and compare each file's output with its own."""

import io
import json
import logging
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bundle_trainer import failures
from bundle_trainer.bundle import code, head
from bundle_trainer.bundle.config import Config
from bundle_trainer.compat.monai import example_shape
from bundle_trainer.errors import BtError, InputError
from bundle_trainer.events import emit
from bundle_trainer.export.processing import window_of
from bundle_trainer.export.shipped.fold_ensemble import MeanEnsemble
from bundle_trainer.extras import extra
from bundle_trainer.model import Model
from bundle_trainer.model.building import build_network, inside
from bundle_trainer.wording import times

Program = Callable[[torch.Tensor], torch.Tensor]
# Of the largest output. Float32 sums in another order differ by about a hundredth of this.
TOLERANCE = 1e-3
# What is added to a window's sides to find other sizes. A U-Net that takes no odd side takes these multiples.
_STEPS = (1, 32)
# MONAI Deploy looks for the configs in a folder that is named as the file is.
_ARCHIVE = "model"


def _torchscript(network: torch.nn.Module, example: torch.Tensor, any_size: bool, file: Path) -> Program:
    """Compiling keeps every branch of the code. Tracing keeps only those that the example takes."""
    saved = io.BytesIO()
    try:
        torch.jit.save(torch.jit.script(network), saved)
    except Exception:
        torch.jit.save(torch.jit.trace(network, example, check_trace=False), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # These name the source files on this machine.
                target.writestr(f"{_ARCHIVE}/{name.partition('/')[2]}", source.read(name))
    program: Program = torch.jit.load(file)
    return program


def _onnx(network: torch.nn.Module, example: torch.Tensor, any_size: bool, file: Path) -> Program:
    onnx, _, runtime = (extra(name, "ONNX files", "Writing") for name in ("onnx", "onnxscript", "onnxruntime"))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": ["image"], "output_names": ["pred"]}
    free = (dict.fromkeys([0, *range(2, example.ndim if any_size else 0)], torch.export.Dim.AUTO),)
    exported = torch.onnx.export(network, (example,), dynamo=True, dynamic_shapes=free, verbose=False, **names)  # type: ignore[arg-type]
    assert exported
    proto = exported.model_proto
    for node in proto.graph.node:  # Stack traces, with the paths of this machine.
        del node.metadata_props[:]
    onnx.save(proto, file)
    session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {"image": inputs.numpy()})[0])


@dataclass(frozen=True)
class Format:
    """`write` returns the file as it was loaded back. A config loads it by `loading`, which needs `imports`."""

    file: str
    write: Callable[[torch.nn.Module, torch.Tensor, bool, Path], Program]
    loading: Callable[[str], str]
    imports: tuple[str, ...] = ()


FORMATS = {
    "TorchScript": Format("models/model.ts", _torchscript, code.torchscript_in),
    "ONNX": Format("models/model.onnx", _onnx, code.onnx_in, ("onnxruntime",)),
}


def write_programs(formats: Sequence[str], models: Sequence[Model], root: Path) -> dict[str, str]:
    """Write the models as one network in each of these `FORMATS`, and return the sizes that each takes, in words."""
    with inside(models[0]), torch.no_grad():
        networks = [build_network(each, torch.device("cpu")) for each in models]
        network = networks[0] if len(networks) == 1 else MeanEnsemble(networks).eval()
        return {name: _write(name, network, _input_shape(models[0]), root) for name in formats}


def embed(root: Path, contents: Mapping[str, Any]) -> None:
    """Put JSON files into the TorchScript archive, where MONAI's `load_net_with_metadata` and Deploy find them."""
    with zipfile.ZipFile(root / FORMATS["TorchScript"].file, "a") as archive:
        for name, content in contents.items():
            archive.writestr(f"{_ARCHIVE}/extra/{name}", json.dumps(content))


def _write(name: str, network: torch.nn.Module, window: list[int], root: Path) -> str:
    """A window that has grown by one is odd at each level of a U-Net, so its record holds every crop."""
    step = next((step for step in _STEPS if _takes(network, _grown(window, step))), None)
    if step:
        uneven = [window[0], *(side + step * axis for axis, side in enumerate(window[1:]))]
        tried = [window, *([uneven] if _takes(network, uneven) else [])]
        with suppress(InputError):
            _write_checked(name, network, _grown(window, step), tried, root)
            return "any size" if step == 1 else "any size that the network does"
    _write_checked(name, network, window, [window], root)
    if step:
        emit("warning", f"As {name}, the network takes only {times(window[1:])}, though it takes other sizes itself.")
    return f"only {times(window[1:])}"


def _grown(window: list[int], step: int) -> list[int]:
    return [window[0], *(side + step for side in window[1:])]


def _takes(network: torch.nn.Module, shape: list[int]) -> bool:
    try:
        network(torch.zeros(1, *shape))
    except (RuntimeError, ValueError, AssertionError):
        return False
    return True


def _write_checked(name: str, network: torch.nn.Module, shape: list[int], tried: list[list[int]], root: Path) -> None:
    """Check with other inputs and another batch size than the program was recorded with."""
    random, kind = torch.Generator().manual_seed(0), FORMATS[name]
    try:
        program = kind.write(network, torch.randn(2, *shape, generator=random), shape not in tried, root / kind.file)
        for image in (torch.randn(1, *each, generator=random) for each in tried):
            expected = network(image)
            difference = float((program(image) - expected).abs().max())
            if not difference <= TOLERANCE * float(expected.abs().max()):
                raise InputError(f"As {name}, the network's output is off by {difference:.3g}, so drop that option.")
    except (BtError, OSError):
        raise
    except Exception as error:
        raise failures.own_fault(error) or InputError(
            f"The network cannot be written as {name}, so drop that option. {failures.cause(error)}"
        ) from error


def _input_shape(model: Model) -> list[int]:
    config, inputs = Config(model.inference.config), head.described(model.metadata, "inputs")
    channels = head.size(config, model.inference.parts.network, head.INPUTS) or inputs.get("num_channels")
    window = window_of(model) or example_shape(inputs.get("spatial_shape", ()))
    if not channels or not window:
        raise InputError("The metadata does not give the input's num_channels and spatial_shape. Add them.")
    return [channels, *window]
