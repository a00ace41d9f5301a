"""What every command shares: results on standard output, progress and errors on standard error, and exit codes."""

import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from bundle_trainer.cli.help import NOTICES
from bundle_trainer.cli.progress import Display, print_facts, print_prose
from bundle_trainer.errors import BtError, Bug, Interrupted, MetricMissed, OutOfMemory, TrainingError
from bundle_trainer.events import Event, listening, noting_warnings
from bundle_trainer.runs import Run


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Fall silent. Ctrl-C also ends the `tee` that reads us, and the run must still get to save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class _Results(io.FileIO):
    """Standard output. It keeps a failure for the command's end, as the work is worth more than its display."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or 0
        except BrokenPipeError:  # The reader wants no more.
            pass
        except OSError as error:
            self.failure = error
        return len(data)


class Output:
    """The frame around a command's work. It shows the events, and turns an error into a message and an exit code."""

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        # Under torchrun or srun, rank 0 speaks for all.
        several = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1
        self._silent = several and int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0) > 0
        self._run: Run | None = None
        self._printed = False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        # Whatever a library or a child process prints must not land between the results.
        self._results = _Results(os.dup(1), "w")
        self._stdout = io.TextIOWrapper(io.BufferedWriter(self._results), encoding="utf-8", errors="replace")
        self._stack.enter_context(self._stdout)
        os.dup2(2, 1)
        self._stack.callback(os.dup2, self._stdout.fileno(), 1)
        self._stack.callback(sys.stdout.flush)
        # Markup is off, because file names may hold brackets and colons.
        plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
        self.results = _Console(file=self._stdout, quiet=self.as_json or self._silent, **plain)
        self._errors = _Console(file=sys.stderr, **plain)
        self._display = Display(_Console(file=sys.stderr, quiet=self._silent, **plain))
        self._stack.enter_context(listening(self._listen))
        self._warnings = self._stack.enter_context(noting_warnings([]))
        for text in NOTICES.get():
            self._listen(Event("notice", text))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._stack:
            self._display.close()
            if isinstance(error, KeyboardInterrupt):
                error = Interrupted(signal.SIGINT)
            elif isinstance(error, OSError):
                error = TrainingError(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
            elif isinstance(error, MemoryError):
                error = OutOfMemory("The machine ran out of memory.")
            elif error is None and (failure := self._results.failure):
                self._run = None  # It is not the run that has failed.
                error = BtError(f"Cannot write to standard output: {failure.strerror}.")
            elif isinstance(error, Exception) and not isinstance(error, BtError | typer.Exit):
                traceback.print_exception(error)
                error = Bug.of(traceback.format_exception_only(error)[-1].strip())
            if isinstance(error, BtError | Interrupted):
                self._fail(error)
                raise typer.Exit(error.exit_code)

    def _listen(self, event: Event) -> None:
        if event.kind == "run":
            self._run = Run(Path(event.text))
        with suppress(OSError):  # The terminal has gone, or the disk under the log is full.
            self._display.show(event)

    def _fail(self, error: BtError | Interrupted) -> None:
        if isinstance(error, Interrupted):
            self._display.console.print(str(error), style="yellow")
        else:
            self._errors.print(f"Error: {error}", style="red")
            if self._run and not isinstance(error, MetricMissed):
                self._errors.print(f"The full log is in {self._run.log}")
                if self._run.checkpoints and self._run.status != "finished":
                    self._errors.print(f"If the options can stay, fix the cause and run: {self._run.command('resume')}")
        if isinstance(error, BtError) and error.details:
            self.document(error.details | {"error": str(error)})
        record = self._run.record.model_dump(mode="json") if self._run else {}
        # A run that was put back as it was has no error on record.
        is_recorded = record and isinstance(error, Interrupted | MetricMissed)
        self.document(record if is_recorded else record | {"error": str(error)})

    def document(self, content: Any) -> None:
        """With `--json`, print the command's one JSON document, with every warning so far."""
        if self.as_json and not self._printed and not self._silent:
            self._printed = True
            if isinstance(content, dict) and self._warnings:
                content = content | {"warnings": list(dict.fromkeys([*content.get("warnings", ()), *self._warnings]))}
            print(json.dumps(content, indent=2, default=str), file=self._stdout, flush=True)

    def clear_progress(self) -> None:
        self._display.close()

    def say(self, text: str, style: str | None = None) -> None:
        """Print a line of progress."""
        self._display.close()
        self._display.console.print(text, style=style)

    def prose(self, text: str, style: str | None = None) -> None:
        """Print sentences as a result."""
        self._display.close()
        print_prose(self.results, text, style)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[Any]], texts: int = 1) -> None:
        """Print a table as a result. The columns after the first `texts` are numbers."""
        self._display.close()
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for place, name in enumerate(header):
            table.add_column(name, justify="left" if place < texts else "right", overflow="fold")
        for row in rows:
            table.add_row(*map(str, row))
        self.results.width = self.results.width if self.results.is_terminal else 240
        self.results.print(table, soft_wrap=False)

    def facts(self, rows: Mapping[str, Any], title: str | None = None) -> None:
        """Print named values as a result."""
        self._display.close()
        if title:
            self.results.print(f"\n{title}", style="bold")
        print_facts(self.results, rows)
