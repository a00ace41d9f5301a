"""Time stock MONAI and `bt` in turn, as whole processes on the same cases, epochs and validations."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
from bench_workloads import WORKLOADS, Workload


def probed(probe: str) -> list[str]:
    """Return the `run` statements of a contender that a function of `bench_probes` watches."""
    return ["$import bench_probes", f"$bench_probes.{probe}(@train#trainer)", "$@train#trainer.run()"]


RUN = probed("stamp_steps")
CONTENDERS = ("stock", "bt cold", "bt warm")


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
        return [str(next(work.bundle.glob("configs/train.*"))), self.write("stock.json", values)]

    def command(self, contender: str) -> list[str]:
        work = self.workload
        if contender == "stock":
            return ["-m", "monai.bundle", "run", "--config_file", repr(self.stock_configs())]
        options = ["--epochs", str(work.epochs), "--set", f"run={json.dumps(RUN)}"]
        return self.training(*options, "--speed", "max" if contender == "bt max" else "safe")

    def cases(self) -> list[str]:
        work = self.workload
        return ["--data", self.write("train.json", work.train), "--val-data", self.write("val.json", work.val)]

    def python(self, *arguments: str) -> None:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=self.environment, cwd=self.folder, capture_output=True, errors="replace")
        if done.returncode:
            raise Failed(f"{' '.join(arguments[:3])} failed:\n{done.stderr[-3000:]}")

    def floor(self, steps: int) -> float:
        """Return the seconds of a bare step."""
        script, result = Path(__file__).with_name("bench_floor.py"), self.folder / "floor"
        self.python(str(script), str(result), str(steps), *self.stock_configs())
        return float(result.read_text())

    def stamps(self) -> list[tuple[int, float]]:
        """Return the epoch and the time of each step of the last run."""
        return [tuple(json.loads(line)) for line in (self.folder / "stamps").read_text().splitlines()]

    def training(self, *options: str) -> list[str]:
        """Return the arguments of Python that make `bt` train the workload."""
        work, cases, out = self.workload, self.cases(), str(self.folder / "out")
        return ["-m", "bundle_trainer", "train", str(work.bundle), *cases, "--no-pretrained", *options, "--out", out]

    def run(self, contender: str, watch_memory: bool = False, options: Sequence[str] = ()) -> dict[str, float]:
        """Run one contender. `bt cold` starts without a cache, and the others with the one that it left."""
        stamps, log = self.folder / "stamps", self.folder / "log"
        stamps.unlink(missing_ok=True)
        for name in ("out", "cache") if contender == "bt cold" else ("out",):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        env, command, peak = self.environment, [sys.executable, *self.command(contender), *options], 0
        if watch_memory:  # The first epoch and its validation reach the peak.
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
        times = self.stamps()
        # From the end of a step to the end of the next in its epoch, so waiting for data counts.
        step = median(after - before for (one, before), (two, after) in pairwise(times) if one == two)
        return {"wall, s": wall, "first step, s": times[0][1] - started, "step, s": step}

    def batches_a_second(self, contender: str) -> float:
        stamps, statements = self.folder / "stamps", json.dumps(probed("time_batches"))
        stamps.unlink(missing_ok=True)
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        if contender == "stock":
            alone = self.write("alone.json", {"run": json.loads(statements), "train#dataloader#num_workers": 0})
            command = ["-m", "monai.bundle", "run", "--config_file", repr([*self.stock_configs(), alone])]
        else:
            command = self.training("--workers", "0", "--set", f"run={statements}")
        self.python(*command)
        return float(stamps.read_text())

    @property
    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        own = {"BT_CACHE_DIR": self.folder / "cache", "BENCH_STAMPS": self.folder / "stamps", "PYTHONPATH": path}
        return os.environ | {name: str(value) for name, value in own.items()}


def total_pss(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def measure(contest: Contest, repeats: int, memory: bool) -> Iterator[str]:
    """Yield the table's rows for one workload."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def note(contender: str, figures: dict[str, float]) -> None:
        print(contest.workload.name, contender, figures, file=sys.stderr)
        for name, value in figures.items():
            samples[name][contender].append(value)

    for _ in range(repeats):
        for contender in CONTENDERS:
            note(contender, contest.run(contender))
    for contender in ("stock", "bt warm"):
        note(contender, {"batches a second": contest.batches_a_second(contender)})
    if memory:  # Apart, because sampling PSS slows forked workers.
        for contender in ("stock", "bt cold"):
            note(contender, contest.run(contender, watch_memory=True))

    for name, by_contender in samples.items():
        values = {contender: median(each) for contender, each in by_contender.items()}
        ours = [value for contender, value in values.items() if contender.startswith("bt")]
        ratios = [value / values["stock"] if name.startswith("batches") else values["stock"] / value for value in ours]
        cells = [f"{values[each]:.4g}" if each in values else "" for each in CONTENDERS]
        yield f"| {contest.workload.name}: {name} | {' | '.join(cells)} | {' / '.join(f'{r:.2f}×' for r in ratios)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spleen", type=Path, help="the model zoo's spleen_ct_segmentation, for A")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BT_TEST_DATA", "../shared/data")))
    parser.add_argument("--workloads", default="AB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the synthetic CTs and the last run")
    arguments = parser.parse_args()
    if not (arguments.data / "hippocampus").is_dir():
        parser.error(f"{arguments.data} has no hippocampus folder. Give the benchmark's data with --data.")
    with tempfile.TemporaryDirectory(prefix="bt-bench-") as scratch:
        root = (arguments.keep or Path(scratch)).absolute()
        print(f"| Medians of {arguments.repeats} | {' | '.join(CONTENDERS)} | Better by |\n{'|---' * 5}|")
        for name in arguments.workloads:
            if name != "B" and not arguments.spleen:
                print(f"{name} is skipped: it needs --spleen.", file=sys.stderr)
                continue
            (root / name).mkdir(parents=True, exist_ok=True)
            spleen = arguments.spleen and arguments.spleen.absolute()
            workload = WORKLOADS[name](spleen, arguments.data.resolve(), root)
            for row in measure(Contest(workload, root / name), arguments.repeats, arguments.memory):
                print(row, flush=True)


if __name__ == "__main__":
    main()
