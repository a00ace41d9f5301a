"""Lay out a command's help in named panels. Typer's own panels take twice as long, and show Python's types."""

import inspect
from typing import Any

from bundle_trainer.cli.options import MOST_USED
from bundle_trainer.cli.repeats import RepeatNotingCommand
from bundle_trainer.settings.groups import GROUPS, OutputSettings

_PANEL_ORDER = ["Arguments", MOST_USED, *(group.panel for group in GROUPS)]


class PanelledCommand(RepeatNotingCommand):
    def format_usage(self, ctx: Any, formatter: Any) -> None:
        arguments = [_as_typed(each) for each in self.params if each.param_type_name == "argument"]
        formatter.write_usage(ctx.command_path, " ".join([*arguments, "[OPTIONS]"]))

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        """Keep the example on one line, so that it can be copied."""
        text, example = text_and_example(self)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(text)
        if example:
            formatter.write(f"\n  Example: {example}\n")

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for panel, rows in panels(self.get_params(ctx)).items():
            with formatter.section(panel):
                formatter.write_dl(rows)


def text_and_example(command: Any) -> tuple[str, str]:
    text, _, example = inspect.cleandoc(command.help).partition("Example: ")
    return text.strip(), " ".join(example.split())


def panels(parameters: list[Any]) -> dict[str, list[tuple[str, str]]]:
    """Return the rows of each panel: a parameter as it is typed, and its help."""
    rows: dict[str, list[tuple[str, str]]] = {panel: [] for panel in _PANEL_ORDER}
    for each in parameters:
        rows[_panel_of(each)].append((_as_typed(each), each.help or ""))
    return {panel: listed for panel, listed in rows.items() if listed}


def _panel_of(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return "Arguments"
    return OutputSettings.panel if "--help" in parameter.opts else parameter.rich_help_panel


def _as_typed(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar
    names = " / ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar}"
