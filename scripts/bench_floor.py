"""The floor of the benchmark: forward, backward and optimizer on one resident batch, with torch's own layers."""

import ctypes
import json
import sys
import time
from pathlib import Path

import torch
from monai.bundle import ConfigParser


def main(stamps: str, steps: str, *configs: str) -> None:
    parser = ConfigParser()
    parser.read_config(list(configs))
    parser["train#dataset#cache_num"] = parser["train#dataloader#num_workers"] = 0
    network, loss, optimizer, device = map(parser.get_parsed_content, ("network", "loss", "optimizer", "device"))
    batch = next(iter(parser.get_parsed_content("train#dataloader")))
    image, label = (batch[key].as_tensor().to(device) for key in ("image", "label"))
    if sys.platform == "linux":  # A floor that paid for page faults would flatter what is held against it.
        for option, value in ((-4, 0), (-1, -1)):
            ctypes.CDLL(None).mallopt(option, value)
    amp = device.type == "cuda" and parser.get_parsed_content("train#trainer#amp", default=False)
    scaler, times = torch.GradScaler(device.type, enabled=amp), []
    for _ in range(int(steps)):
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=amp):
            value = loss(network(image), label)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.get_device_module(device).synchronize()
        times.append([1, time.time()])
    Path(stamps).write_text("".join(json.dumps(each) + "\n" for each in times))


if __name__ == "__main__":
    main(*sys.argv[1:])
