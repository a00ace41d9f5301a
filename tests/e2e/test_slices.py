import json
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import run as run_bundle
from monai.losses import DiceCELoss
from monai.metrics import compute_hausdorff_distance
from PIL import Image
from slice_files import SPACING, slice_config, write_slice_bundle, write_slices
from support import last_weights, overlay, rows, with_handler
from typer.testing import CliRunner

from bundle_trainer import api
from bundle_trainer.cli import app
from bundle_trainer.errors import Interrupted

PAGE = Path(__file__).parents[2] / "docs" / "slices.md"
CASES = {"group_by": "(.*)_", "label_map": "255=1"}
WITNESS = """
import os, signal
from pathlib import Path
from ignite.engine import Events

class Witness:
    def attach(self, engine):
        engine.on(Events.ITERATION_STARTED)(self.note)
    def note(self, engine):
        batch = engine.state.batch
        with open(f"seen-{engine.state.rank}", "a") as file:
            print(batch["source"], *(Path(name).stem for name in batch["image"].meta["filename_or_obj"]), file=file)
        if Path(f"signal-at-{engine.state.iteration}").exists():
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    return write_slices(tmp_path_factory.mktemp("slices"))


def volume(folder, patient):
    return np.stack([np.asarray(Image.open(Path(folder, f"{patient}_{n}.png"))).T for n in (1, 2, 10)], -1) > 0


def dice(found, true):
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def mixed_bundle(folder, slices):
    """Full labels, and scribbles with a batch for each patient and a loss of their own."""
    config, parts = with_handler(slice_config(), "Witness"), "bundle_trainer.components"
    folders = {"image": "img", "label": "scribbles"}
    config["weak"] = {"_target_": f"{parts}.slices.slice_dataset", "root": str(slices), "folders": folders}
    config["weak"]["transform"] = "@train#preprocessing"
    sampler = {"_target_": f"{parts}.sampling.PatientSampler", "dataset": "@weak", "group_by": "(.*)_", "shuffle": True}
    others = {"weak": {"_target_": "DataLoader", "dataset": "@weak", "batch_sampler": sampler}}
    config["train"]["dataloader"] |= {"_target_": f"{parts}.sources.MixedLoader", "others": others}
    partial = {"_target_": f"{parts}.losses.WeightedCrossEntropyLoss", "classes": [1]}
    terms = [{"loss": config["loss"], "source": "main"}, {"loss": partial, "source": "weak", "weight": [0.1, 0]}]
    config["loss"] = {"_target_": f"{parts}.losses.LossSum", "terms": terms}
    config["train"]["handlers"].insert(0, "@loss")
    return write_slice_bundle(folder, config, scripts=WITNESS, multi_gpu=overlay())


@pytest.mark.long
def test_the_pages_examples_run_and_the_starter_exports(tmp_path):
    write_slices(tmp_path / "slices", patients=3, slices=(1, 2))
    write_slices(tmp_path / "more", patients=1, slices=(1, 2))
    python, briefly = {}, ["--epochs", "1", "--set", "image_size=[32, 32]"]
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "yaml":
            Path(text.split()[1]).write_text(text)
        elif language == "python":
            exec(text, python)
        else:
            for _, *words in map(shlex.split, text.replace("\\\n", "").splitlines()):
                result = CliRunner().invoke(app, words + briefly * (words[0] == "train"))
                assert result.exit_code == 0, result.output
    assert python["trainer"].state.iteration == 6
    assert [len(rows(run)) for run in ("run", "maps", "weak")] == [1, 1, 1]
    assert [
        row["slices"] for row in json.loads(Path("run/evaluations/validation/scores.json").read_text())["cases"]
    ] == [2]
    assert len(json.loads(Path("weak/evaluations/validation-slices/scores.json").read_text())["cases"]) == 2

    api.export("run", "shipped")
    assert not any("bundle_trainer." in file.read_text() for file in Path("shipped/configs").iterdir())
    run_bundle(config_file="shipped/configs/inference.yaml", bundle_root="shipped", dataset_dir="slices/img")
    for mask in Path("masks").glob("*.png"):
        assert np.array_equal(Image.open(mask), Image.open(f"shipped/eval/{mask.stem}_seg.png"))
    assert len(list(Path("masks").glob("*.png"))) == 6


def test_validation_and_evaluation_score_each_patient_as_a_volume(tmp_path, slices):
    bundle = write_slice_bundle(tmp_path / "b", slice_config())
    run = api.train(bundle, data=slices, val_split=0.5, epochs=8, boundary_loss=0.3, **CASES)
    scores, by_slice = api.evaluate(run).scores, api.evaluate(run, per_slice=True).scores
    api.predict(run, slices / "img", out="masks")
    assert len(scores["cases"]) == 2 and len(by_slice["cases"]) == 6
    for row, validated in zip(scores["cases"], run.read("validation.json")["cases"], strict=True):
        found, true = volume("masks", row["case"]), volume(slices / "gt", row["case"])
        assert validated == {"case": row["case"], "dice": {"box": pytest.approx(dice(found, true))}}
        assert row["dice"]["box"] == pytest.approx(dice(found, true))
        assert row["true_volume"]["box"] == pytest.approx(true.sum() * 3 / 1000)
        pair = (torch.tensor(each)[None, None] for each in (found, true))
        assert row["hd95"]["box"] == pytest.approx(
            compute_hausdorff_distance(*pair, percentile=95, spacing=SPACING).item()
        )
    assert scores["mean"]["dice"] == pytest.approx(run.record.best.value) != by_slice["mean"]["dice"]
    assert run.record.best.value > 0.6
    assert "agrees with" in scores["versus_training"]
    assert scores["bundle_metrics"]["val_mean_dice"] == pytest.approx(run.record.best.value)
    assert scores["units"]["hd95"] == by_slice["units"]["hd95"] == "mm"


def test_the_boundary_loss_changes_the_training_of_a_3d_bundle_with_new_classes(flat, scans):
    options = {"data": scans, "limit": 2, "epochs": 1, "classes": 3}
    plain, bounded = (api.train(flat, boundary_loss=share, **options) for share in (None, 0.5))
    assert last_weights(plain.folder) != last_weights(bounded.folder)


class ByHand:
    """Holds each step's loss against its two terms, with a share that rises over the run's present length."""

    def __init__(self):
        self.shares = []

    def on_batch_end(self, training):
        state = training.trainer.state
        logits, label = (torch.stack([item[key] for item in state.output]) for key in ("pred", "label"))
        self.shares.append(share := 0.5 * state.iteration / (state.max_epochs * state.epoch_length))
        boundary = (logits.softmax(1)[:, 1:] * training.batch["bt_distance"]).mean()
        expected = (1 - share) * DiceCELoss(to_onehot_y=True, softmax=True)(logits, label) + share * boundary
        assert abs(boundary) > 0.01 and training.loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_3d_bundle_gets_the_weighted_boundary_loss_also_when_it_is_extended(flat, scans):
    first, later = ByHand(), ByHand()
    run = api.train(flat, data=scans, limit=4, epochs=1, boundary_loss=0.5, callback=first)
    api.resume(run, epochs=2, callback=later)
    assert (first.shares, later.shares) == ([0.25, 0.5], [0.375, 0.5])


def test_per_slice_keeps_the_mean_over_slices_and_prediction_needs_no_further_field(tmp_path, slices):
    config = slice_config()
    config["train"]["load"] = [step | {"keys": ["image", "label", "scribbles"]} for step in config["train"]["load"][:2]]
    run = api.train(write_slice_bundle(tmp_path / "b", config), data=slices, epochs=1, per_slice=True, **CASES)
    scores = api.evaluate(run).scores
    assert "PatientDice" not in run.config_file.read_text() and len(scores["cases"]) == 3
    assert len(run.read("validation.json")["cases"]) == 3
    assert "agrees with" in scores["versus_training"]
    assert api.predict(run, slices / "img" / "p0_1.png", out="masks").done


def test_mixed_sources_with_the_boundary_loss_resume_exactly(tmp_path, slices):
    bundle, options = mixed_bundle(tmp_path / "b", slices), {"data": slices, "boundary_loss": 0.5, **CASES}
    whole = api.train(bundle, out="whole", **options)
    assert (whole.folder / "train.log").read_text().count("disk cache for the training cases") == 2
    Path("signal-at-12").touch()
    with pytest.raises(Interrupted) as stop:
        api.train(bundle, out="broken", **options)
    assert stop.value.signal_number == signal.SIGTERM
    api.resume("broken")
    assert last_weights("broken") == last_weights(whole.folder)
    assert rows("broken") == rows(whole.folder)


def test_two_ranks_share_each_source_and_pool_a_patients_slices(tmp_path, slices):
    bundle = mixed_bundle(tmp_path / "b", slices)
    run = api.train(bundle, data=slices, val_split=0.5, epochs=3, procs=2, boundary_loss=0.5, **CASES)
    first, second = ([line.split() for line in Path(f"seen-{rank}").read_text().splitlines()][:4] for rank in (0, 1))
    assert [batch[0] for batch in first] == [batch[0] for batch in second] == ["main", "weak"] * 2
    weak = sorted(batch[1:] for batch in first + second if batch[0] == "weak")
    assert weak == [[f"p{patient}_{n}" for n in (1, 2, 10)] for patient in range(4)]
    main = sorted(name for batch in first + second if batch[0] == "main" for name in batch[1:])
    assert main == [case.name for case in run.split.train]
    scores = api.evaluate(run).scores
    assert 0 < scores["mean"]["dice"] == pytest.approx(run.record.best.value)
    assert run.read("validation.json")["mean"]["dice"] == pytest.approx(run.record.best.value)
