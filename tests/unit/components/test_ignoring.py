"""The loss and the metrics are those of the voxels that count."""

import pytest
import torch
from ignite.engine import Engine
from ignite.metrics import Accuracy
from monai import losses
from monai.handlers import ConfusionMatrix, HausdorffDistance, MeanDice, from_engine
from torch.nn import functional

from bundle_trainer.components.ignoring import KeptVoxelsLoss, score_kept_voxels
from bundle_trainer.data.labels import IGNORED
from bundle_trainer.errors import InputError
from bundle_trainer.scores.masks import MaskTable
from bundle_trainer.scores.objects import UNSCORED

EXCLUSIVE = {"to_onehot_y": True, "softmax": True}
LOSSES = {
    "dice": losses.DiceLoss(**EXCLUSIVE),
    "batch": losses.DiceCELoss(**EXCLUSIVE, batch=True, include_background=False),
    "cases": losses.DiceCELoss(**EXCLUSIVE),
    "sum": losses.DiceLoss(**EXCLUSIVE, reduction="sum"),
    "focal": losses.DiceFocalLoss(**EXCLUSIVE),
    "generalized": losses.GeneralizedDiceLoss(**EXCLUSIVE),
    "function": lambda outputs, label: functional.cross_entropy(outputs, label[:, 0].long()),
}


def batch():
    random = torch.Generator().manual_seed(1)
    outputs = torch.randn(2, 3, 8, 8, generator=random).requires_grad_()
    label, ignored = torch.randint(3, (2, 1, 8, 8), generator=random).float(), torch.zeros(2, 8, 8, dtype=torch.bool)
    ignored[:, 4:] = True
    return outputs, label, ignored


def with_gradient(value, outputs):
    return torch.cat([value.reshape(1), torch.autograd.grad(value, outputs)[0].flatten()])


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_loss_and_its_gradient_are_those_of_the_image_without_the_ignored_part(loss):
    outputs, label, ignored = batch()
    spoilt = outputs.masked_fill(ignored[:, None], torch.nan)
    found = with_gradient(KeptVoxelsLoss(loss).without(spoilt, label, ignored), outputs)
    torch.testing.assert_close(found, with_gradient(loss(outputs[:, :, :4], label[:, :, :4]), outputs))
    assert KeptVoxelsLoss(loss).without(outputs, label, ignored & False) == loss(outputs, label)


def test_deep_supervision_leaves_them_out_at_each_size():
    outputs, label, ignored = batch()
    loss, levels = losses.DeepSupervisionLoss(LOSSES["batch"]), [outputs, outputs[..., ::2, ::2] * 2]
    cut = loss([levels[0][:, :, :4], levels[1][:, :, :2]], label[:, :, :4])
    torch.testing.assert_close(KeptVoxelsLoss(loss).without(levels, label, ignored), cut)
    with pytest.raises(InputError, match="give smaller ones to a DeepSupervisionLoss"):
        KeptVoxelsLoss(lambda given, truth: loss(given, truth)).without(levels, label, ignored)


def test_a_stack_of_outputs_is_cut_as_one():
    outputs, label, ignored = batch()
    stack = torch.stack([outputs, outputs * 2], 1)

    def loss(given, truth):
        return sum(LOSSES["cases"](each, truth) for each in given.unbind(1))

    cut = loss(stack[..., :4, :], label[:, :, :4])
    torch.testing.assert_close(KeptVoxelsLoss(loss).without(stack, label, ignored), cut)


def test_what_is_wholly_ignored_adds_nothing():
    outputs, label, ignored = batch()
    ignored[0], loss = True, LOSSES["cases"]
    alone = loss(outputs[1:, :, :4], label[1:, :, :4])
    torch.testing.assert_close(KeptVoxelsLoss(loss).without(outputs, label, ignored), alone)
    assert not with_gradient(KeptVoxelsLoss(loss).without(outputs, label, ignored | True), outputs).any()


def smoothing(outputs, label):
    return LOSSES["dice"](outputs, label) + 0.01 * (outputs.roll(1, -1) - outputs).square().mean()


@pytest.mark.parametrize("loss", [losses.HausdorffDTLoss(**EXCLUSIVE), smoothing])
def test_a_loss_that_looks_at_neighbours_is_refused(loss):
    with pytest.raises(InputError, match=r"cannot leave out the ignored label.*--set"):
        KeptVoxelsLoss(loss).without(*batch())


def scored(predicted, truth, ignored=None):
    cases = [
        {"pred": one.contiguous(), "label": other.contiguous()} for one, other in zip(predicted, truth, strict=True)
    ]
    engine, pair = Engine(lambda *_: cases), from_engine(["pred", "label"])
    metrics = {
        "dice": MeanDice(output_transform=pair),
        "accuracy": Accuracy(output_transform=pair),
        "specificity": ConfusionMatrix(metric_name="specificity", output_transform=pair),
        "distance": HausdorffDistance(output_transform=pair),
    }
    for name, metric in metrics.items():
        metric.attach(engine, name)
    score_kept_voxels(engine)
    return engine.run([[{} if ignored is None else {IGNORED: ignored[at, None]} for at in range(len(cases))]]).metrics


def test_the_metrics_are_those_of_the_image_without_the_ignored_part():
    outputs, label, ignored = batch()
    predicted, truth = (functional.one_hot(each.long()).movedim(-1, 1) for each in (outputs.argmax(1), label[:, 0]))
    assert scored(predicted, truth, ignored) == pytest.approx(scored(predicted[:, :, :4], truth[:, :, :4]))
    ignored[0] = True
    assert scored(predicted, truth, ignored) == pytest.approx(scored(predicted[1:, :, :4], truth[1:, :, :4]))


def row(predicted, truth, ignored):
    table = MaskTable(["background", "box"], overlap=False, total=1)
    table.add("a", truth, predicted, truth, tolerance=1, ignored=ignored)
    return {metric: values["box"] for metric, values in table.rows[0].items() if metric != "case"}


def test_the_cut_along_ignored_voxels_is_no_surface():
    truth, predicted, ignored = torch.zeros(1, 40, 40), torch.zeros(1, 40, 40), torch.ones(40, 40, dtype=torch.bool)
    truth[:, :20], predicted[:, :24], ignored[1:-1, 10:14] = 1, 1, False
    expected = {"dice": 2 * 19 / (19 + 23), "hd95": 4, "surface_dice": 0, "volume": 92, "true_volume": 76}
    assert row(predicted, truth, ignored) == pytest.approx(expected | UNSCORED)
    ignored[18:22] = True
    assert row(predicted, truth, ignored)["hd95"] is None


def test_ignored_voxels_far_from_both_masks_change_no_score():
    truth, predicted, ignored = torch.zeros(1, 30, 30), torch.zeros(1, 30, 30), torch.zeros(30, 30, dtype=torch.bool)
    truth[:, :12, 3:15], predicted[:, 2:15, 4:13], ignored[25:] = 1, 1, True
    assert row(predicted.masked_fill(ignored, 1), truth, ignored) == pytest.approx(row(predicted, truth, None))
