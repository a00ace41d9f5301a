"""Execute a run folder in this process, with all that the bundle and MONAI print or log in `train.log`."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from bundle_trainer.bundle.importing import import_from, one_bundle
from bundle_trainer.errors import Interrupted
from bundle_trainer.events import Event, current_listener, listening
from bundle_trainer.runs import Run
from bundle_trainer.training.signals import StopSignal


class _Log(io.FileIO):
    """A log that drops what it cannot write, so that a full disk is reported by the save that meets it."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            super().write(data)
        return len(data)


@contextmanager
def logging_to(path: Path, rank: int) -> Iterator[None]:
    stdout, stderr, listener = sys.stdout, sys.stderr, current_listener()

    def listen(event: Event) -> None:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            if listener:
                listener(event)

    log = io.TextIOWrapper(_Log(path, "a"), encoding="utf-8", errors="backslashreplace", write_through=True)
    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter(f"%(asctime)s rank {rank} %(name)s %(levelname)s %(message)s"))
    root = logging.getLogger()
    level, handlers = root.level, root.handlers
    root.handlers = [handler]
    root.setLevel(logging.INFO if rank == 0 else logging.WARNING)
    moved = {each: each.setStream(log) for each in _stream_handlers(stdout, stderr)}
    try:
        with log, redirect_stdout(log), redirect_stderr(log), listening(listen):
            yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
        for each in _stream_handlers(log):
            each.stream = moved.get(each) or stderr


def _stream_handlers(*streams: TextIO) -> list[logging.StreamHandler]:
    """MONAI's and torch's loggers hold on to the stream that was current when they were imported."""
    loggers = list(logging.root.manager.loggerDict.values())
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    return [each for each in handlers if type(each) is logging.StreamHandler and each.stream in streams]


def execute(run: Run, started: float, stop_signal: StopSignal, callback_objects: Sequence[Any] = ()) -> None:
    """Train to the end, or raise an error fit to show. `started` is when the command began, for `--time-limit`."""
    record = run.record
    rank = int(os.environ["RANK"]) if record.world_size > 1 else 0
    with stop_signal.noting(), logging_to(run.log, rank), chdir(record.directory), one_bundle(record.bundle):
        import monai.bundle

        from bundle_trainer import failures
        from bundle_trainer.training.worker.context import WorkerContext

        import_from(str(record.bundle))
        try:
            with WorkerContext(run, started, stop_signal, callback_objects).executing():
                monai.bundle.run(
                    config_file=[str(run.config_file)], meta_file=str(run.folder / "metadata.json"), logging_file=False
                )
        except (Exception, SystemExit) as error:
            logging.getLogger("bundle_trainer").exception("Training failed.")
            if stop_signal.number:  # The signal reached another process of the run first.
                raise Interrupted(stop_signal.number) from None
            has_begun = stop_signal.deferred  # Signals wait for a safe point from the start of training on.
            raise failures.explain(error, run, training=has_begun) from error
