"""Kill `bt` at random places, carry on, and compare the result with an unbroken command's, bit for bit."""

import argparse
import json
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Read when torch is imported. A process that has started threads cannot be forked.
os.environ["OMP_NUM_THREADS"] = "1"

from drill_bundle import write_inputs
from drill_checks import Broken
from drill_commands import prepare_process
from drill_trials import SCENARIOS, Stage

Trial = dict[str, Any]


def read_tally(tally: Path) -> dict[tuple[int, str], Trial]:
    trials = map(json.loads, tally.read_text().splitlines()) if tally.exists() else ()
    return {(trial["number"], trial["scenario"]): trial for trial in trials}


def run_trials(wanted: Sequence[tuple[int, str]], tally: Path, folder: Path) -> None:
    prepare_process()
    write_inputs(folder)
    # The cache starts cold, so that kills meet its writes too. Ranks must find the callback.
    paths = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(BT_CACHE_DIR=str(folder / "work" / "cache"), PYTHONPATH=os.pathsep.join(paths))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)  # A killed command cannot remove its temporary files.
    stages: dict[str, Stage] = {}
    for number, name in wanted:
        if name not in stages:
            stages[name] = Stage(SCENARIOS[name], folder, folder / name)
        trial: Trial = {"number": number, "scenario": name}
        started = sum(os.times()[:4])
        try:
            trial["result"] = stages[name].trial(random.Random(number), trial)
        except Broken as broken:
            trial |= {"result": "FAILED", "reason": str(broken)}
        trial["cpu_seconds"] = round(sum(os.times()[:4]) - started, 2)
        with tally.open("a") as file:
            file.write(json.dumps(trial) + "\n")
        print(f"{number}: {name}, {trial['phase']}: {trial['result']}", file=sys.stderr, flush=True)


def summary(trials: Sequence[Trial]) -> str:
    def counts(key: str) -> str:
        return ", ".join(f"{times} {value}" for value, times in Counter(each[key] for each in trials).most_common())

    lines = {trial["line"] for trial in trials if trial.get("line")}
    failed = [trial for trial in trials if trial["result"] == "FAILED"]
    return "\n".join(
        [
            f"{len(trials)} kills: {counts('result')}",
            f"Scenarios: {counts('scenario')}",
            f"Phases: {counts('phase')}",
            f"Different lines of bt that they fell on: {len(lines)}",
            f"With a file open for writing: {sum(bool(trial.get('writing')) for trial in trials)}",
            f"CPU seconds for each: {sum(trial['cpu_seconds'] for trial in trials) / len(trials):.1f}",
            *(f"FAILED {each['number']}, {each['scenario']}, {each.get('line')}: {each['reason']}" for each in failed),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial, which is also its seed")
    parser.add_argument("--tally", type=Path, help="a file that gets a line for each trial; those in it are skipped")
    parser.add_argument(
        "--scenarios",
        nargs="+",
        choices=SCENARIOS,
        default=[name for name, scenario in SCENARIOS.items() if not scenario.is_slow],
        help="taken in turn; by default all but the slow ones, whose processes cannot be forked",
    )
    arguments = parser.parse_args()
    if arguments.kills < 1:
        parser.error("--kills must be at least 1")
    names, numbers = arguments.scenarios, range(arguments.first, arguments.first + arguments.kills)
    wanted = [(number, names[number % len(names)]) for number in numbers]
    with tempfile.TemporaryDirectory(prefix="bt-drill-") as name:
        folder = Path(name).resolve()
        tally = arguments.tally or folder / "tally.jsonl"
        done = read_tally(tally)
        if missing := [each for each in wanted if each not in done]:
            run_trials(missing, tally, folder)
        done = read_tally(tally)
    trials = [done[each] for each in wanted]
    print(summary(trials))
    sys.exit(any(trial["result"] == "FAILED" for trial in trials))


if __name__ == "__main__":
    main()
