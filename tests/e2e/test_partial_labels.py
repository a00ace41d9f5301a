"""Learning from the labels that people have, and the loop of predicting, correcting and training again."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import nrrd
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai.losses import DiceCELoss
from partial_masks import AFFINE, X, Y, Z, every_third_slice, names, scan, without_second_class, write
from scan_files import save
from studies import Spelling, number_of, write_study
from support import last_weights, nested_config, network, rows, weights, write_bundle
from typer.testing import CliRunner
from whole_image_files import save_rows

import bundle_trainer
from bundle_trainer import api
from bundle_trainer.cli import app
from bundle_trainer.components.ignoring import KeptVoxelsLoss
from bundle_trainer.components.teacher import HalfLabelled, Teacher
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.errors import InputError, Interrupted
from bundle_trainer.runs import Run


def train(bundle=None, steps=30, epochs=4, **options):
    return api.train(bundle, epochs=epochs, set={"steps_per_epoch": steps}, workers=0, **options)


def dice(run):
    image, truth = scan(99)
    mask = bundle_trainer.load(run).predict(image, affine=AFFINE).mask
    return min(2 * ((mask == at) & (truth == at)).sum() / ((mask == at).sum() + (truth == at).sum()) for at in (1, 2))


def scribbled(mask):
    return np.where((X + Y + 2 * Z) % 7 == 0, mask, 9)


@pytest.fixture(scope="module")
def first_round(tmp_path_factory):
    root = tmp_path_factory.mktemp("loop")
    write(root / "scans", range(4))
    write(root / "scans", range(4, 10), None)
    return train(data=root / "scans", classes=["liver", "spleen"], val_split=0.25, out=root / "round1")


def test_scans_without_masks_are_learnt_from_and_the_export_has_one_network(first_round):
    assert len(first_round.split.unlabelled) == 6 and dice(first_round) > 0.9
    page = first_round.report.read_text()
    assert all(words in page for words in ("6 scans without masks", "mean teacher (Tarvainen", "Patches were sampled"))
    exported = api.export(first_round, "exported")
    assert weights(exported / "models" / "model.pt").keys() == weights(first_round.model).keys()
    assert "6 scans without a mask" in (exported / "docs" / "README.md").read_text()
    assert len(train(exported, 2, 1, data=first_round.record.settings.data, out="tuned").split.unlabelled) == 6


def test_a_new_segment_becomes_a_class_beside_those_of_the_run_whatever_its_file_numbers_them(first_round):
    scans = shutil.copytree(first_round.record.settings.data[0], "scans")
    for number, order in ((4, ("aorta", "spleen", "liver")), (5, ("liver", "aorta", "spleen"))):
        mask = np.where((X < 2) & (Y < 6), 3, scan(number)[1])
        values = [0, *(1 + order.index(name) for name in ("liver", "spleen", "aorta"))]
        header = {"space": "RAS", "space directions": AFFINE[:3, :3], "space origin": [0, 0, 0]}
        for at, name in enumerate(order):
            header |= {f"Segment{at}_Name": name, f"Segment{at}_Layer": 0, f"Segment{at}_LabelValue": at + 1}
        nrrd.write(f"scans/labels/case0{number}.seg.nrrd", np.take(values, mask).astype(np.uint8), header)
    second = train(first_round.folder, 2, 1, data=scans, classes="auto", undrawn="none", out="second")
    assert second.split.segments == {"liver": 1, "spleen": 2, "aorta": 3}
    with pytest.raises(InputError, match="has only numbers"):
        api.plan(data=scans)


def test_the_loop_drafts_masks_and_goes_on_with_the_same_validation(first_round, heard):
    scans = shutil.copytree(first_round.record.settings.data[0], "scans")
    drafts = api.predict(first_round, split="unlabelled", format="seg.nrrd", out="drafts")
    assert sorted(drafts.done) == sorted(drafts.to_correct) == names(first_round.split.unlabelled)
    for name in drafts.to_correct[:3]:
        shutil.copy(f"drafts/{name}.seg.nrrd", "scans/labels")
    second = train(first_round.folder, 2, 1, data=scans, out="round2", on_event=heard)
    assert names(second.split.val) == names(first_round.split.val) and len(second.split.unlabelled) == 3
    assert set(names(second.split.train)) == {*names(first_round.split.train), *drafts.to_correct[:3]}
    assert second.record.before == pytest.approx(first_round.record.best.value, abs=1e-4)
    assert list(api.evaluate(second).scores["classes"]) == ["liver", "spleen"] and "leakage" not in heard.text
    assert len(api.predict(second, split="unlabelled", out="more").done) == 3
    with pytest.raises(InputError, match="Drop --channels"):
        train(first_round.folder, channels=5)
    with pytest.raises(InputError, match="cannot go on from a run"):
        api.cross_validate(first_round.folder, data=scans, folds=2)


def test_a_draft_with_named_segments_is_read_as_it_was_written_under_a_label_map():
    write("scans", range(4))
    write("scans", [4], None, images="unlabelled")
    write("scans/test", [5])
    write("pool", range(3, 6), None, name="other{}")
    run = train(data="scans", unlabelled="pool", label_map="1=2,2=1", classes=["spleen", "liver"], out="run")
    assert names(run.split.unlabelled) == ["case04", "other4"]
    assert api.predict(run, split="unlabelled", format="seg.nrrd", out="drafts").done == ["case04", "other4"]
    shutil.copy("drafts/case04.seg.nrrd", "scans/labels")
    scores = {row["case"]: row["dice"] for row in api.evaluate(run, data="scans").scores["cases"]}
    assert scores["case04"] == {"spleen": 1, "liver": 1} and min(scores["case00"].values()) > 0.9
    assert CliRunner().invoke(app, ["train", "run", "--data", "scans", "--plan-only", "--out", "next"]).exit_code == 0
    assert len(Run(Path("next")).split.train) == 5 and Run(Path("next")).record.settings.label_map == {1: 2, 2: 1}
    write("plain", range(6, 9))
    words = ["train", "run", "--data", "plain", "--label-map", "", "--plan-only", "--out", "unmapped"]
    assert CliRunner().invoke(app, words).exit_code == 0 and not Run(Path("unmapped")).record.settings.label_map


def test_a_round_with_named_drafts_still_writes_the_values_of_the_plain_masks():
    write("scans", range(3), lambda mask: 10 * mask)
    write("scans", [3], None)
    first = train(data="scans", label_map="10=5,20=2", out="first")
    api.predict(first, split="unlabelled", format="seg.nrrd", out="drafts")
    shutil.copy("drafts/case03.seg.nrrd", "scans/labels")
    second = train(first.folder, steps=1, epochs=1, data="scans", out="second")
    image, truth = scan(99)
    assert np.mean(bundle_trainer.load(second).predict(image, affine=AFFINE).mask == 10 * truth) > 0.97


def test_a_draft_keeps_a_background_that_the_masks_do_not_have_at_zero():
    write("scans", range(3), lambda mask: np.where((X + Y) % 3 == 0, np.take([4, 1, 2], mask), 0))
    write("scans", [3], None)
    run = train(steps=2, epochs=1, data="scans", label_map="0=255,4=0", ignore_label=255, out="run")
    api.predict(run, split="unlabelled", format="nifti", out="drafts")
    values = np.asarray(nib.load("drafts/case03.nii.gz").dataobj)
    assert 4 in values and 0 not in values
    api.predict(run, split="unlabelled", format="seg.nrrd", out="drafts")
    shutil.copy("drafts/case03.seg.nrrd", "scans/labels")
    export, options = api.export(run, "export", check=False), {"label_map": "0=255,4=0", "ignore_label": 255}
    plans = [api.plan(run.folder, data="scans"), api.plan(data="scans", **options), api.plan(export, data="scans")]
    scribbles = np.concatenate([np.ravel(nib.load(file).dataobj) for file in Path("scans/labels").glob("*.nii.gz")])
    known = [int((values == value).sum() + (scribbles == value).sum()) for value in (4, 1, 2)]
    for plan in plans:
        assert sorted(share.voxels for share in plan.split.profile.classes) == sorted(known)
    for target in (run, export):
        scores = {row["case"]: row["dice"] for row in api.evaluate(target, data="scans").scores["cases"]}
        assert set(scores["case03"].values()) <= {1, None}


def test_a_classifier_goes_on_with_a_further_class_only_if_asked():
    def save_classes(root, *classes):
        for name in classes:
            for number in range(5):
                voxels = np.random.default_rng([ord(name), number]).integers(0, 255, (16, 16), np.uint8)
                save(Path(f"{root}/{name}/{name}{number}.png"), voxels)
        return root

    run = train(steps=2, epochs=1, data=save_classes("few", "b", "c"), out="run")
    with pytest.raises(InputError, match=r"no class a\. To learn the data's classes, pass --classes auto"):
        train(run.folder, data=save_classes("more", "a", "b", "c"))
    second = train(run.folder, 2, 1, data="more", classes="auto", out="second")
    assert list(api.evaluate(second).scores["classes"]) == ["a", "b", "c"]


def test_a_resume_names_new_masks_and_the_command_that_learns_from_them(heard):
    write("scans", range(3))
    write("scans", range(3, 6), None)
    run = train(steps=2, epochs=1, data="scans", out="run")
    assert run.record.best is None
    api.resume(run, on_event=heard)
    assert "new mask" not in heard.text
    write("scans", [6])
    save(Path("scans/labels/case04.nii.gz"), scan(4)[1], AFFINE)
    api.resume(run, epochs=2, on_event=heard)
    assert "2 new masks" in heard.text and "bt train run --data" in heard.text
    assert len(api.prepare(run.folder, out="next").split.train) == 5


def test_a_later_round_validates_only_on_scans_that_the_weights_have_not_seen():
    write("scans", range(3))
    write("scans", range(3, 15), None)
    run = train(steps=2, epochs=1, data="scans", out="run")
    write("scans", range(3, 15))
    assert not api.prepare(run.folder, out="second").split.val
    write("scans", range(15, 25))
    validated = names(api.prepare(run.folder, out="third").split.val)
    assert len(validated) == 2 and min(validated) >= "case15"


@pytest.mark.parametrize(
    ("drawn", "options"),
    [
        (every_third_slice, {"undrawn": "slices"}),
        (without_second_class, {"undrawn": "classes"}),
        (scribbled, {"ignore_label": 9}),
    ],
)
def test_what_is_undrawn_is_neither_learnt_as_background_nor_scored(drawn, options):
    write("scans", range(2), np.asarray if drawn is without_second_class else drawn)
    write("scans", range(2, 8), drawn)
    write("held", range(8, 10), drawn)
    run = train(data="scans", val_data="held", **options, out="run")
    assert dice(run) > 0.85 and run.record.best.value > 0.9
    assert api.evaluate(run).scores["mean"]["dice"] == pytest.approx(run.record.best.value, abs=0.02)

    assert api.evaluate(run, data="held").scores["mean"] == api.evaluate(run).scores["mean"]

    write("true", range(8, 10))
    assert api.evaluate("true/labels", data="held", classes=3, **options, out="scores").scores["mean"]["dice"] == 1


def test_patches_are_planned_for_all_structures_although_most_masks_lack_one():
    mask = np.zeros((400, 400, 12), np.uint8)
    mask[120:150, 180:210, 2:9], mask[250:280, 180:210, 2:9] = 1, 2
    for number in range(6):
        image = np.random.default_rng(number).integers(1, 50, mask.shape, np.uint8) + 50 * mask
        save(Path(f"scans/images/c{number}.nii"), image, AFFINE)
        save(Path(f"whole/c{number}.nii"), mask, AFFINE)
        save(Path(f"scans/labels/c{number}.nii"), mask * (mask != number % 3), AFFINE)

    def patch(out, **options):
        return api.prepare(data="scans", val_split=0, out=out, **options).read("config.json")["patch_size"]

    partly = patch("partly", undrawn="classes")
    shutil.copytree("whole", "scans/labels", dirs_exist_ok=True)
    assert partly == patch("wholly")


def test_the_empty_slices_of_other_masks_count_against_a_model():
    write("scans", range(4), every_third_slice)
    run = train(steps=40, epochs=1, data="scans", undrawn="slices", out="run")
    write("short", range(8, 10), lambda mask: mask * (Z < 6))
    whole, known = (api.evaluate(run, data="short", undrawn=each).scores["mean"]["dice"] for each in (None, "slices"))
    assert whole < known - 0.15


@pytest.mark.parametrize("seed", range(int(os.environ.get("BT_DRAWS", 1))))
def test_the_way_a_partly_drawn_study_is_saved_does_not_matter(seed):
    found = []
    for at, spelling in enumerate((Spelling(), Spelling.drawn("volumes", seed))):
        options = write_study("volumes", replace(spelling, listed_in="folders", one_hot=False), str(at))
        for file in Path(options["data"], "labels").iterdir():
            if number_of(file.name) % 4 == 3:
                file.unlink()
        run = train(steps=4, epochs=2, **options, undrawn="slices,classes", val_split=0.25, out=f"run{at}")
        found.append(
            [*(row["train_loss"] for row in rows(run.folder)), run.record.best.value, len(run.split.unlabelled)]
        )
    assert found[0][-1] > 0 and found[0] == pytest.approx(found[1], abs=5e-3)


STOP = """
import os, signal

