"""A run keeps the rules of `runs/state.py` through drawn sequences of commands, faults and damage.

The judge reads the files by itself and scores the weights by itself. For a long search, with another seed:

    BT_SEQUENCES=200 BT_SEQUENCES_SEED=1 pytest tests/e2e/test_sequences.py
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, event, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from monai.bundle import ConfigParser
from support import (
    nested_config,
    network,
    record,
    snapshot,
    swap_labels,
    weights,
    write_bundle,
    write_scans,
    zero_block,
)

pytestmark = pytest.mark.long

STOPPED, KILLED, REFUSED = 128 + signal.SIGTERM, -signal.SIGKILL, 2
FAULTS = st.tuples(st.sampled_from(["kill", "stop", "kill", "full"]), st.sampled_from(range(1, 41)))
TRAINING = st.sampled_from([(), ("--ema", 0.5), ("--max-iterations", 3), ("--patience", 1), ("--checkpoint-every", 2)])
RESUMING = st.sampled_from(
    [(), ("--force",), ("--batch-size", 1), ("--min-metric", 2), ("--max-iterations", 7), ("--time-limit", "1h")]
)
FOLD = st.sampled_from([0, -1])
SMALL_FILES = ["split.json", "findings.json", "config.json", "sources.json", "model.json", "run.json"]


def digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()[:32] if file.exists() else None


def rows_by_epoch(run):
    file = run / "metrics.jsonl"
    found = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    assert [row["epoch"] for row in found] == list(range(1, len(found) + 1))
    return found


def saved_epochs(run):
    """Return the whole epochs in the newest checkpoint that is sound, or None without one."""
    for file in sorted(run.glob("checkpoints/[0-9]*.pt"), reverse=True):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            if archive.testzip() is None:
                saved = torch.load(file, weights_only=True)
                return saved["iteration"] // saved["epoch_length"]
    return None


def dice_of_cases(run):
    net = ConfigParser({"net": network()}).get_parsed_content("net").eval()
    net.load_state_dict(torch.load(run / "models" / "model.pt", weights_only=True))
    scores = []
    for case in json.loads((run / "split.json").read_text())["val"]:
        image, label = (np.asarray(nib.load(case[key]).dataobj) for key in ("image", "label"))
        with torch.no_grad():
            found = net(torch.tensor(image)[None, None])[0].argmax(0).numpy()
        scores.append(2 * (found * label).sum() / (found.sum() + label.sum()))
    return scores


def files_are_as_accepted(run):
    return all(digest(Path(path)) == mark for path, mark in json.loads((run / "sources.json").read_text()).items())


class Sequences(RuleBasedStateMachine):
    def __init__(self, bt, parent):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=parent))
        self.bt, self.folder = bt, Path("run")
        # The digests of each `model.pt` that the test has spoilt. None stands for one that it has removed.
        self.spoilt = set()
        # Runs whose checkpoints the test has taken away, all of them.
        self.stranded = set()
        self.is_harmed = False
        # The epochs that the user was last promised.
        self.wish = 2

    @property
    def runs(self):
        return sorted(self.folder.glob("fold_*")) or [self.folder]

    def has_bad_weights(self, run):
        model = run / "models" / "model.pt"
        return digest(model) in self.spoilt or any(model.parent.glob(".kept-*"))

    def bytes_that_must_stay(self, repairable):
        return {
            path: content
            for path, content in snapshot(self.folder).items()
            if content and path.name not in ("train.log", ".lock")
            if not any(path == run / "run.json" or path.parent == run / "models" for run in repairable)
        }

    def command(self, *arguments, fault=None):
        """Run `bt`, and hold it to the rules that any command must keep."""
        repairable = list(filter(self.has_bad_weights, self.runs))
        before = self.bytes_that_must_stay(repairable)
        saved = {run: saved_epochs(run) or 0 for run in self.runs}
        safe = {run: rows_by_epoch(run)[: None if run.name in self.stranded else saved[run]] for run in self.runs}

        done = self.bt(*arguments, fault=fault)
        note(f"# bt {shlex.join(map(str, arguments))}: exit {done.code}\n{done.output}")
        event(f"bt {arguments[0]}: exit {done.code}")
        by_fault = {"stop": STOPPED, "kill": KILLED, "full": 1}[fault[0]] if fault else 0
        assert done.code in (0, REFUSED, 3, by_fault)
        if done.code == REFUSED:
            assert self.bytes_that_must_stay(repairable) == before, "A refusal has changed the run."
        for run, rows in safe.items():
            assert rows_by_epoch(run)[: len(rows)] == rows, "Finished epochs were lost."
            assert (saved_epochs(run) or 0) >= saved[run], "A checkpoint was lost."
        return done

    @initialize(folds=st.booleans(), options=TRAINING, fault=st.none() | FAULTS)
    def train(self, folds, options, fault):
        config = nested_config()
        del config["validate"]["evaluator"]["inferer"]
        write_bundle(Path("bundle"), config)
        write_scans(Path("scans"), count=6)
        # Without an interval, checkpoints would follow the clock.
        options = ("--checkpoint-every", 1, "--workers", 0, *options, *(["--folds", 2] if folds else []))
        arguments = ("train", "bundle", "--data", "scans/dataset.json", "--out", self.folder, *options)
        self.bt(*arguments, fault=fault)
        if not self.folder.exists():
            self.bt(*arguments, "--plan-only", code=0)

    @rule(more=st.sampled_from([None, 1, 2, -1]), options=RESUMING, fault=st.none() | FAULTS)
    def resume(self, more, options, fault):
        epochs = more and max(1, self.wish + more)
        if "--time-limit" in options:  # Alone, it would fill its time.
            epochs = epochs or self.wish + 1
        done = self.command("resume", self.folder, *(["--epochs", epochs] if epochs else []), *options, fault=fault)
        if not (self.is_harmed or epochs or "--max-iterations" in options):
            assert done.code != REFUSED, "A sound run was refused."
        request = self.folder / "folds.json"
        stored = json.loads(request.read_text()).get("request") if request.exists() else None
        is_stored = epochs and (epochs == record(self.runs[0])["epochs"] or stored)
        if epochs and (done.code in (0, 3) or "Continue with" in done.output):
            self.wish = epochs
        elif is_stored:  # It was cut off, and promised nothing.
            self.wish = stored["options"].get("epochs", self.wish) if stored else epochs
        if done.code in (0, 3):
            self.assert_finished()

    @rule(fault=FAULTS)
    def extend_and_break(self, fault):
        self.resume(2, ("--force",), fault)

    @rule()
    def finish(self):
        self.resume(None, ("--force",), None)

    def assert_finished(self):
        for run in self.runs:
            found = record(run)
            assert found["status"] == "finished" and found["best"] and not self.has_bad_weights(run)
            assert found["epochs"] == self.wish, "The run has forgotten what it was asked."
            assert found["epochs_done"] == len(rows_by_epoch(run))
            assert found["stopped_by"] or found["epochs_done"] == self.wish

    @rule()
    def move(self):
        single = self.folder.name
        self.folder = self.folder.rename(f"{single} #")
        self.stranded = {self.folder.name if name == single else name for name in self.stranded}

    @rule(fold=FOLD, how=st.sampled_from(["zero", "remove", "swap"]))
    def damage_weights(self, fold, how):
        model = self.runs[fold] / "models" / "model.pt"
        if not model.exists() or self.has_bad_weights(self.runs[fold]):
            return
        if how == "zero":
            zero_block(model)
        elif how == "remove":
            model.unlink()
        else:
            torch.save({name: -value for name, value in torch.load(model, weights_only=True).items()}, model)
        self.spoilt.add(digest(model))
        self.is_harmed = True

    @rule(fold=FOLD, how=st.sampled_from(["newest", "newest", "folder"]))
    def damage_checkpoints(self, fold, how):
        run = self.runs[fold]
        # A kill may fall between the first checkpoint and the record of it.
        was_known = saved_epochs(run) and record(run)["checkpointed"]
        if how == "folder":
            shutil.rmtree(run / "checkpoints", ignore_errors=True)
        elif newest := max(run.glob("checkpoints/[0-9]*.pt"), default=None):
            zero_block(newest)
        if saved_epochs(run) is None:
            self.is_harmed = True
            self.stranded |= {run.name} if was_known else set()

    @rule()
    def change_labels(self):
        swap_labels(Path("scans"))
        self.is_harmed = True

    @rule(
        fold=FOLD,
        name=st.sampled_from(SMALL_FILES),
        content=st.sampled_from([b"{}\n", b'{"a": [1', b"[]\n"]),
        verb=st.sampled_from(["resume", "evaluate", "runs"]),
    )
    def use_with_a_damaged_file(self, fold, name, content, verb):
        """The file is then restored from a backup."""
        file = self.runs[fold] / name
        backup = file.read_bytes()
        file.write_bytes(content)
        self.command(verb, self.folder)
        assert file.read_bytes() == content
        file.write_bytes(backup)

    @rule()
    def evaluate(self):
        shutil.rmtree("scores", ignore_errors=True)
        done = self.command("evaluate", self.folder, "--out", "scores")
        if self.was_usable(done, self.runs):
            is_finished = all(record(run)["status"] == "finished" for run in self.runs)
            assert is_finished != bool(re.search("has not finished|The run is", done.output))
            scores = json.loads(Path("scores/scores.json").read_text())
            expected = [score for run in self.runs for score in dice_of_cases(run)]
            assert scores["mean"]["dice"] == pytest.approx(np.mean(expected), abs=0.005)

    @rule(fold=FOLD)
    def export(self, fold):
        run = self.runs[fold]
        shutil.rmtree("exported", ignore_errors=True)
        if self.was_usable(self.command("export", run, "exported"), [run]):
            assert weights("exported/models/model.pt") == weights(run / "models" / "model.pt")

    def was_usable(self, done, runs):
        """Weights that were used are sound. After a refusal, the advice that it gave leads somewhere."""
        if done.code == 0:
            assert not any(map(self.has_bad_weights, runs)), "Damaged weights were used."
            return True
        assert any(self.has_bad_weights(run) or not (run / "models" / "model.pt").exists() for run in runs)
        if advice := re.search(r"bt (resume .*)", done.output):
            followed = self.command(*shlex.split(advice[1]))
            if followed.code == REFUSED:
                assert not followed.output.rstrip().endswith(advice[0]), "The advice leads in a circle."
            else:
                assert not self.has_bad_weights(Path(shlex.split(advice[1])[1]))
        return False

    @invariant()
    def best_is_the_score_of_the_weights(self):
        for run in self.runs:
            if (best := record(run)["best"]) and not self.has_bad_weights(run) and files_are_as_accepted(run):
                assert best["value"] == pytest.approx(np.mean(dice_of_cases(run)), abs=0.005), "`best` is wrong."


def test_any_sequence_keeps_the_rules(forked, tmp_path):
    @seed(int(os.environ.get("BT_SEQUENCES_SEED", 0)))
    def machine():
        return Sequences(forked, tmp_path)

    chosen = settings(
        max_examples=int(os.environ.get("BT_SEQUENCES", 6)),
        stateful_step_count=14,
        # Shrinking would take hours. The steps of a failure are printed, each with its output.
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=chosen)
