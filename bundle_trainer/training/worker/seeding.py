"""Derive every random number from the run's seed and a position, never from what ran before."""

import hashlib
import random
from contextlib import ExitStack

import numpy as np
import torch


def derive(*position: object) -> int:
    """Return a 32-bit seed that is unrelated to the seed of any other position."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def choose_algorithms(deterministic: bool | None, cleanup: ExitStack) -> None:
    """Overrule the bundle, whose `set_determinism` neither selects deterministic kernels nor stays in force."""
    if deterministic is None:
        return
    cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic
    # Some 3D operations have no deterministic CUDA kernel. They warn in the log instead of ending the run.
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
