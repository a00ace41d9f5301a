"""The types of the settings. Each reads a value as it is typed, or raises ValueError with what to type instead."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt

from bundle_trainer.settings.callback_specs import spelled

_REGION = re.compile(r"([^=]*[^=\s])\s*=\s*(\d+(?:\s*\+\s*\d+)*)(?:\s*:\s*(\d+))?")
# What begins the name of weights on the Hugging Face Hub.
ON_THE_HUB = "hf:"
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_BYTES_IN = {None: 1, "m": 2**20, "g": 2**30, "t": 2**40}
Count = Annotated[int, Gt(0)]
Index = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
Share = Annotated[float, Gt(0), Lt(1)]
TaskName = Literal[
    "segmentation",
    "exclusive-segmentation",
    "overlapping-segmentation",
    "instances",
    "classification",
    "findings",
    "measurement",
    "unknown",
]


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


@dataclass(frozen=True)
class _Read:
    """Pydantic's `BeforeValidator`, or with `after` its `AfterValidator`, without importing pydantic for help."""

    function: Callable[[Any], Any]
    after: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator, BeforeValidator

        validator = AfterValidator(self.function) if self.after else BeforeValidator(self.function)
        return validator.__get_pydantic_core_schema__(source, handler)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _undrawn(value: Any) -> tuple[str, ...]:
    kinds = {kind.lower() for kind in _comma_separated(value)}
    if not (kinds <= {"slices", "classes"} or kinds == {"none"}):
        raise ValueError("give slices, classes, both as slices,classes, or none")
    return tuple(sorted(kinds, reverse=True))


def _unlabelled(value: Any) -> Any:
    given = _listed(value)
    if not isinstance(given, list | tuple) or "none" not in given:
        return given
    if len(given) > 1:
        raise ValueError("give either none or the scans")
    return "none"


def _comma_separated(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(item).strip() for item in items]


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.expanduser().absolute()))


def _weights(path: Path) -> Path:
    return path if str(path).startswith(ON_THE_HUB) else _absolute(path)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("give a duration with its unit, such as 90s, 10m, 2h or 1h30m")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(part, text))


def _bytes(value: Any) -> Any:
    """Cards are sold in powers of two, whatever their unit says."""
    match = re.fullmatch(r"([\d.]+(?:e\+?\d+)?)\s*(?:([mgt])i?b?|b)", str(value).strip().lower())
    size = float(match[1]) * _BYTES_IN[match[2]] if match else value
    if not isinstance(size, int | float) or size < 2**30:
        raise ValueError("give at least 1G, with its unit, such as 24G")
    return size


def _config_file(name: Any) -> Any:
    """`Path` would drop the `./` that tells the user's own file from the bundle's of that name."""
    return Path(name).absolute() if isinstance(name, str) and name.startswith(("./", "../")) else name


def _assignments(value: Any) -> Any:
    """Turn `NAME=VALUE` texts into a mapping."""
    if isinstance(value, dict):
        return value
    items = _listed(value)
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and "=" in item for item in items):
        raise ValueError("write each one as NAME=VALUE")
    return {name.strip(): text for name, _, text in (item.partition("=") for item in items)}


