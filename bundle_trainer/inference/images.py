"""Make a case of whatever a caller in Python gives for an image: a path, another library's image, or an array."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.spatialimages import SpatialImage

from bundle_trainer.data import fingerprints
from bundle_trainer.data.case import Case, finding_lines
from bundle_trainer.data.channels.clues import tokens, unified
from bundle_trainer.data.channels.ordering import check_order, put_in_order
from bundle_trainer.data.formats.dicom import is_dicom
from bundle_trainer.data.formats.nifti import from_nibabel
from bundle_trainer.data.formats.readers import from_itk
from bundle_trainer.data.formats.scans import read_grid, read_image
from bundle_trainer.data.grid import LPS_TO_RAS, InMemory, Scan, is_usable, lps_affine
from bundle_trainer.data.layouts.images import find_images
from bundle_trainer.data.modalities import join_modalities
from bundle_trainer.data.names import (
    PICTURES,
    STACKS,
    WITHOUT_POSITION,
    case_files,
    file_format,
    main_path,
    new_case,
    scan_suffix,
    stem,
)
from bundle_trainer.errors import InputError
from bundle_trainer.model import Model
from bundle_trainer.settings import Settings
from bundle_trainer.tensors import bare
from bundle_trainer.wording import first_few, plural, times

_KINDS = "a path, a nibabel or SimpleITK image, an array, a tensor, or a mapping of channel names to those"
# NumPy and nibabel give these files' axes as MONAI does. Every reader of any other 2D format gives the rows first.
_AS_STORED = (".npy", ".nii", ".nii.gz")
_ASSUMED_NIFTI = "The array is assumed to have the axes of the training files in nibabel, and not its rows first."
_ASSUMED_READER = "LoadImage may read a picture or DICOM with other values, axes or spacing than `bt`. Give its path."
_ITKS_DEFAULT = "The image may have no position of its own: it has SimpleITK's default of 1 mm at the origin."
_ASSUMED_RAS = "The array's axes are assumed to run right, anterior and superior (RAS). If they do not, give `affine`."


@dataclass(frozen=True)
class InputCase:
    """A case, with the way back to the caller's array: its axes are `reversed` against MONAI's, and it has `shape`."""

    case: Case
    reversed: bool = False
    shape: tuple[int, ...] | None = None
    flags: Sequence[str] = ()
    sources: dict[str, Any] = field(default_factory=dict)

    def in_own_axes(self, array: np.ndarray) -> np.ndarray:
        if self.shape and array.shape[1:] != self.shape:  # A 2D network drops an axis of length 1.
            array = array.reshape(-1, *self.shape)
        return array.transpose(0, *range(array.ndim - 1, 0, -1)) if self.reversed else array

    def require_unchanged(self) -> None:
        if changes := fingerprints.changes(self.sources):
            raise InputError(f"Since the mask was predicted, {changes[0]}. Predict again, with probabilities=True.")


@dataclass(frozen=True)
class _Part:
    """One image in memory. `spacing` is known only as the size of its voxels, which the transforms must not see."""

    scan: Scan
    reversed: bool = False
    is_picture: bool = False
    has_channel_axis: bool = False
    spacing: tuple[float, ...] = ()
    flags: tuple[str, ...] = ()


def as_case(image: Any, model: Model, affine: Any, spacing: Any, force: bool) -> InputCase:
    if affine is not None and spacing is not None:
        raise InputError("`affine` holds the spacing already. Give only one of the two.")
    fields, assumed = _by_field(image, model, force)
    given = [each for images in fields.values() for each in images]
    if spacing is not None and all(_is_path(each) and file_format(each) in PICTURES for each in given):
        found, sizes = _of_files(fields, model), list(_checked_spacing(spacing, 2)[::-1])
        sized = replace(found.case, fields={**found.case.fields, "spacing": sizes})
        return replace(found, case=sized, flags=[*assumed, *found.flags])
    if (affine is not None or spacing is not None) and not any(map(_is_array, given)):
        raise InputError("`affine` and `spacing` are for arrays, and `spacing` also for pictures. Leave them out.")
    if spacing is not None and not all(map(_is_array, given)):
        raise InputError("A spacing does not tell where an array lies against the other images. Give its `affine`.")
    if all(map(_is_path, given)):
        return replace(found := _of_files(fields, model), flags=[*assumed, *found.flags])
    parts = {key: [_part(each, model, affine, spacing) for each in images] for key, images in fields.items()}
    first, *_ = every = [part for own in parts.values() for part in own]
    if len({part.reversed for part in every}) > 1:
        raise InputError("These images have their axes in different orders. Give all channels in the same form.")
    case = {key: _joined(own, model) for key, own in parts.items()}
    flags = dict.fromkeys([*assumed, *(flag for part in every for flag in part.flags)])
    listed = {"spacing": list(first.spacing)} if first.spacing else {}
    return InputCase(Case("the image", case | listed), first.reversed, first.scan.shape, list(flags))


def _by_field(image: Any, model: Model, force: bool) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the images of each field that the model needs, with its channels in order, and what that assumed."""
    main = "image" if "image" in model.inference.fields else model.inference.fields[0]
    further = [key for key in model.inference.fields if key != main]
    named = dict(image) if isinstance(image, Mapping) else {main: image}
    if missing := [key for key in further if key not in named]:
        raise InputError(f"The model also needs {', '.join(missing)}. Give a mapping with {main} and that.")
    fields = {key: [named.pop(key)] for key in further}
    if list(named) != [main]:
        return {main: (ordered := _in_order(named, model)), **fields}, _against_names(ordered, model, force)
    given = named[main]
    if isinstance(given, list | tuple) and given and all(map(_is_path, given)):  # As a list of cases has them.
        files = [str(Path(each).expanduser().absolute()) for each in given]
        if len(files) > (model.distribution.channels.count or 1) and is_dicom(Path(files[0])):
            raise InputError("A list holds a case's channels, but these are DICOM files. Give the series' folder.")
        if all(re.search(r"_\d{4}$", stem(file)) for file in files):  # nnU-Net's numbers outrank the order of a glob.
            files.sort(key=lambda file: stem(file)[-4:])
        (case,), findings = put_in_order([new_case({"image": files})], model.distribution.channels, listed=True)
        if errors := finding_lines(findings, "error"):
            raise InputError("\n".join(errors))
        return {main: case.fields["image"], **fields}, [finding.message for finding in findings]
    return {main: [given], **fields}, []


