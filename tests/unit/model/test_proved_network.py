"""A folded network gives torch's outputs, or is not used."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.nets import DenseNet, DynUNet, SegResNet, UNet
from torch import nn
from torch.nn import functional

from bundle_trainer.autoconfig.template.scripts.network import UNet as Planned
from bundle_trainer.autoconfig.template.scripts.pyramid import ResNetPyramid
from bundle_trainer.compat.torch import cpu_has_bfloat16
from bundle_trainer.events import listening
from bundle_trainer.optimizations.channels_last import Norms, convolution
from bundle_trainer.optimizations.proved_network import proved
from bundle_trainer.optimizations.winograd import winograd

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="It needs oneDNN.")
needs_bfloat16 = pytest.mark.skipif(not cpu_has_bfloat16(), reason="This processor has no bfloat16.")
seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
NETWORKS = {
    "residual": lambda: UNet(3, 1, 2, (8, 16, 16), (2, 2), num_res_units=2, norm="batch"),
    "instance norm": lambda: UNet(3, 1, 3, (8, 16), (2,), num_res_units=1),
    "dynamic": lambda: DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], res_block=True),
    "group norm": lambda: SegResNet(blocks_down=(1, 1), blocks_up=(1,)),
    "planned": lambda: Planned(3, 1, 3, (8, 16), [[1, 3, 3], [3] * 3], [[1] * 3, [2] * 3], "instance"),
    "planned slices": lambda: Planned(3, 1, 3, (8, 16), [[3, 3]] * 2, [[1, 1], [2, 2]], slice_axis=2, neighbours=1),
    "pretrained": lambda: ResNetPyramid(3, 1, 2, "basic", [1] * 4, [8] * 5, slice_axis=2),
    "classifier": lambda: DenseNet(3, 1, 2, 8, 4, (1, 1)),
}


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def off_by(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).abs().max() / expected.abs().max())


def quickest(network, image, in_bfloat16=False):
    """Return what is to run a network, and what was said of it."""
    events = []
    with listening(events.append):
        return proved(network.eval(), image, image.shape[2:], in_bfloat16), " ".join(each.text for each in events)


@pytest.mark.parametrize("in_bfloat16", [False, pytest.param(True, marks=needs_bfloat16)])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_that_is_proved_on_one_image_repeats_torch_on_others(name, in_bfloat16):
    network, other = NETWORKS[name](), torch.randn(3, 1, 16, 24, 12)
    network(other + 1)  # Batch norms get statistics.
    weights = {key: each.clone() for key, each in network.state_dict().items()}
    quick, said = quickest(network, torch.randn(1, 1, 16, 16, 16), in_bfloat16)
    found = quick(other)
    assert quick is not network and ("computes in bfloat16" in said if in_bfloat16 else not said)
    assert found.dtype == torch.float32 and found.is_contiguous()
    assert (1e-4 if in_bfloat16 else 0) <= off_by(found, network(other)) < (0.05 if in_bfloat16 else 2e-5)
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)


@seeded
@given(
    sides=st.lists(st.integers(3, 8), min_size=2, max_size=3),
    outputs=st.sampled_from([1, 2, 3, 4, 8, 18]),
    form=st.sampled_from([(3, 1, 1), (3, 1, 0), (3, 2, 1), (1, 1, 0), (2, 2, 0)]),
    transposed=st.booleans(),
    bias=st.booleans(),
    groups=st.sampled_from([1, 1, 2]),
    slope=st.sampled_from([None, 0.0, -0.3, 1.5]),
)
def test_every_kind_of_convolution_is_torchs(sides, outputs, form, transposed, bias, groups, slope):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{len(sides)}d")
    further = {"output_padding": form[1] - 1} if transposed else {}
    layer, x = kind(4, outputs * groups, *form, groups=groups, bias=bias, **further), torch.randn(2, 4, *sides)
    expected = layer(x) if slope is None else functional.leaky_relu(layer(x), slope)
    torch.testing.assert_close(convolution(layer, slope, torch.float32)(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 5, 3), (20, 1, 7), (12, 64, 64)])
def test_winograds_convolution_is_torchs(shape):
    layer, x = nn.Conv3d(32, 40, 3, padding=1), torch.randn(2, 32, *shape) + 1
    found = winograd(layer.weight, layer.bias, 0.1)(x.to(memory_format=torch.channels_last_3d))
    assert off_by(found, functional.leaky_relu(layer(x), 0.1)) < 2e-5
    assert off_by(convolution(layer, None, torch.float32)(x), layer(x)) < 2e-5


@pytest.mark.parametrize("shape", [(96, 96, 64), (63, 95, 97)])
@pytest.mark.parametrize(
    "norm", [nn.GroupNorm(2, 4), nn.InstanceNorm3d(4, affine=True), nn.BatchNorm3d(4, track_running_stats=False)]
)
def test_norms_keep_their_digits_on_a_large_window_that_is_mostly_air(norm, shape):
    """torch's own kernels for the channels last are off by a hundredth or more here."""
    x = torch.full((1, 4, *shape), 3.7313)
    x[:, :, :20] += torch.randn(4, 20, *shape[1:])
    norm.weight.uniform_(1, 2)
    with Norms():
        found = norm(x.to(memory_format=torch.channels_last_3d))
    assert off_by(found, norm(x)) < 2e-5


