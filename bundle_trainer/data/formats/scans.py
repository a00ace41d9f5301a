"""Read a case's image or mask as voxels with their place in the world, whatever the format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bundle_trainer.data.formats import readers
from bundle_trainer.data.formats.dicom import is_dicom, read_dicom
from bundle_trainer.data.formats.extras import MissingExtra
from bundle_trainer.data.formats.segments import paint, segment_file, segment_names
from bundle_trainer.data.grid import Scan, mismatch, resample
from bundle_trainer.data.names import PICTURES, SUFFIXES, scan_suffix
from bundle_trainer.errors import InputError

Source = str | Path | Sequence[str | Path]


class NeedsImage(InputError):
    """Named segments have no grid of their own, and no image was given."""


def read_image(source: Source) -> Scan:
    """Read a file, a DICOM folder, or one of them for each modality. A fault raises InputError."""
    files = _files(source)
    return _stacked([_read(path) for path in files], files)


def read_mask(
    source: Source, image: Scan | None = None, *, segments: Mapping[str, int] | None = None, align: bool = False
) -> tuple[Scan, list[str]]:
    """Read a mask, and return it with what was noticed.

    Named segments get their values from `segments`, else from the file, and always land on the image's grid. Other
    masks do so only with `align`.
    """
    files, masks, notes = _files(source), [], []
    for path in files:
        with _reading(path):
            file = segment_file(path)
            if file and (names := segment_names(file)) is not None:
                if image is None:
                    raise NeedsImage("its segments need the image on which they were drawn. Add the image.")
                mask, noticed = paint(file, image, segments or names)
                masks.append(mask)
                notes += noticed
                continue
        mask = _read(path)
        if scan_suffix(path) in PICTURES:
            if not is_grey(mask):
                raise InputError(f"{path} is in colour, but a mask holds one number a pixel. Save it in grey.")
            mask = Scan(mask.array[:1])
        if scan_suffix(path) == ".nrrd" and image is not None and mask.shape == (*image.shape, 1):
            mask = Scan(mask.array[..., 0], mask.affine)  # Slicer saves the mask of a picture as a volume.
        if align and image is not None:
            placed = resample(mask, image)
            if mask.array.any() and not placed.array.any():
                raise InputError(f"{path} lies wholly outside the image, so it cannot be aligned. Export it again.")
            mask = placed
        masks.append(mask)
    return _stacked(masks, files), notes


def is_grey(picture: Scan) -> bool:
    """Tell whether a picture's colours are all equal. The channel after them is transparency."""
    colours = picture.array[:3] if len(picture.array) >= 3 else picture.array[:1]
    return all(np.array_equal(colours[0], colour) for colour in colours[1:])


def _files(source: Source) -> list[Path]:
    return [Path(source)] if isinstance(source, str | Path) else [Path(item) for item in source]


def _stacked(scans: list[Scan], files: list[Path]) -> Scan:
    for scan, path in zip(scans[1:], files[1:], strict=True):
        if difference := mismatch(scan, scans[0], str(path), files[0].name):
            raise InputError(f"{difference}. Resample the files of a case onto one grid.")
    return scans[0] if len(scans) == 1 else Scan(np.concatenate([scan.array for scan in scans]), scans[0].affine)


def _read(path: Path) -> Scan:
    suffix = scan_suffix(path)
    with _reading(path):
        if path.is_dir() or is_dicom(path):
            scan = read_dicom(path)
        elif suffix.startswith(".nii"):
            scan = readers.read_nifti(path)
        elif suffix.endswith((".nrrd", ".nhdr")):
            scan = readers.read_nrrd(path)[0]
        elif suffix in (".mha", ".mhd"):
            scan = readers.read_itk(path)
        elif suffix == ".npy":
            scan = readers.read_npy(path)
        elif suffix in PICTURES:
            scan = readers.read_picture(path)
        else:
            raise InputError(f"its format is unknown. Convert it to one of {', '.join(SUFFIXES)}.")
        if scan.array.dtype.kind not in "buif" or not scan.array.size:
            raise InputError(f"it holds {scan.array.size} values of type {scan.array.dtype}. Export real numbers.")
        if scan.affine is not None and not (np.isfinite(scan.affine).all() and np.linalg.det(scan.affine)):
            raise InputError("its header gives the voxels no size or direction. Export it again.")
    return scan


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name the file in whatever its library raises. Each library has its own errors for damaged files."""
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
        raise InputError(f"{path} is truncated or damaged ({reason.rstrip('.')}). Copy or export it again.") from None
