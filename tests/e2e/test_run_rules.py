"""Sequences of ordinary commands that could lose work or mislead. `test_sequences.py` draws many more."""

import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from stored_runs import unpack
from support import (
    BT,
    LOAD,
    nested_config,
    record,
    rows,
    snapshot,
    swap_labels,
    weights,
    write_bundle,
    write_scans,
    zero_block,
)

from bundle_trainer.runs import Run
from bundle_trainer.training.cache.keys import code_key

RUN, MODEL = Path("run"), Path("run/models/model.pt")
FOLDS = [RUN / f"fold_{fold}" for fold in range(3)]
IMAGE = "scans/case0_image.nii.gz"


@pytest.fixture
def train(forked):
    write_bundle(Path("bundle"), nested_config())
    write_scans(Path("scans"), count=6)

    def command(*options, code=0, **faults):
        fixed = ("--data", "scans/dataset.json", "--workers", 0, "--checkpoint-every", 1, "--out", RUN)
        return forked("train", "bundle", *fixed, *options, code=code, **faults)

    return command


def contents(folder=RUN):
    return {path: digest for path, digest in snapshot(folder).items() if path.name not in (".lock", "train.log")}


def advised(done):
    return shlex.split(done.output.rpartition(": bt ")[2])


@pytest.mark.parametrize("damage", ["removed", "zeroed"])
def test_a_run_without_checkpoints_is_refused_and_the_offered_command_works(train, forked, damage):
    train()
    for file in Run(RUN).checkpoints if damage == "zeroed" else ():
        zero_block(file)
    if damage == "removed":
        shutil.rmtree(RUN / "checkpoints")
    before = contents()
    done = forked("resume", RUN, "--epochs", 12, "--force", code=2)
    assert contents() == before
    forked(*advised(done), "--data", "scans/dataset.json", "--out", "next", code=0)
    assert record("next")["before"] is not None and record("next")["weights"]["source"] == str(MODEL.resolve())


def test_a_run_of_format_1_without_checkpoints_is_refused(forked, tmp_path):
    home = unpack("format1", tmp_path / "stored")
    write_scans(home / "scans", count=5)
    content = record(home / "run") | {"status": "finished"}
    (home / "run" / "run.json").write_text(json.dumps(content))
    shutil.rmtree(home / "run" / "checkpoints")
    before = contents(home)
    assert "--weights" in forked("resume", home / "run", "--epochs", 12, code=2).output
    assert contents(home) == before


def test_a_stopped_extension_of_folds_goes_on_for_all_and_is_told_meanwhile(train, forked):
    train("--folds", 3, "--epochs", 1)
    forked("resume", RUN, "--epochs", 3, fault=("stop", 3), at="step", code=143)
    assert [record(fold)["epochs_done"] for fold in FOLDS] == [2, 1, 1]
    told = "fold_1 is interrupted, with 1 of 3 epochs done"
    assert told in forked("predict", RUN, IMAGE, "--out", "masks", code=0).output
    assert told in forked("evaluate", RUN, "--out", "scores", code=0).output
    assert told in json.loads(Path("scores/scores.json").read_text())["warnings"][0]

    assert "already finished" not in forked("resume", RUN, code=0).output
    assert [len(rows(fold)) for fold in FOLDS] == [3, 3, 3]
    assert "Warning" not in forked("predict", RUN, IMAGE, "--out", "more", code=0).output
    assert "bt resume run --epochs N" in forked("resume", RUN, code=0).output

    forked("resume", FOLDS[1], "--epochs", 4, code=0)
    assert "different lengths: 3, 4, 3" in forked("evaluate", RUN, code=0).output


def test_a_kill_while_a_request_spreads_over_the_folds_loses_nothing(train, forked):
    train("--folds", 3, "--epochs", 1)
    forked("resume", RUN, "--epochs", 2, fault=("kill", 3), code=-signal.SIGKILL)
    assert [record(fold)["epochs"] for fold in FOLDS] == [2, 1, 1]
    forked("resume", RUN, code=0)
    assert [len(rows(fold)) for fold in FOLDS] == [2, 2, 2]


def test_one_fold_that_refuses_leaves_every_fold_alone(train, forked):
    train("--folds", 3, "--epochs", 1)
    shutil.rmtree(FOLDS[2] / "checkpoints")
    before = contents()
    assert "fold_2: The checkpoints" in forked("resume", RUN, "--epochs", 2, code=2).output
    assert contents() == before


