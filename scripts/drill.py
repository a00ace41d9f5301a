"""Kill runs at random moments, resume each, and compare it with an unbroken run, bit for bit."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
import torch
from phantoms import write_phantoms

from bundle_trainer import api

PHASES = ("start-up", "step", "validation", "save")
# Statements for the bundle's run list. They only write the current phase to a file, so that the drill can aim.
MARK = (
    "$@{engine}.on(ignite.engine.Events.{event})(lambda: print('{phase}', file=open(os.environ['DRILL_MARKS'], 'a')))"
)
RUN = [
    "$import ignite",
    MARK.format(engine="train#trainer", event="ITERATION_STARTED", phase="step"),
    MARK.format(engine="validate#evaluator", event="STARTED", phase="validation"),
    MARK.format(engine="validate#evaluator", event="COMPLETED", phase="save"),
    "$@train#trainer.run()",
]
EPOCHS, CASES = 3, 10


@dataclass(frozen=True)
class Drill:
    folder: Path

    def start(self, out: Path, procs: int) -> psutil.Popen:
        options = {"data": "scans", "epochs": EPOCHS, "device": "cpu", "procs": procs, "workers": 1, "out": out}
        values = {"patch_size": [16, 16, 16], "network_def#filters": [4, 8, 16, 32], "run": RUN}
        arguments = [f"--{name}={value}" for name, value in options.items()]
        arguments += [f"--set={id}={json.dumps(value)}" for id, value in values.items()]
        return self.bt(out, "train", "bundle", "--deterministic", "--checkpoint-every=1", *arguments)

    def bt(self, out: Path, *arguments: str) -> psutil.Popen:
        out.with_suffix(".marks").touch()
        env = os.environ | {"DRILL_MARKS": str(out.with_suffix(".marks")), "OMP_NUM_THREADS": "1"}
        env["BT_CACHE_DIR"] = str(out.with_suffix(".cache"))  # Cold, so that a kill can also hit the cache's writes.
        with out.with_suffix(".log").open("ab") as log:
            command = [sys.executable, "-m", "bundle_trainer", *arguments]
            return psutil.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log, stdin=subprocess.DEVNULL)

    def unbroken(self, procs: int) -> tuple[object, float]:
        """Return an unbroken run's outcome, and how long it took to reach its first step."""
        out, started = self.folder / f"unbroken-{procs}", time.monotonic()
        process = self.start(out, procs)
        wait_until(process, lambda: marks(out))
        start_up = time.monotonic() - started
        if process.wait():
            sys.exit(out.with_suffix(".log").read_text())
        return outcome(out), start_up

    def trial(self, out: Path, procs: int, phase: str, chance: random.Random, start_up: float, expected: object) -> str:
        process = self.start(out, procs)
        if phase == "start-up":  # Most of it is importing; the folder, the cache and the engines come late.
            moment = time.monotonic() + start_up * chance.random() ** 0.4
            wait_until(process, lambda: time.monotonic() > moment or marks(out))
        else:
            wanted = procs * chance.randint(1, EPOCHS * (4 // procs if phase == "step" else 1))
            wait_until(process, lambda: marks(out).count(phase) >= wanted)
            if phase == "save":  # Aim at one of the files that are being written.
                wait_until(process, lambda: any(out.glob(chance.choice(("checkpoints/.*", "models/.*", ".run*")))))
            else:
                time.sleep(chance.uniform(0, 0.03))
        if process.poll() is not None:
            return "missed"
        process.suspend()
        others = process.children(recursive=True)
        # Either the whole job dies, as on a lost node, or `bt` alone, and the rest must follow by themselves.
        for each in [process, *others] if chance.random() < 0.5 else [process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        deadline = time.monotonic() + 20
        while any(map(is_alive, others)):
            if time.monotonic() > deadline:
                return "FAILED: a process outlived bt"
            time.sleep(0.05)
        if not out.exists():
            return "no folder yet"
        if self.bt(out, "resume", str(out)).wait():
            return f"FAILED: the resume ended with\n{out.with_suffix('.log').read_text()[-1500:]}"
        return "resumed exactly" if outcome(out) == expected else "FAILED: the result differs"


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def marks(out: Path) -> list[str]:
    return out.with_suffix(".marks").read_text().split()


def wait_until(process: psutil.Popen, condition: Callable[[], object]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.003)


def outcome(out: Path) -> object:
    record = json.loads((out / "run.json").read_text())
    rows = [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_text().splitlines()]
    last = torch.load(max(out.glob("checkpoints/[0-9]*.pt")), weights_only=True)["parts"]["network"]
    best = torch.load(out / "models" / "model.pt", weights_only=True)
    return (
        record["status"],
        record["best"],
        rows,
        [[each.tolist() for each in state.values()] for state in (last, best)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--procs", type=int, nargs="+", default=[1, 2], help="the numbers of ranks to take in turn")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bt-drill-") as name, ThreadPoolExecutor(arguments.jobs) as pool:
        drill, ranks = Drill(Path(name)), arguments.procs
        api.new("seg3d", drill.folder / "bundle")
        write_phantoms(drill.folder / "scans", CASES, (16, 20, 16))
        unbroken = dict(zip(set(ranks), pool.map(drill.unbroken, set(ranks)), strict=True))

        def kill(number: int) -> tuple[int, str, str]:
            procs, phase = ranks[number % len(ranks)], PHASES[-1 - number // len(ranks) % len(PHASES)]
            (expected, start_up), chance = unbroken[procs], random.Random(f"{arguments.seed} {number}")
            trials = (
                drill.trial(drill.folder / f"run-{number}-{n}", procs, phase, chance, start_up, expected)
                for n in count()
            )
            result = next(result for result in trials if result != "missed")
            print(f"{number + 1}: {procs} ranks, {phase}: {result}", file=sys.stderr, flush=True)
            return procs, phase, result

        tally = Counter(pool.map(kill, range(arguments.kills)))
    for (procs, phase, result), times in sorted(tally.items()):
        print(f"{times:3} × {procs} rank{'s' * (procs > 1)}, {phase}: {result}")
    sys.exit(any(result.startswith("FAILED") for _, _, result in tally))


if __name__ == "__main__":
    main()
