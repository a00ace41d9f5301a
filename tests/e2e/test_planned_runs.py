"""What the run of a planned bundle stores is of that run."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scan_files import phantom, save
from whole_image_files import read_rows, save_rows, write_table

from bundle_trainer import api
from bundle_trainer.errors import InputError
from bundle_trainer.report.methods import methods_of

SMALL = {"steps_per_epoch": 10, "val_interval": 1, "block_inplanes": [8, 8, 8, 8]}


def test_of_equal_scores_the_later_weights_are_kept_with_their_thresholds():
    table = write_table("scans")
    run = api.train(data=table, labels=["spot", "band"], val_split=0.34, epochs=8, lr=0.01, set=SMALL, out="run")
    best, stored = run.record.best, json.loads(Path("run/validation.json").read_text())
    assert best.epoch == 8 and run.metrics[-2][best.metric] == best.value
    for row, again in zip(stored["cases"], api.evaluate(run).scores["cases"], strict=True):
        assert row["probability"] == pytest.approx(again["probability"], abs=1e-3)


def test_the_config_names_no_folder_but_the_runs_own():
    run = api.prepare(data=write_table("scans"), labels="kind", epochs=1, out="run")
    assert "/bt-" not in run.config_file.read_text()


def discs(root, pixel_sizes, side=32, count=40):
    """Pictures of a disc whose diameter in mm is the label."""
    rows = []
    for number in range(count):
        size, diameter = pixel_sizes[number % len(pixel_sizes)], 8 + number * 7 % 13 + 0.5
        y, x = (np.indices((side, side)) - side / 2) * size
        image = 150 * (np.hypot(x, y) < diameter / 2) + np.random.default_rng(number).integers(0, 30, x.shape)
        rows.append(
            {"image": save(Path(root, f"d{number}.png").absolute(), image), "pixel size (mm)": size, "label": diameter}
        )
    return save_rows(Path(root, "cases.csv"), rows)


@pytest.mark.long
def test_pixel_sizes_reach_the_network_and_another_field_of_view_is_refused(heard):
    small = SMALL | {"steps_per_epoch": 80}
    run = api.train(data=discs("d", (0.8, 1.0, 1.3)), epochs=3, set=small, out="run")
    assert api.evaluate(run, data=discs("finer", (0.5,), side=64, count=8)).scores["mean"]["mae"] < 1
    wide = discs("wide", (1.0,), side=64, count=2)
    with pytest.raises(InputError, match="field of view is 64×64 mm"):
        api.evaluate(run, data=wide)
    assert len(api.predict(run, wide, out="out").failed) == len(api.predict(run, wide, out="out", force=True).done) == 2
    assert "size of its pixels" in api.predict(run, "d/d0.png", out="bare").failed["d0"]
    api.export(run, "shipped", on_event=heard)
    assert "agrees with `bt predict`" in heard.text and "`.nii.gz` file" in Path("shipped/docs/README.md").read_text()
    assert len(api.predict("shipped", [wide, "d/d0.png"], out="again").failed) == 3
    array = np.asarray(Image.open("d/d2.png"))
    (image := sitk.GetImageFromArray(array)).SetSpacing((1.3, 1.3))
    expected = float(read_rows(api.predict(run, "d/cases.csv", out="all").files[0])[2]["predicted_measurement_0"])
    for model in map(api.load, (run, "shipped")):
        for result in (model.predict(array, spacing=1.3), model.predict(image)):
            assert result.measurements["measurement_0"] == pytest.approx(expected, rel=1e-4)


def test_a_model_that_resizes_refuses_a_turned_picture_and_so_does_its_export():
    run = api.train(data=write_table("scans"), labels="width_mm", epochs=1, set=SMALL, out="run")
    save("turned.png", phantom(0, (16, 20))[0])
    for model in (run, api.export(run, "shipped", check=False)):
        assert "field of view is 16×20 pixels" in api.predict(model, "turned.png", out="out").failed["turned"]


def test_the_unit_of_a_measurement_chooses_no_epoch_and_no_winner():
    rows, found = read_rows(write_table("scans")), []
    for factor in (1, 1024):
        own = [
            {"image": row["image"], "a": float(row["width_mm"]) + 0.5, "b": factor * (int(row["spot"]) + 0.25)}
            for row in rows
        ]
        options = {"data": save_rows(Path(f"scans/{factor}.csv"), own), "labels": ["a", "b"], "set": SMALL}
        runs = [api.train(**options, epochs=epochs, out=f"run{factor}_{epochs}") for epochs in (1, 3)]
        pair = api.compare(*runs)["pairs"][0]
        assert pair["metric"] == "scaled_mae" and "agrees" in api.evaluate(runs[1]).scores["versus_training"]
        found.append([runs[1].record.best.epoch, runs[1].record.best.value, pair["difference"]])
    assert found[0] == pytest.approx(found[1], rel=0.05)


def test_balanced_sampling_leaves_the_probabilities_at_the_classes_true_shares():
    """The pictures tell nothing, so all that can be known is how common each class is."""
    for number in range(120):
        save(
            f"d/{'rare' if number % 10 == 0 else 'common'}/{number}.png",
            np.full((8, 8), 100)
            + np.eye(8)[:, :1] * (50 + 5 * np.arange(8))
            + (np.arange(64) == number % 64).reshape(8, 8) * (1 + number // 64),
        )
    run = api.train(data="d", epochs=1, set=SMALL | {"steps_per_epoch": 60}, out="run")
    chances = [row["probability"]["rare"] for row in api.evaluate(run).scores["cases"]]
    assert json.loads(run.config_file.read_text())["balanced"] and np.mean(chances) == pytest.approx(0.1, abs=0.04)


def test_the_methods_give_the_rates_and_the_precision_that_ran():
    run = api.train(data=write_table("scans"), labels="kind", epochs=1, set=SMALL, amp_dtype="bfloat16", out="run")
    config = run.folder / "auto" / "configs" / "train.yaml"
    config.write_text(config.read_text().replace("learning_rate: 0.004", "learning_rate: 0.777"))
    methods = methods_of(api.resume(run, epochs=2, force=True))
    text = " ".join([*methods.paragraphs, *methods.details.values()])
    assert "Muon (Jordan et al., 2024), at a learning rate of 0.02 " in text and "a learning rate of 0.004." in text
    assert "a 2D ResNet (He et al., 2015)" in text and "in bfloat16" in text and "0.777" not in text


def test_a_blank_scan_is_refused_by_its_cause_where_the_model_crops():
    for number in range(6):
        image, mask = (np.pad(each, 8) for each in phantom(number))
        save(f"d/images/c{number}.nii.gz", image)
        save(f"d/labels/c{number}.nii.gz", mask)
    run = api.train(data="d", epochs=1, set={"steps_per_epoch": 2}, out="run")
    save("d/images/c2.nii.gz", 0 * image)
    assert "every voxel is 0" in api.predict(run, "d/images", out="out").failed["c2"]
    for command in (partial(api.evaluate, run), partial(api.plan, "run/auto")):
        with pytest.raises(InputError, match="c2: Every voxel of the image is 0"):
            command(data="d")
