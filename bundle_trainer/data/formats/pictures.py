"""Read a picture as a viewer shows it, at its full depth."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.formats import picture_masks
from bundle_trainer.data.grid import TURNED, Scan
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.errors import InputError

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
            f"is turned as its EXIF orientation, {stored.orientation}, says. "
            "If its mask was drawn in a program that ignores that tag, remove the tag."
        )
    scan = Scan(pixels.astype(np.uint8).T if pixels.dtype == bool else pixels.T, notes=notes, bands=stored.bands)
    if as_mask and stored.palette is not None:
        return picture_masks.from_palette(scan, stored.palette, stored.format)
    if as_mask and stored.format in ("JPEG", "MPO"):
        return picture_masks.from_jpeg(scan)
    if as_mask:
        return scan if scan.bands else picture_masks.from_colours(scan)
    if stored.palette is None:
        return scan
    is_grey = (stored.palette == stored.palette[:, :1]).all()
    return replace(scan, array=stored.palette.T[: 1 if is_grey else 3, scan.array[0]])


def monai_misreads(path: Path, as_mask: bool, channels: int | None) -> str | None:
    """Say how `read_picture` differs from MONAI's reader on this file. `channels` are those that the network takes."""
    from PIL import Image

    with Image.open(path) as picture:
        if _orientation(picture) in _TURNS:
            return "turned as its EXIF orientation says"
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
        raise InputError(f"it is too large ({str(error).partition(',')[0]}). Tile it, or save it as TIFF.") from None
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
        raise InputError(f"it has {pages} pages, but a picture has one. Save a volume as NIfTI or NRRD.")