def _in_order(named: Mapping[Any, Any], model: Model) -> list[Any]:
    channels = model.distribution.channels
    by_name = {unified(tokens(str(name))): each for name, each in named.items()}
    numbered = [tuple(map(str, range(channels.files)))] if not channels.names else []
    for names in (*channels.namings, *numbered):
        wanted = [unified(tokens(name)) for name in names]
        if len(wanted) == len(named) and set(wanted) == by_name.keys():
            return [by_name[name] for name in wanted]
    keys = "those names" if channels.names else "their places, counted from 0,"
    given = first_few(list(map(str, named))) or "no channel"
    raise InputError(f"The model takes {channels.wanted}, but was given {given}. Give a mapping of {keys} to images.")


def _against_names(images: Sequence[Any], model: Model, force: bool) -> list[str]:
    """Refuse files that are named after each other's channels, and return any lesser doubt."""
    files = [each.get_filename() if isinstance(each, SpatialImage) else each for each in images]
    if not all(map(_is_path, files)):
        return []
    case = new_case({"image": [str(Path(str(each)).expanduser().absolute()) for each in files]})
    findings = list(check_order([case], model.distribution.channels))
    if not force and (errors := finding_lines(findings, "error")):
        raise InputError(f"{errors[0]} To predict regardless, load the model with force=True.")
    return [finding.message for finding in findings]


def _of_files(fields: Mapping[str, list[Any]], model: Model) -> InputCase:
    files = {key: [str(Path(each).expanduser().absolute()) for each in own] for key, own in fields.items()}
    flags: list[str] = []
    if list(files) == ["image"] and len(files["image"]) == 1:  # It may be a folder with a file for each channel.
        (path,) = files["image"]
        found = find_images(Settings.gather(data=[Path(path)]), model.distribution.channels)
        if errors := finding_lines(found.findings, "error"):
            raise InputError("\n".join(errors))
        if len(found.cases) > 1:
            raise InputError(f"{path} holds {plural(len(found.cases), 'case')}. Give one, or use api.predict.")
        case, flags = found.cases[0], [finding.message for finding in found.findings]
    else:
        case = new_case({key: own if len(own) > 1 else own[0] for key, own in files.items()})
    suffix = file_format(first := str(main_path(case.fields)))
    shape = read_grid(first).shape if suffix.startswith(".nii") else None
    return InputCase(
        case, suffix in (*PICTURES, *STACKS), shape, flags, fingerprints.fingerprints(case_files(case.fields))
    )


def _is_path(image: Any) -> bool:
    return isinstance(image, str | PathLike)


def _is_array(image: Any) -> bool:
    return isinstance(image, np.ndarray | torch.Tensor)