def _label_map(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [pair for part in value.split(",") if part.strip() for pair in _each_in_range(part)]
    mapping = _assignments(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("map each value once")
    return mapping


def _each_in_range(pair: str) -> list[str]:
    if not (match := re.fullmatch(r"\s*(\d+)\.\.(\d+)\s*=(.*)", pair)):
        return [pair]
    if not 0 <= int(match[2]) - int(match[1]) < 2**16:
        raise ValueError("give a range from its lower end to its upper, over at most 65,536 values")
    return [f"{old}={match[3]}" for old in range(int(match[1]), int(match[2]) + 1)]


def _val_split(value: Any) -> Any:
    if value is None or value == "bundle":
        return value
    fault = ValueError("give a share below 1 such as 0.2, 0 for no validation, or `bundle` for the bundle's own")
    try:
        share = float(value)
    except (TypeError, ValueError):
        raise fault from None
    if share == -1:
        return "bundle"
    if not 0 <= share < 1:
        raise fault
    return share


def _classes(value: Any) -> Any:
    if isinstance(value, str) and value.strip() != "auto":
        value = int(value) if value.strip().isdecimal() else value.split(",")
    if isinstance(value, list | tuple):
        value = tuple(_comma_separated(value))
        if not value or not all(value) or len({name.casefold() for name in value}) < len(value):
            raise ValueError("name each class once, such as liver,tumour")
    elif value not in (None, "auto") and not (isinstance(value, int) and value >= 2):
        raise ValueError("give `auto`, the names, or a number of at least 2, which counts the background")
    return value


def _regions(value: Any) -> Any:
    """In Python and in a settings file, they may also be a mapping from each name to its values."""
    if isinstance(value, dict):
        lists = {name: each if isinstance(each, list | tuple) else [each] for name, each in value.items()}
        value = [f"{name}={'+'.join(map(str, each))}" for name, each in lists.items()]
    return None if value is None else spell_regions(read_regions(",".join(_comma_separated(value))))


def _channels(value: Any) -> Any:
    if value not in (None, "auto") and not (str(value).isdecimal() and int(value)):
        raise ValueError("give `auto` or a number of at least 1")
    return value


def _batch_size(value: Any) -> Any:
    if value in (None, "auto"):
        return value
    if not (number := re.fullmatch(r"\s*\+?0*([1-9][0-9]*)(\.0*)?\s*", str(value))):
        raise ValueError("give `auto` or a whole number greater than 0")
    return int(number[1])


def _keys(value: Any) -> Any:
    """Read `image,1` as a key and a position."""
    keys = _comma_separated(value)
    if not all(keys):
        raise ValueError("list keys or positions with commas between them, such as image,extra or 0,1")
    return tuple(int(key) if key.removeprefix("-").isdecimal() else key for key in keys)


def _labels(value: Any) -> Any:
    """One value stays a text, as stored runs have it."""
    if not isinstance(value, list | tuple):
        return value
    return tuple(value) if len(value) > 1 else next(iter(value), None)


def _callbacks(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _gpus(value: Any) -> Any:
    if value is None or value == "all":
        return value
    numbers = _comma_separated(value)
    if not numbers or not all(number.isdecimal() for number in numbers) or len(set(map(int, numbers))) < len(numbers):
        raise ValueError("list each GPU's number once, such as 0,1, or say `all`")
    return numbers


def _address(value: str) -> str:
    host, _, port = value.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError("give the first node and a free port as HOST:PORT")
    return value


Seconds = Annotated[Positive, _Read(_seconds)]
Bytes = Annotated[float, _Read(_bytes)]
Texts = Annotated[tuple[str, ...], _Read(_listed)]
Location = Annotated[Path, _Read(_absolute, after=True)]
Weights = Annotated[Path, _Read(_weights, after=True)]
Locations = Annotated[tuple[Location, ...], _Read(_listed)]
ConfigFiles = Annotated[tuple[Annotated[Path, _Read(_config_file)], ...], _Read(_listed)]
Overrides = Annotated[dict[str, Any], _Read(_assignments)]
NamedIds = Annotated[dict[str, str], _Read(_assignments)]
Labels = Annotated[str | tuple[str, ...] | None, _Read(_labels)]
LabelMap = Annotated[dict[int, int], _Read(_label_map)]
ValSplit = Annotated[float | Literal["bundle"] | None, _Read(_val_split)]
Classes = Annotated[Literal["auto"] | int | tuple[str, ...] | None, _Read(_classes)]
Undrawn = Annotated[tuple[str, ...], _Read(_undrawn)]
Unlabelled = Annotated[Literal["none"] | Locations, _Read(_unlabelled)]
Regions = Annotated[str | None, _Read(_regions)]
Channels = Annotated[Literal["auto"] | int | None, _Read(_channels)]
BatchSize = Annotated[Literal["auto"] | int | None, _Read(_batch_size)]
Keys = Annotated[tuple[int | str, ...], _Read(_keys)]
Callbacks = Annotated[tuple[Annotated[str, _Read(lambda given: spelled(given))], ...], _Read(_callbacks)]
Gpus = Annotated[tuple[int, ...] | Literal["all"] | None, _Read(_gpus)]
Address = Annotated[str, _Read(_address, after=True)]
