"""The `bt` command. Each command imports its work only when it runs, so that help is instant."""

import gc
import os
import sys
from typing import Annotated

import typer

from bundle_trainer import __version__
from bundle_trainer.cli import (
    cache,
    check,
    compare,
    env,
    evaluate,
    export,
    get,
    inspect,
    new,
    predict,
    report,
    resume,
    runs,
    sweep,
    train,
)
from bundle_trainer.cli.help import PanelledCommand

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
        # Left at None, these make Typer import pydantic before a command can show its help.
        "default_map": {"help": False, "install_completion": False, "show_completion": False},
    },
)
_TRAINING = (train.train, resume.resume, sweep.sweep)
_FOR_TRAINING = (new.new, get.get, check.check, inspect.inspect, cache.cache, env.env)
_AFTER_TRAINING = (evaluate.evaluate, compare.compare, predict.predict, export.export, report.report, runs.runs)
for command in (*_TRAINING, *_FOR_TRAINING, *_AFTER_TRAINING):
    app.command(cls=PanelledCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train and fine-tune MONAI bundles.

    Example: bt train --data scans --time-limit 10m
    """


def _fill_closed_streams() -> None:
    """Otherwise a file of the run would get a closed stream's number, and with it whatever a library prints."""
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        number = os.open(os.devnull, os.O_RDWR)  # The lowest that is free, which is this stream's.
        os.set_inheritable(number, True)
        setattr(sys, name, os.fdopen(number, "r" if name == "stdin" else "w", closefd=False))
    if "stdout" in closed:
        print("Warning: standard output is closed, so no result is shown.", file=sys.stderr)


def main() -> None:
    _fill_closed_streams()
    try:
        app(prog_name="bt")
    finally:
        gc.freeze()  # Spares the exit a last search for garbage among torch's and MONAI's objects.