@pytest.mark.parametrize("options", [(), ("--folds", 2)])
def test_a_resume_clears_up_after_a_kill_that_came_while_the_report_was_written(train, forked, options):
    train("--epochs", 1, *options)
    before, report = contents().keys(), max(RUN.rglob("report.html"))
    report.rename(report.with_name(".report.html.0123abcd.partial"))
    forked("resume", RUN, code=0)
    assert contents().keys() == before


@pytest.mark.parametrize("options", [(), ("--ema", 0.5)])
def test_forcing_changed_labels_scores_the_best_again(train, forked, options):
    train(*options)
    old, model = record(RUN)["best"], MODEL.read_bytes()
    forked("evaluate", RUN, code=0)
    swap_labels(Path("scans"))
    assert "have changed since" in forked("resume", RUN, code=0).output
    assert "cannot judge it" in forked("resume", RUN, "--min-metric", 0, code=2).output
    assert "scores are those from training" in forked("export", RUN, "stale", "--no-check", code=0).output
    forked("resume", RUN, "--force", code=0)
    new = record(RUN)["best"]
    assert MODEL.read_bytes() == model and len(rows(RUN)) == 2 and new["epoch"] == old["epoch"]
    assert Run(RUN).scores("evaluations/validation/scores.json") is None
    forked("evaluate", RUN, "--out", "scores", code=0)
    assert new["value"] == pytest.approx(json.loads(Path("scores/scores.json").read_text())["mean"]["dice"], abs=1e-3)
    assert new["value"] != pytest.approx(old["value"], abs=0.02)
    assert Run(RUN).scores("validation.json")["mean"]["dice"] == pytest.approx(new["value"], abs=1e-3)


def test_edits_that_a_resume_cannot_take_up_are_named(train, forked):
    train()
    config, listed = Path("bundle/configs/train.json"), Path("scans/dataset.json")
    config.write_text(config.read_text().replace("0.02", "0.0001"))
    listed.write_text(listed.read_text())
    said = " ".join(forked("resume", RUN, "--force", "--epochs", 3, code=0).output.split())
    assert "`optimizer#lr` stays 0.02" in said and "keeps the cases and labels that it began with" in said
    assert rows(RUN)[-1]["lr"] > 0.0001


def test_a_table_that_the_bundles_code_reads_once_is_one_of_its_sources(train, forked):
    config = nested_config()
    config["train"]["load"] = [*LOAD, {"_target_": "Lambdad", "keys": "image", "func": "$scripts.scale"}]
    scripts = (
        "import functools, pathlib\n@functools.cache\n"
        "def factor():\n    return float((pathlib.Path(__file__).parent / 'factor.txt').read_text())\n"
        "def scale(x):\n    return x * factor()\n"
    )
    shutil.rmtree("bundle")
    table = write_bundle(Path("bundle"), config, scripts=scripts) / "scripts" / "factor.txt"
    table.write_text("1")
    train()
    key = code_key(Path("bundle"))
    table.write_text("2")
    assert code_key(Path("bundle")) != key
    assert "factor.txt has changed" in forked("resume", RUN, "--epochs", 3, code=2).output


def test_folds_that_do_not_belong_together_are_named(train, forked):
    train("--folds", 3, "--epochs", 1)
    shutil.rmtree(FOLDS[1])
    assert "fold_1 is gone" in forked("resume", RUN, code=2).output
    shutil.copytree(FOLDS[0], FOLDS[1])
    assert "holds fold 0, not fold 1" in forked("evaluate", RUN, code=2).output
    shutil.rmtree(FOLDS[1])
    train("--folds", 3, "--epochs", 1, "--fold", 1, "--lr", 0.01, "--out", FOLDS[1])
    assert "fold_1 was trained with another --lr than" in forked("predict", RUN, IMAGE, "--out", "masks", code=0).output
    (RUN / "folds.json").unlink()
    assert "has folds but no folds.json" in forked("evaluate", RUN, code=2).output


def test_forcing_checks_the_changed_files(train, forked):
    train()
    before, split = contents(), Run(RUN).split
    for key in ("image", "label"):
        shutil.copyfile(split.train[0].fields[key], split.val[0].fields[key])
    assert "same voxels" in " ".join(forked("resume", RUN, "--force", code=2).output.split())
    assert contents() == before


def test_the_users_own_copy_of_a_checkpoint_is_neither_read_nor_removed(train, forked):
    train()
    kept = shutil.copyfile(Run(RUN).checkpoints[-1], RUN / "checkpoints" / "1_good.pt")
    assert "Resuming after epoch 2" in forked("resume", RUN, "--epochs", 5, code=0).output
    assert kept.exists()


