import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from scipy import ndimage
from skimage.measure import label

from bundle_trainer.report import tables
from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.objects import Matching, Objects
from bundle_trainer.scores.pairing import paired
from bundle_trainer.tasks.segmentation.kept_components import KeptComponents
from bundle_trainer.tasks.segmentation.least_sizes import choose_least_sizes


def table_of(*pairs, names=("background", "lesion"), affine=None, **options):
    table = MaskTable(names, False, len(pairs))
    for number, masks in enumerate(pairs):
        predicted, truth = (torch.tensor(np.array(mask))[None] for mask in masks)
        table.add(f"case{number}", truth, predicted, truth, affine, tolerance=1, **options)
    return table


def lesions():
    """Three lesions: one is found, one only touched and one missed. A fourth is invented."""
    predicted, truth = np.zeros((2, 40, 40), np.int16)
    truth[2:12, 2:12] = truth[20:24, 2:6] = truth[30:32, 30:32] = 1
    predicted[2:12, 2:10] = predicted[20:21, 2:6] = predicted[2:5, 30:33] = predicted[38, 2] = 1
    return predicted, truth


def test_objects_are_found_missed_and_invented():
    scores = table_of(lesions()).summary(intervals=False)
    row = {name: cell["lesion"] for name, cell in scores["cases"][0].items() if name != "case"}
    assert [row[f"{kind}objects"] for kind in ("", "true_", "found_", "missed_", "false_")] == [4, 3, 1, 2, 3]
    assert (row["object_f1"], row["pq"], row["count_error"]) == pytest.approx((2 / 7, 0.8 * 2 / 7, 1 / 3))
    by_size = [
        [each[key] for key in ("from", "true", "found", "touched")] for each in scores["objects"]["lesion"]["by_size"]
    ]
    assert by_size == [[2, 1, 0, 0], [4, 1, 0, 1], [8, 1, 1, 1]]
    assert scores["objects"]["lesion"]["froc"] is None


def test_a_case_without_lesions_counts_for_the_false_ones_alone_and_those_add_up_over_classes():
    predicted, truth = lesions()
    predicted[15, 15] = 2
    scores = table_of((predicted, truth), (0 * truth, 0 * truth), names=("background", "a", "b")).summary(True)
    assert scores["cases"][1]["object_f1"] == {"a": None, "b": None}
    assert scores["mean"]["false_objects"] == (3 + 1) / 2 and scores["mean"]["object_f1"] == pytest.approx(1 / 7)


def test_the_froc_curve_drops_the_least_confident_first():
    chances = np.full((40, 40), 0.6)
    chances[2:12, 2:10], chances[2:5, 30:33] = 0.8, 0.9
    table = table_of(lesions(), lesions(), chances=lambda output, voxels: chances[voxels])
    curve = [list(point.values()) for point in table.summary(False)["objects"]["lesion"]["froc"]]
    assert np.allclose(curve, [[0.9, 1, 0], [0.8, 1, 1 / 3], [0.6, 3, 1 / 3]])


def test_sizes_are_in_millimetres_and_corners_connect_unless_the_slices_lie_nobody_knows_how_far_apart():
    mask = np.zeros((8, 8, 4), np.int16)
    mask[2, 2, 1] = mask[3, 3, 2] = 1
    whole = table_of((mask, mask), affine=np.diag([4, 4, 8.0, 1])).summary(False)["objects"]["lesion"]
    assert whole["true"] == 1 and whole["by_size"][0]["from"] == 4  # 256 mm³ make a ball of 7.9 mm.
    assert table_of((mask, mask), has_depth=False).rows[0]["true_objects"] == {"lesion": 2}


def test_a_mask_with_unknown_voxels_has_no_scores_by_object():
    ignored = torch.zeros(40, 40, dtype=torch.bool)
    ignored[6] = True
    scores = table_of(lesions(), ignored=ignored).summary(False)
    assert scores["mean"]["dice"] and scores["mean"]["false_objects"] is None and "objects" not in scores


def test_two_exact_halves_find_an_object_once():
    matching = Matching.of(*map(Objects.numbered, np.array([[[7, 7, 300, 300]], [[5, 5, 5, 5]]])), voxel=1, rank=2)
    assert [matching.scores()[f"{kind}_objects"] for kind in ("found", "false", "missed")] == [1, 1, 0]


