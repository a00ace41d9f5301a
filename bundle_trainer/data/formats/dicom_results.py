"""Write a model's segments as DICOM SEG or RTSTRUCT, in the study of their scan and with references to its images."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, BinaryIO

import numpy as np
from scipy import ndimage

from bundle_trainer import __version__
from bundle_trainer.data.formats.dicom_frames import Frame, frame_count
from bundle_trainer.data.formats.results import MADE_BY, Segments, one_line
from bundle_trainer.data.grid import LPS_TO_RAS
from bundle_trainer.errors import InputError
from bundle_trainer.extras import extra

_REACH = 0.48
_SIDES = ((1, 0), (-1, 0), (0, 1), (0, -1))
# A pixel, and the direction in which one of its sides faces.
_Side = tuple[int, int, int, int]
# These may be empty, but must be there. Programs that remove a patient's identity often delete them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName"),
)
_REFERRED_TO = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_SERIES_NUMBER, _LONG_STRING = 1000, 64


def outlines(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the corners of a polygon for each piece, in the pixels' own coordinates."""
    sides = _open_sides(np.pad(pixels, 1))
    waiting = set(sides)
    for start in sorted(sides):
        if start in waiting:
            yield np.array(list(_corners(start, sides, waiting))) - 1


def _open_sides(inside: np.ndarray) -> set[_Side]:
    sides: set[_Side] = set()
    for dx, dy in _SIDES:
        places = np.argwhere(inside & ~np.roll(inside, (-dx, -dy), (0, 1)))
        sides.update((x, y, dx, dy) for x, y in places.tolist())
    gaps, _ = ndimage.label(~inside, np.ones((3, 3)))
    for number, (columns, rows) in list(enumerate(ndimage.find_objects(gaps), 1))[1:]:  # The first is the outside.
        x, y = columns.start + int(np.argmax(gaps[columns, rows.start] == number)), rows.start - 1
        while inside[x - 1, y] and inside[x, y]:
            sides.update([(x - 1, y, 1, 0), (x, y, -1, 0)])
            y -= 1
    return sides


def _corners(start: _Side, sides: set[_Side], waiting: set[_Side]) -> Iterator[tuple[float, float]]:
    """Walk along the open sides until the first comes round again, and take each from those that are `waiting`."""
    side = start
    while side in waiting:
        waiting.remove(side)
        x, y, out_x, out_y = side
        on_x, on_y = -out_y, out_x
        if (x, y, on_x, on_y) in sides:
            yield x + _REACH * (out_x + on_x), y + _REACH * (out_y + on_y)
            side = x, y, on_x, on_y
        elif (ahead := (x + on_x, y + on_y, out_x, out_y)) in sides:
            side = ahead
        else:
            yield x + on_x + _REACH * (out_x - on_x), y + on_y + _REACH * (out_y - on_y)
            side = x + on_x + out_x, y + on_y + out_y, -on_x, -on_y


def write_seg(segments: Segments, frames: Sequence[Frame], file: BinaryIO) -> None:
    """`frames` has the source of each slice."""
    highdicom, codes = _libraries()[0], extra("pydicom.sr.codedict", "DICOM", "Writing").codes
    sources = _sources(frames, _REFERRED_TO)
    if len(sources) > 1 and any(frame_count(source) > 1 for source in sources):
        raise InputError("Its slices lie in several files of many frames, which one SEG cannot refer to. Export one.")
    for source in sources if len(sources) > 1 else ():  # An image may leave it empty, but a SEG may not.
        source.SliceThickness = source.get("SliceThickness") or f"{(segments.grid.spacing or (1,))[-1]:.6g}"
    # highdicom takes frames, rows, columns and then any layers.
    planes = (segments.layered() if segments.overlap else segments.painted(range(1, len(segments.names) + 1))).T
    if len(sources) == 1:
        in_order, planes = planes, np.zeros((frame_count(sources[0]), *planes.shape[1:]), planes.dtype)
        planes[[frame.index for frame in frames]] = in_order
    algorithm = highdicom.AlgorithmIdentificationSequence(
        name=_short(segments.model), family=codes.DCM.ArtificialIntelligence, version=__version__
    )
    described = [
        highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=_short(name),
            segmented_property_category=codes.SCT.Tissue,  # A class's name tells no code, so this is the most general.
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*colour),
        )
        for number, (name, colour) in enumerate(zip(segments.names, segments.colours, strict=True), 1)
    ]
    seg = highdicom.seg.Segmentation(
        sources, planes, "BINARY", described, omit_empty_frames=bool(planes.any()), **_new_series(segments)
    )
    seg.ContentDescription = MADE_BY
    seg.ContentCreatorName = None
    seg.save_as(file, enforce_file_format=True)


