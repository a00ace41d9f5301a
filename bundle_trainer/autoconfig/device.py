"""Find out what the training device can do: its pace, its memory, and whether a recipe's step fits."""

import math
import platform
import runpy
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from inspect import signature
from pkgutil import resolve_name

import torch

from bundle_trainer.autoconfig.cohort import Cohort
from bundle_trainer.autoconfig.networks import lay_out
from bundle_trainer.autoconfig.planner import plan_recipe
from bundle_trainer.autoconfig.recipe import Budget, Recipe
from bundle_trainer.autoconfig.resnets import ResNetLayout
from bundle_trainer.autoconfig.starters import STARTERS
from bundle_trainer.autoconfig.template import scripts
from bundle_trainer.autoconfig.template.scripts import precision
from bundle_trainer.autoconfig.template.scripts.network import Segmenter, UNet
from bundle_trainer.compat.torch import cpu_has_bfloat16
from bundle_trainer.data.fingerprints import digest
from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import write_json
from bundle_trainer.machine import cache_dir, usable_cores, usable_memory
from bundle_trainer.runs.record import Compute
from bundle_trainer.settings import Settings

# For a GPU that is not here to be measured: fifty times two cores, which is a guess at a data centre's card.
ASSUMED_GPU_PACE = 3e12
_PROBES, _PROBING_SECONDS = 6, 1
_MUCH_QUICKER = 1.3
_PROBE_WIDTHS = (16, 32, 48, 96, 128)
_PROBE_SIDE, _PROBE_BATCH = 128, {"cpu": 4, "mps": 16, "cuda": 64}
# After a step that did not fit, the plan is made again for this share of the memory, down to so many bytes.
_LESS_MEMORY, _LEAST_MEMORY = 0.7, 2**28


def is_elsewhere(settings: Settings, compute: Compute) -> bool:
    """Tell whether the plan is for a GPU that this process cannot try."""
    return settings.slurm if compute.device == "cuda" else settings.gpu_memory is not None


def measure_budget(settings: Settings, compute: Compute) -> Budget:
    """With `--amp` or `--no-amp`, the type for training is left to that option."""
    may_choose, amp = settings.amp is None and not settings.amp_dtype, settings.amp is not False
    devices = compute.world_size if compute.device == "cuda" else compute.nodes
    if is_elsewhere(settings, compute):
        assert settings.gpu_memory
        return Budget("cuda", ASSUMED_GPU_PACE, settings.gpu_memory, settings.time_limit, devices, may_choose, amp)
    device = _device_of(compute)
    bfloat16 = may_choose and _has_bfloat16(device)
    amp = amp and (device.type != "cuda" or precision.has_float16(device))
    try:
        memory = _memory(compute) if device.type == "cuda" else usable_memory() / 2 / compute.procs
        memory = min(memory, settings.gpu_memory or math.inf)
        untimed = Budget(compute.device, 0, memory, settings.time_limit, devices, bfloat16, amp, usable_cores())
        return replace(untimed, pace=_remembered_pace(device, untimed.bfloat16_on, amp))
    except torch.OutOfMemoryError:
        raise _too_full(compute) from None


def fitting_recipe(
    cohort: Cohort, settings: Settings, compute: Compute, cache: float, encoder: ResNetLayout | None = None
) -> Recipe:
    """Plan for the device. A GPU that is here has to take a step of the recipe, which shrinks until it does."""
    budget = replace(measure_budget(settings, compute), cache=cache)
    recipe = plan_recipe(cohort, budget, encoder)
    if compute.device != "cuda" or is_elsewhere(settings, compute):
        return recipe
    while not _fits(recipe, _device_of(compute)):
        if budget.memory < _LEAST_MEMORY:
            raise _too_full(compute)
        too_large = recipe.values
        while recipe.values == too_large and budget.memory >= _LEAST_MEMORY:
            budget = replace(budget, memory=_LESS_MEMORY * budget.memory)
            recipe = plan_recipe(cohort, budget, encoder)
        emit("notice", f"A trial step did not fit, so the plan is now for {budget.memory / 2**30:.1f} GB.")
    torch.cuda.empty_cache()
    return recipe


