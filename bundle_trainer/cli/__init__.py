"""The `bt` command. Each command imports its work only when it runs, so that help is instant."""

import gc
import sys
from typing import Annotated

import typer

from bundle_trainer import __version__
from bundle_trainer.cli import cache, check, env, evaluate, export, inspect, new, predict, report, resume, runs, train

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)
for command in (train.train, resume.resume, new.new, check.check, inspect.inspect, cache.cache, env.env):
    app.command()(command)
for later in (evaluate.evaluate, predict.predict, export.export, report.report, runs.runs):
    app.command(rich_help_panel="After training")(later)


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

    Example: bt new seg3d my_bundle && bt train my_bundle --data dataset.json --epochs 50
    """


def main() -> None:
    if sys.argv[1:] in (["--help"], ["-h"]):
        app.rich_markup_mode = None  # A list of commands needs no panels, and importing them doubles the wait.
    try:
        app(prog_name="bt")
    finally:
        gc.freeze()  # Spares the exit a last search for garbage among torch's and MONAI's objects.
