"""Put numbers and findings into words."""

import re
from collections.abc import Iterable, Mapping, Sequence


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def times(values: Iterable[float]) -> str:
    return "×".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)


def listed(values: Iterable[int], names: Mapping[int, str]) -> str:
    """Return `1 (liver), 2`, shortened where there are many."""
    texts = [f"{value} ({names[value]})" if value in names else str(value) for value in sorted(values)]
    return ", ".join(texts) if len(texts) <= 10 else f"{', '.join(texts[:6])}, ... {texts[-1]} ({len(texts)} values)"


def as_markdown(value: object) -> str:
    """Keep a text from acting as Markdown or HTML. An underscore within a word does neither."""
    return re.sub(r"([\\`*|<>\[\]&$~#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(value).split()))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
