"""Compare items down to their types and metadata."""

import numpy as np
import torch


def assert_same(found, expected, name=None):
    assert type(found) is type(expected), name
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected.keys() - {"id"}:
            assert_same(found[key], expected[key], key)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, name)
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected), name
        assert_same(vars(found), vars(expected))
    else:
        np.testing.assert_equal(found, expected)
