"""Write `docs/options.md` from the commands' own help. A test fails when the page is out of date."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from bundle_trainer.cli import app

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
_OPENING = """\
# Options

What `bt COMMAND --help` says, for every command. `make docs` writes this page.
`bt --install-completion` teaches your shell these names.
"""


def _row(parameter: Any) -> str:
    is_option = parameter.param_type_name == "option"
    names = " / ".join([*parameter.opts, *parameter.secondary_opts]) if is_option else ""
    value = "" if is_option and parameter.is_flag else parameter.metavar or parameter.name.upper()
    cells = f"`{f'{names} {value}'.strip()}`", parameter.help or ""
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _section(name: str, command: Any) -> Iterator[str]:
    text, _, example = inspect.cleandoc(command.help).partition("Example: ")
    yield from (f"## bt {name}", "", text.strip(), "")
    if example:
        yield from (f"    {' '.join(example.split())}", "")
    panels: dict[str | None, list[Any]] = {}
    for parameter in command.params:
        panels.setdefault(parameter.rich_help_panel, []).append(parameter)
    for panel, parameters in panels.items():
        yield from (f"| {panel or 'Arguments'} | |", "|---|---|", *map(_row, parameters), "")


def page() -> str:
    commands = typer.main.get_group(app).commands
    return "\n".join([_OPENING, *(line for name, command in commands.items() for line in _section(name, command))])


if __name__ == "__main__":
    PAGE.write_text(page())