def test_a_backup_of_another_age_or_another_run_is_not_taken_at_its_word(train, forked):
    train("--val-split", 0)
    backup = (RUN / "run.json").read_bytes()
    forked("resume", RUN, "--epochs", 3, code=0)
    (RUN / "run.json").write_bytes(backup)
    forked("resume", RUN, "--epochs", 5, "--force", code=0)
    assert len(rows(RUN)) == 5
    train("--out", "other")
    shutil.rmtree(RUN / "checkpoints")
    shutil.copytree("other/checkpoints", RUN / "checkpoints")
    assert "other training cases" in " ".join(forked("resume", RUN, "--epochs", 6, code=2).output.split())
    assert len(rows(RUN)) == 5


def test_more_time_for_a_stopped_cross_validation_leaves_its_finished_folds(train, forked):
    train("--folds", 2, "--epochs", 2, "--lr", 1e-12, "--patience", 1, fault=("stop", 5), at="step", code=143)
    assert [record(fold)["status"] for fold in FOLDS[:2]] == ["finished", "interrupted"]
    before = contents(FOLDS[0])
    forked("resume", RUN, "--time-limit", "1h", code=0)
    forked("resume", RUN, "--epochs", 2, code=0)
    assert [len(rows(fold)) for fold in FOLDS[:2]] == [2, 2] and contents(FOLDS[0]) == before


@pytest.mark.long
def test_a_copy_of_a_run_gets_its_own_mlflow_run_and_a_moved_one_keeps_its_own(train, forked):
    train("--tracking", "mlflow")
    shutil.copytree(RUN, "copy")
    forked("resume", "copy", "--epochs", 3, code=0)
    first = record(RUN)["mlflow_run"]
    forked("resume", RUN.rename("moved"), "--epochs", 3, code=0)
    assert record(Path("moved"))["mlflow_run"] == first != record(Path("copy"))["mlflow_run"]


def test_scoring_again_leaves_training_where_it_was(train, forked):
    """A comment in the config is a change that alters no result, so the run must equal the unbroken one."""
    train("--deterministic", "--epochs", 4)
    unbroken = RUN.rename("unbroken")
    train("--deterministic", "--epochs", 4, fault=("stop", 8), at="step", code=143)
    with Path("bundle/configs/train.json").open("a") as file:
        file.write("\n")
    assert "scored again" in forked("resume", RUN, "--force", code=0).output
    assert rows(RUN) == rows(unbroken) and weights(MODEL) == weights(unbroken / "models" / "model.pt")


def test_a_time_limit_trains_on_a_run_that_is_past_its_bundles_epochs(train, forked):
    train("--epochs", 4)
    # The fault ends the test, and not the clock.
    forked("resume", RUN, "--time-limit", "1h", fault=("stop", 6), at="step", code=143)
    assert len(rows(RUN)) == 6


def test_an_extension_that_fails_before_it_saves_leaves_the_run_finished(train, forked):
    train()
    before = contents()
    done = forked("resume", RUN, "--epochs", 4, "--json", fault=("full", 1), at="step", code=1)
    assert "as it was" in done.output and "fix the cause" not in done.output and '"error": null' not in done.output
    assert {path: digest for path, digest in contents().items() if path in before} == before


@pytest.mark.parametrize(
    ("damage", "command", "options"),
    [
        (zero_block, ("predict", RUN, IMAGE, "--out", "masks"), ()),
        (Path.unlink, ("export", RUN, "exported"), ()),
        (lambda file: torch.save({"other": torch.ones(1)}, file), ("resume", RUN), ()),
        (zero_block, ("evaluate", RUN), ("--ema", 0.5)),
    ],
)
@pytest.mark.long
def test_faulty_weights_are_restored_from_a_checkpoint(train, forked, damage, command, options):
    train(*options)
    sound = weights(MODEL)
    damage(MODEL)
    faulty = [MODEL.read_bytes()] if MODEL.exists() else []
    assert "was restored from the checkpoint" in forked(*command, code=0).output
    assert weights(MODEL) == sound
    assert [file.read_bytes() for file in MODEL.parent.glob("model.rejected-*")] == faulty