class Stop:
    def on_batch_end(self, training):
        if training.iteration == 9 and os.path.exists("stop"):
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize("procs", [None, pytest.param(2, marks=pytest.mark.long)])
def test_a_resume_with_a_teacher_is_exact(procs):
    write("scans", range(3))
    write("scans", range(3, 5), without_second_class)
    write("scans", range(5, 9), None)
    options = {"data": "scans", "undrawn": "classes", "procs": procs, "callback": "stop.py:Stop"}
    Path("stop.py").write_text(STOP)
    whole = train(steps=4 * (procs or 1), **options, out="whole")
    Path("stop").touch()
    with pytest.raises(Interrupted):
        train(steps=4 * (procs or 1), **options, out="cut")
    cut = api.resume("cut")
    assert rows(cut.folder) == rows(whole.folder)
    assert last_weights(cut.folder) == last_weights(whole.folder)


def test_each_fold_learns_from_pictures_without_masks_in_regions():
    for number in range(9):
        image, mask = (each[..., 5] for each in scan(number))
        save(Path(f"scans/images/p{number}.png"), (image / 2).astype(np.uint8))
        if number < 4:
            save(Path(f"scans/labels/p{number}.png"), mask)
    folds = api.cross_validate(
        data="scans", regions="both=1+2,second=2", folds=2, epochs=2, set={"steps_per_epoch": 2}, workers=0, out="folds"
    )
    assert [len(run.split.unlabelled) for run in folds.runs] == [5, 5] and folds.status == "finished"


