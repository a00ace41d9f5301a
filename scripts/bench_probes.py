"""What watches every contender of the benchmark, from inside its process.

The probes hang on the optimizer. A handler on the trainer might read a batch's metadata, so `bt` would keep that.
"""

import json
import os
import time
from pathlib import Path
from typing import Any

_SECONDS = 3


def _note(text: str) -> None:
    with Path(os.environ["BENCH_STAMPS"]).open("a") as file:
        print(text, file=file)


def stamp_steps(trainer: Any) -> None:
    trainer.optimizer.register_step_post_hook(lambda *_: _note(json.dumps([trainer.state.epoch, time.time()])))


def note_memory(trainer: Any) -> None:
    trainer.optimizer.register_step_pre_hook(lambda *_: _note(Path("/proc/self/smaps_rollup").read_text()))


def time_batches(trainer: Any) -> None:
    """In place of training, draw whole epochs of batches on one core, and note how many come in a second."""

    def draw(*_: Any) -> None:
        import torch

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        sum(1 for _ in trainer.data_loader)
        started, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < _SECONDS:
            count += sum(1 for _ in trainer.data_loader)
        _note(str(count / spent))
        os._exit(0)

    trainer.optimizer.register_step_pre_hook(draw)
