"""Read a picture as a viewer shows it, at its full depth, and a mask that was saved as one."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.grid import TURNED, Scan
from bundle_trainer.data.limits import limit_picture, limit_voxels
from bundle_trainer.errors import InputError

_IN_COLOUR = (
    "it is in colour, but a mask holds one number a pixel. "
    "Save it in grey or with a palette, or name its colours in a labelmap.txt, as CVAT does."
)
# Nobody chooses greys below this to show classes in, so they are the values.
_DARK = 32
# JPEG's artefacts stay within this of black and white, but for the pixels along an edge.
_ARTEFACTS = 48
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION = 0x0112
_OTHER_COLOURS = ("CMYK", "YCbCr", "LAB")
# For each EXIF orientation: whether to swap rows and columns, and then the direction of each.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def is_grey(picture: Scan) -> bool:
    """Tell whether a picture's colours are all equal. The channel after them is transparency."""
    colours = picture.array[:3] if len(picture.array) >= 3 else picture.array[:1]
    return not picture.bands and all(np.array_equal(colours[0], colour) for colour in colours[1:])


def from_colours(mask: Scan) -> Scan:
    if len(mask.array) in (2, 4) and np.ptp(mask.array[-1]) and not np.ptp(mask.array[:-1], axis=(1, 2)).any():
        return replace(mask, array=mask.array[-1:])  # One colour, painted on a transparent layer.
    if not is_grey(mask):
        raise InputError(_IN_COLOUR)
    return replace(mask, array=mask.array[:1])


def from_palette(mask: Scan, palette: np.ndarray, format: str) -> Scan:
    """The indices are the classes, unless the palette is merely how a picture in grey was stored."""
    indices = mask.array[:1]
    used = np.flatnonzero(np.bincount(indices.ravel(order="K")))
    if format != "GIF" and used.max() < 2 and palette[:2].tolist() == [[255] * 3, [0] * 3]:
        return replace(mask, array=1 - indices)  # White is 1, as in the same picture with black first.
    colours = palette[used].astype(int)
    are_distinct = len(np.unique(colours, axis=0)) == len(used)
    if are_distinct and (colours == colours[:, :1]).all():
        greys = colours[:, 0]
        if format == "GIF" or (np.diff(greys) < 0).any() or 0 < greys.max() < _DARK:
            return replace(mask, array=palette[:, 0][indices])
    shown = {int(index): f"#{bytes(colour.tolist()).hex()}" for index, colour in zip(used, colours, strict=True)}
    return replace(mask, array=indices, palette=shown if are_distinct else {})


