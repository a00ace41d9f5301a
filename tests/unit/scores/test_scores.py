import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.overlays import Gallery, Slice
from bundle_trainer.scores.rows import as_csv, as_text
from bundle_trainer.scores.whole_images import ClassTable


def box(shift=0, value=1):
    mask = torch.zeros(1, 12, 12, 12)
    mask[:, 2:6, 2:6, 2 + shift : 6 + shift] = value
    return mask


def scored(predicted, truth, tolerance=1.0):
    table = MaskTable(["background", "a", "b"], False, 1)
    table.add("case", truth, predicted, truth, np.diag([1, 2, 3.0, 1]), tolerance)
    return table


def test_distances_and_volumes_are_in_millimetres():
    row = scored(box(1), box()).rows[0]
    assert (row["dice"]["a"], row["hd95"]["a"]) == (0.75, 3)
    assert row["volume"]["a"] == pytest.approx(64 * 6 / 1000)
    assert row["surface_dice"]["a"] < scored(box(1), box(), tolerance=3).rows[0]["surface_dice"]["a"] == 1


def test_a_class_absent_from_both_does_not_apply_and_one_absent_from_either_is_wrong():
    absent = scored(box(), box()).summary(intervals=False)
    assert absent["cases"][0]["dice"] == {"a": 1, "b": None}
    assert (absent["mean"]["dice"], absent["classes"]["b"]["cases"]) == (1, 0)
    swapped = scored(box(value=2), box()).rows[0]
    assert swapped["dice"] == swapped["surface_dice"] == {"a": 0, "b": 0}
    assert swapped["hd95"]["a"] == pytest.approx(np.linalg.norm([12, 24, 36]))


def test_the_interval_is_that_of_the_mean_and_copies_within_a_group_do_not_narrow_it():
    values = np.random.default_rng(1).normal(0.8, 0.05, 100)
    widths = []
    for copies in (1, 5):
        table = MaskTable(["background", "a"], False, 0)
        table.rows = [{"case": f"{at}", "group": f"{at}", "dice": {"a": one}} for at, one in enumerate(values)] * copies
        widths.append(np.ptp(table.summary(intervals=True)["interval"]["dice"]))
    assert widths == pytest.approx([2 * 1.96 * values.std() / 10] * 2, rel=0.1)


def test_a_classifiers_scores_are_scikit_learns():
    random = np.random.default_rng(0)
    truth, chances = random.integers(3, size=50), random.dirichlet([1, 1, 1], 50)
    table = ClassTable("abc", 50)
    for at in range(50):
        table.add(str(at), torch.zeros(1, 4, 4), chances[at].tolist(), truth[at])
    means = table.summary(intervals=False)["mean"]
    assert 0 < means.pop("calibration_error") < 1
    assert means == pytest.approx(
        {
            "accuracy": (chances.argmax(1) == truth).mean(),
            "f1": f1_score(truth, chances.argmax(1), average="macro"),
            "auc": roc_auc_score(truth, chances, multi_class="ovr"),
        }
    )


def test_the_gallery_finds_the_extremes_without_keeping_every_case():
    gallery = Gallery(5000)
    for score in np.random.default_rng(0).permutation(5000).tolist():
        gallery.offer(str(score), score, lambda: Slice(np.zeros((2, 2))))
    worst, median, best = (example["score"] for example in gallery.draw())
    assert (worst, best) == (0, 4999)
    assert abs(median - 2500) < 200
    assert len(gallery.sample) <= 64


def test_text_never_becomes_a_formula_and_numbers_stay_numbers():
    row = map(as_text, ["=1+1", " @x", "-a", "+b", "\tc", "a=b", -1.5, None])
    assert as_csv([row]).decode() == "'=1+1,' @x,'-a,'+b,'\tc,a=b,-1.5,\r\n"
