"""Show a run's events: bars on a terminal, plain lines in a log."""

import re
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.table import Table

from bundle_trainer.events import Event
from bundle_trainer.wording import duration

# In a log, a long epoch shows a sign of life this often.
_HEARTBEAT = 60
_TO_COPY = re.compile(r"(?:: |^ +)(?:bt|pip|hf|sbatch|--set) |\S{60}")


def _details(values: dict[str, Any], *parts: str) -> str:
    left = f"{duration(values['seconds_left'])} left" if values.get("seconds_left") else ""
    return "  ".join(filter(None, (*parts, left)))


def _number(name: str | None, value: Any) -> str:
    return f"{name} {value:.4f}" if isinstance(value, int | float) else ""


def print_prose(console: Console, text: str, style: str | None = None) -> None:
    """On a terminal, break lines between words. One that may hold a command or a path stays whole, to be copied."""
    for line in text.split("\n"):
        console.print(line, style=style, soft_wrap=not console.is_terminal or bool(_TO_COPY.search(line)))


def print_facts(console: Console, rows: Mapping[str, Any]) -> None:
    """Print named values in two columns. A list takes a line for each item."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        items = value if isinstance(value, list | tuple) else [value]
        text = "\n".join(str(item) for item in items if item is not None)
        table.add_row(name, text or "none")
    console.print(table, soft_wrap=False, width=None if console.is_terminal else 200)


class Display:
    def __init__(self, console: Console) -> None:
        self.console = console
        self._bars: Progress | None = None
        self._task = TaskID(0)
        self._score = ""
        self._last_line = time.monotonic()

    def show(self, event: Event) -> None:
        values = event.values
        match event.kind:
            case "notice" if "table" in values:
                print_facts(self.console, values["table"])
            case "notice":
                self._line(event.text)
            case "warning":
                self._line(f"Warning: {event.text}", "yellow")
            case "progress":
                self._bar(event.text, values["done"], values["total"], "")
            case "step":
                details = _details(values, _number("loss", values["loss"]), self._score)
                self._bar(f"Epoch {values['epoch']}/{values['epochs']}", values["step"], values["steps"], details)
            case "epoch":
                row = values["row"]
                score = _number(values["metric"], row.get(values["metric"]))
                self._score = score or self._score
                if values["best"]:
                    score += " (best)"
                parts = _number("loss", row["train_loss"]), score, duration(row["seconds"])
                self._line(f"Epoch {row['epoch']}/{values['epochs']}  {_details(values, *parts)}")

    def _line(self, text: str, style: str | None = None) -> None:
        print_prose(self.console, text, style)
        self._last_line = time.monotonic()

    def _bar(self, label: str, done: int, total: int | None, details: str) -> None:
        if not self.console.is_terminal:
            if time.monotonic() - self._last_line > _HEARTBEAT:
                self._line(f"{label}  {done}/{total or '?'}  {details}".rstrip())
            return
        if self._bars is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn()
            # Without a refreshing thread, which loader workers would be forked from under.
            self._bars = Progress(
                *columns,
                TextColumn("{task.fields[details]}", markup=False),
                console=self.console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._bars.add_task(label, total=total, details=details)
            self._bars.start()
        self._bars.update(self._task, description=label, completed=done, total=total, details=details, refresh=True)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
            self._bars = None
