"""What watches every contender of the benchmark, from inside its process.

The probes hang on the optimizer. A handler on the trainer might read a batch's metadata, so `bt` would keep that.
"""

import json
import os
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

_SAMPLES, _SECONDS = 3, 1.5


def _note(text: str) -> None:
    with Path(os.environ["BENCH_STAMPS"]).open("a") as file:
        print(text, file=file)


def stamp_steps(trainer: Any) -> None:
    trainer.optimizer.register_step_post_hook(lambda *_: _note(json.dumps([trainer.state.epoch, time.time()])))


def time_batches(trainer: Any) -> None:
    """In place of training, draw whole epochs of batches on one core, and note how many come in a second."""

    def rate() -> float:
        started, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < _SECONDS:
            count += sum(1 for _ in trainer.data_loader)
        return count / spent

    def draw(*_: Any) -> None:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        _warming_up, *rates = (rate() for _ in range(1 + _SAMPLES))
        _note(str(median(rates)))
        os._exit(0)

    trainer.optimizer.register_step_pre_hook(draw)
