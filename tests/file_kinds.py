"""Write a random case in each kind of file. Every writer is given the truth, and stores it in its own way."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import imagecodecs
import nibabel as nib
import nrrd
import numpy as np
import SimpleITK as sitk
import tifffile
from dicom_files import ENCODINGS, LPS, frame_groups, geometry, item, palette_tags, save_dicom, save_seg, save_slices
from PIL import Image
from pydicom import uid
from scan_files import save
from scipy.spatial.transform import Rotation


@dataclass(frozen=True)
class Truth:
    """`image` has its channels first. `itk` is false where SimpleITK reads the image wrongly, or not at all."""

    folder: Path
    random: np.random.Generator
    image: np.ndarray
    mask: np.ndarray
    affine: np.ndarray | None
    files: tuple[Path, Path] | None = None
    itk: bool = True

    @property
    def grey(self):
        return self.image[0]

    def stored(self, image, label=None, /, **changes):
        """Return the truth with its files. Without a `label`, the mask is written as plainly as can be."""
        truth = replace(self, **changes)
        if label is None and truth.affine is None:
            label = save(self.folder / "label.png", truth.mask)
        elif label is None:
            label = save(self.folder / "label.nii.gz", np.atleast_3d(truth.mask), truth.affine)
        return replace(truth, files=(Path(image).absolute(), Path(label).absolute()))


KINDS = {}


def kind(rank, **variants):
    def register(write):
        name = write.__name__.replace("_", " ")
        for key, values in variants.items():
            KINDS.update({f"{name} {value}": (rank, partial(write, **{key: value})) for value in values})
        KINDS.update({} if variants else {name: (rank, write)})
        return write

    return register


def write_case(name, folder, seed=0):
    """Write a bright box in noise, of a random size, on a random oblique grid."""
    rank, write = KINDS[name]
    random = np.random.default_rng([seed, *name.encode()])
    shape = (*(4 * random.permutation(4)[:2] + 20), int(random.integers(6, 9)))[:rank]
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(1, int(random.integers(3, size - 1))) for size in shape)] = 1
    image = (150 * mask + random.integers(0, 50, shape)).astype(np.uint8)
    steps = Rotation.from_rotvec(random.normal(size=3)).as_matrix() * random.uniform(1.2, 3, 3).round(2)
    Path(folder).mkdir(parents=True)
    return write(
        Truth(Path(folder), random, image[None], mask, nib.affines.from_matvec(steps, random.normal(0, 50, 3)))
    )


def save_nifti(path, array, sform=None, qform=None, pixdim=None, units="mm", dtype=None, version=nib.Nifti1Image):
    """`sform` and `qform` are each an affine and its code."""
    image = version(array, None, dtype=dtype or array.dtype)
    if qform:
        image.header.set_qform(*qform)
    if sform:
        image.header.set_sform(*sform)
    if pixdim is not None:
        image.header["pixdim"][1:4] = pixdim
    image.header.set_xyzt_units(units)
    nib.save(image, path)
    return path


def both(truth, array=lambda array: array, **header):
    """Write the image and the mask with the same header."""
    pairs = (("image", truth.grey), ("label", truth.mask))
    return [save_nifti(truth.folder / f"{key}.nii.gz", array(voxels), **header) for key, voxels in pairs]


def sizes(affine):
    return np.linalg.norm(affine[:3, :3], axis=0)


def unit(affine):
    return affine / [*sizes(affine), 1]


def itk_mask(truth, image):
    """Write the mask as a program that is built on ITK would, on the image as that reads it."""
    drawn = sitk.GetImageFromArray(np.atleast_3d(truth.mask).T)
    drawn.CopyInformation(read_with_itk(image))
    sitk.WriteImage(drawn, truth.folder / "label.nii.gz")
    return truth.folder / "label.nii.gz"


def read_with_itk(path):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)


@kind(3, suffix=[".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha"])
def volume(truth, suffix):
    return truth.stored(save(truth.folder / f"image{suffix}", truth.grey, truth.affine))


@kind(3)
def nifti_2(truth):
    return truth.stored(*both(truth, qform=(truth.affine, 1), version=nib.Nifti2Image), itk=False)


@kind(3, code=[0, 1])
def unit_sform_and_qform_of_code(truth, code):
    return truth.stored(*both(truth, sform=(unit(truth.affine), 2), qform=(truth.affine, code)))


@kind(3)
def unit_sform_and_no_quaternion(truth):
    return truth.stored(*both(truth, sform=(unit(truth.affine), 2), pixdim=sizes(truth.affine)))


@kind(3)
def unit_sform_with_a_mask_by_nibabel(truth):
    image, _ = both(truth, sform=(unit(truth.affine), 2), qform=(truth.affine, 1))
    return truth.stored(image, save(truth.folder / "label.nii.gz", truth.mask, nib.load(image).affine))


@kind(3)
def rounded_sform(truth):
    return truth.stored(*both(truth, sform=(truth.affine, 2), pixdim=sizes(truth.affine) + 5e-5))


@kind(3)
def two_positions_with_a_mask_by_itk(truth):
    image, _ = both(truth, sform=(truth.affine, 2), qform=(truth.affine * [-1, -1, 1, 1], 1))
    return truth.stored(image, itk_mask(truth, image), itk=False)


@kind(3)
def no_position_with_a_mask_by_itk(truth):
    image, _ = both(truth, pixdim=sizes(truth.affine))
    return truth.stored(image, itk_mask(truth, image), affine=nib.load(image).affine, itk=False)


@kind(3, units=["meter", "micron"])
def nifti_in(truth, units):
    written = np.diag([1e-3 if units == "meter" else 1e3] * 3 + [1]) @ truth.affine
    return truth.stored(*both(truth, sform=(written, 1), qform=(written, 1), units=units))


@kind(3, ones=[1, 2])
def trailing_axes(truth, ones):
    forms = {"sform": (unit(truth.affine), 2), "qform": (truth.affine, 1)}
    return truth.stored(*both(truth, lambda array: array.reshape(*array.shape, *[1] * ones), **forms))


@kind(3, dtype=["int16", "uint8"])
def scaled_mask(truth, dtype):
    image, label = both(truth, qform=(truth.affine, 1))
    stored = nib.Nifti1Image((truth.mask * 127).astype(dtype), truth.affine)
    stored.header.set_slope_inter(2 / 255, 0)
    nib.save(stored, label)
    return truth.stored(image, label)


@kind(3, form=["ras", "cm", "trailing axis"])
def nrrd_with(truth, form):
    affine = truth.affine if form == "ras" else LPS @ truth.affine / (10 if form == "cm" else 1)
    header = {"space": "RAS" if form == "ras" else "LPS", "space directions": affine[:3, :3].T}
    header |= {"space origin": affine[:3, 3]} | ({"space units": ["cm"] * 3} if form == "cm" else {})
    array = truth.grey
    if form == "trailing axis":
        array, header["kinds"] = array[..., None], ["domain"] * 3 + ["list"]
        header["space directions"] = np.vstack([header["space directions"], [np.nan] * 3])
    nrrd.write(str(truth.folder / "image.nrrd"), array, header)
    return truth.stored(truth.folder / "image.nrrd", itk=form == "ras")


@kind(2, suffix=[".nii.gz", ".nrrd", ".mha"])
def one_slice(truth, suffix):
    return truth.stored(save(truth.folder / f"image{suffix}", truth.grey[..., None], truth.affine))


@kind(2)
def nifti_of_two_axes(truth):
    return truth.stored(*both(truth, sform=(truth.affine, 1), qform=(truth.affine, 1)), itk=False)


@kind(3, encoding=list(ENCODINGS))
def series(truth, encoding):
    tags = {"RescaleSlope": 0.5, "RescaleIntercept": -1000, "encoding": encoding}
    folder = save_slices(truth.folder / "image", truth.grey.astype(np.uint16) * 2, truth.affine, **tags)
    return truth.stored(folder, image=truth.image - 1000.0)


@kind(3, extra=["localizer", "screen capture", "repeats", "raw data"])
def series_with(truth, extra):
    folder = save_slices(truth.folder / "image", truth.grey, truth.affine)
    if extra == "localizer":
        tags = geometry(truth.affine[:, [2, 0, 1, 3]]) | {"SeriesInstanceUID": "1.9"}
        save_dicom(folder / "00.dcm", truth.grey[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **tags)
    elif extra == "screen capture":
        save_dicom(
            folder / "00.dcm", truth.grey[0], uid.SecondaryCaptureImageStorage, ImageType=["DERIVED", "SECONDARY"]
        )
    elif extra == "repeats":
        save_slices(folder, truth.grey[..., :4], truth.affine, "copy{}.dcm")
    else:
        save_dicom(folder / "00.dcm", None, uid.RawDataStorage)
    return truth.stored(folder, itk=False)


@kind(3)
def tilted_gantry_with_a_mask_by_itk(truth):
    affine = truth.affine.copy()
    affine[:3, 2] += 0.4 * affine[:3, 1]
    folder = save_slices(truth.folder / "image", truth.grey, affine)
    return truth.stored(folder, itk_mask(truth, folder), affine=affine, itk=False)


@kind(3, encoding=["raw", "rle", "jpeg-2000"])
def shuffled_frames(truth, encoding):
    order = truth.random.permutation(truth.mask.shape[2]).tolist()
    groups, frames = frame_groups(truth.affine, order), []
    for index, group in zip(order, groups["PerFrameFunctionalGroupsSequence"], strict=True):
        factor = 2 ** (index % 3)
        group.PixelValueTransformationSequence = [item(RescaleSlope=1 / factor, RescaleIntercept=-index)]
        frames.append((truth.grey[..., index].T.astype(np.uint16) + index) * factor)
    path = truth.folder / "image.dcm"
    save_dicom(path, np.stack(frames), uid.EnhancedCTImageStorage, encoding=encoding, **groups)
    return truth.stored(path, itk=False)


@kind(3, form=["BINARY", "FRACTIONAL", "LABELMAP"])
def sparse_seg(truth, form):
    mask = np.zeros_like(truth.mask)
    mask[..., [1, 5]] = truth.mask[..., 1:2]
    image = truth.image % 150 + 150 * mask
    folder = save_slices(truth.folder / "image", image[0], truth.affine)
    return truth.stored(folder, save_seg(truth.folder / "label.dcm", mask, truth.affine, form), image=image, mask=mask)


@kind(2)
def single_slice(truth):
    path = save_dicom(truth.folder / "image.dcm", truth.grey.T, **geometry(truth.affine))
    return truth.stored(path, save(truth.folder / "label.png", truth.mask))


def radiograph(truth, pixels, **tags):
    width, height = sizes(truth.affine)[:2].round(2).tolist()
    tags |= {"Modality": "DX", "ImagerPixelSpacing": [height, width]}
    path = save_dicom(truth.folder / "image.dcm", pixels, uid.DigitalXRayImageStorageForPresentation, **tags)
    return truth.stored(path, affine=LPS @ np.diag([width, height, 1, 1]))


@kind(2, encoding=list(ENCODINGS))
def monochrome1(truth, encoding):
    pixels = 4095 - truth.grey.T.astype(np.uint16)
    stored = radiograph(truth, pixels, shown="MONOCHROME1", bits=12, encoding=encoding)
    return replace(stored, itk=encoding != "jpeg-2000")  # There it inverts within the stream's 16 bits, not the 12.


@kind(2, encoding=["raw", "rle", "jpeg-ls", "jpeg-lossless"])
def dicom_palette(truth, encoding):
    colours = truth.random.integers(0, 256, (256, 3), np.uint8)
    stored = radiograph(truth, truth.grey.T, shown="PALETTE COLOR", encoding=encoding, **palette_tags(colours))
    return replace(stored, image=colours.T[:, truth.grey], itk=False)


@kind(2, encoding=["raw", "rle", "jpeg-ls", "jpeg-2000"])
def dicom_rgb(truth, encoding):
    image = truth.random.integers(0, 256, (3, *truth.mask.shape), np.uint8)
    return replace(radiograph(truth, image.T, shown="RGB", encoding=encoding), image=image)


@kind(2)
def seg_on_a_radiograph(truth):
    stored = radiograph(truth, truth.grey.T)
    return stored.stored(stored.files[0], save_seg(truth.folder / "label.dcm", truth.mask[..., None]))


# What a camera does to a picture so that each orientation undoes it.
UNDO = Image.Transpose
TURNS = {2: UNDO.FLIP_LEFT_RIGHT, 3: UNDO.ROTATE_180, 4: UNDO.FLIP_TOP_BOTTOM, 5: UNDO.TRANSPOSE}
TURNS |= {6: UNDO.ROTATE_90, 7: UNDO.TRANSVERSE, 8: UNDO.ROTATE_270}


def save_turned(path, array, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(array.T).transpose(TURNS[orientation]).save(path, exif=exif)
    return path


@kind(2, form=[*(f"{number}.png" for number in TURNS), "6.tif", "3.jpg", "8.jpg"])
def exif(truth, form):
    from PIL import ImageOps

    path = save_turned(truth.folder / f"image{form[1:]}", truth.grey, int(form[0]))
    image = np.asarray(ImageOps.exif_transpose(Image.open(path))).T[None] if "jpg" in form else truth.image
    return truth.stored(path, image=image, affine=None, itk=False)


def save_palette(path, indices, colours):
    picture = Image.fromarray(indices.T.astype(np.uint8))
    picture.putpalette(np.asarray(colours, np.uint8).tobytes())
    picture.save(path)
    return path


@kind(2, suffix=[".png", ".bmp", ".gif", ".tif"])
def grey_palette(truth, suffix):
    greys = truth.random.permutation(256)
    path = save_palette(truth.folder / f"image{suffix}", np.argsort(greys)[truth.grey], np.repeat(greys, 3))
    return truth.stored(path, affine=None, itk=False)


@kind(2, suffix=[".png", ".tif"])
def colour_palette(truth, suffix):
    colours = truth.random.integers(0, 256, (256, 3), np.uint8)
    image = save_palette(truth.folder / f"image{suffix}", truth.grey, colours)
    label = save_palette(truth.folder / f"label{suffix}", truth.mask, [0, 0, 0, 128, 0, 0])
    return truth.stored(image, label, image=colours.T[:, truth.grey], affine=None, itk=suffix == ".png")


@kind(2, form=["gif", "reversed palette", "one bit", "fax", "white is zero"])
def mask_as(truth, form):
    label = truth.folder / {"gif": "label.gif", "fax": "label.tif", "white is zero": "label.tif"}.get(form, "label.png")
    if form == "reversed palette":
        save_palette(label, 1 - truth.mask, [1, 1, 1, 0, 0, 0])
    elif form == "white is zero":
        tifffile.imwrite(label, truth.mask.T == 0, photometric="miniswhite")
    else:
        options = {"compression": "group4"} if form == "fax" else {}
        Image.fromarray(truth.mask.T if form == "gif" else truth.mask.T > 0).save(label, **options)
    return truth.stored(save(truth.folder / "image.png", truth.grey), label, affine=None)


def channels(truth, count, dtype):
    """Return channels that differ, and that use the whole depth of their type."""
    scale = {"uint8": 1, "uint16": 301, "int16": -151, "uint32": 70001, "float32": 0.37, "float64": 0.25}[dtype]
    return np.stack([(truth.grey.astype(float) + 3 * place) * scale for place in range(count)]).astype(dtype)


@kind(2, form=["1 uint8", "3 uint8", "4 uint8", "1 uint16", "2 uint16", "3 uint16", "4 uint16"])
def png(truth, form):
    image = channels(truth, int(form[0]), form[2:])
    (truth.folder / "image.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image.T.squeeze())))
    return truth.stored(truth.folder / "image.png", image=image, affine=None, itk=len(image) != 2)


@kind(2, form=["1 uint16", "1 int16", "1 float32", "2 uint16", "3 uint16", "3 float32", "4 float32", "5 uint8"])
def tiff_by_itk(truth, form):
    image = channels(truth, int(form[0]), form[2:])
    sitk.WriteImage(sitk.GetImageFromArray(image.T, isVector=True), truth.folder / "image.tif", useCompression=True)
    return truth.stored(truth.folder / "image.tif", image=image, affine=None, itk=len(image) in (1, 3))


@kind(2, form=["uint32", "float64", "planes", "tiles", "imagej", "white is zero"])
def tiff(truth, form):
    path = truth.folder / "image.tif"
    image = channels(truth, *{"planes": (3, "uint16"), "imagej": (2, "uint16")}.get(form, (1, "uint16")))
    if form in ("uint32", "float64"):
        image = channels(truth, 1, form)
    rows_first = image.swapaxes(1, 2).squeeze()
    options = {
        "planes": {"photometric": "rgb", "planarconfig": "separate", "compression": "lzw"},
        "tiles": {"tile": (16, 16), "compression": "zlib", "byteorder": ">", "bigtiff": True},
        "imagej": {"imagej": True, "metadata": {"axes": "CYX"}},
        "white is zero": {"photometric": "miniswhite"},
    }
    tifffile.imwrite(path, 65535 - rows_first if form == "white is zero" else rows_first, **options.get(form, {}))
    return truth.stored(path, image=image, affine=None, itk=False)
