"""Loader workers that run the bundle's own code, DDP without its search, and `--batch-size auto`."""

from pathlib import Path

import pytest
from support import last_weights, nested_config, record, weights, with_handler, write_bundle

from bundle_trainer import api
from bundle_trainer.errors import InputError

SCRIPTS = """
import os, torch
from ignite.engine import Events

STRENGTH = {"noise": 1.0}

def note(image):
    with open("workers", "a") as file:
        print(os.getpid(), STRENGTH["noise"], file=file)
    return image

class Curriculum:
    def __init__(self, transform=None):
        self.transform = transform
    def attach(self, trainer):
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=2), self.change)
    def change(self):
        if self.transform:
            self.transform.prob = 0.0
        else:
            STRENGTH["noise"] = 2.0

class Branching(torch.nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.main, self.side, self.skips, self.steps = torch.nn.Conv3d(1, 2, 1), torch.nn.Conv3d(1, 2, 1), skips, 0
    def forward(self, image):
        self.steps += self.training
        skips = self.training and eval(self.skips, {"step": self.steps, "rank": int(os.environ["RANK"])})
        return self.main(image) if skips else self.main(image) + self.side(image)
"""


def noting(config):
    config["note"] = {"_target_": "RandLambdad", "keys": "image", "func": "$scripts.note"}
    config["train"]["augment"] = [*config["train"]["augment"], "@note"]
    return config | {"epochs": 3}


def noted(tmp_path, scans, forked, config):
    bundle = write_bundle(tmp_path / "b", noting(config), scripts=SCRIPTS)
    forked("train", bundle, "--data", scans, "--workers", 1, "--out", "run", code=0)
    return [line.split() for line in Path("workers").read_text().splitlines()]


def test_workers_are_replaced_when_a_handler_changes_what_a_transform_reads(tmp_path, scans, forked):
    lines = noted(tmp_path, scans, forked, with_handler(nested_config(), "Curriculum"))
    assert [strength for _, strength in lines] == ["1.0"] * 16 + ["2.0"] * 8
    assert len({worker for worker, _ in lines}) == 3


def test_workers_are_replaced_when_a_handler_changes_a_transform(tmp_path, scans, forked):
    assert len(noted(tmp_path, scans, forked, with_handler(nested_config(), "Curriculum", transform="@note"))) == 16


@pytest.mark.parametrize(
    ("skips", "searches"), [("step == 2 and rank == 1 or step == 3", False), ("step == 1 and rank == 1", True)]
)
@pytest.mark.long
def test_ddp_gives_the_same_weights_whenever_a_parameter_goes_unused(tmp_path, scans, forked, skips, searches):
    config = nested_config() | {"network_def": {"_target_": "scripts.Branching", "skips": skips}}
    options = (write_bundle(tmp_path / "b", config, scripts=SCRIPTS), "--data", scans, "--procs", 2, "--val-split", 0)
    for speed in ("safe", "off"):
        forked("train", *options, "--speed", speed, "--out", speed, code=0)
    assert ("DDP does not search" in Path("safe/train.log").read_text()) != searches
    ours, stock = (weights(Path(speed, "models", "model.pt")) for speed in ("safe", "off"))
    assert ours["side.bias"] == pytest.approx(stock["side.bias"], abs=1e-5)
    assert ours["main.bias"] == pytest.approx(stock["main.bias"], abs=1e-5)


def test_a_run_with_the_batch_that_auto_found_equals_one_that_was_given_it(nested, scans, forked):
    done = forked("train", nested, "--data", scans, "--batch-size", "auto", "--out", "found", code=0)
    assert "--batch-size 2, since a larger one would leave an epoch under 4 steps" in done.output
    forked("train", nested, "--data", scans, "--batch-size", 2, "--out", "given", code=0)
    assert record("found")["settings"]["batch_size"] == 2 and last_weights("found") == last_weights("given")
    assert "give a number" in forked("resume", "found", "--batch-size", "auto", code=2).output


def test_auto_tries_any_trainer_and_serves_all_folds(flat, scans):
    folds = api.prepare_folds(flat, data=scans, folds=2, batch_size="auto")
    assert [run.read("config.json")["size"] for run in folds.runs] == [2, 2]


def test_auto_runs_nothing_in_a_dry_run_and_is_refused_for_slurm(nested, scans):
    broken = {"network_def#channels": "$1 / 0"}
    assert api.plan(nested, data=scans, batch_size="auto", set=broken).record.settings.batch_size == "auto"
    with pytest.raises(InputError, match="Give a number"):
        api.prepare(nested, data=scans, batch_size="auto", slurm=True)
