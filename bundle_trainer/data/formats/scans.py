"""Read a case's image or mask as voxels with their place in the world, whatever the format."""

import gzip
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bundle_trainer.data.alignment import aligned
from bundle_trainer.data.formats import hdf5, nifti, pictures, readers
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.dicom_series import read_dicom
from bundle_trainer.data.formats.mask_legends import read_legend, renumbered
from bundle_trainer.data.formats.object_files import object_files, read_objects
from bundle_trainer.data.formats.one_hot import are_channels, merge_channels
from bundle_trainer.data.formats.segments import paint, segment_file, segment_names
from bundle_trainer.data.grid import Scan, is_usable, mismatch
from bundle_trainer.data.names import HDF5, PICTURES, STACKS, SUFFIXES, file_format, scan_suffix
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra

Source = str | Path | Sequence[str | Path]


class NeedsImage(InputError):
    """Named segments have no grid of their own, and no image was given."""


def read_image(source: Source) -> Scan:
    """Read a file, a DICOM folder, or one of them for each modality. A fault raises InputError."""
    files = _files(source)
    return stacked([_read(path) for path in files], files)


def read_mask(
    source: Source, image: Scan | None = None, *, segments: Mapping[str, int] | None = None, align: bool = False
) -> tuple[Scan, list[str]]:
    """Read a mask, and return it with what was noticed.

    Named segments get their values from `segments`, else from the file, and always land on the image's grid. Other
    masks do so with `align`, or if they fit it voxel for voxel. The names in a legend get values from `segments` too.
    """
    files, masks, notes = _files(source), [], []
    for path in files:
        with _reading(path):
            file = segment_file(path)
            if file and (names := segment_names(file)) is not None:
                if image is None:
                    raise NeedsImage("its segments need the image on which they were drawn. Add the image.")
                mask, noticed = paint(file, image, segments or names)
                masks.append(aligned(mask, image, str(path)) if align else mask)
                notes += noticed
                continue
        read = partial(_read, as_mask=True)
        mask = read_objects(objects, read) if (objects := object_files(path)) else read(path)
        if segments and are_channels(segments):
            mask, noticed = merge_channels(mask, image, segments)
            notes += noticed
        elif segments:
            with _reading(path):
                mask = renumbered(mask, legend, segments) if (legend := read_legend(path)) else mask
        if image is not None:
            mask = aligned(mask, image, str(path)) if align else mask
            if mismatch(mask, image) is None:
                mask = replace(mask.with_rank(len(image.shape)), affine=image.affine, other_affines=())
        masks.append(mask)
    return stacked(masks, files), notes


def read_grid(file: str | Path) -> Scan:
    """Return an image's shape and place, without its voxels."""
    if not scan_suffix(file).startswith(".nii"):
        return read_image(file).without_voxels()
    with _reading(Path(file)):
        return nifti.nifti_grid(Path(file))


def monai_misreads(file: str, as_mask: bool, channels: int | None, dimensions: int | None) -> str | None:
    """Say how a NIfTI file or a picture must be read, if MONAI's own reader would not do that. Only its header is read.

    `channels` and `dimensions` are what the bundle takes, where that is known.
    """
    with suppress(InputError), _reading(Path(file)):  # The check, or else loading, names a faulty file.
        if scan_suffix(file).startswith(".nii"):
            return nifti.monai_misreads(Path(file), as_mask, dimensions)
        if file_format(file) in PICTURES:
            return pictures.monai_misreads(Path(file), as_mask, channels)
    return None


def _files(source: Source) -> list[Path]:
    return [Path(source)] if isinstance(source, str | Path) else [Path(item) for item in source]


def stacked(scans: list[Scan], files: list[Path]) -> Scan:
    for scan, path in zip(scans[1:], files[1:], strict=True):
        if difference := mismatch(scan, scans[0], str(path), files[0].name):
            raise InputError(f"{difference}. Resample the files of a case onto one grid.")
    if len(scans) == 1:
        return scans[0]
    array = np.concatenate([scan.with_rank(len(scans[0].shape)).array for scan in scans])
    notes = {kind: note for scan in reversed(scans) for kind, note in scan.notes.items()}
    return Scan(array, scans[0].affine, scans[0].other_affines, notes)


def _read(path: Path, as_mask: bool = False) -> Scan:
    suffix = scan_suffix(path)
    with _reading(path):
        if path.is_dir() or is_dicom(path):
            scan = read_dicom(path)
        elif suffix.startswith(".nii"):
            scan = nifti.read_nifti(path, as_mask)
        elif suffix.endswith((".nrrd", ".nhdr")):
            scan = readers.read_nrrd(path)[0]
        elif suffix in (".mha", ".mhd"):
            scan = readers.read_itk(path)
        elif suffix == ".npy":
            scan = readers.read_npy(path)
        elif suffix in HDF5:
            scan = readers.from_array(hdf5.read_array(path, as_mask))
        elif file_format(path) in STACKS:
            from bundle_trainer.data.formats.stacks import read_stack

            scan = read_stack(path, as_mask)
        elif suffix in PICTURES:
            scan = pictures.read_picture(path, as_mask)
        else:
            raise InputError(f"its format is unknown. Convert it to one of {', '.join(SUFFIXES)}.")
        if scan.array.dtype.kind not in "buif" or not scan.array.size:
            raise InputError(f"it holds {scan.array.size} values of type {scan.array.dtype}. Export real numbers.")
        if scan.affine is not None and not is_usable(scan.affine):
            raise InputError("its header gives the voxels no size or direction. Export it again.")
    return scan


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name the file in whatever its library raises. Few errors tell a damaged file from an unsupported one."""
    try:
        if not path.stat().st_size and path.is_file():
            raise InputError("it is empty. Copy or export it again.")
        yield
    except MissingExtra:
        raise
    except InputError as error:
        raise type(error)(f"Cannot read {path}: {error}") from None
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or path} is missing. Restore it, or correct its path.") from None
    except UnicodeEncodeError:
        raise InputError(f"This locale cannot spell {path}. Set PYTHONUTF8=1.") from None
    except PermissionError:
        raise InputError(f"Cannot read {path}: permission is denied. Allow it to be read.") from None
    except Exception as error:
        reason = re.sub(r"\(0x\w+\)", "", (str(error).strip().splitlines() or [type(error).__name__])[-1])[:200]
        reason = reason.rstrip(".")
        if isinstance(error, EOFError | zlib.error | gzip.BadGzipFile):
            raise InputError(f"{path} is truncated or damaged ({reason}). Copy or export it again.") from None
        raise InputError(
            f"Cannot read {path} ({reason}). If another program opens it, this kind of file is not supported: "
            "save it from there as NIfTI or PNG. If not, copy or export it again."
        ) from None