def test_weights_that_no_checkpoint_holds_are_said_to_be_lost_and_the_advice_works(train, forked):
    train("--epochs", 4, "--set", "validate#evaluator#metric_cmp_fn=$lambda new, best: new < best")
    assert record(RUN)["best"]["epoch"] < 3
    zero_block(MODEL)
    before = contents()
    assert "is damaged" in forked("train", "bundle", "--weights", MODEL, "--dry-run", code=2).output
    for command in (("export", RUN, "exported"), ("resume", RUN), ("predict", RUN, IMAGE, "--out", "masks")):
        done = forked(*command, code=2)
        assert "are lost" in done.output
    assert contents() == before
    forked(*advised(done), code=0)
    assert record(RUN)["best"]["epoch"] == 4
    assert record(RUN)["best"]["value"] == pytest.approx(rows(RUN)[-1]["val_mean_dice"])
    forked("predict", RUN, IMAGE, "--out", "masks", code=0)


def test_damaged_weights_of_format_1_are_not_used(forked, tmp_path):
    home = unpack("format1", tmp_path / "stored")
    write_scans(home / "scans", count=5)
    zero_block(model := home / "run" / "models" / "model.pt")
    assert f"{model} is damaged" in forked("export", home / "run", "exported", code=2).output


def test_a_damaged_file_is_named_or_not_needed(train, forked):
    train()
    forked("evaluate", RUN, code=0)
    shutil.copytree(RUN, "backup")
    commands = [("report", RUN), ("runs", RUN), ("evaluate", RUN), ("resume", RUN, "--epochs", 3)]
    for file in sorted([*RUN.glob("*.json*"), *RUN.glob("evaluations/*/*.json")]):
        for damaged in (b"{}\n", file.read_bytes()[:20] + b"\n"):
            named = False
            for command in commands:
                if named and command[0] in ("evaluate", "resume") and file.name != "split.json":
                    continue  # These two are the dear ones.
                file.write_bytes(damaged)
                done = forked(*command)
                assert done.code == 0 or (done.code == 2 and file.name in done.output), (file, done.output)
                named = named or file.name in done.output
                shutil.rmtree(RUN)
                shutil.copytree("backup", RUN)
            assert named or (file.name, damaged) == ("metadata.json", b"{}\n"), file


@pytest.mark.parametrize(
    ("redirection", "code", "told"),
    [(">&-", 0, "standard output is closed"), (">/dev/full", 1, "Cannot write to standard output"), ("2>&-", 0, "")],
)
def test_an_unusable_standard_stream_is_named(redirection, code, told):
    command = f"{shlex.join([*BT, 'runs', '.', '--json'])} {redirection}"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == code and told in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("checked", [True, False])
def test_evaluating_warns_of_training_data_under_any_name(train, forked, checked):
    train("--check" if checked else "--no-check")
    split = json.loads((RUN / "split.json").read_text())
    copied, linked, converted, held_out = *split["train"][:3], split["val"][0]
    Path("other").mkdir()
    for key in ("image", "label"):
        shutil.copy(copied[key], f"other/a_{key}.nii.gz")
        Path(f"other/b_{key}.nii.gz").hardlink_to(linked[key])
        voxels = np.asarray(nib.load(converted[key]).dataobj, np.float64)
        nib.save(nib.Nifti1Image(voxels, np.eye(4)), f"other/c_{key}.nii")
        shutil.copy(held_out[key], f"other/d_{key}.nii.gz")
    cases = [{"image": file.name, "label": file.name.replace("image", "label")} for file in Path("other").glob("*_im*")]
    Path("other/dataset.json").write_text(json.dumps({"training": cases}))
    if checked:  # The run knows its images without them.
        shutil.rmtree("scans")
    assert "trained on 3 cases among these" in forked("evaluate", RUN, "--data", "other/dataset.json", code=0).output


def test_the_last_of_a_repeated_option_wins_with_a_notice(train):
    repeats = ("--lr", 0.5, "--lr=0.25", "--amp", "--no-amp", "--set", "epochs=5", "--set", "epochs=6")
    output = train("--plan-only", *repeats, "--set", "val_interval=1").output
    assert [line for line in output.splitlines() if "times" in line] == [
        "--lr was given 2 times. The last, 0.25, is used.",
        "--amp or --no-amp was given 2 times. The last, --no-amp, is used.",
        "--set epochs was given 2 times. The last, 6, is used.",
    ]
    found = record(RUN)
    assert (found["settings"]["lr"], found["settings"]["amp"], found["epochs"]) == (0.25, False, 6)


@pytest.mark.parametrize("options", [(), ("--folds", 2)])
def test_a_missed_min_metric_is_marked_in_the_list_of_runs(train, forked, options):
    train("--epochs", 1, "--min-metric", 2, *options, code=3)
    assert "finished, missed --min-metric" in forked("runs", RUN, code=0).output
    forked("resume", RUN, "--min-metric", 0, code=0)
    assert "missed" not in forked("runs", RUN, code=0).output
