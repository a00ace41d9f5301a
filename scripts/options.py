"""Write `docs/options.md` from the commands' own help. A test fails when the page is out of date."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from bundle_trainer.cli import app
from bundle_trainer.cli.help import panels, text_and_example

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
_OPENING = """\
# Options

What `bt COMMAND --help` says, for every command. `make docs` writes this page.
`bt --install-completion` teaches your shell these names.
"""


def _section(name: str, command: Any) -> Iterator[str]:
    text, example = text_and_example(command)
    yield from (f"## bt {name}", "", text, "")
    if example:
        yield from (f"    {example}", "")
    for panel, rows in panels(command.params).items():
        yield from (f"| {panel} | |", "|---|---|")
        for typed, help in rows:
            yield f"| `{_cell(typed)}` | {_cell(help)} |"
        yield ""


def _cell(text: str) -> str:
    return text.replace("|", r"\|")


def page() -> str:
    commands = typer.main.get_group(app).commands
    return "\n".join([_OPENING, *(line for name, command in commands.items() for line in _section(name, command))])


if __name__ == "__main__":
    PAGE.write_text(page())
