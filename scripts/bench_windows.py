"""Time one window of prediction for four networks: with torch's own layers, under `safe` and under `max`, in turn."""

import argparse
import time
from collections.abc import Callable, Iterator

import torch
from monai.networks.nets import SegResNet, UNet

from bundle_trainer.autoconfig.template.scripts.network import UNet as Planned
from bundle_trainer.compat.torch import cpu_has_bfloat16
from bundle_trainer.optimizations.process import keep_freed_memory, restart_for_cpu
from bundle_trainer.optimizations.proved_network import Network, proved
from bundle_trainer.wording import times


def networks() -> Iterator[tuple[str, torch.nn.Module, tuple[int, ...]]]:
    """Yield each network with its name and the shape of its batch of windows."""
    spleen = UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    yield "The spleen UNet", spleen, (4, 1, 96, 96, 96)
    flat = Planned(3, 1, 4, (16, 32, 48, 96, 128), [[3, 3]] * 5, [[1, 1]] + [[2, 2]] * 4, slice_axis=2)
    yield "Planned 2D", flat, (3, 1, 256, 224, 1)
    deep = Planned(3, 1, 3, (32, 64, 128, 256, 320), [[3, 3, 3]] * 5, [[1, 1, 1]] + [[2, 2, 2]] * 4, "instance", 2)
    yield "Planned 3D, for a GPU", deep, (1, 1, 96, 96, 96)
    yield "SegResNet of 16 filters", SegResNet(init_filters=16), (1, 1, 96, 96, 96)


def milliseconds(way: Network, batch: torch.Tensor, clock: Callable[[], float]) -> float:
    started = clock()
    way(batch)
    return 1000 * (clock() - started) / len(batch)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the best of so many counts")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    restart_for_cpu()
    keep_freed_memory()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print("| Network | Window | torch | `safe` | `max` |\n|---|---|---|---|---|")
    for name, network, shape in networks():
        batch = torch.rand(shape)
        ways = [network.eval(), *(proved(network, batch, shape[2:], each) for each in (False, cpu_has_bfloat16()))]
        rounds = [[milliseconds(way, batch, clock) for way in ways] for _ in range(arguments.repeats)]
        own, *ours = map(min, zip(*rounds, strict=True))
        cells = " | ".join(f"{each:.0f} ms, {own / each:.1f}×" for each in ours)
        print(f"| {name} | {times(shape[2:])} | {own:.0f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main()
