"""Write DICOM objects tag by tag, as the standard describes them."""

from pathlib import Path

import imagecodecs
import numpy as np
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset

LPS = np.diag([-1.0, -1, 1, 1])
SERIES = "1.2.3.4"
ENCODINGS = {
    "raw": (uid.ExplicitVRLittleEndian, None),
    "implicit": (uid.ImplicitVRLittleEndian, None),
    "deflated": (uid.DeflatedExplicitVRLittleEndian, None),
    "rle": (uid.RLELossless, None),
    "jpeg-ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "jpeg-2000": (uid.JPEG2000Lossless, lambda one: imagecodecs.jpeg2k_encode(one, codecformat="j2k", mct=False)),
    "jpeg-lossless": (
        uid.JPEGLosslessSV1,
        lambda one: imagecodecs.jpeg8_encode(one, lossless=True, predictor=1, bitspersample=8 * one.itemsize),
    ),
}


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def save_dicom(path, pixels, kind=uid.CTImageStorage, shown="MONOCHROME2", bits=None, encoding="raw", **tags):
    """`pixels` has frames, if there are several, then rows and columns. None writes an object without any."""
    identity = {"SOPClassUID": kind, "SOPInstanceUID": uid.generate_uid(), "SeriesInstanceUID": SERIES}
    dataset = item(**identity | {"Modality": "CT", "StudyInstanceUID": "1.2.3"} | tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    syntax, encode = ENCODINGS[encoding]
    if pixels is not None:
        pixels = np.ascontiguousarray(pixels)
        dataset.set_pixel_data(pixels, shown, bits or 8 * pixels.itemsize)
    if encode:
        frames = pixels if "NumberOfFrames" in dataset else [pixels]
        dataset.PixelData = encaps.encapsulate([bytes(encode(frame)) for frame in frames])
        dataset["PixelData"].VR = "OB"
    elif encoding == "rle":
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def geometry(affine, index=0):
    """Return the tags that place one slice of a volume."""
    lps = LPS @ affine
    sizes = np.linalg.norm(lps[:3, :2], axis=0)
    return {
        "ImagePositionPatient": (lps @ (0, 0, index, 1))[:3].round(5).tolist(),
        "ImageOrientationPatient": (lps[:3, :2] / sizes).T.ravel().round(7).tolist(),
        "PixelSpacing": sizes[::-1].round(6).tolist(),
    }


def save_slices(folder, array, affine, name="{}.dcm", **tags):
    for index in range(array.shape[2]):
        save_dicom(Path(folder, name.format(index)), array[..., index].T, **geometry(affine, index) | tags)
    return Path(folder)


def frame_groups(affine, indices, **measures):
    """Return the groups of a multi-frame file whose frames are these slices."""
    tags = geometry(affine)
    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=tags["PixelSpacing"], **measures)],
        PlaneOrientationSequence=[item(ImageOrientationPatient=tags["ImageOrientationPatient"])],
    )
    positions = [geometry(affine, index)["ImagePositionPatient"] for index in indices]
    own = [item(PlanePositionSequence=[item(ImagePositionPatient=position)]) for position in positions]
    return {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own}


def save_seg(path, mask, affine=None, kind="BINARY", **measures):
    """Write a SEG of one segment, without its empty frames. Without an affine, it has no positions."""
    indices = [index for index in range(mask.shape[2]) if mask[..., index].any()]
    groups = {"PerFrameFunctionalGroupsSequence": [item() for _ in indices]}
    groups = groups if affine is None else frame_groups(affine, indices, **measures)
    for group in groups["PerFrameFunctionalGroupsSequence"] if kind != "LABELMAP" else ():
        group.SegmentIdentificationSequence = [item(ReferencedSegmentNumber=1)]
    frames = mask[..., indices].T.astype(np.uint8)
    pixels = np.where(frames, 140, 60).astype(np.uint8) if kind == "FRACTIONAL" else frames
    tags = {"Modality": "SEG", "SegmentationType": kind, "MaximumFractionalValue": 200}
    tags |= {"SegmentSequence": [item(SegmentNumber=1, SegmentLabel="box")], "SeriesInstanceUID": "1.2.3.5"}
    tags |= {"ReferencedSeriesSequence": [item(SeriesInstanceUID=SERIES)]}
    return save_dicom(path, pixels.squeeze(), uid.SegmentationStorage, **tags, **groups)


def palette_tags(colours):
    """Return the tags of a palette of 256 colours, which DICOM stores with 16 bits."""
    tags = {}
    for name, channel in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        tags[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{name}PaletteColorLookupTableData"] = (channel.astype("<u2") * 257).tobytes()
    return tags
