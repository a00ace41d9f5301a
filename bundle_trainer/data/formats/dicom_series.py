"""Put DICOM frames together as one scan, whether they lie in one file or in many."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from bundle_trainer.data.formats.dicom import is_dicom, is_image, read_header
from bundle_trainer.data.formats.dicom_frames import Frame, frame_count, frames_of, shown_pixels, stored_pixels
from bundle_trainer.data.formats.readers import itk_affine, itk_reader
from bundle_trainer.data.grid import LPS_TO_RAS, TOLERANCE, Scan, lps_affine, same_place, unsheared
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.data.names import visible_files
from bundle_trainer.errors import InputError
from bundle_trainer.wording import first_few, plural, times

_SAME_POSITION_MM = 1e-3
# What may tell two images of one slice apart, each with the group that holds it in a multi-frame file.
_DIFFERENCES = {
    "EchoNumbers": "",
    "EchoTime": "",
    "EffectiveEchoTime": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "TemporalPositionIdentifier": "",
    "TemporalPositionIndex": "FrameContentSequence",
    "TriggerTime": "",
    "ImageType": "",
    "AcquisitionNumber": "",
}
Pixels = Callable[[Frame], np.ndarray]


def read_dicom(path: Path) -> Scan:
    """Read a folder of slices as a volume, or one file as what it holds."""
    pixels = _decoder()
    frames, notes = frames_in_order(path, pixels)
    if len(frames) == 1:
        return _plane(frames[0], pixels)
    if _is_film(frames):  # ITK knows where each kind keeps its spacing.
        return Scan(_stacked(frames, pixels), itk_affine(itk_reader(frames[0].file)))
    affine = _volume_affine(frames)
    return Scan(_stacked(frames, pixels), affine, (unsheared(affine),), notes)


def frames_in_order(path: Path, pixels: Pixels | None = None) -> tuple[list[Frame], dict[str, str]]:
    """Return the frame behind each slice of a scan, and a note on each kind that is left out."""
    frames, notes = _frames(path), dict[str, str]()
    if len(frames) == 1 or _is_film(frames):
        return frames, notes
    if (extras := [frame for frame in frames if _is_extra(frame)]) and len(extras) < len(frames):
        frames = [frame for frame in frames if not _is_extra(frame)]
        names = first_few([frame.name for frame in extras])
        notes["localizer"] = f"is read without its localizers and screen captures: {names}."
    if (count := len({frame.header.get("SeriesInstanceUID") for frame in frames})) > 1:
        raise InputError(f"it holds {count} DICOM series, but a scan is one. Give each series a folder.")
    _require_alike(frames)
    frames, repeats = _in_order(frames, pixels or _decoder())
    if repeats:
        same = f"{repeats[0][1].name}, which equals {repeats[0][0].name}"
        notes["repeated slices"] = f"is read without {plural(len(repeats), 'repeated slice')}, such as {same}."
    return frames, notes


def places_in_series(files: Sequence[Path]) -> tuple[list[int], float | None]:
    """Return each file's index, if all are slices of one volume, and their distance if only missing ones vary it."""
    try:
        if len(files) < 2 or not all(file.is_file() and is_dicom(file) for file in files):
            return [], None
        frames = [frame for file in files for frame in _frames(file)]
        _require_alike(frames)
    except InputError:
        return [], None
    places = np.array([frame.affine[:3, 3] @ frames[0].affine[:3, 2] for frame in frames])
    gaps, ranks = np.diff(np.sort(places)), places.argsort().argsort()
    series = {frame.header.get("SeriesInstanceUID") for frame in frames}
    if len(frames) > len(files) or len(series) > 1 or gaps.min() < _SAME_POSITION_MM:
        return [], None
    steps = np.rint(gaps / gaps.min()).astype(int)
    distance = float(gaps.sum() / steps.sum())
    if np.mean(steps == 1) < 0.5 or np.abs(gaps - steps * distance).max() > TOLERANCE * distance:
        return ranks.tolist(), None
    return np.cumsum([0, *steps])[ranks].tolist(), distance


def _is_film(frames: Sequence[Frame]) -> bool:
    """Tell a film, or an older kind of volume: one file whose frames have no places of their own."""
    return frames[0].file == frames[-1].file and not _has_own_place(frames[0])


def _frames(path: Path) -> list[Frame]:
    files = [file for file in visible_files(path) if is_dicom(file)] if path.is_dir() else [path]
    headers = {file: header for file in files if is_image(header := read_header(file))}
    if not headers:
        raise InputError("it holds no DICOM image. Name the folder with the slices of one series.")
    if broken := [file.name for file, header in headers.items() if "Rows" not in header or "Columns" not in header]:
        raise InputError(f"{broken[0]} is truncated or no DICOM image. Export the series again.")
    return [frame for file, header in headers.items() for frame in frames_of(file, header)]


def _decoder() -> Pixels:
    """Return a function that decodes a frame. A file of many frames is decoded once."""
    decoded: dict[Path, np.ndarray] = {}

    def pixels(frame: Frame) -> np.ndarray:
        if frame_count(frame.header) == 1:
            return shown_pixels(frame, stored_pixels(frame.file, frame.header)[0])
        if frame.file not in decoded:
            decoded[frame.file] = stored_pixels(frame.file, frame.header)
        return shown_pixels(frame, decoded[frame.file][frame.index])

    return pixels


