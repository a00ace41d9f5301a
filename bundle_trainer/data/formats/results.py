"""A model's segments on a scan's grid, as the formats that name their segments take them."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from bundle_trainer.data.grid import LPS_TO_RAS, Scan

MADE_BY = "Made by an algorithm"


@dataclass(frozen=True)
class Segments:
    """`voxels` gives each segment's in turn, with three axes. `colours` are red, green and blue, from 0 to 255.

    Unless the segments `overlap`, `values` has the label value of each.
    """

    model: str
    names: Sequence[str]
    colours: Sequence[tuple[int, ...]]
    values: Sequence[int]
    overlap: bool
    grid: Scan
    voxels: Callable[[], Iterator[np.ndarray]]

    def painted(self, values: Sequence[int]) -> np.ndarray:
        """Return one mask in which each segment has its value."""
        mask = np.zeros(self.grid.shape, np.min_scalar_type(max(values)))
        for value, voxels in zip(values, self.voxels(), strict=True):
            mask[voxels] = value
        return mask

    def layered(self) -> np.ndarray:
        """Return a mask for each segment, along a first axis."""
        return np.stack(list(self.voxels())).view(np.uint8)


def write_seg_nrrd(segments: Segments, file: BinaryIO) -> None:
    """Write 3D Slicer's format. pynrrd would refuse a name that is not ASCII, and Slicer's own are UTF-8."""
    count, shape, layered = len(segments.names), segments.grid.shape, segments.overlap
    is_usable = len(set(segments.values)) == count and min(segments.values) > 0
    values = [1] * count if layered else segments.values if is_usable else range(1, count + 1)
    voxels = segments.layered() if layered else segments.painted(values)
    affine = np.eye(4) if segments.grid.affine is None else LPS_TO_RAS @ segments.grid.affine
    *steps, origin = (f"({','.join(map(repr, column))})" for column in affine[:3].T.tolist())
    lines = [
        "NRRD0004",
        f"type: {voxels.dtype.name}",
        f"dimension: {voxels.ndim}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, voxels.shape))}",
        f"space directions: {'none ' if layered else ''}{' '.join(steps)}",
        f"kinds: {'list ' if layered else ''}domain domain domain",
        "endian: little",
        "encoding: gzip",
        f"space origin: {origin}",
        f"MadeBy:={MADE_BY}: {one_line(segments.model)}",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
    ]
    for place, (name, colour, value) in enumerate(zip(segments.names, segments.colours, values, strict=True)):
        entries = {
            "ID": f"Segment_{place + 1}",
            "Name": one_line(name),
            "Color": " ".join(f"{part / 255:.6g}" for part in colour),
            "LabelValue": value,
            "Layer": place if layered else 0,
            "Extent": " ".join(f"0 {size - 1}" for size in shape),
            "Tags": f"Source:{MADE_BY}|",
        }
        lines += [f"Segment{place}_{key}:={entry}" for key, entry in entries.items()]
    file.write("\n".join([*lines, "", ""]).encode())
    file.write(gzip.compress(voxels.astype(voxels.dtype.newbyteorder("<")).tobytes("F"), compresslevel=1))


def one_line(text: str) -> str:
    """A line break would end a header's entry, and DICOM parts values by a backslash."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).replace("\\", "/").split())