def from_jpeg(mask: Scan) -> Scan:
    """Return a mask of black and white as it was before compression. Other values cannot be told from artefacts."""
    if np.ptp(mask.array, axis=0).max() > _ARTEFACTS:
        raise InputError(_IN_COLOUR)
    grey = mask.array[len(mask.array) // 2]
    if not grey.any():
        return replace(mask, array=grey[None])
    if grey.max() == 1:
        note = "is a JPEG of 0 and 1, whose outlines compression moves. Export it again from its source, as PNG."
        return replace(mask, array=grey[None], notes={**mask.notes, "jpeg": note})
    if not _is_black_and_white(grey):
        raise InputError(
            "it is a JPEG with other greys than black and white, so its classes cannot be told from the artefacts of "
            "compression. Export it again from its source, as PNG."
        )
    note = "is a lossy JPEG, so it is read as 0 and 255, thresholded at 128. PNG would keep it exact."
    return replace(mask, array=(grey[None] >= 128) * np.uint8(255), notes={**mask.notes, "jpeg": note})


def _is_black_and_white(grey: np.ndarray) -> bool:
    """Greys may lie along the edges of what is white. A patch of grey, or a grey line by itself, is a class."""
    from scipy import ndimage

    white = grey > 255 - _ARTEFACTS
    if not white.any():
        return False
    if ndimage.minimum_filter((grey > _ARTEFACTS // 3) & (grey < 255 - _ARTEFACTS // 3), 4).any():
        return False
    middle = (grey > 2 * _ARTEFACTS) & ~white
    return not middle.any() or bool(ndimage.maximum_filter(white, 5)[middle].mean() > 0.9)


@dataclass(frozen=True)
class _Stored:
    """`pixels` has rows, columns and channels. With a `palette`, the first channel holds its indices."""

    pixels: np.ndarray
    format: str
    palette: np.ndarray | None = None
    orientation: int = 1
    bands: bool = False


def read_picture(path: Path, as_mask: bool = False) -> Scan:
    start = _start(path)
    stored = _read_tiff(path) if start[:4] in _TIFF_SIGNATURES else _read_other(path, _is_deep_png(start))
    pixels, notes = stored.pixels, {}
    if stored.orientation in _TURNS:
        swap, down, across = _TURNS[stored.orientation]
        pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
        notes[TURNED] = (
            f"is rotated as its EXIF orientation, {stored.orientation}, says. "
            "If its mask was drawn in a program that ignores that tag, remove the tag."
        )
    scan = Scan(pixels.astype(np.uint8).T if pixels.dtype == bool else pixels.T, notes=notes, bands=stored.bands)
    if as_mask and stored.palette is not None:
        return from_palette(scan, stored.palette, stored.format)
    if as_mask and stored.format in ("JPEG", "MPO"):
        return from_jpeg(scan)
    if as_mask:
        return scan if scan.bands else from_colours(scan)
    if stored.palette is None:
        return scan
    is_grey = (stored.palette == stored.palette[:, :1]).all()
    return replace(scan, array=stored.palette.T[: 1 if is_grey else 3, scan.array[0]])


def monai_misreads(path: Path, as_mask: bool, channels: int | None) -> str | None:
    """Say how `read_picture` differs from MONAI's reader on this file. `channels` are those that the network takes."""
    from PIL import Image

    with Image.open(path) as picture:
        if _orientation(picture) in _TURNS:
            return "rotated as its EXIF orientation says"
        if picture.mode == "P" or picture.format in ("GIF", "TIFF"):
            return "through its palette" if picture.mode == "P" else f"as the {picture.format} that it is"
        if picture.mode in _OTHER_COLOURS:
            return "in RGB"
        if as_mask and picture.format in ("JPEG", "MPO"):
            return "without the artefacts of JPEG"
        if picture.format == "PNG" and picture.mode.startswith("RGB") and _is_deep_png(_start(path)):
            return "with all its 16 bits"
        if channels in (1, 3) and len(picture.getbands()) > channels:
            return "without repeated colours or transparency"
    return None


def may_have_colours(png: Path) -> bool:
    return _start(png)[25:] in (b"\x02", b"\x03", b"\x06")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(26)


def _is_deep_png(start: bytes) -> bool:
    """Pillow keeps 16 bits only in a PNG of one channel."""
    return start.startswith(b"\x89PNG") and start[24:] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def _orientation(picture: Any) -> int:
    """`getexif` would decode a whole PNG. Viewers show a picture whose EXIF is broken, so this does too."""
    from PIL import Image

    if not picture.info.get("exif"):
        return 1
    exif = Image.Exif()
    try:
        exif.load(picture.info["exif"])
        return int(exif.get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1


def _read_other(path: Path, is_deep: bool = False) -> _Stored:
    from PIL import Image

    try:
        opened = Image.open(path)
    except Image.DecompressionBombError as error:
        raise InputError(f"it is too large ({str(error).partition(',')[0]}). Cut it into tiles.") from None
    with opened as picture:
        orientation, kind = _orientation(picture), str(picture.format)
        if kind != "MPO":  # A camera's further frames are previews.
            _require_one_page(getattr(picture, "n_frames", 1))
        if is_deep:
            import imagecodecs

            return _Stored(imagecodecs.png_decode(path.read_bytes()), kind, orientation=orientation)
        pixels = np.atleast_3d(np.asarray(picture.convert("RGB") if picture.mode in _OTHER_COLOURS else picture))
        palette = None
        if picture.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            colours = np.reshape(picture.getpalette("RGB") or [], (-1, 3))[:256]
            palette[: len(colours)] = colours
    return _Stored(pixels, kind, palette, orientation)


def _read_tiff(path: Path) -> _Stored:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        sizes = dict(zip(series.axes, series.shape, strict=True))
        limit_voxels(series.shape)
        limit_picture(series.shape)
        pages = np.prod([size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXSC"])
        _require_one_page(int(pages) * sum(each.shape == series.shape for each in file.series))
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise InputError(f"its compression, {name}, is not supported. Save it with another, such as LZW.")
        if np.add(page.dataoffsets, page.databytecounts).max() > file.filehandle.size:
            raise InputError("it is truncated. Copy or export it again.")
        shown = tifffile.PHOTOMETRIC(page.photometric).name
        is_jpeg = "JPEG" in getattr(page.compression, "name", "").split("_")
        if shown in ("SEPARATED", "CIELAB") or (shown == "YCBCR" and not is_jpeg):
            return _read_other(path)
        pixels = np.moveaxis(series.asarray(maxworkers=1), [series.axes.index(axis) for axis in "YX"], (0, 1))
        pixels = pixels.reshape(sizes["Y"], sizes["X"], -1)
        orientation, kind = int(page.tags.valueof(_ORIENTATION, 1)), "JPEG" if is_jpeg else "TIFF"
        if shown == "PALETTE" and page.colormap is not None:
            colours = page.colormap.T
            return _Stored(pixels, kind, (colours >> 8 if colours.max() > 255 else colours), orientation)
        bits, has_alpha = page.bitspersample, any(page.extrasamples)
    if shown == "MINISWHITE" and pixels.dtype.kind in "bu":
        pixels = ~pixels if pixels.dtype == bool else 2**bits - 1 - pixels
    if bits in (2, 4):
        pixels = pixels * (255 // (2**bits - 1))  # As in a PNG.
    count, last = pixels.shape[2], pixels[..., -1]
    # ITK calls the last of two or four channels transparency, whatever it holds.
    has_alpha = has_alpha and count in (2, 4) and (pixels.dtype == np.uint8 or last.min() == last.max())
    return _Stored(pixels, kind, None, orientation, bands=count not in (1, 3) and not has_alpha)


def _require_one_page(pages: int) -> None:
    if pages > 1:
        raise InputError(
            f"it has {pages} pages, but a picture has one. Save a volume as one TIFF stack, NIfTI or NRRD."
        )
