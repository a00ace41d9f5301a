"""Read one case, and keep only the few numbers that the checks need."""

import hashlib
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from bundle_trainer.data import limits
from bundle_trainer.data.alignment import has_no_position, misfit
from bundle_trainer.data.checks.anatomy import Anatomy, measure_anatomy
from bundle_trainer.data.checks.mask_layout import MaskLayout, measure_layout, with_slices_between
from bundle_trainer.data.formats.pictures import is_grey
from bundle_trainer.data.formats.scans import NeedsImage
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.modalities import read_modalities
from bundle_trainer.data.names import PICTURES, file_format
from bundle_trainer.data.numbered import ObjectFacts, as_one_class
from bundle_trainer.data.structures import read_label, structures_drawn_twice
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra
from bundle_trainer.wording import times

_CHUNK = 2**17  # Voxels that stay in the processor's cache, so that several passes cost little more than one.
# Where an image is sampled. Steps of the golden ratio spread evenly, and fall in line with no row or slice.
_PLACES = np.sort(np.arange(2048) * (5**0.5 - 1) / 2 % 1)
_MOST_CHANNELS_SAMPLED = 16
_SOFT_TISSUE, _BONE, _DENSE = (-200, 150), 300, (850, 1200)


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class ChannelFacts(_Frozen):
    """From a sample of the voxels: the 0.5th and 99.5th percentile, and whether they look like a mask's.

    `soft_tissue` is the share that CT would show as fat or soft tissue, of those that are neither zero nor air, and
    `dense` the share at 850 to 1,200, where that tissue lies if 1,024 was added, unless it may be bone.
    `roughness` is the mean difference between neighbours, as a share of that between any two voxels: 1 for noise.
    """

    low: float
    high: float
    like_mask: bool
    soft_tissue: float = 0.0
    dense: float = 0.0
    roughness: float = 0.0


class ImageFacts(_Frozen):
    """`axes` tells which of left-right (0), back-front (1) and down-up (2) each axis follows.

    An `unplaced` image has the position and size that programs write when they know none.
    """

    shape: tuple[int, ...]
    channels: int
    spacing: tuple[float, ...] | None
    axes: tuple[int, ...] | None
    picture: bool
    grey: bool
    low: float
    high: float
    not_finite: int
    checksum: int
    sampled: tuple[ChannelFacts, ...]
    file_notes: dict[str, str] = {}
    unplaced: bool = False
    unoriented_checksum: int = 0

    @property
    def content(self) -> str | None:
        """Identify the voxels, whatever their file, format or number type. Runs store it. A blank image has none.

        The part after the bar stays the same when axes are flipped or reordered. Earlier runs have stored none.
        """
        if self.low == self.high:
            return None
        exact = f"{'x'.join(map(str, self.shape))} {self.low + 0.0!r} {self.high + 0.0!r} {self.checksum:08x}"
        return f"{exact}|{self.unoriented_checksum:016x}"


class MaskFacts(_Frozen):
    """`counts` holds the voxels of each whole value. `fraction` is a value that is not whole, if there is one."""

    channels: int
    counts: dict[int, int]
    fraction: float | None
    not_finite: int
    mismatch: str | None
    notes: tuple[str, ...]
    file_notes: dict[str, str] = {}
    palette: dict[int, str] = {}
    layout: MaskLayout = MaskLayout()
    # An array of the case seems to hold channels along one of its three axes.
    hides_channels: bool = False
    drawn_twice: tuple[tuple[str, str], ...] = ()
    objects: ObjectFacts = ObjectFacts()


class Facts(_Frozen):
    images: dict[str, ImageFacts] = {}
    mask: MaskFacts | None = None
    faults: tuple[str, ...] = ()
    anatomy: Anatomy | None = None


def measure(
    images: Mapping[str, list[str]],
    mask: Collection[str],
    segments: Mapping[str, int],
    align: bool,
    align_images: bool = False,
    with_anatomy: bool = False,
    numbered: bool = False,
) -> Facts:
    """Read the image fields and the mask of a case. The mask is compared with the first image."""
    found, faults = {}, []
    first: Scan | None = None
    for place, (key, files) in enumerate(images.items()):
        try:
            scan = read_modalities(files, align_images)
            found[key] = image_facts(scan, files)
            if place == 0:  # The check needs only its grid from here on, so let its voxels go.
                first = scan if with_anatomy else scan.without_voxels()
            del scan
        except MissingExtra:
            raise
        except InputError as error:
            faults.append(str(error))
    outline, anatomy = None, Anatomy() if with_anatomy else None
    try:
        if mask:
            scan, notes = read_label(mask, first, segments, align)
            scan, apart, objects = as_one_class(scan) if numbered else (scan, scan, ObjectFacts())
            arrays = any(file_format(file) == ".npy" for files in (mask, *images.values()) for file in files)
            outline = _mask_facts(scan, _mismatch(scan, first, arrays) if first else None, notes)
            outline = outline.model_copy(update={"objects": objects})
            if arrays and first and not outline.mismatch and _hides_channels(scan, first):
                outline = outline.model_copy(update={"hides_channels": True})
            if first and notes:  # Structures that overlap are noted.
                twice = tuple(structures_drawn_twice(mask, first, segments, align))
                outline = outline.model_copy(update={"drawn_twice": twice})
            if with_anatomy and first:
                whole = with_slices_between(scan, outline.layout.lone_axis) if outline.layout.lone_slices else apart
                anatomy = measure_anatomy(first, whole, list(outline.counts))
    except MissingExtra:
        raise
    except NeedsImage as error:
        faults = faults or [str(error)]  # An image that could not be read is the fault, and is listed already.
    except InputError as error:
        faults.append(str(error))
    return Facts(images=found, mask=outline, faults=tuple(faults), anatomy=anatomy)