def _too_full(compute: Compute) -> InputError:
    return InputError(f"Not even a small step fits on {compute}. Free its memory, or choose other --gpus.")


def _device_of(compute: Compute) -> torch.device:
    return torch.device(compute.device, *compute.gpus[:1])


def _has_bfloat16(device: torch.device) -> bool:
    return cpu_has_bfloat16() if device.type == "cpu" else precision.has_bfloat16(device, "gpu")


def _memory(compute: Compute) -> float:
    """The whole of the smallest GPU's, not what is free just now, so that the same command gives the same plan."""
    return min(torch.cuda.get_device_properties(gpu).total_memory for gpu in compute.gpus)


def _remembered_pace(device: torch.device, bfloat16_on: str | None, amp: bool) -> float:
    """Timings vary, but a command must keep its plan. So a pace stands until the device proves much quicker."""
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.node(), torch.get_num_threads()
    key = digest(kind, device.type, str(torch.__version__), bfloat16_on, amp)
    file, pace = cache_dir() / "paces" / f"{key}.json", _pace(device, bfloat16_on, amp)
    with suppress(OSError, ValueError):
        if pace < _MUCH_QUICKER * (known := float(file.read_bytes())):
            return known
    with suppress(OSError):
        cache_dir().mkdir(0o700, parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        write_json(file, pace)
    return pace


@cache  # It takes a second, and one process may plan many times.
def _pace(device: torch.device, bfloat16_on: str | None, amp: bool) -> float:
    sides, batch = [_PROBE_SIDE] * 2, _PROBE_BATCH[device.type]
    probe = lay_out(sides, [1, 1], _PROBE_WIDTHS, inputs=1, outputs=2)
    with torch.random.fork_rng(devices=[]):
        network = UNet(2, 1, 2, probe.widths, probe.kernels, probe.strides, bfloat16_on=bfloat16_on)
    step = _stepper(network, [batch, 1, *sides], device, amp)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        seconds = [step(), step()]  # The first loads the kernels and chooses among them.
        while len(seconds) < _PROBES and sum(seconds[1:]) < _PROBING_SECONDS:
            seconds.append(step())
    return batch * math.prod(sides) * probe.work / min(seconds)


def network_and_batch(recipe: Recipe) -> tuple[Segmenter, list[int]]:
    """Return a recipe's network, and the shape of what it gets in a step."""
    values, patch = recipe.values, list(recipe.values["patch_size"])
    if "slice_axis" in values:
        patch[values["slice_axis"]] += 2 * values["neighbours"]
    kind = resolve_name(f"{scripts.__name__}.{recipe.network.script}")
    arguments = {name: values[name] for name in signature(kind).parameters if name in values}
    with torch.random.fork_rng(devices=[]):
        network = kind(spatial_dims=len(patch), out_channels=values["num_classes"], **arguments)
    return network, [values["batch_size"], values["in_channels"], *patch]


def _fits(recipe: Recipe, device: torch.device) -> bool:
    try:
        _stepper(*network_and_batch(recipe), device, recipe.values["amp"])()
    except torch.OutOfMemoryError:
        return False
    return True


def _stepper(network: Segmenter, shape: list[int], device: torch.device, amp: bool) -> Callable[[], float]:
    """Return a function that times a whole step, under a loss that keeps about as much as Dice."""
    muon = runpy.run_path(str(STARTERS / "seg3d" / "scripts" / "muon.py"))["Muon"]
    optimizer = muon(network.to(device).parameters(), lr=0)
    images = torch.randn(shape, generator=torch.Generator()).to(device)
    float16 = precision.trains_in_float16(device, amp, network.bfloat16_on)

    @torch.enable_grad()
    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=float16):
            outputs = network(images)
        (outputs.sigmoid() * outputs).square().mean().backward()
        optimizer.step()
        next(network.parameters()).flatten()[0].item()  # Waits for the device.
        return time.perf_counter() - start

    return step
