"""The scores of findings and measurements, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from bundle_trainer.autoconfig.template.scripts.targets import FindingLoss, auc_of_findings
from bundle_trainer.components.columns import ColumnLoss
from bundle_trainer.scores.curves import Ranking, calibration_error
from bundle_trainer.scores.whole_images import FindingTable, MeasurementTable


def image():
    return torch.rand(1, 4, 4)


@pytest.mark.parametrize("seed", range(10))
def test_a_ranking_with_ties_has_scikit_learns_scores(seed):
    random = np.random.default_rng(seed)
    truth = np.arange(40) % 3 == 0
    chances = (random.random(40) * 0.7 + 0.3 * truth).round(1)
    ranking = Ranking(chances, truth)
    assert ranking.auc() == pytest.approx(metrics.roc_auc_score(truth, chances))
    assert auc_of_findings(torch.tensor(chances), torch.tensor(truth).float()) == pytest.approx(ranking.auc())
    assert ranking.average_precision() == pytest.approx(metrics.average_precision_score(truth, chances))
    false, true, _ = metrics.roc_curve(truth, chances)
    said = chances >= ranking.best_threshold()
    assert said[truth].mean() - said[~truth].mean() == pytest.approx(max(true - false))


def test_the_calibration_error_is_the_gap_within_each_tenth():
    chances, truth = np.array([0.25] * 4 + [1.0] * 4), np.array([1, 0, 0, 0, 1, 1, 0, 0])
    assert calibration_error(chances, truth, np.ones((1, 8))) == 0.25


def test_a_weight_counts_as_so_many_copies_of_a_case():
    random = np.random.default_rng(0)
    truth, weights = np.arange(40) % 3 == 0, random.integers(0, 4, (3, 40))
    chances = (random.random(40) * 0.7 + 0.3 * truth).round(1)
    ranking = Ranking(chances, truth)
    for own, auc, precision in zip(weights, ranking.auc(weights), ranking.average_precision(weights), strict=True):
        copies = Ranking(chances.repeat(own), truth.repeat(own))
        assert (auc, precision) == pytest.approx((copies.auc()[0], copies.average_precision()[0]))


def test_an_unknown_finding_is_in_no_score():
    table = FindingTable(["a", "b"], 4)
    for number, (chance, truth) in enumerate([(0.9, [1, 1]), (0.8, [1, -1]), (0.7, [0, -1]), (0.1, [0, 0])]):
        table.add(f"c{number}", image, [chance, chance], truth)
    scores = table.summary(intervals=False)
    assert scores["thresholds"] == pytest.approx({"a": 0.75, "b": 0.5})
    assert scores["classes"]["b"]["cases"] == 2 and scores["mean"]["specificity"] == 1


@pytest.mark.parametrize("loss", [FindingLoss(), ColumnLoss(torch.nn.BCEWithLogitsLoss(), skips_unknown=True)])
def test_an_unknown_finding_has_no_gradient(loss):
    logits, labels = torch.randn(2, 2, requires_grad=True), torch.tensor([[1.0, -1], [-1, 0]])
    loss(logits, labels).backward()
    assert torch.equal(logits.grad != 0, labels >= 0)


def test_measurements_have_scikit_learns_scores():
    truth, predicted = np.random.default_rng(0).normal(50, 10, (2, 30))
    table = MeasurementTable(["age"], 30)
    for number in range(30):
        table.add(f"c{number}", image, [predicted[number]], [truth[number]])
    assert table.summary(intervals=False)["mean"] == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(truth, predicted),
            "rmse": metrics.root_mean_squared_error(truth, predicted),
            "bias": predicted.mean() - truth.mean(),
            "r2": metrics.r2_score(truth, predicted),
        }
    )
