"""Measure the data check against just reading the files, and how it grows with the number of cases.

    python scripts/bench_check.py [--data FOLDER] [--repeats 5]

Each measurement is a process of its own, timed after its imports. The CT and the long lists are synthetic.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np

from bundle_trainer import api
from bundle_trainer.data.dataset import Dataset
from bundle_trainer.data.names import case_files
from bundle_trainer.machine import usable_cores
from bundle_trainer.settings import Settings


def read(path: Path) -> int:
    return np.asanyarray(nib.load(path).dataobj).size


def measure(mode: str, data: str) -> dict[str, float]:
    files = []
    if mode != "check":
        files = [
            file for case in Dataset(Settings(data=data, val_split=0)).split().train for file in case_files(case.fields)
        ]
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if mode == "check":
        if errors := api.check(data=data).errors:
            sys.exit(f"The check should pass, but: {errors[0]}")
    elif mode == "read":
        sum(map(read, files))
    else:
        with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
            sum(pool.map(read, files))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "mib": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024}


def compare(data: Path, cache: Path, repeats: int) -> dict[str, dict[str, float]]:
    """Return the medians of each mode. The modes take turns, so that a slow minute hurts them alike."""
    modes = {"read": "read", "threads": "threads", "first": "check", "second": "check"}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in modes}
    for _ in range(repeats):
        shutil.rmtree(cache, ignore_errors=True)
        for name, mode in modes.items():
            command = [sys.executable, __file__, "--measure", mode, str(data)]
            samples[name].append(
                json.loads(subprocess.check_output(command, env=os.environ | {"BT_CACHE_DIR": str(cache)}))
            )
    return {
        name: {key: statistics.median(one[key] for one in found) for key in found[0]} for name, found in samples.items()
    }


def write_cases(folder: Path, count: int, shape: tuple[int, ...]) -> None:
    random = np.random.default_rng(0)
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(size // 3, size // 2) for size in shape)] = 1
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        image = random.integers(-40, 40, shape, np.int16) + 100 * mask
        for name, array in (("images", image), ("labels", mask)):
            nib.save(nib.Nifti1Image(array, np.eye(4)), folder / name / f"case_{number}.nii.gz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Also measure this dataset of NIfTI files.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(*options.measure)))
    if options.write:
        return write_cases(Path(options.write[0]), *json.loads(options.write[1]))

    sets = {
        "8 CTs of 512×512×60": (8, (512, 512, 60)),
        "1,000 of 16³": (1000, (16,) * 3),
        "10,000 of 16³": (10000, (16,) * 3),
    }
    print(f"{usable_cores()} cores, load {os.getloadavg()[0]:.2f}, median of {options.repeats}\n")
    print("| Cases | Read | Read in threads | First check | ÷ read | ÷ threads | Second check | Added memory |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {options.data.name: options.data} if options.data else {}
        for number, (name, sizes) in enumerate(sets.items()):
            folders[name] = Path(scratch, str(number))
            # In a process of its own, because children inherit this one's peak memory.
            subprocess.check_call([sys.executable, __file__, "--write", str(folders[name]), json.dumps(sizes)])
        for name, folder in folders.items():
            found = compare(folder, Path(scratch, "cache"), options.repeats)
            plain, threads, first, second = (one["seconds"] for one in found.values())
            print(
                f"| {name} | {plain:.2f} s | {threads:.2f} s | {first:.2f} s | {first / plain:.2f} | "
                f"{first / threads:.2f} | {second:.2f} s | {found['first']['mib']:.0f} MiB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