def test_another_authors_bundle_leaves_out_what_is_undrawn_and_goes_on_with_its_new_classes(heard):
    bundle = write_bundle(Path("bundle"), nested_config() | {"network_def": network()})
    write("scans", range(6), every_third_slice)
    write("scans", [6, 7], None)
    listed = [
        {"image": f"scans/images/case0{n}.nii.gz", "label": f"scans/labels/case0{n}.nii.gz" * (n < 6)} for n in range(8)
    ]
    for number in range(3):
        label = nib.load(listed[number]["label"]).get_fdata()
        save(Path(listed[number]["label"]), without_second_class(label).astype(np.uint8), AFFINE)
    table = save_rows(Path("cases.csv"), [row | {"drawn": "liver" if n < 3 else ""} for n, row in enumerate(listed)])
    run = api.train(bundle, data=table, classes=["liver", "spleen"], undrawn="slices", out="run", on_event=heard)
    assert "Left out: 2 scans without a mask" in heard.text and not run.split.unlabelled
    second = api.train(run.folder, epochs=1, out="second")
    assert second.record.before == pytest.approx(run.record.best.value, abs=1e-4)


def test_the_teacher_keeps_an_organ_in_one_place_and_leaves_the_last_epochs_to_the_masks():
    guess = torch.zeros(24, 24, dtype=torch.long)
    guess[2:10, 2:4] = guess[2:10, 10:12] = guess[18:21, 18:21] = 1
    guess[2:10, 4:10] = guess[18:20, 2:4] = 2
    network, sampler = torch.nn.Conv2d(3, 3, 1), HalfLabelled(SimpleNamespace(data=[{"label": 0}, {}]), 2)
    network.load_state_dict({"weight": 9 * torch.eye(3)[..., None, None], "bias": torch.zeros(3)})
    teacher, taught = Teacher(network, sampler, teaches=(0.6, 0.8), organs=[1]), {}

    def step(trainer, _):
        image, label = torch.eye(3)[guess].movedim(-1, 0)[None], torch.zeros(1, 1, 24, 24)
        teacher.teach({"image": image, "label": label, IGNORED: torch.ones_like(label)}, trainer)
        taught.update({trainer.state.epoch: label[0, 0]} if label.any() else {})

    trainer = Engine(step)
    trainer.amp, trainer.state.device = False, torch.device("cpu")
    teacher.attach(trainer)
    trainer.run([0], max_epochs=10)
    guess[18:21, 18:21] = 0
    assert list(taught) == [7, 8] and torch.equal(taught[8].long(), guess)