def _hides_channels(mask: Scan, image: Scan) -> bool:
    if len(mask.shape) != len(image.shape):
        return 1 not in (*mask.shape, *image.shape)
    ends = (axis for axis in (0, -1) if len(mask.shape) == 3 and 1 < mask.shape[axis] <= 4)
    return any((np.count_nonzero(mask.array[0], axis=axis) == 1).all() for axis in ends)


def _mismatch(mask: Scan, image: Scan, arrays: bool) -> str | None:
    """An NPY file does not say whether its first or last axis holds channels, so allow for either."""
    for longer, shorter in ((image.shape, mask.shape), (mask.shape, image.shape)):
        if arrays and shorter in (longer[1:], longer[:-1]):
            return None
    if arrays and mask.shape != image.shape and mask.shape[:-1] == image.shape[:-1] and image.shape[-1] <= 4:
        return (
            f"the image is {times(image.shape)} and the label {times(mask.shape)}. If their last axes hold channels, "
            "save the label as one map of classes, and a file for each channel of the image."
        )
    return misfit(mask, image)


def image_facts(scan: Scan, files: Sequence[str], order: Literal["F", "K"] = "F") -> ImageFacts:
    """The `order` F gives equal scans equal checksums, and needs no copy in nearly any format. K never needs one."""
    low, high, not_finite, checksum, unoriented = np.inf, -np.inf, 0, 0, 0
    picture = len(files) == 1 and file_format(files[0]) in PICTURES and not scan.bands
    grey = picture and is_grey(scan)
    sampled: list[ChannelFacts] = []
    for channel in scan.array[:1] if grey else scan.array:
        flat = channel.ravel(order=order)
        if order == "F" and flat.size:
            unoriented = (31 * unoriented + _unoriented_checksum(channel)) % 2**64
        if len(sampled) < _MOST_CHANNELS_SAMPLED:
            sampled.append(_sample(flat).model_copy(update={"roughness": _roughness(channel)}))
        for start in range(0, flat.size, _CHUNK):
            with np.errstate(over="ignore"):
                chunk: Any = flat[start : start + _CHUNK].astype(np.float32, copy=False)
            checksum = zlib.crc32(chunk, checksum)
            least, most = float(chunk.min()), float(chunk.max())
            if not np.isfinite(most - least):
                finite = chunk[np.isfinite(chunk)]
                not_finite += chunk.size - finite.size
                least, most = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
            low, high = min(low, least), max(high, most)
    rank = len(scan.shape)
    return ImageFacts(
        shape=scan.shape,
        channels=len(scan.array),
        spacing=scan.spacing,
        axes=None if scan.affine is None else np.abs(scan.affine[:3, :rank]).argmax(axis=0).tolist(),
        picture=picture,
        grey=grey,
        low=low if low <= high else 0,
        high=high if low <= high else 0,
        not_finite=not_finite,
        checksum=checksum,
        unoriented_checksum=unoriented,
        sampled=tuple(sampled),
        file_notes=dict(scan.notes),
        unplaced=scan.affine is not None and np.allclose(scan.spacing or 0, 1) and has_no_position(scan),
    )


