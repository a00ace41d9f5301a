"""Read the size of a picture's pixels from the columns of its row, in the units that their titles name."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from bundle_trainer.data.formats.readers import MILLIMETRES
from bundle_trainer.data.names import PICTURES, file_format, main_path, plain

_UNIT, _PIXEL = r"(?P<unit>mm|cm|um|µm|μm|micron|micromet(?:er|re))s?", r"(?:pixel|px)s?"
_SIZES = (
    rf"(?:(?:original)?imager?)?(?:pixelsize|pixelspacing)(?P<axis>[xyz])?(?:in)?(?:{_UNIT})?(?P<last>[xyz])?",
    rf"spacing(?P<axis>[xyz])?(?:in)?(?:{_UNIT})?(?P<last>[xyz])?",
    rf"{_UNIT}per{_PIXEL}(?P<axis>[xyz])?",
    rf"(?P<inverse>{_PIXEL}per){_UNIT}(?P<axis>[xyz])?",
    r"(?P<microns>mpp)(?P<axis>[xy])?",
)
_ACROSS = re.compile(r"(slice(thickness|spacing|distance)|spacingbetweenslices)(in)?(mm)?")
_PAIR = re.compile(r"""[\[(]\s*['"]?([^\s,'"]+)['"]?[\s,]+['"]?([^\s,'"]+)['"]?\s*[\])]|(\S+)\\(\S+)""")
_BLANK = ("", "na", "n/a", "nan", "none", "null")


class _Title(NamedTuple):
    axis: str
    millimetres: float
    is_inverse: bool


def names_pixel_size(column: str) -> bool:
    return bool(_title(column) or _ACROSS.fullmatch(plain(column)))


def size_columns(fields: Mapping[str, Any]) -> list[str]:
    """Return the column for x, that for y, and perhaps that for the slices' distance. One column may serve both."""
    titled = {title.axis: key for key in fields if (title := _title(key))}
    if "[" in titled.get("x", "") and "y]" in fields:  # The comma of `Spacing[x,y]` has parted that title.
        titled["y"] = "y]"
    keys = [titled["x"], titled["y"]] if {"x", "y"} <= titled.keys() else [titled[""]] * 2 if "" in titled else []
    across = sorted((key for key in fields if _ACROSS.fullmatch(plain(key))), key=lambda key: "thick" in plain(key))
    keys += [*filter(None, [titled.get("z")]), *across][:1] if keys else []
    is_read = "spacing" in keys and not isinstance(fields["spacing"], str | int | float)
    return [] if is_read or any(str(fields[key]).lower() in _BLANK for key in keys) else keys


def sizes_in(fields: Mapping[str, Any], keys: list[str]) -> list[float]:
    """Return the sizes in mm along MONAI's axes, or nothing if a cell is no size."""
    cells, image = [str(fields[key]).strip() for key in keys], main_path(fields) or ""
    with suppress(ValueError, ZeroDivisionError, OSError):
        if keys[0] == keys[1] and (pair := _PAIR.fullmatch(cells[0])):
            rows, columns = filter(None, pair.groups())
            if float(rows) != float(columns) and "pixelspacing" not in plain(keys[0]):
                return []  # Only DICOM's name tells which comes first.
            cells[:2] = [rows, columns] if file_format(image) == ".npy" else [columns, rows]
        titles = (_title(keys[0] if key == "y]" else key) or _Title("z", 1, False) for key in keys)
        sizes = [
            title.millimetres * (1 / float(cell) if title.is_inverse else float(cell))
            for title, cell in zip(titles, cells, strict=True)
        ]
        return [size * factor for size, factor in zip(sizes, (*_shrunk_by(fields, keys[0], image), 1), strict=False)]
    return []


def _shrunk_by(fields: Mapping[str, Any], key: str, image: str) -> tuple[float, float]:
    """NIH's chest X-rays were resized, and their table has the spacing and the sides from before."""
    sides = [fields.get(title) for title in ("originalimage[width", "height]")]
    if not (plain(key).startswith("original") and all(sides) and file_format(image) in PICTURES):
        return 1, 1
    from PIL import Image

    with suppress(OSError), Image.open(image) as picture:  # The check names a faulty file.
        return float(str(sides[0])) / picture.width, float(str(sides[1])) / picture.height
    return 1, 1


@lru_cache(maxsize=4096)
def _title(column: str) -> _Title | None:
    spelled = plain(re.sub(r"/(?=[\s_]*(?:px|pixel|[mcuµμ]m))", " per ", column))
    if not (match := next(filter(None, (re.fullmatch(form, spelled) for form in _SIZES)), None)):
        return None
    parts = match.groupdict()
    unit = "um" if parts.get("microns") else parts["unit"] or ""
    return _Title(parts["axis"] or parts.get("last") or "", MILLIMETRES[unit], "inverse" in parts)
