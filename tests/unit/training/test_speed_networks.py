from unittest import mock

import pytest
import torch
from monai.data import MetaTensor
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet, SegResNet, UNet
from torch.nn import functional

from bundle_trainer.optimizations import layers
from bundle_trainer.training.speed import cpu

NETWORKS = {
    "residual": lambda: UNet(3, 1, 2, (8, 16), (2,), num_res_units=2, norm="batch", dropout=0.3),
    "norm last": lambda: UNet(3, 1, 2, (8, 16), (2,), norm="batch", act="relu", adn_ordering="ADN"),
    "flat": lambda: UNet(2, 1, 2, (8, 16), (2,), norm="batch", bias=False),
    "supervised deeply": lambda: DynUNet(
        3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], norm_name="batch", res_block=True, deep_supervision=True
    ),
}


def trained(name):
    """Return a network whose norms have statistics and weights of their own, and a batch for it."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    layers.reroute_layers(network)
    image = MetaTensor(torch.randn(2, 1, *[32] * (2 if name == "flat" else 3)) + 1, meta={"name": ["a", "b"]})
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    network(image)
    return network, {"image": image, "label": (image > 1).float()}


def evaluator_of(network, batch):
    inferer = SlidingWindowInferer(32, sw_batch_size=2)
    return SupervisedEvaluator("cpu", [batch], network, inferer=inferer, decollate=False)


def prediction(evaluator):
    evaluator.run()
    return evaluator.state.output["pred"]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_folded_network_predicts_as_the_stock_one_and_follows_its_weights(name):
    network, batch = trained(name)
    stock, ours, keys = evaluator_of(network, batch), evaluator_of(network, batch), list(network.state_dict())
    assert cpu.fold_for_validation(ours)
    for _ in range(2):
        found, expected = prediction(ours), prediction(stock)
        torch.testing.assert_close(found.as_tensor(), expected.as_tensor(), rtol=1e-4, atol=1e-4)
        assert found.meta["name"] == expected.meta["name"] and found.is_contiguous()
        next(network.parameters()).data.mul_(2)
    assert network.training and list(network.state_dict()) == keys
    with mock.patch.object(functional, "batch_norm", wraps=functional.batch_norm) as norm:
        prediction(ours)
    assert norm.called == (name == "norm last")


def test_unknown_networks_and_watched_layers_are_not_folded():
    network, batch = trained("residual")
    mirroring = NETWORKS["flat"]()
    mirroring.model[0].conv.padding_mode = "reflect"
    for other in (mirroring, SegResNet(), UNet(3, 1, 2, (8, 16), (2,), norm="instance")):
        assert not cpu.fold_for_validation(evaluator_of(other, batch))
    evaluator, seen = evaluator_of(network, batch), []
    cpu.fold_for_validation(evaluator)
    network.model[0].conv.unit0.adn.N.register_forward_hook(lambda *_: seen.append(1))
    prediction(evaluator)
    assert seen


def test_training_on_bare_tensors_gives_the_stock_weights_and_keeps_the_metadata():
    results = []
    for bare in (False, True):
        network, batch = trained("flat")
        loss, optimizer = DiceCELoss(to_onehot_y=True, softmax=True), torch.optim.SGD(network.parameters(), 0.1)
        trainer = SupervisedTrainer("cpu", 2, [batch], network, optimizer, loss, decollate=False)
        assert not bare or cpu.train_on_bare_tensors(trainer)
        trainer.run()
        results.append(network.state_dict())
        assert trainer.state.output["pred"].meta["name"] == ["a", "b"]
    torch.testing.assert_close(*results, rtol=0, atol=0)
