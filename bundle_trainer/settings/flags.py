"""What a setting declares beside its type, from which its flag, its help and its documentation are made."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """How a setting is typed and explained. One without a `metavar` is a switch."""

    help: str
    metavar: str | None = None
    # It is typed once for each item. Other lists and mappings are typed once, with commas.
    repeats: bool = False
    # `bt resume` may change it.
    resumable: bool = False
    # A settings file gives it relative to that file.
    is_path: bool = False
    # What must follow the stored number when it is typed.
    unit: str = ""
    # The environment variable that stands in for it.
    variable: str | None = None


def flag(name: str) -> str:
    """Return the command-line spelling of a setting."""
    return "--" + name.replace("_", "-")
