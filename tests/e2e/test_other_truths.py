"""True labels that mean something else than the model's are refused, and a poor model still gets its score."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from whole_image_files import save_rows

from bundle_trainer import api
from bundle_trainer.data.case import ColumnProfile
from bundle_trainer.errors import InputError
from bundle_trainer.evaluation.units import check_units
from bundle_trainer.events import noting_warnings

TINY = {"epochs": 1, "workers": 0, "set": {"steps_per_epoch": 2, "block_inplanes": [8, 8, 8, 8]}}


def picture(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(array)).save(path)
    return Path(path).absolute()


def boxes(at):
    mask = np.zeros((32, 32), int)
    mask[3 : 10 + at % 4, 4:14], mask[18:28, 16 : 24 + at % 5] = 1, 2
    return mask


def image(at):
    return 30 + 90 * boxes(at) + np.random.default_rng(at).integers(0, 20, (32, 32))


def study(folder, label):
    for at in range(8):
        picture(f"{folder}/images/{chr(97 + at)}.png", image(at))
        picture(f"{folder}/labels/{chr(97 + at)}.png", label(boxes(at)))
    return folder


def table(name, labels):
    rows = [{"image": picture(f"i/{chr(97 + at)}.png", image(at)), "label": one} for at, one in enumerate(labels)]
    return save_rows(Path(name), rows)


def test_a_missing_slice_leaves_the_others_where_they_are_and_by_needs_one_value_for_a_volume():
    rows = []
    for k in range(12):
        files = {"image": picture(f"i/{k}.png", image(k)), "label": picture(f"l/{k}.png", (boxes(0) == 1) * (k < 3))}
        rows.append({**files, "patient": "P", "slice": k, "pixel size": 1, "slice thickness": 5, "level": k // 6})
        picture(f"tool/{k}.png", (boxes(0) == 1) * (k < 3 or k == 11))
    whole = api.evaluate("tool", data=save_rows(Path("all.csv"), rows)).scores
    for k in range(3, 10):
        Path(f"tool/{k}.png").unlink()
    gapped = api.evaluate("tool", data=save_rows(Path("some.csv"), rows[:3] + rows[10:])).scores
    assert gapped["mean"] == whole["mean"] and whole["mean"]["hd95"] == 45
    with pytest.raises(InputError, match=r"level is both .* in P"):
        api.evaluate("tool", data="some.csv", by="level")
    assert len(api.evaluate("tool", data="some.csv", by="level", per_slice=True).scores["subgroups"]) == 2


def test_a_folder_of_inverted_masks_is_refused_but_not_one_that_marks_nearly_everything():
    data = study("d", lambda mask: mask == 1)
    with pytest.raises(InputError, match="are the inverse of the true ones"):
        api.evaluate(study("inverted", lambda mask: mask != 1) + "/labels", data=data)
    assert api.evaluate(study("poor", lambda mask: mask != 2) + "/labels", data=data).scores["mean"]["dice"] < 0.3


def test_a_run_refuses_masks_with_a_white_background_or_with_its_second_class_as_1():
    run = api.train(data=study("d", lambda mask: mask), epochs=1, set={"steps_per_epoch": 60}, workers=0, out="run")
    with pytest.raises(InputError, match=r"no true mask has 2.* --label-map 1=2"):
        api.evaluate(run, data=study("second", lambda mask: mask == 2))
    assert api.evaluate(run, data="second", label_map="1=2", undrawn="classes").scores["mean"]["dice"] > 0.8
    assert api.evaluate(run, data="second", label_map="1=1").scores["mean"]["dice"] < 0.1
    with pytest.raises(InputError, match="lies on the model's background"):
        api.evaluate(run, data=study("white", lambda mask: mask == 0))


def test_a_label_map_neither_merges_a_classifiers_classes_nor_maps_its_labels_twice():
    run = api.train(data=table("t.csv", [0, 1, 2, 3] * 5), label_map="1=0,2=1,3=2", out="run", **TINY)
    own = api.evaluate(run, data="t.csv").scores
    with pytest.raises(InputError, match="leaves the labels no class_2"):
        api.evaluate(run, data="t.csv", label_map="1=0,2=1,3=1")
    with pytest.raises(InputError, match="Add --data, or drop --label-map"):
        api.evaluate(run, label_map="2=1")
    with pytest.raises(InputError, match="If they are mapped already, pass --label-map 1=1"):
        api.evaluate(run, data=table("mapped.csv", [0, 0, 1, 2] * 5))
    assert api.evaluate(run, data="mapped.csv", label_map="1=1").scores["mean"] == own["mean"]


def test_measurements_in_other_units_are_refused_and_those_of_other_patients_are_scored():
    def check(truth, predicted):
        rows = [{"truth": {"d": one}, "predicted": {"d": other}} for one, other in zip(truth, predicted, strict=True)]
        with noting_warnings([]) as warnings:
            check_units(rows, {"d": ColumnProfile("d", 50, 10, 30, 20, 6)}, force=False)
        return warnings

    with pytest.raises(InputError, match="about 10 times the true values"):
        check([1.1, 1.8, 2.4, 2.9], [12, 17, 25, 29])
    assert check([11, 18, 24, 29], [1.2, 1.7, 2.5, 2.9]) == []
    assert "lay between 10 and 30 in training" in check([2, 4, 6, 8], [11, 12, 12, 13])[0]
