"""Put the segments of a DICOM SEG or RTSTRUCT on an image's grid."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.formats import dicom
from bundle_trainer.data.formats.dicom_frames import Frame, frames_of, stored_pixels
from bundle_trainer.data.grid import LPS_TO_RAS, TOLERANCE, Scan, resample
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.errors import InputError
from bundle_trainer.extras import extra
from bundle_trainer.wording import plural, times

# A segment's name, its voxels on the image's grid, and whether it has voxels anywhere.
Segment = tuple[str, np.ndarray, bool]


def seg_segments(file: Path, image: Scan) -> Iterator[Segment]:
    header = dicom.read_header(file)
    frames = frames_of(file, header)
    names = {int(one.SegmentNumber): str(one.SegmentLabel) for one in header.SegmentSequence if one.SegmentNumber}
    volume = image.with_rank(3)
    if image.affine is None or not all(frame.is_placed for frame in frames):
        _require_one_picture(frames, volume)
        slices: list[int] | None = [0] * len(frames)
    else:
        slices = _slices_of(frames, volume)
    stored = stored_pixels(file, header)[..., 0]
    least = _least_drawn(header, stored)
    if slices is None:
        yield from _resampled(file, frames[0], names, image, least)
        return
    for number, name in names.items():
        voxels, is_drawn = np.zeros(volume.shape, bool), False
        for frame, index in zip(frames, slices, strict=True):
            plane = _drawn(frame, stored[frame.index], number, least)
            if plane is not None and plane.any():
                is_drawn = True
                if 0 <= index < volume.shape[2]:
                    voxels[..., index] |= _on_slice(plane, frame, volume, index)
        yield name, voxels.reshape(image.shape), is_drawn


def _segment_number(frame: Frame) -> int | None:
    return frame.group("SegmentIdentificationSequence").get("ReferencedSegmentNumber")


def _least_drawn(header: Any, stored: np.ndarray) -> float:
    """Some programs write a binary mask as a FRACTIONAL one of 0 and 1, and leave its maximum at 255."""
    if header.get("SegmentationType") != "FRACTIONAL" or (most := stored.max(initial=0)) <= 1:
        return 1
    if most < (half := header.MaximumFractionalValue / 2):
        raise InputError(
            f"it is FRACTIONAL, and its values reach only {most} of {header.MaximumFractionalValue}, so no voxel "
            "counts as drawn. Export it as BINARY."
        )
    return float(half)


def _drawn(frame: Frame, stored: np.ndarray, number: int, least: float) -> np.ndarray | None:
    """Return where a frame shows a segment, with its columns first."""
    kind = frame.header.get("SegmentationType")
    if kind == "LABELMAP":
        return np.equal(stored.T, number)
    if _segment_number(frame) != number:
        return None
    return least <= stored.T


def _require_one_picture(frames: Sequence[Frame], image: Scan) -> None:
    """Without positions, as on a radiograph, a SEG has its image's pixels."""
    if (*frames[0].shape, 1) != image.shape:
        raise InputError(
            f"its frames are {times(frames[0].shape)} and the image is {times(image.with_rank(2).shape)}, with no "
            "positions that relate them. Pair it with the picture on which it was drawn."
        )
    if len({_segment_number(frame) for frame in frames}) < len(frames):
        raise InputError("it was drawn on several pictures, but the image is one. Export a SEG for each.")


def _slices_of(frames: Sequence[Frame], image: Scan) -> list[int] | None:
    """Return the image's slice for each frame, or None if the SEG has slices of its own."""
    assert image.affine is not None and image.spacing
    measures = frames[0].group("PixelMeasuresSequence")
    if (spacing := measures.get("SpacingBetweenSlices")) and image.shape[2] > 1:
        thickness = min(abs(spacing), measures.get("SliceThickness") or np.inf)
        if thickness > 1.5 * image.spacing[2]:
            return None
    slices = []
    for frame in frames:
        corners = np.array([(x, y, 0, 1) for x in (0, frame.shape[0]) for y in (0, frame.shape[1])]).T
        heights = np.linalg.solve(image.affine, frame.affine @ corners)[2]
        slices.append(round(heights[0]))
        if np.abs(heights - slices[-1]).max() > TOLERANCE:
            return None
    return slices


def _on_slice(plane: np.ndarray, frame: Frame, image: Scan, index: int) -> np.ndarray:
    if image.affine is None or not frame.is_placed:
        return plane
    affine = image.affine.copy()
    affine[:, 3] = image.affine @ (0, 0, index, 1)
    affine[:, 2] = frame.affine[:, 2]
    target = Scan(np.broadcast_to(0, (1, *image.shape[:2])), affine)
    return resample(Scan(plane[None].astype(np.uint8), frame.affine), target).array[0] > 0


