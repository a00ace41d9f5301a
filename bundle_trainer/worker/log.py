"""Send all that the bundle and MONAI print or log to `train.log`."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from bundle_trainer.runs.events import Event, current_listener, listening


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
