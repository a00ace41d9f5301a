"""Find out what the training device can do: its pace, its memory, and whether a recipe's step fits."""

import math
import time
from inspect import signature

import torch

from bundle_trainer.compat.torch import cpu_has_bfloat16
from bundle_trainer.machine import usable_memory
from bundle_trainer.recipes.auto.networks import lay_out
from bundle_trainer.recipes.auto.recipe import Budget, Recipe
from bundle_trainer.recipes.auto.template.scripts.network import UNet
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings

# For a GPU that is not here to be measured: fifty times two cores, which is a guess at a data centre's card.
ASSUMED_GPU_PACE = 3e12
_PROBES = 6
_PROBE_WIDTHS = (16, 32, 48, 96, 128)
_PROBE_SIDE, _PROBE_BATCH = 128, {"cpu": 4, "mps": 16, "cuda": 64}


def is_elsewhere(settings: Settings, compute: Compute) -> bool:
    """Tell whether the plan is for a GPU that this process cannot try."""
    return settings.slurm if compute.device == "cuda" else settings.gpu_memory is not None


def measure_budget(settings: Settings, compute: Compute) -> Budget:
    """With `--amp` or `--no-amp`, the precision is left to that option."""
    may_choose = settings.amp is None and not settings.amp_dtype
    devices = compute.world_size if compute.device == "cuda" else compute.nodes
    if is_elsewhere(settings, compute):
        assert settings.gpu_memory
        return Budget("cuda", ASSUMED_GPU_PACE, settings.gpu_memory, settings.time_limit, devices, may_choose)
    device = device_of(compute)
    bfloat16 = may_choose and _has_bfloat16(device)
    memory = min(_memory(device) / (compute.procs if device.type == "cpu" else 1), settings.gpu_memory or math.inf)
    return Budget(compute.device, _pace(device, bfloat16), memory, settings.time_limit, devices, bfloat16)


def device_of(compute: Compute) -> torch.device:
    return torch.device(compute.device, compute.gpus[0]) if compute.gpus else torch.device(compute.device)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_has_bfloat16()


def _memory(device: torch.device) -> float:
    """The whole of it, not what is free just now, so that the same command gives the same plan."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return usable_memory() / 2


def _pace(device: torch.device, bfloat16: bool) -> float:
    sides, batch = [_PROBE_SIDE] * 2, _PROBE_BATCH[device.type]
    probe = lay_out(sides, [1, 1], _PROBE_WIDTHS, inputs=1, outputs=2)
    bfloat16_on = device.type if bfloat16 else None
    with torch.random.fork_rng(devices=[]):
        network = UNet(2, 1, 2, probe.widths, probe.kernels, probe.strides, bfloat16_on=bfloat16_on).to(device)
    seconds = min(_step(network, [batch, 1, *sides], device) for _ in range(_PROBES))
    return batch * math.prod(sides) * probe.work / seconds


def network_and_batch(recipe: Recipe) -> tuple[UNet, list[int]]:
    """Return a recipe's network, and the shape of what it gets in a step."""
    values, patch = recipe.values, list(recipe.values["patch_size"])
    if "slice_axis" in values:
        patch[values["slice_axis"]] += 2 * values["neighbours"]
    arguments = {name: values[name] for name in signature(UNet).parameters if name in values}
    with torch.random.fork_rng(devices=[]):
        network = UNet(spatial_dims=len(patch), out_channels=values["num_classes"], **arguments)
    return network, [values["batch_size"], values["in_channels"], *patch]


def fits(recipe: Recipe, device: torch.device) -> bool:
    """Take a step with the recipe's network and batch."""
    network, shape = network_and_batch(recipe)
    try:
        _step(network.to(device), shape, device)
    except torch.OutOfMemoryError:
        return False
    return True


@torch.enable_grad()
def _step(network: UNet, shape: list[int], device: torch.device) -> float:
    """Return the seconds of a forward and a backward pass, under a loss that keeps about as much as Dice."""
    images = torch.randn(shape, generator=torch.Generator()).to(device)
    start = time.perf_counter()
    outputs = network(images)
    (outputs.sigmoid() * outputs).square().mean().backward()
    float(network.head.bias.grad[0])  # Waits for the device.
    return time.perf_counter() - start
