import copy
import runpy
from pathlib import Path

import pytest
import torch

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
