"""Turn signals into a stop at a safe point, and tie a process's life to its parent's."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import FrameType

import psutil

from bundle_trainer.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM. Only the main thread can; in another one this does nothing."""
    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS if main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def raise_interrupted(number: int, frame: FrameType | None) -> None:
    raise Interrupted(number)


@dataclass
class StopSignal:
    """The first signal that asked this process to stop, or 0. Unless it is `deferred`, a signal raises at once."""

    number: int = 0
    deferred: bool = False

    def noting(self) -> AbstractContextManager[None]:
        """Note signals in this block. A scheduler may send SIGTERM by several routes, so only Ctrl-C counts twice."""
        owner = os.getpid()

        def note(number: int, frame: FrameType | None) -> None:
            if os.getpid() != owner:  # A loader worker that has only just been forked.
                return
            again = bool(self.number) and number == signal.SIGINT
            self.number = self.number or number
            if again or not self.deferred:
                raise Interrupted(self.number)

        return handling(note)


def serve(parent: int) -> None:
    """Make this process a worker: its parent decides when to stop, and it does not outlive that parent."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with(parent)


def die_with(pid: int, each_turn: Callable[[], None] | None = None) -> None:
    """End this process as soon as process `pid` has ended, even if that one was killed and could tell nobody."""

    def watch() -> None:
        try:
            parent = psutil.Process(pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                if each_turn:
                    each_turn()
                time.sleep(0.2)
        except psutil.NoSuchProcess:
            pass
        kill_tree(os.getpid())

    threading.Thread(target=watch, name="die-with-parent", daemon=True).start()


def kill_tree(pid: int) -> None:
    """Kill a process and its descendants, whatever sessions they have started."""
    try:
        root = psutil.Process(pid)
        processes = [*root.children(recursive=True), root]
    except psutil.NoSuchProcess:
        return
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue
