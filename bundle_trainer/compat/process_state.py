"""Put back what torch, NumPy and MONAI keep for the whole process, so that a caller in Python finds it as it was."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from monai.utils import misc

from bundle_trainer.compat.patching import replaced_attribute


@contextmanager
def own_generators() -> Iterator[None]:
    """Put the host's global generators back afterwards, as if the block had run in another process."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


@contextmanager
def as_found() -> Iterator[None]:
    """Undo whatever the block does to the seeds and to cuDNN's flags. `set_determinism` changes both."""
    cudnn = torch.backends.cudnn
    flags = {name: getattr(cudnn, name) for name in ("benchmark", "deterministic", "allow_tf32")}
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    with own_generators(), replaced_attribute(misc, "_seed", misc.get_seed()):
        try:
            yield
        finally:
            for name, value in flags.items():
                setattr(cudnn, name, value)
            torch.cuda.set_rng_state_all(on_gpus)