def test_the_loss_takes_an_undrawn_class_for_background_where_no_other_is_drawn():
    loss = KeptVoxelsLoss(DiceCELoss(to_onehot_y=True, softmax=True))
    truth = torch.from_numpy(scan(0)[1]).long()
    label, undrawn = (truth * (truth != 2))[None, None], torch.tensor([[False, False, True]])

    def of(mask, undrawn):
        return float(loss.without(20 * torch.eye(3)[mask].movedim(-1, 0)[None], label, None, undrawn))

    assert of(truth, undrawn) < 0.01 < 0.3 < of(truth, None)
    assert of(label[0, 0], undrawn) < 0.01 < 0.3 < of(2 * (truth > 0), undrawn)


@pytest.mark.parametrize("has_empty", [False, True])
def test_an_empty_prediction_is_flagged_though_no_class_was_drawn_in_every_mask(has_empty):
    write("scans", range(2), lambda mask: mask * (mask == 1))
    write("scans", range(2, 4), lambda mask: mask * (mask == 2))
    write("scans", [4], lambda mask: mask * (not has_empty) * (mask == 2))
    run = train(steps=1, epochs=1, lr=1e-9, data="scans", undrawn="none", val_split=0)
    result = bundle_trainer.load(run).predict(scan(99)[0], affine=AFFINE)
    assert not result.mask.any() and ("The mask is empty." in result.flags) != has_empty