class Own(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.chain, self.call = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), forward

    def forward(self, x):
        return self.call(self.chain, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda chain, x: chain(x).view(len(x), -1),
        lambda chain, x: chain(x).as_strided((len(x), 9), (144, 1)),
        lambda chain, x: chain(x - x.mean()),
        lambda chain, x: functional.dropout(chain(x), training=True),
    ],
    ids=["views its features", "reads their memory", "mixes the batch", "draws"],
)
def test_a_network_that_the_folded_one_does_not_repeat_runs_as_it_is(forward):
    quick, said = quickest(network := Own(forward), torch.rand(1, 1, 8, 8), cpu_has_bfloat16())
    assert quick is network and "runs as it is" in said


def test_own_code_may_take_a_chain_apart_change_its_input_and_give_several_outputs():
    network = Own(lambda chain, x: {"inner": chain[0](x.mul_(2)), "further": [chain[:2](x), chain(x)]})
    quick, _ = quickest(network, image := torch.randn(1, 1, 300, 300))
    batch = torch.cat([image, -image, image + 1])
    assert quick is not network
    torch.testing.assert_close(quick(batch), network(batch.clone()))


def test_torch_takes_over_at_a_size_at_which_the_folded_network_fails():
    network = Own(lambda chain, x: chain(x).view(len(x), -1) if x.shape[2] > 8 else chain(x))
    quick, _ = quickest(network, torch.rand(1, 1, 8, 8))
    assert quick is not network and torch.equal(quick(larger := torch.rand(2, 1, 9, 9)), network(larger))


@needs_bfloat16
def test_float32_stays_where_bfloat16_loses_the_image():
    network = Own(lambda chain, x: chain[0](x + 5000) - chain[0](torch.full_like(x, 5000)))
    quick, said = quickest(network, image := 50 * torch.rand(1, 1, 8, 8), in_bfloat16=True)
    assert "computes in float32" in said and off_by(quick(image), network(image)) < 1e-4


def test_a_large_window_is_proved_on_its_middle_unless_the_network_takes_only_the_whole():
    image, seen = torch.rand(1, 1, 1100, 1000), []

    def forward(chain, x, sides=None):
        seen.append(x[0].clone())
        return chain(x.view(-1, 1, *(sides or x.shape[2:])))

    assert proved(network := Own(forward).eval(), image, (900, 1000), False) is not network
    assert all(torch.equal(each, image[0, :, 294:806, 244:756]) for each in seen[:2])
    assert (
        proved(fixed := Own(lambda *both: forward(*both, (900, 1000))).eval(), image, (900, 1000), False) is not fixed
    )


def test_an_image_that_the_network_refuses_proves_nothing():
    assert quickest(Own(lambda chain, x: chain(x)), torch.rand(1, 3, 8, 8)) == (None, "")


def test_a_network_that_is_still_learning_or_has_a_hook_is_left_alone():
    network = Own(lambda chain, x: chain(x))
    assert proved(network, torch.rand(1, 1, 8, 8), (8, 8), False) is network
    assert not network.chain[1].num_batches_tracked
    network.chain[1].register_forward_hook(lambda *_: None)
    assert quickest(network, torch.rand(1, 1, 8, 8)) == (network, "")