def _part(image: Any, model: Model, affine: Any, spacing: Any) -> _Part:
    if _is_path(image):
        own = file_format(path := Path(image).expanduser())
        return _Part(read_image(path), own in (*PICTURES, *STACKS), own in PICTURES)
    if isinstance(image, SpatialImage):
        if image.affine is None:
            return _of_array(np.asanyarray(image.dataobj), model, None, None, rows_first=False)
        return _Part(from_nibabel(image))
    if (sitk := sys.modules.get("SimpleITK")) and isinstance(image, sitk.Image):
        return _of_itk(from_itk(image), model, from_file=bool(image.GetMetaDataKeys()))
    if not _is_array(image):
        kind = f"{type(image).__module__}.{type(image).__name__}".removeprefix("builtins.")
        raise InputError(f"An image cannot be of the type {kind}. Give {_KINDS}.")
    if isinstance(image, MetaTensor):
        return _of_meta_tensor(image, model, affine, spacing)
    return _of_array(_numpy(image), model, affine, spacing, affine is None and model.image_format not in _AS_STORED)


def _of_meta_tensor(image: MetaTensor, model: Model, affine: Any, spacing: Any) -> _Part:
    """Its affine is the identity where its file had none, or where it was made from an array."""
    file, array = str(image.meta.get("filename_or_obj") or ""), _numpy(image)
    is_placed = scan_suffix(file) not in ("", *WITHOUT_POSITION)
    is_placed = is_placed or not torch.equal(image.affine, torch.eye(len(image.affine)).to(image.affine))
    affine = image.affine if is_placed and affine is None and spacing is None else affine
    if not file:
        return _part(array, model, affine, spacing)
    part = _of_array(array, model, affine, spacing, rows_first=False, from_file=True)
    is_plain = scan_suffix(file) not in ("", ".dcm", *PICTURES)
    return part if is_plain else replace(part, flags=(*part.flags, _ASSUMED_READER))


def _of_itk(scan: Scan, model: Model, from_file: bool) -> _Part:
    """ITK gives every image a position. That of a picture is the origin, with pixels of 1 or of its DPI."""
    known = model.profile.spacing if model.profile else None
    knows_unit_pixels = known and max(known.least[: len(scan.shape)]) <= 1 <= min(known.most[: len(scan.shape)])
    is_default = np.array_equal(np.asarray(scan.affine), LPS_TO_RAS)
    has_none = is_default and not (knows_unit_pixels and from_file)
    if len(scan.shape) == 3 and is_default and model.image_format == ".npy":
        return _of_array(scan.array[0].T if len(scan.array) == 1 else scan.array.T, model, None, None, False)
    if len(scan.shape) != 2 or (has_none and knows_unit_pixels):
        return _Part(scan, reversed=True, flags=(_ITKS_DEFAULT,) if has_none and model.needs_position else ())
    if has_none or model.image_format == ".npy":
        array = scan.array[0].T if len(scan.array) == 1 else scan.array.T
        spacing = None if has_none else (scan.spacing or ())[::-1]
        return _of_array(array, model, None, spacing, rows_first=model.image_format != ".npy")
    if model.image_format in PICTURES and model.needs_position:
        flags = (f"Sizes are by pixels of {times(scan.spacing or ())} mm, which in a picture are only its DPI.",)
        return _Part(scan, reversed=True, flags=flags if from_file else ())
    if model.image_format in PICTURES:
        flag = f"Sizes are by pixels of {times(scan.spacing or ())} mm, which in a picture are only its DPI."
        return _Part(Scan(scan.array), reversed=True, is_picture=True, spacing=scan.spacing or (), flags=(flag,))
    return _Part(scan, reversed=True)