def _has_own_place(frame: Frame) -> bool:
    return frame.is_placed and frame.group("PlanePositionSequence") is not frame.header


def _is_extra(frame: Frame) -> bool:
    kinds = [*(frame.header.get("ImageType") or ()), *(frame.group("CTImageFrameTypeSequence").get("FrameType") or ())]
    return "LOCALIZER" in kinds or ("SECONDARY" in kinds and not frame.is_placed)


def _plane(frame: Frame, pixels: Pixels) -> Scan:
    """Programs differ in which spacing and position they give a single picture, and so do their masks."""
    array = _stacked([frame], pixels)[..., 0]
    if not frame.spacings:
        return Scan(array)
    unplaced = [lps_affine(np.diag(spacing), [0, 0]) for spacing in (*frame.spacings, np.ones(2))]
    others = (*unplaced, *(LPS_TO_RAS @ affine for affine in unplaced))
    return Scan(array, frame.affine if frame.is_placed else unplaced[0], others)


def _require_alike(frames: Sequence[Frame]) -> None:
    if unplaced := [frame.name for frame in frames if not frame.is_placed]:
        raise InputError(
            f"{unplaced[0]} has no position, orientation or pixel spacing, so it is no slice of a volume. "
            "Move it out of the folder, or name each file as a case."
        )
    keys = [(frame.shape, *frame.affine[:3, :2].round(2).ravel().tolist()) for frame in frames]
    usual = frames[keys.index(Counter(keys).most_common(1)[0][0])]
    for frame in frames:
        moved = frame.affine.copy()
        moved[:, 3] = usual.affine[:, 3]
        if frame.shape != usual.shape or not np.allclose(frame.spacings[0], usual.spacings[0], rtol=1e-3):
            sizes = [f"{times(one.shape)} pixels of {times(one.spacings[0].tolist())} mm" for one in (frame, usual)]
            raise InputError(f"{frame.name} has {sizes[0]}, but {usual.name} has {sizes[1]}. Keep one kind of slice.")
        if not same_place(moved, usual.affine, usual.shape):
            facing = [one.group("PlaneOrientationSequence").ImageOrientationPatient for one in (frame, usual)]
            raise InputError(
                f"{frame.name} is oriented {facing[0]}, but {usual.name} is oriented {facing[1]}. "
                "Keep the slices of one orientation."
            )


def _in_order(frames: Sequence[Frame], pixels: Pixels) -> tuple[list[Frame], list[tuple[Frame, Frame]]]:
    """Return a frame for each position, along the slices' normal, and each repeated frame after its original."""
    normal = frames[0].affine[:3, 2]
    kept: list[Frame] = []
    repeats = []
    for frame in sorted(frames, key=lambda frame: float(frame.affine[:3, 3] @ normal)):
        if not kept or (frame.affine[:3, 3] - kept[-1].affine[:3, 3]) @ normal > _SAME_POSITION_MM:
            kept.append(frame)
        elif np.array_equal(pixels(frame), pixels(kept[-1])):
            repeats.append((kept[-1], frame))
        else:
            raise InputError(_two_images(kept[-1], frame))
    return kept, repeats


def _two_images(one: Frame, other: Frame) -> str:
    fault = f"{one.name} and {other.name} are different images at one position"
    remedy = "Give each volume a folder" if one.file != other.file else "Export each volume as a file"
    for tag, sequence in _DIFFERENCES.items():
        values = [(frame.group(sequence) if sequence else frame.header).get(tag) for frame in (one, other)]
        if values[0] != values[1]:
            return f"{fault}, with the {tag} {values[0]} and {values[1]}. {remedy}."
    return f"{fault}. {remedy}."


def _volume_affine(frames: Sequence[Frame]) -> np.ndarray:
    affine, positions = frames[0].affine.copy(), np.array([frame.affine[:3, 3] for frame in frames])
    gaps = np.diff(positions @ affine[:3, 2])
    usual = np.quantile(gaps, 0.5, method="lower")
    odd = int(np.abs(gaps - usual).argmax())
    if abs(gaps[odd] - usual) > TOLERANCE * usual:
        one, other = list(pairwise(frames))[odd]
        raise InputError(
            f"its slices are {usual:.3g} mm apart, but {one.name} and {other.name} are {gaps[odd]:.3g} mm apart. "
            "Restore any missing slice, or resample the series to even steps."
        )
    affine[:3, 2] = (positions[-1] - positions[0]) / (len(frames) - 1)
    indices = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T).T
    indices[:, 2] -= np.arange(len(frames))
    if (drift := np.abs(indices).max(axis=1)).max() > 0.5:
        raise InputError(
            f"{frames[drift.argmax()].name} lies {drift.max():.3g} voxels from its place in an even stack of slices. "
            "Resample the series onto one grid."
        )
    return affine


def _stacked(frames: Sequence[Frame], pixels: Pixels) -> np.ndarray:
    """Return channels, columns, rows and frames."""
    limit_voxels([*frames[0].shape, len(frames)])
    first = pixels(frames[0])
    array = np.empty((len(frames), *first.shape), np.float32)
    for place, frame in enumerate(frames):
        plane = pixels(frame) if place else first
        if plane.shape != first.shape:
            raise InputError(f"only one of {frames[0].name} and {frame.name} is in colour. Keep one kind of slice.")
        array[place] = plane
    return array.T
