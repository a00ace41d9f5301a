"""Make the flags of a command from the settings' fields, and declare the few that are no setting."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any

import typer

from bundle_trainer.settings.commands import SETTINGS_OF
from bundle_trainer.settings.flags import flag
from bundle_trainer.settings.groups import FLAGS, GROUP_OF, BundleSettings, OutputSettings

MOST_USED = "Most used"
Command = Callable[..., None]


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def option(metavar: str, help: str, panel: str = MOST_USED) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


def switch(names: str, help: str, panel: str = MOST_USED) -> Any:
    return typer.Option(names, help=help, rich_help_panel=panel, show_default=False)


BundleFolder = Annotated[str, argument("BUNDLE", "The bundle's folder.")]
RunFolder = Annotated[str, argument("RUN", "The folder of a run, a cross-validation or a sweep.")]
NewFolder = Annotated[str, argument("DIR", "A new or empty folder.")]
Target = Annotated[str, argument("RUN_OR_BUNDLE", "A run, a cross-validation or a bundle.")]
Json = Annotated[bool, switch("--json", "Print one JSON document on standard output.", OutputSettings.panel)]
Mirror = Annotated[bool, switch("--mirror", "Average over the flips that training has used.")]
Force = Annotated[bool, switch("--force", "Go on where a result would be wrong, as after a failed proof.")]
Tolerance = Annotated[
    float | None, option("MM", "The tolerance of the surface Dice, in mm. Default: 1, or 0.001 for microscopy.")
]
Section = Annotated[str | None, option("train|val|test", "Take only this section, rows or folder of the data.")]
SettingsFile = Annotated[
    str | None, option("FILE", "The options of `bt train` as YAML. Flags win over it.", BundleSettings.panel)
]
PLAIN_SPEED = "off takes MONAI's own steps, for the same masks up to ties. max may round to bfloat16."
OTHER_WEIGHTS = "Other weights than the bundle's models/model.pt."


def takes_settings(
    command_name: str, *, most_used: Sequence[str] = (), reworded: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """Give a command a flag for each of its settings. Those that the user types arrive in its `**options`.

    Help lists `most_used` first, and the rest in the panels of their groups. `reworded` holds the help of a setting
    that means something else to this command than to `bt train`.
    """
    rest = {name: GROUP_OF[name].panel for name in SETTINGS_OF[command_name] if name not in most_used}
    panels = dict.fromkeys(most_used, MOST_USED) | rest
    flags = [_parameter(name, panel, (reworded or {}).get(name, FLAGS[name].help)) for name, panel in panels.items()]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**parsed: Any) -> None:
            untyped = [name for name in panels if parsed[name] in (None, [])]
            command(**{name: value for name, value in parsed.items() if name not in untyped})

        # Typer reads a command's parameters from its signature.
        declared = inspect.signature(command).parameters.values()
        own = [each.replace(kind=each.KEYWORD_ONLY) for each in declared if each.kind is not each.VAR_KEYWORD]
        call.__signature__ = inspect.Signature([*flags, *own])  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in (*flags, *own)}
        return call

    return decorate


def _parameter(name: str, panel: str, help: str) -> inspect.Parameter:
    """Values stay text, so that `Settings` alone decides what is valid."""
    declared = FLAGS[name]
    annotation: Any
    if declared.metavar is None:
        off_by_default = getattr(GROUP_OF[name], name) is False
        names = flag(name) if off_by_default else f"{flag(name)}/{flag(f'no_{name}')}"
        annotation = Annotated[bool | None, switch(names, help, panel)]
    elif declared.repeats:
        annotation = Annotated[list[str] | None, option(declared.metavar, help, panel)]
    else:
        annotation = Annotated[str | None, option(declared.metavar, help, panel)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
