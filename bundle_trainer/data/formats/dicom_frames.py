"""The frames of a DICOM file: where each lies, and its pixels."""

import tempfile
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.formats.dicom import is_dicom, is_image, read_header
from bundle_trainer.data.formats.readers import read_itk
from bundle_trainer.data.grid import lps_affine
from bundle_trainer.data.limits import limit_voxels
from bundle_trainer.errors import InputError
from bundle_trainer.extras import extra

_PIXEL_TAGS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PlanarConfiguration", "PhotometricInterpretation"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
)


@dataclass(frozen=True, eq=False)
class Frame:
    """One plane of pixels. A file of one slice has one frame."""

    file: Path
    header: Any
    index: int = 0

    @property
    def name(self) -> str:
        return self.file.name if frame_count(self.header) == 1 else f"frame {self.index + 1} of {self.file.name}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.header.Columns, self.header.Rows

    def group(self, sequence: str) -> Any:
        """Return what holds this frame's tags of one kind: its own group, the shared one, or else the header."""
        own = self.header.get("PerFrameFunctionalGroupsSequence") or ()
        for groups in (*own[self.index : self.index + 1], *(self.header.get("SharedFunctionalGroupsSequence") or ())):
            if groups.get(sequence):
                return groups.get(sequence)[0]
        return self.header

    @cached_property
    def position(self) -> np.ndarray | None:
        return _numbers(self.group("PlanePositionSequence").get("ImagePositionPatient"), 3)

    @cached_property
    def directions(self) -> np.ndarray | None:
        """The directions in which the index of columns and that of rows grow."""
        cosines = _numbers(self.group("PlaneOrientationSequence").get("ImageOrientationPatient"), 6)
        return cosines.reshape(2, 3) if cosines is not None and cosines.any() else None

    @cached_property
    def spacings(self) -> list[np.ndarray]:
        """Each size that the header gives the pixels, width first. The size in the patient comes first."""
        sizes = [self.group("PixelMeasuresSequence").get("PixelSpacing")]
        sizes += [self.header.get(tag) for tag in ("ImagerPixelSpacing", "NominalScannedPixelSpacing")]
        found = [size[::-1] for each in sizes if (size := _numbers(each, 2)) is not None and (size > 0).all()]
        return found or _ultrasound_spacing(self.header)

    @property
    def is_placed(self) -> bool:
        return self.position is not None and self.directions is not None and bool(self.spacings)

    @cached_property
    def affine(self) -> np.ndarray:
        """The place of a frame that has one. The third axis is 1 mm long."""
        assert self.position is not None and self.directions is not None
        return lps_affine(self.directions * self.spacings[0][:, None], self.position)


def frame_count(header: Any) -> int:
    return int(header.get("NumberOfFrames") or 1)


def frames_of(file: Path, header: Any) -> list[Frame]:
    limit_voxels([header.Columns, header.Rows, frame_count(header)])
    if frame_count(header) > file.stat().st_size:
        raise InputError(f"{file.name} is truncated. Copy or export it again.")
    return [Frame(file, header, index) for index in range(frame_count(header))]


@lru_cache(maxsize=2**18)
def lacks_spacing(path: str, changed: int) -> bool:
    """Tell whether a file is one DICOM picture whose pixels have no size. One that has `changed` is opened again."""
    try:
        if not is_dicom(Path(path)) or not is_image(header := read_header(Path(path))):
            return False
        return "Rows" in header and frame_count(header) == 1 and not Frame(Path(path), header).spacings
    except Exception:  # Reading it says what is wrong.
        return False


