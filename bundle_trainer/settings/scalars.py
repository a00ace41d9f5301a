"""Tell what a typed word means where no field gives its type, as in `--set` and a callback's arguments."""

import re

TRUTH_VALUE = r"(?i:true|false)"
NUMBER = r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"


def read_scalar(text: str) -> bool | int | float | str | None:
    """Return the truth value, number or None that `text` spells, else the text itself, as for `007` or `off`."""
    if text.lower() in ("null", "none"):
        return None
    if re.fullmatch(TRUTH_VALUE, text):
        return text.lower() == "true"
    if re.fullmatch(NUMBER, text):
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    return text
