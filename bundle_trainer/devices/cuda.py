"""Try whether torch can compute on a GPU. It counts cards by the driver's list, also those that it cannot use."""

import re
import warnings
from collections.abc import Sequence

import torch

from bundle_trainer.devices.child import in_child
from bundle_trainer.errors import InputError

# The compute capabilities that torch's builds for these versions of CUDA have kernels for.
_BUILDS = {(12, 6): ((5, 0), (9, 9)), (13, 0): ((7, 5), (12, 9))}
_usable: set[int] = set()


def require_usable(gpus: Sequence[int], here: bool) -> None:
    """Try each GPU once: `here` if this process is going to use it, and else in a child."""
    untried = [gpu for gpu in gpus if gpu not in _usable]
    if untried and (faults := faults_of(untried) if here else in_child(faults_of, untried)):
        others = ",".join(str(gpu) for gpu in gpus if gpu not in faults)
        gpu, fault = next(iter(faults.items()))
        instead = f"--gpus {others} or --device cpu" if others else "--device cpu"
        raise InputError(f"GPU {gpu} cannot be used: {fault} To do without it, pass {instead}.")
    _usable.update(untried)


def faults_of(gpus: Sequence[int]) -> dict[int, str]:
    """Run one kernel on each GPU, and return the cause and the remedy for those on which that fails."""
    faults = {}
    for gpu in gpus:
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.ones(1, device=torch.device("cuda", gpu)).add(1).item()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            faults[gpu] = _explain(gpu, str(error))
    return faults


def _explain(gpu: int, error: str) -> str:
    build = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    if found := re.search(r"driver on your system is too old \(found version (\d+)\)", error):
        major, minor = int(found[1]) // 1000, int(found[1]) % 1000 // 10
        # A driver runs every build of its own major version, and of earlier ones.
        fitting = [cuda for cuda in _BUILDS if cuda[0] <= major and _spelled(cuda) != torch.version.cuda]
        remedy = f"{_install(fitting[-1])}, or update the driver." if fitting else "Update the driver."
        return f"the NVIDIA driver supports CUDA {major}.{minor}, but {build}. {remedy}"
    if "no kernel image is available" in error:
        card = torch.cuda.get_device_properties(gpu)
        capability = card.major, card.minor
        fitting = [cuda for cuda, (oldest, newest) in _BUILDS.items() if oldest <= capability <= newest]
        remedy = f"{_install(fitting[-1])}." if fitting else "`bt` knows no build of torch that has."
        return f"{build}, with no kernels for the {card.name} (compute capability {_spelled(capability)}). {remedy}"
    if "out of memory" in error:
        return "its memory is full. `nvidia-smi` shows what is using it."
    return f"{error.strip().splitlines()[0].rstrip('.')}."


def _spelled(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _install(cuda: tuple[int, int]) -> str:
    return f"Install torch's build for CUDA {_spelled(cuda)} (cu{cuda[0]}{cuda[1]}), as pytorch.org describes"
