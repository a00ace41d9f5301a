import argparse
import os

import numpy as np
import pytest
import torch

from bundle_trainer.errors import InputError
from bundle_trainer.model.weights import load_weights


def small():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "state_dict": prefixed("model.", state),
            "args": argparse.Namespace(lr=1),
            "dice": np.float64(1),
        },
        lambda state: {
            "optimizer": {"state": {0: {"step": torch.ones(1)}}},
            "net": prefixed("module._orig_mod.", state),
        },
        lambda state: {"checkpoint": {"network_weights": prefixed("_orig_mod.module.", state)}, "scores": np.ones(2)},
    ],
)
def test_the_usual_containers_and_prefixes_are_unwrapped(tmp_path, wrap):
    source, target = small(), small()
    torch.save(wrap(source.state_dict()), tmp_path / "w.pt")
    assert not load_weights(tmp_path / "w.pt", target, 1.0).skipped
    assert torch.equal(target[2].weight, source[2].weight)


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"model": small().state_dict(), "extra": Runs()}, path), "could run code"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: path.touch(), "damaged"),
        (lambda path: torch.save([1, 2], path), "no named tensors"),
        (lambda path: torch.save({k: v * float("nan") for k, v in small().state_dict().items()}, path), "NaN"),
    ],
)
def test_a_file_that_is_no_weights_is_explained_and_never_run(tmp_path, write, message):
    write(tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path / "w.pt", small(), 0.5)
    assert not (tmp_path / "ran").exists()
