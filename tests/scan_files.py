"""Write one synthetic case in each format, with the libraries that other tools use for it."""

from pathlib import Path

import nibabel as nib
import numpy as np

SHAPE = (12, 14, 10)
SPACING = (0.8, 0.9, 2.0)
ORIGIN = (5.0, -7.0, 30.0)  # LPS
AFFINE = np.array([[-0.8, 0, 0, -5], [0, -0.9, 0, 7], [0, 0, 2, 30], [0, 0, 0, 1.0]])


def phantom(number=0, shape=SHAPE):
    """Return a noisy image and the mask of its bright box."""
    mask = np.zeros(shape, np.uint8)
    mask[(slice(2, 6 + number % 3), slice(3, 9), slice(1, 5))[: len(shape)]] = 1
    return (100 * mask + np.random.default_rng(number).integers(0, 60, shape)).astype(np.int16), mask


def save(path, array, affine=AFFINE):
    """Write an array in the format of the path's ending."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.suffixes:
        nib.save(nib.Nifti1Image(array, affine), path)
    elif path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix in (".png", ".jpg", ".tif"):
        from PIL import Image

        Image.fromarray(array.swapaxes(0, 1).astype(np.uint8)).save(path)
    else:
        import SimpleITK as sitk

        lps = np.diag([-1, -1, 1, 1]) @ affine
        spacing = np.linalg.norm(lps[:3, :3], axis=0)
        image = sitk.GetImageFromArray(array.transpose(2, 1, 0, *range(3, array.ndim)), isVector=array.ndim == 4)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(lps[:3, 3].tolist())
        image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
        sitk.WriteImage(image, str(path))
    return path


def save_pairs(root, count=5, image="images/c{}.nii.gz", label="labels/c{}.nii.gz", shape=SHAPE):
    for number in range(count):
        for name, array in zip((image, label), phantom(number, shape), strict=True):
            save(Path(root, name.format(number)), array)
    return Path(root).absolute()


def save_slicer(path, segments, corner=(0, 0, 0)):
    """Write `{name: (value, voxels)}` as Slicer does: a layer each, cut to start at `corner`."""
    import nrrd

    layers = np.stack([value * voxels for value, voxels in segments.values()]).astype(np.uint8)
    header = {
        "space": "left-posterior-superior",
        "space directions": [[np.nan] * 3, *np.diag(SPACING)],
        "space origin": np.add(ORIGIN, np.multiply(corner, SPACING)),
        "kinds": ["list", "domain", "domain", "domain"],
    }
    for layer, (name, (value, _)) in enumerate(segments.items()):
        header |= {
            f"Segment{layer}_{key}": str(one) for key, one in (("Name", name), ("Layer", layer), ("LabelValue", value))
        }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), layers[:, corner[0] :, corner[1] :, corner[2] :], header)
    return Path(path)


def _dataset(modality, storage, series):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.Modality, dataset.SOPClassUID, dataset.SeriesInstanceUID = modality, storage, series
    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    return dataset


def save_series(folder, array, ending=".dcm", compress=False):
    """Write CT slices whose names do not follow their positions. Return the series' id."""
    import pydicom

    Path(folder).mkdir(parents=True)
    series = pydicom.uid.generate_uid()
    for number, index in enumerate(np.random.default_rng(0).permutation(array.shape[2]).tolist()):
        dataset = _dataset("CT", pydicom.uid.CTImageStorage, series)
        dataset.ImagePositionPatient = [*ORIGIN[:2], ORIGIN[2] + index * SPACING[2]]
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.PixelSpacing = [SPACING[1], SPACING[0]]
        dataset.RescaleIntercept, dataset.RescaleSlope = -1024, 1
        dataset.set_pixel_data((array[..., index].T + 1024).astype(np.uint16), "MONOCHROME2", 16)
        if compress:
            dataset.compress(pydicom.uid.RLELossless)
        dataset.save_as(Path(folder, f"IM{number}{ending}"), enforce_file_format=True)
    return series


def save_rtstruct(path, series, boxes):
    """Write `{name: [(x0, x1, y0, y1, z0, z1), ...]}` as contours around those ranges of voxels."""
    import pydicom

    def item(**values):
        dataset = pydicom.Dataset()
        dataset.update(values)
        return dataset

    def contours(x0, x1, y0, y1, z0, z1):
        for z in range(z0, z1):
            corners = np.array([(x0, y0, z), (x1, y0, z), (x1, y1, z), (x0, y1, z)]) - (0.5, 0.5, 0)
            points = (corners * SPACING + ORIGIN).round(4).ravel().tolist()
            yield item(ContourGeometricType="CLOSED_PLANAR", ContourData=points)

    dataset = _dataset("RTSTRUCT", pydicom.uid.RTStructureSetStorage, pydicom.uid.generate_uid())
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series)])
    dataset.ReferencedFrameOfReferenceSequence = [item(RTReferencedStudySequence=[study])]
    dataset.StructureSetROISequence = [item(ROINumber=7 + place, ROIName=name) for place, name in enumerate(boxes)]
    dataset.ROIContourSequence = [
        item(ReferencedROINumber=7 + place, ContourSequence=[one for box in own for one in contours(*box)])
        for place, own in enumerate(boxes.values())
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def touch(root, *names):
    """Create empty files, for tests of layouts, which read no voxels."""
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()
    return Path(root).absolute()
