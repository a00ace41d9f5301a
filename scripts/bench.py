"""Time stock MONAI, `bt` and the floor in turn, as whole processes on the same cases, epochs and validations."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from bench_workloads import WORKLOADS, Workload

from bundle_trainer.worker.speed.common.process import cpu_environment

# The same two statements watch every contender: one notes when the first step starts, one when each step ends.
STAMP = (
    "$@train#trainer.on(ignite.engine.Events.{event})"
    "(lambda engine: print([{epoch}, time.time()], file=open(os.environ['BENCH_STAMPS'], 'a'), flush=True))"
)
RUN = [
    *("$import ignite", "$import os", "$import time"),
    STAMP.format(event="ITERATION_STARTED(once=1)", epoch="0"),
    STAMP.format(event="ITERATION_COMPLETED", epoch="engine.state.epoch"),
    "$@train#trainer.run()",
]
NOTE_MEMORY = [
    *RUN[:2],
    "$@train#trainer.on(ignite.engine.Events.ITERATION_STARTED(once=1))"
    "(lambda: print(open('/proc/self/smaps_rollup').read(), file=open(os.environ['BENCH_STAMPS'], 'a'), flush=True))",
    RUN[-1],
]


class Failed(SystemExit):
    """A contender ended with an error. Its text has the end of the log."""


@dataclass(frozen=True)
class Contest:
    workload: Workload
    folder: Path

    def write(self, name: str, content: object) -> str:
        (self.folder / name).write_text(json.dumps(content))
        return str(self.folder / name)

    def stock_configs(self) -> list[str]:
        work, out = self.workload, str(self.folder / "out")
        values = {
            "train#dataset#data": work.train,
            "validate#dataset#data": work.val,
            "epochs": work.epochs,
            "run": RUN,
        }
        values |= {"bundle_root": str(work.bundle), "ckpt_dir": out, "output_dir": out}
        if work.name == "C":  # These crops are smaller than the patch. `bt` pads them by itself; stock must be told.
            steps = json.loads((work.bundle / "configs" / "train.json").read_bytes())["train"]["random_transforms"]
            pad = {"_target_": "SpatialPadd", "keys": ["image", "label"], "spatial_size": steps[0]["spatial_size"]}
            values["train#random_transforms"] = [pad, *steps]
        return [str(work.bundle / "configs" / "train.json"), self.write("stock.json", values)]

    def command(self, contender: str) -> list[str]:
        work = self.workload
        if contender == "stock":
            return ["-m", "monai.bundle", "run", "--config_file", repr(self.stock_configs())]
        if contender == "floor":
            script, steps = (
                Path(__file__).with_name("bench_floor.py"),
                {"B": 150, "G": 3 * work.epochs}.get(work.name, 4),
            )
            return [str(script), str(self.folder / "stamps"), str(steps), *self.stock_configs()]
        options = ["--epochs", str(work.epochs), "--set", f"run={json.dumps(RUN)}"]
        return self.training(*options, "--speed", "max" if contender == "bt max" else "safe")

    def training(self, *options: str) -> list[str]:
        """Return the arguments of Python that make `bt` train the workload."""
        work, out = self.workload, str(self.folder / "out")
        cases = ["--data", self.write("train.json", work.train), "--val-data", self.write("val.json", work.val)]
        return ["-m", "bundle_trainer", "train", str(work.bundle), *cases, "--no-pretrained", *options, "--out", out]

    def run(self, contender: str, watch_memory: bool = False) -> dict[str, float]:
        """Run one contender. `bt cold` starts without a cache, and the others with the one that it left."""
        stamps, log = self.folder / "stamps", self.folder / "log"
        stamps.unlink(missing_ok=True)
        for name in ("out", "cache") if contender == "bt cold" else ("out",):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        env = self.environment
        env |= cpu_environment(env) if contender == "floor" else {}
        command, peak = [sys.executable, *self.command(contender)], 0
        if watch_memory and contender == "stock":  # Its peak can only be lower for that, and the run is much shorter.
            command += ["--epochs", "1"]
        with log.open("wb") as output:
            started = time.time()
            process = psutil.Popen(command, env=env, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT)
            while watch_memory and process.poll() is None:
                peak = max(peak, total_pss(process))
                time.sleep(0.1)
            if process.wait():
                raise Failed(f"{contender} failed:\n{log.read_text()[-3000:]}")
            wall = time.time() - started
        if watch_memory:
            return {"peak PSS, MB": peak / 1e6}
        times = [json.loads(line) for line in stamps.read_text().splitlines()]
        # From the end of a step to the end of the next in its epoch, so waiting for data counts.
        step = median(after - before for (one, before), (two, after) in pairwise(times) if one == two)
        if contender == "floor":
            return {"step, s": step}
        return {"wall, s": wall, "first step, s": times[0][1] - started, "step, s": step}

    def held(self, cases: list[dict[str, str]], ranks: int) -> int:
        """Return the bytes of the cache's files, plus all that the ranks hold for themselves at the first step."""
        stamps = self.folder / "stamps"
        stamps.unlink(missing_ok=True)
        for name in ("out", "cache"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        command = ["-m", "bundle_trainer", "train", str(self.workload.bundle), "--data", self.write("some.json", cases)]
        command += ["--val-split", "0", "--max-iterations", "1", "--batch-size", "1", "--no-pretrained", "--out", "out"]
        command += ["--device", "cpu", "--procs", str(ranks), "--set", f"run={json.dumps(NOTE_MEMORY)}"]
        subprocess.run([sys.executable, *command], env=self.environment, cwd=self.folder, check=True)
        private = sum(1024 * int(size) for size in re.findall(r"Pss_Anon: +(\d+)", stamps.read_text()))
        return private + sum(file.stat().st_size for file in (self.folder / "cache" / "cases").iterdir())

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {"BT_CACHE_DIR": str(self.folder / "cache"), "BENCH_STAMPS": str(self.folder / "stamps")}


def total_pss(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def measure(contest: Contest, repeats: int, memory: bool) -> None:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def take(contender: str, watch_memory: bool = False) -> None:
        figures = contest.run(contender, watch_memory=watch_memory)
        print(
            contest.workload.name,
            contender,
            {name: round(value, 3) for name, value in figures.items()},
            file=sys.stderr,
        )
        for name, value in figures.items():
            samples[name][contender].append(value)

    for _ in range(repeats):
        for contender in ("stock", "bt cold", "bt warm", "floor"):
            take(contender)
    if memory:  # Apart, because sampling PSS slows forked workers.
        for contender in ("stock", "bt cold"):
            take(contender, watch_memory=True)

    columns = ("stock", "bt cold", "bt warm", "floor")
    print(f"\n| {contest.workload.name}, medians of {repeats} | {' | '.join(columns)} | ratios |\n{'|---' * 6}|")
    for name, by_contender in samples.items():
        values = {contender: median(each) for contender, each in by_contender.items()}
        ours = [value for contender, value in values.items() if contender.startswith("bt")]
        if name.startswith("wall"):
            ratios = " / ".join(f"{values['stock'] / value:.2f}×" for value in ours) + " as fast"
        else:
            base = "floor" if "floor" in values else "stock"
            ratios = " / ".join(f"{value / values[base]:.2f}" for value in ours) + f" of {base}"
        cells = [f"{values[each]:.4g}" if each in values else "" for each in columns]
        print(f"| {name} | {' | '.join(cells)} | {ratios} |", flush=True)
    if memory and contest.workload.name == "A":
        cases = contest.workload.train + contest.workload.val
        # The difference from a run with two cases leaves out what a process needs whatever its data.
        one, two = (contest.held(cases, ranks) - contest.held(cases[:2], ranks) for ranks in (1, 2))
        print(f"\nSix more cases take {one / 1e6:.0f} MB with one rank, and {two / one:.2f}× that with two.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spleen", type=Path, help="the model zoo's spleen_ct_segmentation, for A and C")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BT_TEST_DATA", "../shared/data")))
    parser.add_argument("--workloads", default="ABC")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the synthetic CTs and the last run")
    arguments = parser.parse_args()
    if not (arguments.data / "hippocampus").is_dir():
        parser.error(f"{arguments.data} has no hippocampus folder. Give the benchmark's data with --data.")
    with tempfile.TemporaryDirectory(prefix="bt-bench-") as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        for name in arguments.workloads:
            if name != "B" and not arguments.spleen:
                print(f"{name} is skipped: it needs --spleen.", file=sys.stderr)
                continue
            (root / name).mkdir(parents=True, exist_ok=True)
            spleen = arguments.spleen and arguments.spleen.absolute()
            workload = WORKLOADS[name](spleen, arguments.data.resolve(), root)
            measure(Contest(workload, root / name), arguments.repeats, arguments.memory)


if __name__ == "__main__":
    main()