def write_rtstruct(segments: Segments, frames: Sequence[Frame], file: BinaryIO) -> None:
    highdicom, pydicom = _libraries()
    if len(frames) < 2 or not all(frame.is_placed for frame in frames):
        raise InputError("An RTSTRUCT needs a volume whose slices have positions. Use --format dicom-seg.")
    source = _sources(frames, (*_REFERRED_TO, "FrameOfReferenceUID"))[0]
    space, now = source.FrameOfReferenceUID, datetime.now()
    # In the default encoding, without explicit types, a contour may be longer than 64 KiB.
    structures = highdicom.SOPClass(
        source.StudyInstanceUID,
        sop_class_uid=pydicom.uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        **_new_series(segments),
    )
    structures.copy_patient_and_study_information(source)
    series = _item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=list(map(_reference, frames)))
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    numbers = range(1, len(segments.names) + 1)
    content = _item(
        OperatorsName=None,
        FrameOfReferenceUID=space,
        PositionReferenceIndicator=source.get("PositionReferenceIndicator"),
        StructureSetLabel="Automatic",
        StructureSetDescription=MADE_BY,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=space,
                ROIName=_short(name),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for number, name in zip(numbers, segments.names, strict=True)
        ],
        ROIContourSequence=list(map(_contours, numbers, segments.colours, segments.voxels(), [frames] * len(numbers))),
        RTROIObservationsSequence=[
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None)
            for number in numbers
        ],
    )
    structures.update(content)
    structures.save_as(file, enforce_file_format=True)


def _contours(number: int, colour: Sequence[int], voxels: np.ndarray, frames: Sequence[Frame]) -> Any:
    contours = []
    for index in np.flatnonzero(voxels.any((0, 1))).tolist():
        place = LPS_TO_RAS @ frames[index].affine
        for corners in outlines(voxels[..., index]):
            points = corners @ place[:3, :2].T + place[:3, 3]
            contours.append(
                _item(
                    ContourImageSequence=[_reference(frames[index])],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points),
                    ContourData=[f"{value:.9g}" for value in points.ravel()],
                )
            )
    drawn = {"ContourSequence": contours} if contours else {}
    return _item(ReferencedROINumber=number, ROIDisplayColor=list(colour), **drawn)


def _libraries() -> tuple[Any, Any]:
    return extra("highdicom", "DICOM", "Writing"), extra("pydicom", "DICOM", "Writing")


def _sources(frames: Sequence[Frame], needed: Sequence[str]) -> list[Any]:
    headers = {frame.file: frame.header for frame in frames}
    for file, header in headers.items():
        if missing := [tag for tag in needed if not header.get(tag)]:
            raise InputError(f"{file.name} has no {missing[0]} for a result to refer to. Use --format nifti.")
        header.decode()  # Its texts are to be written in UTF-8, whatever they were read in.
        for tag in _MAY_BE_EMPTY:
            header.setdefault(tag, "")
        header.PatientSex = header.PatientSex if header.PatientSex in ("M", "F", "O") else ""
    return list(headers.values())


def _new_series(segments: Segments) -> dict[str, Any]:
    highdicom = _libraries()[0]
    return {
        "series_instance_uid": highdicom.UID(),
        "series_number": _SERIES_NUMBER,
        "series_description": _short(f"{MADE_BY}: {segments.model}"),
        "sop_instance_uid": highdicom.UID(),
        "instance_number": 1,
        "manufacturer": "bundle_trainer",
        "manufacturer_model_name": _short(segments.model),
        "software_versions": __version__,
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def _reference(frame: Frame) -> Any:
    within = {"ReferencedFrameNumber": frame.index + 1} if frame_count(frame.header) > 1 else {}
    header = frame.header
    return _item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID, **within)


def _item(**values: Any) -> Any:
    item = _libraries()[1].Dataset()
    item.update(values)
    return item


def _short(text: str) -> str:
    return one_line(text).encode()[:_LONG_STRING].decode(errors="ignore").strip()
