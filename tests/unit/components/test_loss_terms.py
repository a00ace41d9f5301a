import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer

from bundle_trainer.components.losses import BoundaryLoss, LossSum, Term, WeightedCrossEntropyLoss
from bundle_trainer.components.maps import SignedDistanceMapd
from bundle_trainer.errors import InputError


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    label = torch.randint(3, (2, 1, 6, 7), generator=generator)
    maps = torch.stack([SignedDistanceMapd(num_classes=3)({"label": each})["distance"] for each in label])
    return torch.randn(2, 3, 6, 7, generator=generator), label, maps


def test_the_boundary_loss_is_the_mean_product_and_leads_to_the_label(batch):
    logits, label, maps = batch
    expected = (logits.softmax(1) * maps)[:, 1:].mean()
    for outputs, given in ((logits, maps), (logits, maps[:, 1:]), ([logits, 0], maps), (logits[:, None], maps)):
        assert BoundaryLoss()(outputs, given) == pytest.approx(expected)
    logits = torch.zeros_like(logits, requires_grad=True)
    BoundaryLoss(include_background=True)(logits, maps).backward()
    assert torch.equal(logits.grad.argmin(1, keepdim=True), label)
    with pytest.raises(InputError, match="2×3×6×7 but the distance maps are 2×3×6×5"):
        BoundaryLoss()(logits, maps[..., :5])


def test_weighted_cross_entropy_equals_torchs_for_weights_by_class(batch):
    logits, label, _ = batch
    by_class = torch.tensor([0.5, 2, 7])
    expected = torch.nn.functional.cross_entropy(logits, label[:, 0], by_class)
    assert WeightedCrossEntropyLoss()(logits, label, by_class[label]) == pytest.approx(expected)
    expected = torch.nn.functional.cross_entropy(logits, label[:, 0], ignore_index=0)
    assert WeightedCrossEntropyLoss(classes=[1, 2])(logits, label) == pytest.approx(expected)
    assert WeightedCrossEntropyLoss(classes=[1])(logits, label * 0) == 0


def test_the_weight_shifts_with_the_trainers_step():
    terms = [Term(lambda out, _: out * 0 + 100, [1, 0.2]), Term(lambda out, far: out * 0 + far, [0, 0.8], "far")]
    loss, network, seen = LossSum(terms), torch.nn.Linear(1, 1), []
    data = [{"image": torch.ones(1, 1), "label": torch.ones(1, 1), "far": torch.ones(1, 1)}] * 2
    optimizer = torch.optim.SGD(network.parameters())
    trainer = SupervisedTrainer("cpu", 2, data, network, optimizer, loss, train_handlers=[loss])
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: seen.append(trainer.state.output[0]["loss"]))
    trainer.run()
    assert seen == pytest.approx([80.2, 60.4, 40.6, 20.8])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: LossSum([{"loss": abs, "wieght": 1}]), "Did you mean weight"),
        (lambda: LossSum([{"loss": abs, "weight": [1, 2, 3]}]), "Give a number, or two"),
        (lambda: LossSum([Term(abs)])(torch.ones(1), torch.ones(1)), "among the train_handlers"),
        (lambda: LossSum([Term(abs, reads="distance")]).total(torch.ones(1), {"label": 1}), "has only label"),
        (lambda: LossSum([Term(abs, source="weak")]).attach(object()), "source weak, but there is none"),
    ],
)
def test_a_faulty_sum_is_explained(use, message):
    with pytest.raises(InputError, match=message):
        use()