@pytest.mark.parametrize("shape", [(60, 50), (24, 30, 20)])
@pytest.mark.parametrize("level", [1.5, 2.7, 9])
def test_matching_equals_a_comparison_of_all_pairs(shape, level):
    truth, noise = (ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1) for seed in (0, 1))
    masks = [each > level * each.std() for each in (truth + 0.3 * noise, truth)]
    ours, theirs = ([numbers == at for at in range(1, numbers.max() + 1)] for numbers in map(label, masks))
    ious = [(one & other).sum() / (one | other).sum() for one in ours for other in theirs]
    predicted, true = Objects.connected(*masks)
    matching = Matching.of(predicted, true, voxel=1, rank=len(shape))
    assert (predicted.count, true.count) == (len(ours), len(theirs))
    assert sorted(matching.ious[matching.ious > 0]) == sorted(iou for iou in ious if iou >= 0.5)
    assert all(np.array_equal(own, np.nonzero(each)) for own, each in zip(predicted.voxels(), ours, strict=True))


@pytest.mark.parametrize(("true_specks", "chosen"), [(0, {"lesion": 2}), (2, {}), (4, {})])
def test_a_least_size_is_chosen_only_where_it_helps_patients_that_did_not_choose_it(true_specks, chosen):
    large, with_speck = np.zeros((2, 20, 20), np.int16)
    large[2:8, 2:8] = with_speck[2:8, 2:8] = with_speck[15, 15] = 1
    table = table_of(*[(with_speck, with_speck if case < true_specks else large) for case in range(4)])
    assert choose_least_sizes(table) == chosen


def test_a_least_size_spares_the_dice_of_the_cases_that_have_the_class():
    empty, lesions, speck, blot = np.zeros((4, 30, 30), np.int16)
    lesions[2:10, 2:10] = lesions[20:23, 20:23] = speck[15, 15] = blot[25:29, 2:6] = 1
    # From 20 pixels, the object F1 would be best: it empties the healthy cases, and costs the others a lesion.
    assert choose_least_sizes(table_of(*[(lesions + speck, lesions), (blot, empty)] * 3)) == {"lesion": 2}


@pytest.mark.parametrize("name", ["lesion", "class_1"])
def test_two_sides_are_scored_on_the_same_cases_although_one_is_rightly_empty(name):
    truth = lesions()[1]
    one = table_of((truth, truth), (truth, 0 * truth), (0 * truth, 0 * truth))
    other = table_of((0 * truth, truth), *[(0 * truth, 0 * truth)] * 2, names=("background", name))
    for credits_empty, expected in {
        True: [[1, 0, None], [0, 1, None]],
        False: [[1, None, None], [0, None, None]],
    }.items():
        sides = paired([one.rows, other.rows], credits_empty)
        assert [table.case_scores(rows) for table, rows in zip((one, other), sides, strict=True)] == expected


@pytest.mark.parametrize("overlap", [False, True])
def test_the_step_drops_small_components_of_its_own_class_alone(overlap):
    mask = torch.zeros(1, 9, 9)
    mask[0, :3, :3], mask[0, 1, 1], mask[0, 5:7, 5], mask[0, 8, 8] = 1, 2, 2, 1
    expected = torch.where((mask == 2) & (torch.arange(9) == 1), 0, mask)
    mask, expected = (torch.cat([each == 1, each == 2]).float() if overlap else each for each in (mask, expected))
    names = ["organ", "lesion"] if overlap else ["background", "organ", "lesion"]
    (step,) = KeptComponents(least_sizes={"lesion": 12}, unit="mm²").added_to([], names, overlap)
    built = ConfigParser({"step": step}).get_parsed_content("step")
    assert torch.equal(
        built({"pred": MetaTensor(mask, affine=torch.diag(torch.tensor([2, 3, 7, 1.0])))})["pred"], expected
    )


def test_a_mean_is_shown_with_the_number_of_cases_that_it_is_over():
    scores = table_of(lesions(), lesions(), np.zeros((2, 9, 9), np.int16)).summary(False)
    assert tables.headline(scores).endswith("on 2 cases.") and tables.class_table(scores)[1][1].text == "2 of 3"
    assert "in neither mask" in tables.remarks(scores)[0]


def test_objects_under_a_microscope_are_shown_in_micrometres():
    scores = table_of(lesions(), affine=np.diag([0.001, 0.001, 1])).summary(False)
    scores |= {"units": {"hd95": "mm", "volume": "mm²", "true_volume": "mm²"}, "tolerance": 0.001}
    by_class, _, by_size = (
        {title.text: cell.text for title, cell in zip(*each[:2], strict=True)} for each in tables.tables(scores)
    )
    assert by_class["True volume (µm²)"] == "120.0" and float(by_class["HD95 (µm)"]) > 1
    assert by_size["Diameter (µm)"] == "2 to 4" and "The surface Dice allows 1 µm." in tables.remarks(scores)
