"""Write a predicted mask so that it lies on its image in any viewer."""

import gzip
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image

from bundle_trainer.data.case import Case
from bundle_trainer.data.formats.scans import read_grid
from bundle_trainer.data.grid import Scan, unsheared
from bundle_trainer.data.names import PICTURES, main_path, scan_suffix
from bundle_trainer.files import atomic_write
from bundle_trainer.tasks.values import Prediction

_GEOMETRY = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@dataclass(frozen=True)
class MaskWriter:
    folder: Path

    def place(self, case: Case) -> Path:
        return self.folder / (case.name + mask_suffix(str(main_path(case.fields))))

    def write(self, case: Case, prediction: Prediction) -> None:
        assert prediction.mask
        write_mask(prediction.mask, str(main_path(case.fields)), self.place(case))


def mask_suffix(image: str) -> str:
    """Pictures give PNG, which does not blur values as JPEG would. Arrays stay arrays; all else becomes NIfTI."""
    suffix = scan_suffix(image)
    return ".png" if suffix in PICTURES else ".npy" if suffix == ".npy" else ".nii.gz"


def write_mask(mask: Scan, image: str, path: Path) -> None:
    voxels = mask.array[0]
    voxels = voxels.astype(np.result_type(np.min_scalar_type(voxels.min()), np.min_scalar_type(voxels.max())))
    content = io.BytesIO()
    if path.suffix == ".png":
        Image.fromarray(voxels.T).save(content, "PNG")
    elif path.suffix == ".npy":
        np.save(content, voxels)
    else:
        content.write(gzip.compress(_nifti(voxels, mask, image).to_bytes(), compresslevel=1))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content.getvalue())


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
    affine = read_grid(image).affine if voxels.ndim == 2 else mask.affine
    affine = np.eye(4) if affine is None else affine
    # A file of two axes could not lie anywhere but in an axial plane, for ITK.
    volume = nibabel.Nifti1Image(np.atleast_3d(voxels), affine)
    # ITK refuses the sform of a tilted gantry, and then needs a qform.
    volume.header.set_qform(unsheared(affine), "scanner")
    volume.header.set_xyzt_units("mm")
    return volume
