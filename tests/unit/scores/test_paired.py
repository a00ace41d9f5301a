"""Paired differences, on seeded simulations."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import stats

from bundle_trainer.evaluation.statistics import differences, holm
from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.whole_images import ClassTable, FindingTable, MeasurementTable

TABLE = MaskTable(["organ"], overlap=True, total=0)


def difference(first, second, groups=None, resamples=99, family=1):
    groups = [None] * len(first) if groups is None else groups
    rows = (
        [{"dice": {"organ": dice}, "group": group} for dice, group in zip(each, groups, strict=True)]
        for each in (first, second)
    )
    return differences(TABLE, *rows, {"dice": family}, resamples)["dice"]


def test_equal_models_differ_about_once_in_twenty_although_a_patients_cases_go_together():
    random, groups = np.random.default_rng(0), [f"p{number // 5}" for number in range(60)]
    trials = [0.8 + random.normal(0, 0.05, (2, 12)).repeat(5, 1) + random.normal(0, 0.01, (2, 60)) for _ in range(200)]
    assert 0.02 <= np.mean([difference(*trial, groups).p <= 0.05 for trial in trials]) <= 0.08
    assert np.mean([difference(*trial).p <= 0.05 for trial in trials[:40]]) > 0.2


def test_a_real_gain_has_about_the_interval_and_the_p_of_a_paired_t_test():
    random = np.random.default_rng(1)
    first = random.uniform(0.6, 0.9, 60)
    second = first + random.normal(0.008, 0.02, 60)
    found, expected = difference(first, second, resamples=4999), stats.ttest_rel(second, first)
    assert found.value == pytest.approx((second - first).mean())
    assert found.interval == pytest.approx(expected.confidence_interval(), abs=5e-4)
    assert found.p == pytest.approx(expected.pvalue, abs=0.01)


def test_no_change_and_one_patient_prove_nothing():
    assert difference([0.5, 0.7, 0.9], [0.5, 0.7, 0.9]).p == 1
    assert difference([0.5, 0.7], [0.9, 0.9], ["p", "p"]).p == 1


def test_holms_correction_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(("kind", "metric"), [(FindingTable, "auc"), (MeasurementTable, "r2")])
def test_the_order_of_one_sides_columns_changes_no_difference_interval_or_p(kind, metric):
    random = np.random.default_rng(0)
    truths = random.random((30, 2)) < [0.2, 0.7]
    outputs = [(0.3 * truths + random.random((30, 2))) * [0.2, 0.7] for _ in range(2)]

    def rows(side, order):
        table = kind([["a", "b"][at] for at in order], 0)
        for case, (own, true) in enumerate(zip(outputs[side][:, order], truths[:, order] * 1.0, strict=True)):
            table.add(f"c{case:02}", torch.zeros(1, 2, 2), own.tolist(), true.tolist())
        return table.summary(intervals=False)["cases"]

    same, swapped = (
        differences(kind(["a", "b"], 0), rows(0, [0, 1]), rows(1, order), {metric: 1}, resamples=199)
        for order in ([0, 1], [1, 0])
    )
    assert same == swapped and 0.01 < same[metric].p < 1


def test_a_clear_gain_survives_the_correction_for_a_hundred_trials_in_little_memory():
    random = np.random.default_rng(0)
    first = random.uniform(0.6, 0.9, 2500)
    second = first + random.normal(0.01, 0.02, 2500)
    tracemalloc.start()
    found = difference(first, second, resamples=1999, family=99)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 99 * found.p < 0.01 and peak < 50e6


def test_every_interval_holds_its_estimate_and_that_of_a_calibrated_model_reaches_zero():
    random, reached = np.random.default_rng(0), []
    for _ in range(10):
        table = ClassTable(["a", "b"], 0)
        for case, chance in enumerate(random.random(200)):
            table.add(f"c{case}", torch.zeros(1, 2, 2), [1 - chance, chance], int(random.random() < chance))
        scores = table.summary(intervals=True)
        assert all(low <= scores["mean"][metric] <= high for metric, (low, high) in scores["interval"].items())
        reached.append(scores["interval"]["calibration_error"][0] < 0.03)
    assert sum(reached) >= 8