def stored_pixels(file: Path, header: Any) -> np.ndarray:
    """Return the numbers that a file stores, by frame, row, column and channel. Colours are RGB."""
    pydicom = extra("pydicom", "DICOM files")
    shape = (frame_count(header), header.Rows, header.Columns, header.get("SamplesPerPixel") or 1)
    dataset = pydicom.dcmread(file, force=True)
    if not (syntax := dataset.file_meta.get("TransferSyntaxUID")):
        syntax = dataset.file_meta.TransferSyntaxUID = _syntax_as_read(dataset)
    if syntax not in pydicom.uid.AllTransferSyntaxes or syntax in pydicom.uid.MPEGTransferSyntaxes:
        raise InputError(f"the encoding of {file.name}, {syntax.name}, is not supported. Export it uncompressed.")
    if not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise InputError(f"{file.name} is truncated, or has no pixels. Copy or export it again.")
    # SimpleITK mixes up the bytes of 16-bit colours under RLE, for which pydicom has a decoder of its own.
    if syntax.is_compressed and (shape[3] == 1 or syntax != pydicom.uid.RLELossless):
        return _decompressed(dataset).reshape(shape)
    if not syntax.is_compressed and "PixelData" in dataset:
        needed = pydicom.pixels.utils.get_expected_length(dataset)
        if len(dataset.PixelData or b"") < needed:
            raise InputError(f"{file.name} is truncated: its pixels need {needed:,} bytes. Copy or export it again.")
    return pydicom.pixels.pixel_array(dataset, allow_excess_frames=False).reshape(shape)


def shown_pixels(frame: Frame, stored: np.ndarray) -> np.ndarray:
    """Return a frame's stored numbers in their unit, with the lowest darkest, or as colours."""
    pixels, header = extra("pydicom", "DICOM files").pixels, frame.header
    shown = header.get("PhotometricInterpretation")
    if shown == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored[..., 0], header)[..., :3]
        return colours >> 8 * (colours.itemsize - 1)  # As ITK does, and on the scale of RGB files.
    if stored.shape[-1] > 1:
        return stored
    if shown == "MONOCHROME1":
        ends = -1 if header.get("PixelRepresentation") else 2**header.BitsStored - 1
        stored = -stored if stored.dtype.kind == "f" else ends - stored
    rescale = frame.group("PixelValueTransformationSequence")
    if rescale.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(stored, rescale)
    # Scanners leave these tags empty, which pydicom's function does not allow for.
    return stored * float(rescale.get("RescaleSlope") or 1) + float(rescale.get("RescaleIntercept") or 0)


def _decompressed(dataset: Any) -> np.ndarray:
    """SimpleITK has the decoders. It gets the pixels alone, since it would rescale and invert them by its own rules."""
    pydicom = extra("pydicom", "DICOM files")
    bare = pydicom.Dataset()
    bare.update({tag: dataset.get(tag) for tag in _PIXEL_TAGS if tag in dataset})
    if bare.get("SamplesPerPixel", 1) == 1:
        bare.PhotometricInterpretation = "MONOCHROME2"
    bare.add_new("PixelData", "OB", dataset.PixelData)
    bare.SOPClassUID, bare.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "1.2"
    bare.file_meta = pydicom.dataset.FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(Path(folder, "pixels.dcm"), enforce_file_format=True)
        return read_itk(Path(folder, "pixels.dcm")).array.T


def _syntax_as_read(dataset: Any) -> Any:
    uid = extra("pydicom", "DICOM files").uid
    is_implicit, is_little_endian = dataset.original_encoding
    if is_implicit:
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian


def _numbers(value: Any, count: int) -> np.ndarray | None:
    numbers = np.atleast_1d(np.array(value or (), float))
    return numbers if len(numbers) == count else None


def _ultrasound_spacing(header: Any) -> list[np.ndarray]:
    centimetres = 3
    sizes = {
        (abs(region.PhysicalDeltaX), abs(region.PhysicalDeltaY))
        for region in header.get("SequenceOfUltrasoundRegions") or ()
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == centimetres
        and region.get("PhysicalDeltaX")
        and region.get("PhysicalDeltaY")
    }
    return [10 * np.array(sizes.pop())] if len(sizes) == 1 else []
