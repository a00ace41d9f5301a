"""The floor of a benchmark: forward, backward and optimizer on one batch that is on the device already."""

import sys
import time
from pathlib import Path

import torch
from monai.bundle import ConfigParser

_WARMING_UP = 3


def main(result: str, steps: str, *configs: str) -> None:
    sys.path.insert(0, str(Path(configs[0]).parents[1]))
    parser = ConfigParser()
    parser.read_config(list(configs))
    parser["train#dataset#cache_num"] = parser["train#dataloader#num_workers"] = 0
    network, loss, optimizer, device = map(parser.get_parsed_content, ("network", "loss", "optimizer", "device"))
    batch = next(iter(parser.get_parsed_content("train#dataloader")))
    if "augmentation" in parser:  # A planned bundle's, which cuts the patches from larger crops.
        batch = parser.get_parsed_content("augmentation").augment(batch, device)
    image, label = (batch[key].as_subclass(torch.Tensor).to(device) for key in ("image", "label"))
    amp = device.type == "cuda" and parser.get_parsed_content("train#trainer#amp", default=False)
    scaler, torch.backends.cudnn.benchmark = torch.GradScaler(device.type, enabled=amp), True

    def seconds(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device.type, enabled=amp):
                value = loss(network(image), label)
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - started) / count

    seconds(_WARMING_UP)
    Path(result).write_text(str(seconds(int(steps))))


if __name__ == "__main__":
    main(*sys.argv[1:])
