"""Write a network as TorchScript or ONNX, and compare each file's output with the network's own."""

import io
import json
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from monai.data import load_net_with_metadata, save_net_with_metadata

from bundle_trainer import failures
from bundle_trainer.bundle import head
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import config_file
from bundle_trainer.bundle.merge import read_mapping
from bundle_trainer.compat.monai import example_shape
from bundle_trainer.errors import BtError, InputError
from bundle_trainer.events import emit
from bundle_trainer.export.metadata import window_of
from bundle_trainer.extras import extra
from bundle_trainer.model import Model

Metadata = dict[str, Any]
Program = Callable[[torch.Tensor], torch.Tensor]
# Of the largest output. Float32 sums in another order differ by about a hundredth of this.
TOLERANCE = 1e-3


class MeanEnsemble(torch.nn.ModuleList):
    """The folds of a cross-validation as one network."""

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return torch.stack([network(image) for network in self]).mean(0)


def _torchscript(network: torch.nn.Module, example: torch.Tensor, metadata: Metadata, folder: Path) -> Program:
    """Write the file as MONAI's `ckpt_export` does, with the metadata and the inference config inside."""
    saved = io.BytesIO()
    file = config_file(folder.parent, "inference")
    configs = {"inference.json": json.dumps(read_mapping(file)).encode()} if file else {}
    traced = torch.jit.trace(network, example, check_trace=False)
    save_net_with_metadata(traced, saved, include_config_vals=False, meta_values=metadata, more_extra_files=configs)
    # The debugging records name the source files on this machine.
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(folder / "model.ts", "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry.filename, source.read(entry))
    program: Program = load_net_with_metadata(str(folder / "model.ts"))[0]
    return program


def _onnx(network: torch.nn.Module, example: torch.Tensor, metadata: Metadata, folder: Path) -> Program:
    onnx, _, runtime = (extra(name, "ONNX files", "Writing") for name in ("onnx", "onnxscript", "onnxruntime"))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names = {"input_names": ["image"], "output_names": ["pred"]}
    batch = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.onnx.export(network, (example,), dynamo=True, dynamic_shapes=batch, verbose=False, **names)  # type: ignore[arg-type]
    assert exported
    proto = exported.model_proto
    for node in proto.graph.node:  # Stack traces, with the paths of this machine.
        del node.metadata_props[:]
    onnx.save(proto, folder / "model.onnx")
    session = runtime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {"image": inputs.numpy()})[0])


WRITERS = {"TorchScript": _torchscript, "ONNX": _onnx}


def write(name: str, network: torch.nn.Module, model: Model, metadata: Metadata, folder: Path) -> None:
    """Check with another input and batch size than the program was recorded with."""
    random, shape = torch.Generator().manual_seed(0), _input_shape(model)
    example, other = (torch.randn(batch, *shape, generator=random) for batch in (2, 1))
    try:
        with torch.no_grad():
            expected, found = network(other), WRITERS[name](network, example, metadata, folder)(other)
            difference = float((found - expected).abs().max())
    except (BtError, OSError):
        raise
    except Exception as error:
        raise failures.own_fault(error) or InputError(
            f"The network cannot be written as {name}, so drop that option. {failures.cause(error)}"
        ) from error
    if not difference <= TOLERANCE * float(expected.abs().max()):
        raise InputError(f"As {name}, the network's output is off by {difference:.3g}, so drop that option.")
    emit("notice", f"{name} matches the network, to within {difference:.1g} on a random input.")


def _input_shape(model: Model) -> list[int]:
    config, inputs = Config(model.inference.config), head.described(model.metadata, "inputs")
    channels = head.size(config, model.inference.parts.network, head.INPUTS) or inputs.get("num_channels")
    window = window_of(model) or example_shape(inputs.get("spatial_shape", ()))
    if not channels or not window:
        raise InputError("The metadata does not give the input's num_channels and spatial_shape. Add them.")
    return [channels, *window]
