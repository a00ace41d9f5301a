"""Write a predicted mask so that it lies on its image in any viewer, with its volumes and its probabilities."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import nibabel
import numpy as np
from isal import igzip
from PIL import Image, ImageColor

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.dicom_results import write_rtstruct, write_seg
from bundle_trainer.data.formats.dicom_series import frames_in_order
from bundle_trainer.data.formats.results import MADE_BY, Segments, write_seg_nrrd
from bundle_trainer.data.formats.scans import read_grid
from bundle_trainer.data.formats.stacks import write_stack
from bundle_trainer.data.grid import Scan, in_c_order, resample, unsheared
from bundle_trainer.data.labels import BACKGROUND
from bundle_trainer.data.legends import Legend
from bundle_trainer.data.names import PICTURES, STACKS, file_format, main_path, scan_suffix
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.extras import extra
from bundle_trainer.files import atomic_write
from bundle_trainer.scores.objects import Objects
from bundle_trainer.scores.overlays import COLOURS
from bundle_trainer.tasks.segmentation.object_table import PredictedObject, measured, table_of
from bundle_trainer.tasks.segmentation.packed_maps import CERTAIN, PackedMaps
from bundle_trainer.tasks.segmentation.result import compact, regions_of, volumes_of
from bundle_trainer.tasks.values import OutputOptions, Prediction, object_part

_ENDINGS = {"nifti": ".nii.gz", "seg.nrrd": ".seg.nrrd", "dicom-seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
_DICOM_WRITERS = {"dicom-seg": write_seg, "rtstruct": write_rtstruct}
_GEOMETRY = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


class MaskWriter:
    """The background has no volume, and a segment only where its value in the masks is not 0."""

    table, first_columns = "volumes.csv", ("case", "unit")

    def __init__(self, writing: OutputOptions) -> None:
        if writing.format not in (None, *_ENDINGS):
            raise InputError(f"--format cannot be {writing.format!r}. {suggest(str(writing.format), _ENDINGS)}")
        self._writing, self._labels = writing, writing.labels
        own, written = Legend.of(self._labels), self._labels.restored
        self.legend: Legend | None = Legend(
            {written[value]: name for value, name in own.names.items() if value in written},
            {name: [written.get(value, value) for value in values] for name, values in own.regions.items()},
        )
        self._names = list(writing.labels.structures.values())

    def files(self, case: Case) -> list[str]:
        writing = self._writing
        ending = _ENDINGS[writing.format] if writing.format else mask_suffix(str(main_path(case.fields)))
        maps = "_probabilities" + (".npy" if ending in (".png", ".npy") else ending if ending == ".tif" else ".nii.gz")
        files = [case.name + each for each in ([ending, maps] if writing.probabilities else [ending])]
        return [*files, object_part(case.name)] if writing.objects else files

    def companions(self, case: Case) -> list[str]:
        return [f"{case.name}_probabilities{ending}" for ending in (".npy", ".nii.gz")]

    def require_writable(self, cases: Sequence[Case]) -> None:
        if self._writing.format in _DICOM_WRITERS:
            extra("highdicom", "DICOM", "Writing")
            for source in (Path(str(main_path(case.fields))) for case in cases):
                if source.is_file() and not is_dicom(source):
                    raise InputError(
                        f"--format {self._writing.format} refers to the DICOM images of a scan, but {source} is none. "
                        "Give the DICOM series, or use --format seg.nrrd."
                    )

    def write(self, case: Case, prediction: Prediction, folder: Path) -> dict[str, Any]:
        mask, source, format = prediction.mask, str(main_path(case.fields)), self._writing.format
        assert mask
        place, *further = (folder / name for name in self.files(case))
        place.parent.mkdir(parents=True, exist_ok=True)
        if format in (None, "nifti"):
            write_mask(mask, source, place)
        else:
            with atomic_write(place) as file:
                segments = self._segments(prediction, read_grid(source))
                if format in _DICOM_WRITERS:
                    _write_dicom(format, segments, source, file)
                else:
                    write_seg_nrrd(segments, file)
        if prediction.maps:
            _write_maps(prediction.maps, self._labels.overlap, source, further[0])
        volumes, unit = self._volumes(case, prediction)
        if self._writing.objects:
            further[-1].parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(further[-1]) as file:
                file.write(table_of(case.name, unit, self._objects(case, prediction)))
        row = {"case": case.name, "unit": unit} | {f"volume_{name}": f"{size:.9g}" for name, size in volumes.items()}
        return row | prediction.trust

    def _volumes(self, case: Case, prediction: Prediction) -> tuple[dict[str, float], str]:
        return volumes_of(prediction, self._labels, case.fields)

    def _objects(self, case: Case, prediction: Prediction) -> Iterator[PredictedObject]:
        regions = regions_of(prediction, self._labels)
        for (output, name), region in zip(self._labels.structures.items(), regions, strict=True):
            yield from measured(Objects.connected(region)[0], name, output, prediction, case.fields)

    def _segments(self, prediction: Prediction, grid: Scan) -> Segments:
        """A bundle's own reader may have given the image's axes in another order than `grid` has them."""
        mask, writing = prediction.mask, self._writing
        assert mask
        affine = mask.affine if len(mask.shape) == 3 else None  # The transforms saw a 2D image in its own plane.

        background = self._labels.written_background

        def voxels() -> Iterator[np.ndarray]:
            for region in chain(
                regions_of(prediction, self._labels), [mask.array[0] == background] if background else ()
            ):
                yield resample(Scan(region[None].view(np.uint8), affine), grid).with_rank(3).array[0] > 0

        names = [*self._names, BACKGROUND] if background else self._names
        colours = [ImageColor.getrgb(COLOURS[place % len(COLOURS)]) for place in range(len(names))]
        written = self._labels.written_values
        values = [min(written[output], default=0) if written else 0 for output in self._labels.structures]
        values += [background] if background else []
        overlap = self._labels.overlap and len(self._names) > 1
        return Segments(writing.model, names, colours, values, overlap, grid.with_rank(3), voxels)


def _write_dicom(format: str, segments: Segments, source: str, file: BinaryIO) -> None:
    try:
        _DICOM_WRITERS[format](segments, frames_in_order(Path(source))[0], file)
    except (AttributeError, TypeError, ValueError) as error:  # highdicom's ways to refuse a header.
        raise InputError(f"Its headers allow no {format} ({error}). Correct them, or use --format seg.nrrd.") from None


def mask_suffix(image: str) -> str:
    """Pictures give PNG, since JPEG would blur values. Arrays and stacks stay so, and all else is NIfTI."""
    own = file_format(image)
    return ".png" if own in PICTURES else ".tif" if own in STACKS else ".npy" if own == ".npy" else ".nii.gz"


def write_mask(mask: Scan, image: str, path: Path) -> None:
    voxels = compact(mask.array[0])
    if path.suffix == ".gz":
        _write_nifti(_nifti(voxels, mask, image), [voxels], path)
    else:
        _write_array(voxels, mask, image, path)


def _write_maps(maps: Scan | PackedMaps, overlap: bool, image: str, path: Path) -> None:
    """NIfTI holds a factor for its values, so 16 bits do."""
    if isinstance(maps, Scan) and path.suffix != ".gz":
        _write_array(np.moveaxis(maps.array, 0, -1), maps, image, path)
        return
    packed = PackedMaps.of(maps, overlap) if isinstance(maps, Scan) else maps
    outline = np.broadcast_to(np.uint16(0), (*packed.grid.with_rank(3).shape, packed.count))
    _write_nifti(_nifti(outline, packed.grid, image), packed, path, factor=1 / CERTAIN)


def _write_nifti(outline: Any, volumes: Iterable[np.ndarray], path: Path, factor: float = 1) -> None:
    """Write the header of `outline`, and then its volumes one by one, since they may not fit into memory together."""
    outline.update_header()
    outline.header["descrip"] = MADE_BY
    outline.header.set_slope_inter(factor, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as packed:
        outline.header.write_to(packed)
        for volume in volumes:
            packed.write(in_c_order(np.atleast_3d(volume).T).data)


def _write_array(voxels: np.ndarray, scan: Scan, image: str, path: Path) -> None:
    """`voxels` have the axes of `scan`, and perhaps a last one for classes."""
    content = io.BytesIO()
    if path.suffix == ".png":
        Image.fromarray(voxels.T).save(content, "PNG")
    elif path.suffix == ".tif":
        write_stack(voxels, scan.spacing, content)
    else:
        np.save(content, voxels.swapaxes(0, 1) if scan_suffix(image) in PICTURES else voxels)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content.getbuffer())


def _nifti(voxels: np.ndarray, mask: Scan, image: str) -> Any:
    if scan_suffix(image).startswith(".nii"):
        # Viewers differ in which of the header's positions they believe, so all are the image's.
        source: Any = nibabel.load(image).header
        shape = source.get_data_shape()[:3]
        volume = nibabel.Nifti1Image(voxels.reshape(shape) if shape == (*voxels.shape, 1) else voxels, None)
        for name in _GEOMETRY:
            volume.header[name] = source[name]
        return volume
    # The transforms saw a 2D image in its own plane.
    affine = read_grid(image).affine if len(mask.shape) == 2 else mask.affine
    affine = np.eye(4) if affine is None else affine
    # A file of two axes could not lie anywhere but in an axial plane, for ITK.
    volume = nibabel.Nifti1Image(np.atleast_3d(voxels), affine)
    # ITK refuses the sform of a tilted gantry, and then needs a qform.
    volume.header.set_qform(unsheared(affine), "scanner")
    volume.header.set_xyzt_units("mm")
    return volume
