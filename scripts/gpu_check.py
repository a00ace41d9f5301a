"""Check and time `bt` on this machine's GPU, and print a table for a bug report, a row at a time.

It needs no network and no data, and uses this checkout whether or not `bt` is installed. Each part can run alone.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

import bench_predict
import bench_workloads as workloads
import psutil
import torch
import yaml
from bench import Contest, Failed

from bundle_trainer.devices.cuda import require_usable
from bundle_trainer.errors import InputError
from bundle_trainer.machine import usable_cores
from bundle_trainer.runs.record import versions
from bundle_trainer.wording import plural, times

# The options of each run whose loss is compared, and how far it may lie from the CPU's. Convolutions use TF32.
PRECISIONS = {"float32": (["--no-amp"], 0.01), "`--speed max`": (["--speed", "max"], 0.05)}
CONTENDERS = {
    "stock": "Stock MONAI",
    "bt cold": "`bt`, cold cache",
    "bt warm": "`bt`, warm cache",
    "bt max": "`bt --speed max`, warm cache",
}
# How many times as fast as stock MONAI `bt` should be, and how many times its floor a planned step may take.
SPEED_GOAL, STEP_GOAL = 5, 1.2
Arguments = argparse.Namespace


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


def tests(folder: Path, arguments: Arguments) -> Iterator[Row]:
    report, processes = folder / "tests.xml", min(6, max(1, usable_cores() // 2))
    command = ["-m", "pytest", str(ROOT / "tests" / "gpu"), "-v", f"--numprocesses={processes}", f"--junitxml={report}"]
    code = subprocess.run([sys.executable, *command], env=arguments.all_gpus, stdout=sys.stderr, check=False).returncode
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = [case.attrib["name"] for case in cases if any(part.tag in ("failure", "error") for part in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    result = f"{len(cases) - len(failed) - skipped} passed, {skipped} skipped, {len(failed)} failed"
    yield Row("Tests", f"{result}; any that need more GPUs than there are ran on the stand-in", passed=code == 0)
    yield from (Row("Test", name, passed=False) for name in failed)


def mean_loss(contest: Contest, *options: str) -> float:
    shutil.rmtree(contest.folder / "out", ignore_errors=True)
    contest.python(*contest.training("--epochs", "1", *options))
    return float(json.loads((contest.folder / "out" / "metrics.jsonl").read_bytes())["train_loss"])


def losses(folder: Path, arguments: Arguments) -> Iterator[Row]:
    contest = Contest(workloads.unet_on_phantoms(folder, side=32, count=min(9, arguments.cases), epochs=1), folder)
    expected = mean_loss(contest, "--device", "cpu")
    for name, (options, tolerance) in PRECISIONS.items():
        loss = mean_loss(contest, "--gpus", "0", *options)
        result = f"{loss:.5f} against the CPU's {expected:.5f}; {tolerance:.0%} are allowed"
        yield Row(f"An epoch's loss, {name}", result, passed=abs(loss / expected - 1) <= tolerance)


def spleen(folder: Path, arguments: Arguments) -> Iterator[Row]:
    if arguments.spleen:
        work = workloads.spleen_on_generated(arguments.spleen.absolute(), folder, arguments.cases, arguments.epochs)
    else:
        work = workloads.unet_on_phantoms(folder, arguments.patch, arguments.cases, arguments.epochs)
    contest, stock = Contest(work, folder), {}
    told = f"{plural(work.epochs, 'epoch')} on {len(work.train)} generated scans, each validated on {len(work.val)}"
    yield Row("The spleen bundle" + ("" if arguments.spleen else "'s network"), f"{told}. The goal is {SPEED_GOAL}×")
    for contender, name in CONTENDERS.items():
        figures = contest.run(contender)
        stock = stock or figures
        wall, step = (stock[each] / figures[each] for each in ("wall, s", "step, s"))
        result = f"{figures['wall, s']:.1f} s ({wall:.2f}× as fast as stock), "
        yield Row(name, result + f"a step {1000 * figures['step, s']:.1f} ms ({step:.2f}×)")
    yield Row("The floor", f"a step {1000 * contest.floor(arguments.steps):.1f} ms")


@contextmanager
def busy_shares() -> Iterator[dict[float, float]]:
    """Gather, by time, the share of each sampling period in which the driver saw a kernel run on the first GPU."""
    shares: dict[float, float] = {}
    if not shutil.which("nvidia-smi"):
        yield shares
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}", *query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:

        def read() -> None:
            for line in sampler.stdout or ():
                with suppress(ValueError):  # Some cards answer "[N/A]".
                    shares[time.time()] = int(line) / 100

        (reader := threading.Thread(target=read)).start()
        try:
            yield shares
        finally:
            sampler.terminate()
            reader.join()


def planned_contest(folder: Path, arguments: Arguments, rank: int) -> Contest:
    cases = workloads.phantoms_to_plan_for(folder, rank, arguments.patch, arguments.cases)
    contest = Contest(workloads.Workload("P", folder / "planned", cases[2:], cases[:2], epochs=2), folder)
    plan = ["new", "auto", str(folder / "planned"), *contest.cases(), "--time-limit", arguments.plan_for]
    contest.python("-m", "bundle_trainer", *plan)
    return contest


def planned(folder: Path, arguments: Arguments, rank: int) -> Iterator[Row]:
    """Time the second epoch, when cuDNN has chosen its kernels."""
    contest, name = planned_contest(folder, arguments, rank), f"A planned {rank}D bundle"
    values = yaml.safe_load((folder / "planned" / "configs" / "train.yaml").read_bytes())
    floor = contest.floor(arguments.steps)
    step = f"{values['batch_size']} of {times(values['patch_size'])}, widths {values['widths']}, {values['norm']} norm"
    yield Row(name, f"{step}. The floor is {1000 * floor:.1f} ms, and the goal {STEP_GOAL}× that")
    for contender, speed in {"bt cold": "safe", "bt max": "max"}.items():
        with busy_shares() as shares:
            contest.run(contender, options=["--set", f"steps_per_epoch={arguments.steps}"])
        # At an epoch's start, the host runs ahead of the GPU.
        stamps = [at for epoch, at in contest.stamps() if epoch == 2][arguments.steps // 4 :]
        seconds = (stamps[-1] - stamps[0]) / (len(stamps) - 1)
        sampled = [share for at, share in shares.items() if stamps[0] <= at <= stamps[-1]]
        busy = f"the GPU is busy {mean(sampled):.0%} of the time" if sampled else "nvidia-smi gave no busy share"
        yield Row(
            f"{name}, `--speed {speed}`", f"{1 / seconds:.1f} steps a second, {seconds / floor:.2f}× the floor; {busy}"
        )


def prediction(folder: Path, arguments: Arguments) -> Iterator[Row]:
    contest = planned_contest(folder, arguments, rank=3)
    contest.run("bt cold", options=["--set", f"steps_per_epoch={arguments.steps}"])
    contest.python("-m", "bundle_trainer", "export", str(folder / "out"), str(folder / "export"))
    images = [case["image"] for case in (*contest.workload.val, *contest.workload.train)]
    (result,) = bench_predict.speed(folder / "export", images, folder / "of_planned", repeats=1)
    yield Row(f"Predicting {len(images)} scans, a planned bundle against its export under stock MONAI", result)
    if arguments.spleen:
        images = [case["image"] for case in workloads.generated_cts(folder, 3)]
        bundle = bench_predict.with_weights(arguments.spleen, folder / "spleen", classes=2)
        yield Row("Predicting 3 CTs, the spleen bundle", *bench_predict.speed(bundle, images, folder / "of_spleen", 1))


PARTS: dict[str, Callable[[Path, Arguments], Iterator[Row]]] = {
    "losses": losses,
    "planned-2d": lambda folder, arguments: planned(folder, arguments, rank=2),
    "planned-3d": lambda folder, arguments: planned(folder, arguments, rank=3),
    "spleen": spleen,
    "prediction": prediction,
    "tests": tests,
}


def rows_of(part: str, arguments: Arguments) -> Iterator[Row]:
    """One part's failure leaves the others to run."""

    def give_up(*_: object) -> None:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        raise Failed(f"It was stopped after {arguments.minutes:g} minutes.")

    print(f"{part}...", file=sys.stderr)
    signal.signal(signal.SIGALRM, give_up)
    with tempfile.TemporaryDirectory(prefix="bt-gpu-check-") as scratch:
        os.environ["BT_CACHE_DIR"] = f"{scratch}/cache"
        try:
            signal.setitimer(signal.ITIMER_REAL, 60 * arguments.minutes)
            yield from PARTS[part](Path(scratch), arguments)
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            lines = str(failure).strip().splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
            yield Row(part, cause.replace("|", "/"), passed=False)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help="the parts to run")
    parser.add_argument("--spleen", type=Path, help="the model zoo's spleen_ct_segmentation, to time that itself")
    parser.add_argument("--minutes", type=float, default=7.5, help="a part is stopped after this time")
    parser.add_argument("--patch", type=int, default=96, help="a multiple of 16, which sets the size of the phantoms")
    parser.add_argument("--cases", type=int, default=24, help="the generated scans")
    parser.add_argument("--epochs", type=int, default=10, help="of the spleen bundle")
    parser.add_argument("--steps", type=int, default=200, help="in an epoch of a planned bundle, and for a floor")
    parser.add_argument("--plan-for", default="2h", help="the time limit that a bundle is planned for")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"There is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    if not torch.cuda.device_count():
        reason = "CUDA finds no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        parser.exit(2, f"There is nothing to check: {reason}. `make test-long` runs the GPU tests on a stand-in.\n")
    try:
        require_usable([0], here=False)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    has_passed = True

    def show(rows: Iterator[Row]) -> None:
        nonlocal has_passed
        for row in rows:
            has_passed &= row.passed
            print(f"| {row.name} | {'' if row.passed else '**Failed**: '}{row.result} |", flush=True)

    print("| `make gpu-check` | Result |\n|---|---|")
    show(machine())
    # Stock MONAI takes the first GPU, and so must `bt` where the two are compared.
    arguments.all_gpus = dict(os.environ)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    for part in arguments.parts:
        show(rows_of(part, arguments))
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
