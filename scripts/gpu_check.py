"""Check `bt` on this machine's GPU, and print a table for a bug report. It needs no network and no data.

It runs the GPU tests, holds the losses against the CPU's, and times stock MONAI, `bt` and the floor on the first GPU.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch
from bench import Contest, Failed
from bench_workloads import unet_on_phantoms

from bundle_trainer.data.wording import plural
from bundle_trainer.machine import usable_cores
from bundle_trainer.runs.record import versions

TESTS = Path(__file__).parents[1] / "tests" / "gpu"
# The options of each run whose loss is compared, and how far it may lie from the CPU's. Convolutions use TF32.
PRECISIONS = {"float32": (["--no-amp"], 0.01), "`--speed max`": (["--speed", "max"], 0.05)}
CONTENDERS = {
    "stock": "Stock MONAI",
    "bt cold": "`bt`, cold cache",
    "bt warm": "`bt`, warm cache",
    "bt max": "`bt --speed max`, warm cache",
    "floor": "The floor",
}


@dataclass(frozen=True)
class Row:
    name: str
    result: str
    passed: bool = True


def machine() -> Iterator[Row]:
    gpus = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    described = ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB)" for gpu in gpus)
    yield Row("Machine", f"{described}; {usable_cores()} cores")
    found = versions() | {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    yield Row("Versions", ", ".join(f"{name} {version}" for name, version in found.items()))


def tests(folder: Path) -> Iterator[Row]:
    report, processes = folder / "tests.xml", min(6, max(1, usable_cores() // 2))
    command = ["-m", "pytest", str(TESTS), "--quiet", f"--numprocesses={processes}", f"--junitxml={report}"]
    code = subprocess.run([sys.executable, *command], stdout=sys.stderr, check=False).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case.attrib["name"] for case in cases if any(part.tag in ("failure", "error") for part in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    result = f"{len(cases) - len(failed) - skipped} passed, {skipped} skipped, {len(failed)} failed"
    if torch.cuda.device_count() == 1:
        result += "; those for two GPUs ran on the stand-in"
    yield Row("Tests", result, passed=code == 0)
    yield from (Row("Test", name, passed=False) for name in failed)


def mean_loss(contest: Contest, *options: str) -> float:
    shutil.rmtree(contest.folder / "out", ignore_errors=True)
    command = [sys.executable, *contest.training("--epochs", "1", *options)]
    done = subprocess.run(command, env=contest.environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Failed(done.stderr)
    return float(json.loads((contest.folder / "out" / "metrics.jsonl").read_bytes())["train_loss"])


def losses(contest: Contest) -> Iterator[Row]:
    expected = mean_loss(contest, "--device", "cpu")
    for name, (options, tolerance) in PRECISIONS.items():
        loss = mean_loss(contest, "--gpus", "0", *options)
        result = f"{loss:.5f} against the CPU's {expected:.5f}; {tolerance:.0%} are allowed"
        yield Row(f"An epoch's loss, {name}", result, passed=abs(loss / expected - 1) <= tolerance)


def timings(contest: Contest) -> Iterator[Row]:
    work, stock = contest.workload, {}
    yield Row(
        "Benchmark", f"{plural(work.epochs, 'epoch')} on {len(work.train)} phantoms, each validated on {len(work.val)}"
    )
    for contender, name in CONTENDERS.items():
        figures = contest.run(contender)
        stock = stock or figures
        result = f"a step {1000 * figures['step, s']:.0f} ms ({stock['step, s'] / figures['step, s']:.2f}×)"
        if wall := figures.get("wall, s"):
            result = f"{wall:.1f} s ({stock['wall, s'] / wall:.2f}× as fast as stock), {result}"
        yield Row(name, result)


def gathered(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    """One part's failure leaves the others to run."""
    print(f"{name}...", file=sys.stderr)
    try:
        yield from rows
    except Failed as failure:
        print(failure, file=sys.stderr)
        lines = str(failure).strip().splitlines()
        cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
        yield Row(name, cause.replace("|", "/"), passed=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--patch", type=int, default=96, help="the side of the benchmark's patch, a multiple of 16")
    parser.add_argument("--cases", type=int, default=24, help="the benchmark's phantoms")
    parser.add_argument("--epochs", type=int, default=10, help="the benchmark's epochs")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        reason = "CUDA finds no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        parser.exit(2, f"There is nothing to check: {reason}. `make test` runs the GPU tests on a stand-in.\n")
    with tempfile.TemporaryDirectory(prefix="bt-gpu-check-") as scratch:
        folder = Path(scratch)
        rows = [*machine(), *(gathered("Tests", tests(folder)) if arguments.tests else ())]
        # Stock MONAI takes the first GPU, and so must `bt`.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        small = unet_on_phantoms(folder / "small", side=32, count=min(9, arguments.cases), epochs=1)
        rows += gathered("Losses", losses(Contest(small, folder / "small")))
        large = unet_on_phantoms(folder / "large", arguments.patch, arguments.cases, arguments.epochs)
        rows += gathered("Benchmark", timings(Contest(large, folder / "large")))
    print("| `make gpu-check` | Result |\n|---|---|")
    for row in rows:
        print(f"| {row.name} | {'' if row.passed else '**Failed**: '}{row.result} |")
    sys.exit(0 if all(row.passed for row in rows) else 1)


if __name__ == "__main__":
    main()
