from types import SimpleNamespace

import torch

from bundle_trainer.autoconfig.template.scripts.network import UNet
from bundle_trainer.settings import Settings
from bundle_trainer.training.worker.precision import set_precision


def gradient(network, forward):
    """Freed memory is filled with NaN first, since the faulty kernel reads what it has not written."""
    image = torch.randn(2, 16, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    for power in range(8, 22):
        torch.full((2**power,), torch.nan)
    return torch.autograd.grad(forward(image).square().mean(), next(network.parameters()))[0]


def test_a_thin_volume_has_its_true_gradient_in_bfloat16_on_the_cpu():
    torch.manual_seed(0)
    layer = torch.nn.Conv3d(16, 16, 3, padding=1).to(memory_format=torch.channels_last_3d)
    engine = SimpleNamespace(inferer=lambda image, network: network(image))
    set_precision([engine], Settings.gather(amp_dtype="bfloat16"), torch.device("cpu"))
    found = gradient(layer, lambda image: engine.inferer(image, layer))
    assert torch.allclose(found, gradient(layer, layer), atol=1e-3)


def test_the_planned_network_trains_a_thin_volume_in_float32():
    torch.manual_seed(0)
    network = UNet(3, 16, 2, [16], [[3, 3, 3]], [[1, 1, 1]], bfloat16_on="cpu")
    found, network.bfloat16_on = gradient(network, network), None
    assert torch.equal(found, gradient(network, network))
