from types import SimpleNamespace

import pytest
import torch

from bundle_trainer import failures
from bundle_trainer.errors import TrainingError
from bundle_trainer.training.worker.loop import Losses


def feed(values, scaled, lag=0):
    state = SimpleNamespace(epoch=1, iteration=0, epoch_length=100)
    trainer = SimpleNamespace(state=state, data_loader=None, scaler=torch.GradScaler("cpu") if scaled else None)
    losses, read = Losses(), []
    losses.lag = lag
    for state.iteration, value in enumerate(values, 1):
        state.output = {"loss": torch.tensor(value)}
        losses.note(trainer)
        read.append(losses.read(trainer, now=False))
    return read


def test_the_odd_overflow_under_a_scaler_is_left_out_and_many_are_a_failure():
    assert feed([1.0, float("inf"), 2.0], scaled=True) == [[1.0], [], [2.0]]
    with pytest.raises(TrainingError, match=r"step 20(.|\n)*--no-amp"):
        feed([float("nan")] * 20, scaled=True)


def test_a_loss_that_is_read_late_still_names_its_own_step():
    assert feed([1.0, 2.0, 3.0], scaled=False, lag=1) == [[], [1.0], [2.0]]
    with pytest.raises(TrainingError, match="step 2"):
        feed([1.0, float("nan"), 3.0], scaled=False, lag=1)


@pytest.mark.parametrize(
    "text",
    [
        "unable to allocate shared memory(shm) for file </torch_12_34_0>: No space left on device (28)",
        "DataLoader worker (pid 7) is killed by signal: Bus error.",
    ],
)
def test_a_small_dev_shm_is_recognised(text):
    assert "--shm-size" in failures.loading_failure(RuntimeError(text), ["case"])
