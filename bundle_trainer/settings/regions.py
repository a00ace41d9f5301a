"""The text of `--regions`: overlapping classes, each a union of label values."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_REGION = re.compile(r"([^=]*[^=\s])\s*=\s*(\d+(?:\s*\+\s*\d+)*)(?:\s*:\s*(\d+))?")


@dataclass(frozen=True)
class Region:
    """`painted` is the value that a prediction holds for the region, where a later region does not cover it."""

    name: str
    values: tuple[int, ...]
    painted: int | None = None

    def __str__(self) -> str:
        text = f"{self.name}={'+'.join(map(str, self.values))}"
        return text if self.painted is None else f"{text}:{self.painted}"


def spell_regions(regions: Iterable[Region]) -> str:
    return ",".join(map(str, regions))


def read_regions(text: str) -> tuple[Region, ...]:
    """Raise ValueError with what to type instead."""
    regions = []
    for part in text.split(","):
        if not (match := _REGION.fullmatch(part.strip())):
            raise ValueError("give each region its name and its label values, as in whole=1+2+3,core=1+3")
        values = tuple(sorted({int(value) for value in match[2].split("+")}))
        regions.append(Region(match[1], values, int(match[3]) if match[3] else None))
    if any(0 in (*region.values, region.painted) for region in regions):
        raise ValueError("leave out 0, which is the background")
    if len({region.name.casefold() for region in regions}) < len(regions):
        raise ValueError("name each region once")
    if len({region.values for region in regions}) < len(regions):
        raise ValueError("give no two regions the same values")
    if len({region.painted is None for region in regions}) > 1:
        raise ValueError("give a value to paint, as in core=1+3:3, to every region or to none")
    return tuple(regions)
