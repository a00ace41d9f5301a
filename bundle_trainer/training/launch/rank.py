"""What torchrun starts: one rank of a run, which reports to `bt` through files."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from bundle_trainer.errors import BtError, Interrupted, RankLost
from bundle_trainer.events import emit, file_listener, listening
from bundle_trainer.optimizations.process import import_quickly
from bundle_trainer.runs import Run
from bundle_trainer.training import signals
from bundle_trainer.training.worker.entry import execute


@dataclass(frozen=True)
class Scratch:
    folder: Path

    def ask_to_stop(self) -> None:
        (self.folder / "stop").touch()

    @property
    def asked_to_stop(self) -> bool:
        return (self.folder / "stop").exists()

    def mark_done(self, rank: int) -> None:
        (self.folder / f"done-{rank}").touch()

    @property
    def ranks_done(self) -> int:
        return len(list(self.folder.glob("done-*")))


def main(folder: str, events: str, scratch_folder: str, launcher: str, started: str) -> int:
    run, scratch, stop_signal = Run(Path(folder)), Scratch(Path(scratch_folder)), signals.StopSignal()

    def relay_stop() -> None:
        if scratch.asked_to_stop and not stop_signal.number:
            os.kill(os.getpid(), signal.SIGTERM)

    signals.die_with(int(launcher), relay_stop)
    if run.record.settings.speed != "off":
        import_quickly()
    rank = int(os.environ["RANK"])
    with listening(file_listener(Path(events), rank)):
        try:
            execute(run, float(started), stop_signal)
        except (BtError, Interrupted) as error:
            # torchrun reduces every exit code to 1, so the real one travels with the message.
            own = not isinstance(error, Interrupted | RankLost)
            emit("failure", str(error), rank=rank, exit_code=error.exit_code, own=own)
            return error.exit_code
    _finish_together(scratch, rank)
    return 0


def _finish_together(scratch: Scratch, rank: int) -> None:
    """Mark this rank's work as done, and wait for this machine's other ranks.

    Python can abort while it exits, under a thread of torch's. torchrun then ends all ranks, which must cost nothing.
    """
    scratch.mark_done(rank)
    while scratch.ranks_done < int(os.environ["LOCAL_WORLD_SIZE"]):
        time.sleep(0.02)


if __name__ == "__main__":
    code = main(*sys.argv[1:])
    if code:
        os._exit(code)  # An orderly exit would wait for ranks that may never answer.
