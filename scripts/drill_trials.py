"""One trial of the fault drill: kill a command, carry on as a user would, and compare with the unbroken command."""

import random
import shutil
import signal
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import drill_checks as checks
from drill_checks import Broken
from drill_commands import Done, bt, import_as
from drill_tripwire import Order, Place

TRAIN = [
    *("train", "../bundle", "--data=../scans", "--out=run", "--device=cpu", "--deterministic"),
    *("--checkpoint-every=1", "--callback=drill_tripwire:Marks"),
]
RESUME = ["resume", "run"]
EXPORT = ["export", "run", "export"]
# A write is followed by a rename and a removal, and preceded by new folders. They would take most of its kills.
_WRITE_WEIGHT = 4


@dataclass(frozen=True)
class Scenario:
    """`command` is killed. It starts from the result of `before`, and makes or changes the folder `makes`."""

    command: list[str]
    before: list[str] | None = None
    makes: str = "run"
    in_ranks: bool = False
    # It starts a Python of its own, which must do its imports.
    is_slow: bool = False


def _train(*options: str, epochs: int = 3, workers: int = 0) -> list[str]:
    return [*TRAIN, f"--epochs={epochs}", f"--workers={workers}", *options]


SCENARIOS = {
    "workers": Scenario(_train(epochs=2, workers=1)),
    "ema": Scenario(_train("--ema=0.9")),
    # An epoch has three batches, so its last update is made from one.
    "accumulate": Scenario(_train("--accumulate=2")),
    "folds": Scenario(_train("--folds=2", epochs=2)),
    "extension": Scenario([*RESUME, "--epochs=4"], before=_train("--ema=0.9", epochs=2)),
    "folds-extension": Scenario([*RESUME, "--epochs=2"], before=_train("--folds=2", epochs=1)),
    "export": Scenario([*EXPORT, "--no-check"], before=_train(epochs=1), makes="export"),
    "tried-export": Scenario(EXPORT, before=_train(epochs=1), makes="export", is_slow=True),
    "ranks": Scenario(_train("--procs=2", workers=1), in_ranks=True, is_slow=True),
}


class Stage:
    """A scenario that has been run unbroken. All commands work in `folder`/work, so that stored paths are equal."""

    def __init__(self, scenario: Scenario, folder: Path, start: Path) -> None:
        self._scenario, self._work, self._start = scenario, folder / "work", start
        self._order = Order(str(self._work), str(folder / "journal"))
        start.mkdir()
        self._reset()
        if scenario.before:
            self._finish(scenario.before)
            shutil.copytree(self._work, start, dirs_exist_ok=True)
        self._untouched = checks.outcome(self._work)
        unbroken = self._finish(scenario.command, survey=True)
        import_as(unbroken)
        self._expected = checks.outcome(self._work)
        self._stretches = unbroken.noted("stretch")

    def trial(self, chance: random.Random, facts: dict[str, Any]) -> str:
        """Return how the work was carried on, or raise Broken. `facts` learns where the kill fell."""
        self._reset()
        order = replace(self._order, place=self._choose_place(chance), alone=chance.random() < 0.5)
        assert order.place
        facts |= vars(order.place) | {"alone": order.alone}
        killed = bt(self._scenario.command, order, self._scenario.in_ranks)
        if killed.code != -signal.SIGKILL or not killed.noted("kill"):
            raise Broken(f"the command ended with {killed.code}, and not by the drill's kill:\n{killed.output[-1000:]}")
        facts |= {key: killed.noted("kill")[0][key] for key in ("line", "writing")}

        checks.require_whole(self._work)
        finished = self._finished_epochs(killed)
        way, commands = self._carry_on()
        for begun in (entry for done in commands for entry in done.noted("epoch")):
            if begun["epoch"] <= finished.get(begun["run"], 0):
                raise Broken(f"epoch {begun['epoch']} of {begun['run']} had finished, and was trained again")
        checks.require_same(checks.outcome(self._work), self._expected)
        checks.require_tidy(self._work)
        return way

    def _choose_place(self, chance: random.Random) -> Place:
        """Give each phase the same share, as by the clock hardly any kill would meet a write."""
        phase = chance.choice(sorted({each["phase"] for each in self._stretches}))
        stretches = [each for each in self._stretches if each["phase"] == phase]
        (chosen,) = chance.choices(stretches, [_WRITE_WEIGHT if each["writes"] else 1 for each in stretches])
        stretch, length = chosen["stretch"], chosen["calls"]
        # A write is at the start of its stretch, which may go on with other work for long.
        early = phase not in ("step", "validation") and chance.random() < 0.5
        share = chance.random()
        return Place(phase, stretch, round(length**share if early else length * share))

    def _finished_epochs(self, killed: Done) -> dict[str, int]:
        """An epoch has finished once its checkpoint stands, or a later epoch or fold has begun."""
        finished = {entry["run"]: entry["epoch"] for entry in killed.noted("epoch")[:-1]}
        for saved in (checks.saved_epochs(self._start), checks.saved_epochs(self._work)):
            finished |= {run: max(epoch, finished.get(run, 0)) for run, epoch in saved.items()}
        return finished

    def _carry_on(self) -> tuple[str, list[Done]]:
        scenario = self._scenario
        made = self._work / scenario.makes
        if not made.exists() or not any(made.iterdir()):
            return "begun again", [self._finish(scenario.command)]
        if scenario.makes == "export":
            return "already whole", []
        resumed = self._finish(RESUME)
        if scenario.before and checks.outcome(self._work) == self._untouched:  # The new total was not stored yet.
            return "begun again", [resumed, self._finish(scenario.command)]
        return "resumed", [resumed]

    def _finish(self, arguments: list[str], survey: bool = False) -> Done:
        done = bt(arguments, replace(self._order, survey=survey), self._scenario.in_ranks)
        if done.code:
            raise Broken(f"bt {arguments[0]} ended with {done.code}:\n{done.output[-1000:]}")
        return done

    def _reset(self) -> None:
        shutil.rmtree(self._work, ignore_errors=True)
        shutil.copytree(self._start, self._work)
