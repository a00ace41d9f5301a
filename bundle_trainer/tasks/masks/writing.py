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
from bundle_trainer.data.grid import Scan
from bundle_trainer.data.names import PICTURES, main_path, scan_suffix
from bundle_trainer.files import atomic_write
from bundle_trainer.tasks.values import Prediction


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
    volume = nibabel.Nifti1Image(voxels, mask.affine)
    volume.header.set_xyzt_units("mm")
    if scan_suffix(image).startswith(".nii"):
        # Viewers differ in which of the header's two positions they believe, so both are the image's.
        source: Any = nibabel.load(image)
        for form in ("qform", "sform"):
            getattr(volume, f"set_{form}")(getattr(source, f"get_{form}")(), int(source.header[f"{form}_code"]))
        volume.header["xyzt_units"] = source.header["xyzt_units"]
    return volume
