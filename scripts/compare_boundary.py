"""Train the seg2d starter on Sunnybrook with and without the boundary loss, over several seeds.

    python scripts/compare_boundary.py SUNNYBROOK_FOLDER OUT

A seed also chooses the validation patients, so the two runs of a seed share them. Finished runs in OUT are reused.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

STARTER = Path(__file__).parents[1] / "bundles" / "seg2d"
CASES = ("--group-by", "(.*)-IM-", "--label-map", "255=1")
COLUMNS = ("3D Dice", "3D HD95 (px)", "In-plane HD95 (px)")


def bt(*arguments: object) -> dict:
    command = [sys.executable, "-m", "bundle_trainer", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def measure(options: argparse.Namespace, seed: int, share: float) -> dict[str, tuple[float, ...]]:
    """Return each validation patient's scores. The files do not tell the slices' distance, hence the in-plane HD95."""
    run = options.out / f"epochs-{options.epochs}-seed-{seed}-boundary-{share:g}"
    if run.exists():
        bt("resume", run)
    else:
        own = ("--epochs", options.epochs, "--seed", seed, *(("--boundary-loss", share) if share else ()))
        bt("train", STARTER, "--data", options.data, *CASES, *own, "--device", "cpu", "--out", run)
    in_plane = defaultdict(list)
    for row in bt("evaluate", run, "--per-slice")["cases"]:
        in_plane[row["group"]] += [value for value in row["hd95"].values() if value is not None]
    return {
        row["case"]: (fmean(row["dice"].values()), fmean(row["hd95"].values()), fmean(in_plane[row["case"]]))
        for row in bt("evaluate", run)["cases"]
    }


def show(*cells: object) -> None:
    print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--weight", type=float, default=0.2)
    parser.add_argument("--at-once", type=int, default=2)
    options = parser.parse_args()
    jobs = [(seed, share) for seed in options.seeds for share in (0, options.weight)]
    with ThreadPoolExecutor(options.at_once) as pool:
        results = dict(zip(jobs, pool.map(lambda job: measure(options, *job), jobs), strict=True))

    show("Seed", "Boundary loss", "Patient", *COLUMNS)
    show(*["---"] * (3 + len(COLUMNS)))
    means = defaultdict(list)
    for (seed, share), patients in results.items():
        for patient, scores in patients.items():
            show(seed, f"{share:g}", patient, *scores)
        means[share].append([fmean(column) for column in zip(*patients.values(), strict=True)])
        show(seed, f"{share:g}", "mean", *means[share][-1])
    for share, rows in means.items():
        show("all", f"{share:g}", "mean", *map(fmean, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
