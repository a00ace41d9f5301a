"""Time the forward and backward pass of several networks, with torch's own layers and with `bt`'s routes, in turn."""

import argparse
import copy
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from monai.bundle import ConfigParser
from monai.engines import SupervisedTrainer
from monai.networks.nets import DynUNet, UNet

from bundle_trainer import api
from bundle_trainer.optimizations.layers import reroute_layers
from bundle_trainer.optimizations.process import keep_freed_memory, restart_for_cpu
from bundle_trainer.training.speed.cpu import train_on_bare_tensors

# Quick steps are repeated until they have taken this long, and count as one sample.
_LEAST_SECONDS = 0.5


def networks(data: Path) -> Iterator[tuple[str, torch.nn.Module, tuple[int, ...]]]:
    """Yield each network with its name and the shape of its batch."""
    residual = {"num_res_units": 2, "norm": "batch"}
    yield "A's UNet", UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), **residual), (8, 1, 96, 96, 96)
    yield "B's UNet", UNet(3, 1, 3, (16, 32, 64), (2, 2), **residual), (4, 1, 32, 32, 32)
    dynamic = DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [32, 64, 128, 256])
    yield "DynUNet of 32 filters", dynamic, (2, 1, 48, 48, 48)
    with tempfile.TemporaryDirectory(prefix="bt-bench-") as scratch:
        bundle = Path(scratch, "planned")
        api.new("auto", bundle, data=data / "hippocampus")
        sys.path.insert(0, str(bundle))
        parser = ConfigParser()
        parser.read_config(bundle / "configs" / "train.yaml")
        shape = (parser["batch_size"], 1, *parser["patch_size"])
        yield "the network planned for hippocampus", parser.get_parsed_content("network_def"), shape


def step_of(network: torch.nn.Module, batch: torch.Tensor, tuned: bool) -> Callable[[], None]:
    trainer = SupervisedTrainer("cpu", 1, [batch], copy.deepcopy(network), None, torch.nn.MSELoss())
    if tuned:
        reroute_layers(trainer.network)
        train_on_bare_tensors(trainer)

    def step() -> None:
        trainer.network.zero_grad()
        trainer.inferer(batch, trainer.network).square().mean().backward()

    return step


def seconds_of(step: Callable[[], None]) -> float:
    started, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < _LEAST_SECONDS:
        step()
        count += 1
    return spent / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BT_TEST_DATA", "../shared/data")))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_known_args()[0]  # `make bench` gives it the other script's options too.
    restart_for_cpu()
    keep_freed_memory()
    for name, network, shape in networks(arguments.data):
        steps = [step_of(network, torch.randn(shape), tuned) for tuned in (False, True)]
        _warming_up, *samples = ([seconds_of(step) for step in steps] for _ in range(1 + arguments.repeats))
        own, ours = map(median, zip(*samples, strict=True))
        print(f"| Forward and backward, s: {name} | {own:.3g} | | {ours:.3g} | {own / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
