"""Notice an option that takes one value and was given several, of which the parser keeps only the last."""

from collections import Counter
from contextvars import ContextVar
from typing import Any

from typer.core import TyperCommand

# Told once the command's work begins, as `bt train` may start itself again before that.
NOTICES: ContextVar[tuple[str, ...]] = ContextVar("notices", default=())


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
