"""Paired differences, on seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.paired import differences, holm

TABLE = MaskTable(["organ"], overlap=True, total=0)


def difference(first, second, groups=None, resamples=99):
    groups = [None] * len(first) if groups is None else groups
    rows = (
        [{"dice": {"organ": dice}, "group": group} for dice, group in zip(each, groups, strict=True)]
        for each in (first, second)
    )
    return differences(TABLE, *rows, ["dice"], resamples)["dice"]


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
