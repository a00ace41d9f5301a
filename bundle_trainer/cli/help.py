"""The class of every command: it lays out its help in named panels, and notices an option that is given twice."""

import inspect
from collections import Counter
from contextvars import ContextVar
from typing import Any

from typer.core import TyperCommand

from bundle_trainer.cli.options import MOST_USED
from bundle_trainer.settings.groups import GROUPS, OutputSettings

# Told once the command's work begins, as `bt train` may start itself again before that.
NOTICES: ContextVar[tuple[str, ...]] = ContextVar("notices", default=())
_PANEL_ORDER = ["Arguments", MOST_USED, *(group.panel for group in GROUPS)]


class RepeatNotingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, typed = self.make_parser(ctx).parse_args(list(args))
        NOTICES.set(tuple(_notices(values, typed)))
        return super().parse_args(ctx, args)


def _notices(values: dict[str, Any], typed: list[Any]) -> list[str]:
    last = {}
    for option, count in Counter(typed).items():
        if count == 1 or option.multiple:
            continue
        value = values[option.name]
        if not option.is_flag:
            last[option.opts[0], count] = value
        elif option.secondary_opts:
            last[f"{option.opts[0]} or {option.secondary_opts[0]}", count] = (
                option.opts[0] if value else option.secondary_opts[0]
            )
    assignments = [text.partition("=") for text in values.get("set", ())]
    for id, count in Counter(id for id, _, _ in assignments).items():
        if count > 1:
            last[f"--set {id}", count] = [value for each, _, value in assignments if each == id][-1]
    return [f"{name} was given {count} times. The last, {value}, is used." for (name, count), value in last.items()]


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