def _numpy(array: np.ndarray | torch.Tensor) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    tensor = bare(array).detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _of_array(
    array: np.ndarray, model: Model, affine: Any, spacing: Any, rows_first: bool, from_file: bool = False
) -> _Part:
    """A copy is made, since the caller may fill the array anew before a result's probabilities are read."""
    if array.dtype.kind not in "buif" or not array.size or not 2 <= array.ndim <= 4:
        what = f"{times(array.shape) or 'a single one'} of {array.dtype}"
        raise InputError(f"An image has real numbers along 2 or 3 axes, and perhaps channels, but this is {what}.")
    # One slice of a volume keeps its third axis, which a position or a third size shows to be no channel.
    has_third_axis = not rows_first and (affine is not None or _numbers(spacing).size == 3)
    axis = None if array.shape[2:] == (1,) and has_third_axis else _channel_axis(array.shape, model)
    voxels = np.array(array[None] if axis is None else np.moveaxis(array, axis, 0))
    rank = voxels.ndim - 1
    is_reversed = rows_first and (rank == 2 or model.image_format in STACKS)
    voxels = voxels.transpose(0, *range(rank, 0, -1)) if is_reversed else voxels
    part = _Part(Scan(voxels), is_reversed, has_channel_axis=axis is not None)
    if affine is not None:
        if model.image_format in PICTURES and not from_file and part.scan.shape[2:] in ((), (1,)):
            raise InputError(
                "The model was trained on pictures, and an `affine` leaves open whether the array's rows come first. "
                "Give it with the rows first and a `spacing`, or as a nibabel image."
            )
        if model.image_format in STACKS and not from_file:
            raise InputError(
                "The model was trained on TIFF stacks, which have no position for an `affine` to refer to. "
                "Give the array as tifffile reads it, with its `spacing`."
            )
        return replace(part, scan=Scan(part.scan.array, _checked_affine(affine, rank)))
    if (
        not (is_reversed or from_file)
        and model.image_format in (".nii", ".nii.gz")
        and part.scan.shape[2:] in ((), (1,))
    ):
        part = replace(part, flags=(_ASSUMED_NIFTI,))
    sizes = () if spacing is None else _checked_spacing(spacing, rank)[:: -1 if is_reversed else 1]
    if not sizes and model.needs_position:
        either = "" if model.image_format in (*PICTURES, *STACKS) else "`affine`, or at least its "
        raise InputError(
            f"The model needs an image's spacing and orientation, which an array does not hold. Give its {either}"
            "`spacing` in mm."
        )
    if not sizes or not (model.needs_position or (model.profile and model.profile.spacing)):
        return replace(part, is_picture=rank == 2 and model.image_format not in _AS_STORED, spacing=sizes)
    placed = lps_affine(np.diag(sizes), [0, 0]) if is_reversed else np.diag([*sizes, 1.0, 1.0][:4])
    flags = (_ASSUMED_RAS,) if model.spec.expected.orientation and not is_reversed else part.flags
    return replace(part, scan=Scan(part.scan.array, placed), flags=flags)


def _channel_axis(shape: tuple[int, ...], model: Model) -> int | None:
    """Channels may come first or last. Their number tells which, and a picture may have colours to spare."""
    profile, count = model.profile, model.distribution.channels.count
    rank = len(profile.shape.median) if profile and profile.shape else model.spec.expected.dimensions
    if len(shape) == 2 or (len(shape) == 3 and rank == 3):
        return None
    ends = [axis for axis in (0, -1) if shape[axis] in (count, 1)]
    if not ends and len(shape) == 3 and model.image_format not in _AS_STORED:
        return next((axis for axis in (-1, 0) if shape[axis] in (3, 4)), None)
    if len(ends) == 2 and max(shape[0], shape[-1]) > 1:
        ends = [axis for axis in ends if shape[axis] == count]
    if len(ends) == 2 and count != 1:
        raise InputError(f"Either end of {times(shape)} could be the channels. Give a mapping with an array for each.")
    if not ends and len(shape) == 4:
        wanted = model.distribution.channels.wanted
        raise InputError(f"The model takes {wanted}, but neither end of {times(shape)} has that length.")
    return ends[0] if ends else None


def _numbers(value: Any) -> np.ndarray:
    try:
        return np.array(_numpy(value) if _is_array(value) else value, float)
    except (TypeError, ValueError):
        return np.zeros(0)


def _checked_affine(affine: Any, rank: int) -> np.ndarray:
    matrix = _numbers(affine)
    if matrix.shape == (3, 3) and rank == 2:
        matrix, plane = np.eye(4), matrix
        matrix[np.ix_([0, 1, 3], [0, 1, 3])] = plane
    if matrix.shape != (4, 4) or not is_usable(matrix) or not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise InputError("`affine` is no matrix from indices to millimetres. Give one of 4×4, as nibabel has it.")
    return matrix


def _checked_spacing(spacing: Any, rank: int) -> tuple[float, ...]:
    sizes = _numbers(spacing)
    if sizes.shape not in ((), (rank,)) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError(f"`spacing` must be {rank} sizes above 0, in mm, in the order of the array's axes.")
    return tuple(np.broadcast_to(sizes, rank).tolist())


def _joined(parts: Sequence[_Part], model: Model) -> InMemory:
    for scan in (part.scan for part in parts):
        if scan.array.dtype.kind not in "buif" or (scan.affine is not None and not is_usable(scan.affine)):
            raise InputError("The image holds no real numbers, or its affine gives the voxels no size. Correct it.")
    names = [*model.channels] if len(model.channels) == len(parts) else [f"channel {at}" for at in range(len(parts))]
    scan = join_modalities([part.scan for part in parts], names, model.align_images)
    ending = ".png" if parts[0].is_picture and len(parts) == 1 else ".npy" if scan.affine is None else ".nii"
    return InMemory(scan, f"image{ending}", parts[0].has_channel_axis)