def _resampled(file: Path, frame: Frame, names: dict[int, str], image: Scan, least: float) -> Iterator[Segment]:
    segmentation = extra("highdicom", "DICOM SEG files").seg.segread(file)
    geometry, measures = segmentation.get_volume_geometry(), frame.group("PixelMeasuresSequence")
    # Empty frames are left out, so the distance between two says nothing of how thick they are.
    spacing = measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0
    if geometry is None or geometry.spacing[0] > (1 + TOLERANCE) * abs(spacing):
        raise InputError(
            "its frames neither lie on the image's slices nor form a regular volume. "
            "Pair it with the series on which it was drawn, or export it as NIfTI or NRRD."
        )
    limit_voxels(geometry.spatial_shape)
    for number, name in names.items():
        volume = segmentation.get_volume(segment_numbers=[number], rescale_fractional=False)
        voxels = (volume.array[..., 0] >= least).astype(np.uint8)
        placed = resample(Scan(voxels[None], LPS_TO_RAS @ volume.affine), image.with_rank(3))
        yield name, placed.array.reshape(image.shape), bool(voxels.any())


def rtstruct_segments(file: Path, image: Scan, doubts: dict[str, str]) -> Iterator[Segment]:
    """`doubts` gets a sentence for each segment whose contours partly overlap."""
    if image.affine is None or len(image.shape) != 3:
        raise InputError("an RTSTRUCT needs an image that is a volume with positions. Pair it with its DICOM series.")
    header = dicom.read_header(file)
    names = {int(roi.ROINumber): str(roi.ROIName) for roi in header.StructureSetROISequence}
    for roi in header.ROIContourSequence:
        name, voxels, lost = names[int(roi.ReferencedROINumber)], np.zeros(image.shape, bool), 0
        closed = [one for one in roi.get("ContourSequence", ()) if one.ContourGeometricType.startswith("CLOSED")]
        for (axis, index), polygons in _by_slice(closed, image).items():
            plane = np.moveaxis(voxels, axis, 0)[index]
            areas = [_inside(polygon, plane.shape) for polygon in polygons]
            plane ^= np.logical_xor.reduce(areas)
            lost += _partly_shared(areas)
        if lost and not any(one.ContourGeometricType.endswith("XOR") for one in closed):
            doubts[name] = (
                f"Contours of {name!r} partly overlap, in {plural(lost, 'voxel')}. Those count as outside, like a "
                "hole. If they are inside, merge the contours."
            )
        yield name, voxels, bool(closed)


def _by_slice(contours: Sequence[Any], image: Scan) -> dict[tuple[int, int], list[np.ndarray]]:
    """Return the polygons in voxels, by the axis across them and their index along it."""
    assert image.affine is not None
    to_voxels = np.linalg.solve(image.affine, LPS_TO_RAS)
    heights: dict[tuple[int, int], float] = {}
    polygons = defaultdict(list)
    for contour in contours:
        points = np.array(contour.ContourData, float).reshape(-1, 3) @ to_voxels[:3, :3].T + to_voxels[:3, 3]
        axis = 2 - int(np.ptp(points, axis=0)[::-1].argmin())
        if np.ptp(points[:, axis]) > 0.5:
            raise InputError("its contours do not lie in the image's slices. Pair it with its own series.")
        height = float(points[:, axis].mean())
        index = round(height)
        # Two contours of one plane make a hole. A contour of another plane in the same slice must not.
        if 0 <= index < image.shape[axis] and abs(heights.setdefault((axis, index), height) - height) < 0.1:
            polygons[axis, index].append(np.delete(points, axis, axis=1))
    return polygons


def _partly_shared(areas: Sequence[np.ndarray]) -> int:
    """Count the pixels that two areas share although neither is a hole in the other."""
    sized = [(area, np.count_nonzero(area)) for area in areas]
    lost = 0
    for (one, size), (other, other_size) in combinations(sized, 2):
        shared = int(np.count_nonzero(one & other))
        if shared < min(size, other_size) or size == other_size:
            lost += shared
    return lost


def _inside(polygon: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels whose centres lie within a polygon, by the even-odd rule."""
    start, end = polygon, np.roll(polygon, -1, axis=0)
    lines = np.arange(shape[1])
    edge, line = np.nonzero((start[:, 1:] <= lines) != (end[:, 1:] <= lines))
    slope = (end[edge, 0] - start[edge, 0]) / (end[edge, 1] - start[edge, 1])
    crossing = start[edge, 0] + (line - start[edge, 1]) * slope
    crossings = np.zeros((shape[0] + 1, shape[1]), np.int32)
    np.add.at(crossings, (np.clip(np.ceil(crossing), 0, shape[0]).astype(int), line), 1)
    return crossings.cumsum(axis=0)[:-1] % 2 == 1
