import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

MUON = runpy.run_path(str(Path(__file__).parents[2] / "bundles" / "seg3d" / "scripts" / "muon.py"))


@pytest.mark.parametrize("shape", [(8, 4, 3, 3, 3), (64, 2, 2, 2, 2)])
@pytest.mark.parametrize("scale", [1e-4, 100])
def test_a_kernel_moves_along_its_gradient_with_all_singular_values_near_one(shape, scale):
    torch.manual_seed(0)
    kernel = torch.zeros(shape, requires_grad=True)
    kernel.grad = scale * torch.randn(shape)
    MUON["Muon"]([kernel], lr=0.2).step()
    left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    along = left.T @ -kernel.detach().flatten(1) @ right.T
    torch.testing.assert_close(along, along.diagonal().diag(), atol=1e-3, rtol=0)
    assert along.diagonal().min() > 0.65 and along.diagonal().max() < 1.25


def test_biases_and_the_output_layer_move_as_under_adam():
    torch.manual_seed(0)
    ours, image = torch.nn.Conv3d(8, 9, 1), torch.randn(2, 8, 3, 3, 3)
    theirs = copy.deepcopy(ours)
    for layer, kind in ((ours, MUON["Muon"]), (theirs, torch.optim.Adam)):
        optimizer = kind(layer.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            layer(image).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_kernels_move_alike_together_alone_and_in_either_layout():
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (8, 9, 2, 2), (40, 2, 3, 3), (40, 2, 3, 3), (1, 8, 3, 3), (8, 1, 3, 3)]
    alone = [torch.randn(shape, requires_grad=True) for shape in shapes]
    together = [each.detach().clone(memory_format=torch.channels_last).requires_grad_() for each in alone]
    optimizers = [MUON["Muon"](group, lr=0.1) for group in (together, *([each] for each in alone))]
    for _ in range(3):
        for scale, (one, other) in enumerate(zip(alone, together, strict=True), 1):
            one.grad = scale**3 * torch.randn_like(one)
            other.grad = one.grad.clone(memory_format=torch.channels_last)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-4)


def test_more_layers_of_the_same_shape_launch_no_more_kernels():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += not function.is_view
            return function(*arguments, **(options or {}))

    def launches(layers):
        network = torch.nn.Sequential(*(torch.nn.Conv2d(4, 4, 3, padding=1) for _ in range(layers)))
        network(torch.rand(1, 4, 5, 5)).sum().backward()
        (optimizer := MUON["Muon"](network.parameters(), lr=0.1)).step()
        with Counting() as counting:
            optimizer.step()
        return counting.count

    assert 15 < launches(20) == launches(2) < 40