def _unoriented_checksum(channel: np.ndarray) -> int:
    """Hash the sums of the slices along each axis. Sums of the voxels' bits are exact in any order."""
    channel = channel.transpose(np.argsort(np.abs(channel.strides))[::-1])
    sums = [np.zeros(side, np.uint64) for side in channel.shape]
    step = max(1, _CHUNK // channel[0].size)
    for start in range(0, len(channel), step):
        with np.errstate(over="ignore"):
            bits = channel[start : start + step].astype(np.float32, copy=False).view(np.uint32)
        for axis, own in enumerate((sums[0][start : start + step], *sums[1:])):
            own += bits.sum(tuple(other for other in range(bits.ndim) if other != axis), np.uint64)
    either_way = sorted(min(own.tobytes(), own[::-1].tobytes()) for own in sums)
    return int.from_bytes(hashlib.blake2b(b"".join(either_way), digest_size=8).digest())


def _sample(flat: np.ndarray) -> ChannelFacts:
    places = (_PLACES * flat.size).astype(np.intp)
    values = np.sort(flat[places])
    if values[100] == values[-100]:  # Nearly all is background, so look at the rest.
        background, others = values[100], flat != values[100]
        if others.any():
            flat = flat[others]
            places = (_PLACES * flat.size).astype(np.intp)
            values = np.sort(np.concatenate([flat[places], np.full(20, background)]))
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    if not values.size:
        return ChannelFacts(low=0, high=0, like_mask=False)
    levels = 1 + np.count_nonzero(values[1:] != values[:-1])
    like_mask = 1 < levels <= 256 and values[0] >= -1 and bool((values.astype(float) % 1 == 0).all())
    if like_mask and levels > 8:
        # An image of 8 bits has as few values as a mask of many organs, but they change from voxel to voxel.
        drawn = places[~np.isin(flat[places], [values[0], values[values.size // 2]])]  # Either may be the background.
        like_mask = drawn.size > 0 and np.mean(flat[drawn] == flat[drawn - 1]) > 0.75
    cut = values.size // 200
    body = values[(values > _SOFT_TISSUE[0]) & (values != 0)]
    soft_tissue = np.count_nonzero(body < _SOFT_TISSUE[1]) / max(1, body.size)
    low, high = float(values[cut]), float(values[-1 - cut])
    count = np.count_nonzero((values > _DENSE[0]) & (values < _DENSE[1]))
    dense = float(count / values.size) if 2 * count > np.count_nonzero(values > _BONE) else 0.0
    return ChannelFacts(low=low, high=high, like_mask=bool(like_mask), soft_tissue=soft_tissue, dense=dense)


def _roughness(channel: np.ndarray) -> float:
    """Along the smoothest axis, which lies within a thick slice. Padding and extreme voxels do not count."""
    inner = [max(1, side - 1) for side in channel.shape]
    places = np.array(np.unravel_index((_PLACES * math.prod(inner)).astype(np.intp), inner))
    steps = np.eye(channel.ndim, dtype=np.intp)[np.greater(channel.shape, 1)]
    values = np.array([channel[tuple(places + step[:, None])] for step in (0 * steps[:1].sum(0), *steps)], float)
    values = values[:, np.isfinite(values).all(0)]
    values = values[:, (values != values.min(initial=np.inf)).all(0)]
    if values.shape[1] < 50 or len(values) < 2:
        return 0
    ordered = np.sort(values[0])
    values = values.clip(ordered[len(ordered) // 100], ordered[-1 - len(ordered) // 100])
    apart = np.abs(values[0] - np.roll(values[0], len(ordered) // 3)).mean()
    return float(np.abs(values[1:] - values[0]).mean(1).min() / apart) if apart else 0


def _mask_facts(scan: Scan, difference: str | None, notes: list[str]) -> MaskFacts:
    flat = scan.array.ravel(order="K")
    counts: dict[int, int] = {}
    fraction, not_finite, drawn = None, 0, 0
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK]
        if not (chunk := chunk[chunk != 0]).size:
            continue
        drawn += chunk.size
        if chunk.dtype.kind == "f":
            finite = np.isfinite(chunk)
            not_finite += chunk.size - int(np.count_nonzero(finite))
            whole = chunk == np.rint(chunk)
            if fraction is None and (odd := chunk[finite & ~whole]).size:
                fraction = float(odd[odd.size // 2])
            chunk = chunk[finite & whole]
        if len(counts) <= limits.LABEL_VALUES:
            for value, count in _tally(chunk):
                counts[int(value)] = counts.get(int(value), 0) + count
    if drawn < flat.size:
        counts[0] = flat.size - drawn
    return MaskFacts(
        channels=len(scan.array),
        counts=dict(sorted(counts.items())),
        fraction=fraction,
        not_finite=not_finite,
        mismatch=difference,
        notes=tuple(notes),
        file_notes=dict(scan.notes),
        palette=dict(scan.palette),
        layout=MaskLayout() if fraction is not None or not_finite else measure_layout(scan, list(counts)),
    )


def _tally(values: np.ndarray) -> list[tuple[int, int]]:
    if values.size and values.min() > 0 and values.max() <= limits.LABEL_VALUES:
        counts = np.bincount(values.astype(np.intp))
        found = np.flatnonzero(counts)
        counts = counts[found]
    else:
        found, counts = (part[: limits.LABEL_VALUES + 1] for part in np.unique(values, return_counts=True))
    return list(zip(found.tolist(), counts.tolist(), strict=True))
