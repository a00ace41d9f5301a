"""Turn a scan into its mask without MONAI or PyTorch: python predict.py IMAGE [IMAGE ...] MASK

Give one file for each channel, in order, or one that holds them all. It needs onnxruntime, NumPy, SciPy and nibabel,
and Pillow for pictures. The steps and their values are those under `processing` in configs/metadata.json.
"""

import itertools
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import onnxruntime
from nibabel import orientations
from scipy import ndimage, special

from bundle_trainer.autoconfig.template.scripts.transforms import _FARTHEST, _SPIKE, _of_body, _squared, _tilted

NIFTI = (".nii", ".nii.gz")
Array = np.ndarray
# An image with its channels first, its affine, and the function that takes the network's outputs back by this step.
Moved = tuple[Array, Array, Callable[[Array], Array] | None]


def read(file: str, file_type: str, rank: int) -> tuple[Array, Array]:
    if file.lower().endswith(NIFTI) != file_type.endswith(NIFTI):
        sys.exit(f"The model takes {file_type} files, and {file} is of another kind.")
    if file_type.endswith(NIFTI):
        scan: Any = nibabel.load(file)
        if scan.header.get_xyzt_units()[0] not in ("mm", "unknown"):
            sys.exit(f"{file} does not give its sizes in mm.")
        voxels, sizes = scan.get_fdata(dtype=np.float32), scan.header.get_zooms()[:rank]
        affine, own = scan.affine.copy(), spacing_of(scan.affine)[: len(sizes)]
        if not np.allclose(own, sizes, rtol=1e-3):  # The pixdim counts, as in training.
            affine[:3, : len(sizes)] *= sizes / own
            affine = scan.get_qform() if scan.header["qform_code"] else affine
    else:
        from PIL import Image

        with Image.open(file) as picture:
            if picture.mode == "P" or picture.getexif().get(0x0112, 1) != 1:
                sys.exit(f"{file} has a palette or an EXIF orientation. Save it without.")
            voxels, affine = np.asarray(picture, np.float32).swapaxes(0, 1), np.eye(4)
    if voxels.ndim < rank or not np.isfinite(voxels).all():
        sys.exit(f"{file} must have {rank} dimensions, and no NaN or infinite voxels.")
    return np.moveaxis(voxels.reshape(*voxels.shape[:rank], -1), -1, 0), affine


def write(mask: Array, image: str, file: str) -> None:
    """The mask gets its image's header, so that every viewer lays the two alike."""
    mask = mask.astype(np.result_type(*(np.min_scalar_type(int(end)) for end in (mask.min(), mask.max()))))
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    if file.lower().endswith(".png"):
        from PIL import Image

        Image.fromarray(mask.T).save(file)
    else:
        header: Any = nibabel.load(image).header if image.lower().endswith(NIFTI) else None
        nibabel.save(nibabel.Nifti1Image(mask, None, header, dtype=mask.dtype), file)


def spacing_of(affine: Array) -> Array:
    return np.linalg.norm(affine[:-1, :-1], axis=0)


def orient(image: Array, affine: Array, axcodes: str, slice_axis: int | None = None) -> Moved:
    affine, wanted = _squared(affine), orientations.axcodes2ornt(axcodes)
    own = orientations.io_orientation(affine if slice_axis is None else _tilted(affine, int(wanted[slice_axis, 0])))
    there, back = orientations.ornt_transform(own, wanted), orientations.ornt_transform(wanted, own)

    def turned(channels: Array, turn: Array) -> Array:
        return np.stack([orientations.apply_orientation(each, turn) for each in channels])

    affine = affine @ orientations.inv_ornt_aff(there, image.shape[1:])
    return turned(image, there), affine, lambda outputs: turned(outputs, back)


def crop_foreground(image: Array, affine: Array, margin: int) -> Moved:
    places, shape = np.argwhere((image > 0).any(0)), image.shape[1:]
    if not len(places):
        sys.exit("The image has no value above zero.")
    start, end = np.maximum(places.min(0) - margin, 0), np.minimum(places.max(0) + 1 + margin, shape)
    padding = [(0, 0), *zip(start, shape - end, strict=True)]
    # The steps that follow use only the affine's axes, and so its origin may stay.
    return image[:, *map(slice, start, end)], affine, lambda outputs: np.pad(outputs, padding)


def scale_to_window(image: Array, affine: Array, a_min: float, a_max: float, b_min: float, b_max: float) -> Moved:
    return b_min + (b_max - b_min) * (image.clip(a_min, a_max) - a_min) / (a_max - a_min), affine, None


def scale_channels(image: Array, affine: Array, rules: list[dict[str, Any]]) -> Moved:
    return np.stack([scaled(channel, **rule) for channel, rule in zip(image, rules, strict=True)]), affine, None


def scaled(
    values: Array, low: Any = None, high: Any = None, root: bool = False, nonzero: bool = False, fixed: bool = False
) -> Array:
    """Apply a window, or else standardise by the body. A voxel far beyond all its neighbours takes their value."""
    if low is not None and high is not None:
        return 4 * (values.clip(low, high) - low) / (high - low)
    if fixed:
        return values.clip(-_FARTHEST, _FARTHEST)
    values = np.sqrt(values.clip(min=0)) if root else values
    mean, deviation = _of_body(values, has_air=not (nonzero or root))
    scores, beside = (values - mean) / deviation, ndimage.generate_binary_structure(values.ndim, 1)
    beside[(1,) * values.ndim] = False
    ends = (end(scores, footprint=beside, mode="mirror") for end in (ndimage.minimum_filter, ndimage.maximum_filter))
    nearest = scores.clip(*ends)
    is_spike = (abs(scores) > _SPIKE) & (abs(scores - nearest) > _SPIKE)
    return np.where(is_spike, nearest, scores).clip(-_FARTHEST, _FARTHEST) * (values != 0 if nonzero else 1)


def resample(image: Array, affine: Array, pixdim: list[float], min_pixdim: Any = None, max_pixdim: Any = None) -> Moved:
    """The new grid has right angles, and starts at the old one's first corner, or else shares its centre."""
    shape = np.array(image.shape[1:])
    axes = affine[: len(shape), : len(shape)]
    own, wanted = np.linalg.norm(axes, axis=0), np.resize(pixdim, len(shape))
    least, most = np.minimum(wanted, min_pixdim or wanted), np.maximum(wanted, max_pixdim or wanted)
    spacing = np.where((wanted <= 0) | (abs(own - own.clip(least, most)) <= 1e-3), own, wanted)
    forth = np.linalg.cholesky(axes.T @ axes).T / spacing[:, None]  # From old indices to new ones.
    corners = np.array(list(itertools.product(*((0, side - 1) for side in shape)))) @ forth.T
    size = np.round(np.ptp(corners, axis=0) + 1).astype(int)
    is_corner = np.isclose(corners, corners.min(0)).all(1).any()
    start = corners.min(0) if is_corner else (forth @ shape - size) / 2

    def moved(channels: Array, matrix: Array, offset: Array, sides: Array) -> Array:
        options = {"output_shape": tuple(sides), "order": 1, "mode": "nearest"}
        return np.stack([ndimage.affine_transform(each, matrix, offset, **options) for each in channels])

    back = np.linalg.inv(forth)
    return moved(image, back, back @ start, size), affine, lambda outputs: moved(outputs, forth, -start, shape)


def resize(image: Array, affine: Array, spatial_size: int) -> Moved:
    """Give the longest side this size. Each pixel is the mean of those that it covers."""

    def pooled(channels: Array, sides: Any) -> Array:
        for axis, new in enumerate(sides, 1):
            old = channels.shape[axis]
            spans = (range(at * old // new, -(-(at + 1) * old // new)) for at in range(new))
            channels = np.stack([channels.take(span, axis).mean(axis) for span in spans], axis)
        return channels

    shape = image.shape[1:]
    sides = [round(side * (spatial_size / max(shape))) for side in shape]
    return pooled(image, sides), affine, lambda outputs: pooled(outputs, shape)


def slide_window(network: Any, image: Array, outputs: int, roi_size: list[int], overlap: float) -> Array:
    """Weigh each window's outputs by a Gaussian. An image that is smaller than the window is padded with zeros."""
    shape = np.array(image.shape[1:])
    window = np.where(np.array(roi_size) > 0, roi_size, shape)
    lack = np.maximum(window - shape, 0)
    image = np.pad(image, [(0, 0), *zip(lack // 2, lack - lack // 2, strict=True)]).astype(np.float32)
    distances = np.meshgrid(*((np.arange(side) - (side - 1) / 2) / (side / 8) for side in window), indexing="ij")
    weight = np.exp(-np.square(distances).sum(0) / 2).clip(min=1e-3).astype(np.float32)
    lasts, steps = shape + lack - window, np.maximum(window * (1 - overlap), 1).astype(int)
    total, weights = np.zeros((outputs, *image.shape[1:]), np.float32), np.zeros(image.shape[1:], np.float32)
    for corner in itertools.product(*([*range(0, last, step), last] for last, step in zip(lasts, steps, strict=True))):
        part = tuple(map(slice, corner, corner + window))
        total[:, *part] += weight * network.run(None, {"image": image[None, :, *part]})[0][0]
        weights[part] += weight
    return (total / weights)[:, *map(slice, lack // 2, lack // 2 + shape)]


def decide(outputs: Array, argmax: bool = False, threshold: float = 0.5) -> Array:
    return outputs.argmax(0)[None] if argmax else outputs >= threshold


def drop_small_components(mask: Array, applied_labels: list[int], kept_from: float = 0.25) -> Array:
    """A gap of two voxels does not part two components."""
    for inside in (mask[0] == value for value in applied_labels):
        components = inside * ndimage.label(ndimage.maximum_filter(inside, 3), np.ones((3,) * inside.ndim))[0]
        sizes = np.bincount(components[inside], minlength=1)
        mask[0][inside & (sizes < kept_from * sizes.max())[components]] = 0
    return mask


def keep_largest_component(mask: Array, applied_labels: list[int], is_onehot: bool, independent: bool = True) -> Array:
    for group in [[value] for value in applied_labels] if independent else [applied_labels]:
        inside = mask[group].any(0) if is_onehot else np.isin(mask[0], group)
        components = ndimage.label(inside, np.ones((3,) * inside.ndim))[0]
        largest = np.bincount(components[inside], minlength=1).argmax()
        for channel in group if is_onehot else [0]:
            mask[channel][inside & (components != largest)] = 0
    return mask


def paint_regions(regions: Array, values: list[int], channels: list[list[int]]) -> Array:
    mask = np.zeros(regions.shape[1:], int)
    for value, needed in zip(values, channels, strict=True):
        mask[regions[needed].all(0)] = value
    return mask[None]


def map_values(mask: Array, orig_labels: list[int], target_labels: list[int]) -> Array:
    return np.select([mask == value for value in orig_labels], target_labels, mask)


# By each step's name: its function, and the arguments that it takes for granted.
STEPS: dict[str, tuple[Any, dict[str, Any]]] = {
    "LoadImaged": (None, {}),
    "EnsureChannelFirstd": (None, {}),
    "scripts.transforms.OrientScansd": (orient, {}),
    "CropForegroundd": (crop_foreground, {"allow_smaller": True}),
    "ScaleIntensityRanged": (scale_to_window, {"clip": True}),
    "scripts.transforms.ScaleChannelIntensityd": (scale_channels, {}),
    "Spacingd": (resample, {"mode": "bilinear"}),
    "Resized": (resize, {"size_mode": "longest", "mode": "area"}),
    "SlidingWindowInferer": (slide_window, {"mode": "gaussian"}),
    "Activationsd": (special.expit, {"sigmoid": True}),
    "Invertd": (None, {"nearest_interp": False}),
    "AsDiscreted": (decide, {}),
    "scripts.transforms.KeepLargestConnectedComponentd": (drop_small_components, {}),
    "KeepLargestConnectedComponentd": (keep_largest_component, {}),
    "PaintRegions": (paint_regions, {}),
    "MapLabelValued": (map_values, {"dtype": "torch.float32"}),
}


def arguments_of(step: dict[str, Any]) -> dict[str, Any]:
    return {name: step[name] for name in step.keys() - {"name", "sw_batch_size", *STEPS[step["name"]][1]}}


def require_order(files: list[str], channels: list[str]) -> None:
    """Files that are each named after one channel must come in the channels' order, and else by their numbers."""
    names = [re.sub(r"[\W_]", "", Path(file).name.lower()) for file in files]
    parts = [re.findall(r"[^\W_]+", channel.lower()) for channel in channels]
    places = [[at for at, name in enumerate(names) if all(part in name for part in own)] for own in parts]
    wanted = [[at] for at in range(len(files))]
    numbers = [int(found[1]) for file in files if (found := re.search(r"_(\d{4})\.[^/]+$", file))]
    are_misnumbered = len(numbers) == len(files) and numbers != sorted(numbers)
    if places != wanted and (sorted(places) == wanted or are_misnumbered):
        sys.exit(f"Give the files in the order {', '.join(channels)}, which is that of the numbers _0000 and up.")


def predict(bundle: Path, files: list[str]) -> Array:
    """Return the mask, on the grid of the files."""
    metadata = json.loads((bundle / "configs" / "metadata.json").read_bytes())
    steps, network = metadata["processing"], onnxruntime.InferenceSession(bundle / "models" / "model.onnx")
    (_, channels, *sides), (_, classes, *_) = network.get_inputs()[0].shape, network.get_outputs()[0].shape
    require_order(files, list(metadata["network_data_format"]["inputs"]["image"].get("channel_def", {}).values()))
    images, affines = zip(*(read(file, steps["file_type"], len(sides)) for file in files), strict=True)
    if len({each.shape[1:] for each in images}) > 1 or not np.allclose(affines, affines[0], atol=1e-3):
        sys.exit("The files must lie on one grid.")
    image, affine, ways_back = np.concatenate(images), affines[0], []
    if len(image) != channels:
        sys.exit(f"The model takes {channels} channel(s) in {len(sides)}D, but the files hold {len(image)}.")
    if any(image[channel].min() >= 0 for channel in steps.get("hounsfield_channels", ())):
        sys.exit("The CT has no value below 0. Give it in Hounsfield units, with air near -1,000.")
    longer, shorter = steps.get("picture_sides", (0, np.inf))
    if max(image.shape[1:]) <= longer or min(image.shape[1:]) >= shorter:
        sys.exit("The picture's size is unlike that of the training pictures. Resize it to their scale.")
    for step in steps["before"]:
        if function := STEPS[step["name"]][0]:
            image, affine, way_back = function(image, affine, **arguments_of(step))
            ways_back += [way_back] if way_back else []
    outputs = slide_window(network, image, classes, **arguments_of(steps["inferer"]))
    for step in steps["after"]:
        for function in reversed(ways_back) if step["name"] == "Invertd" else [STEPS[step["name"]][0]]:
            outputs = function(outputs, **arguments_of(step))
    return outputs[0]


if __name__ == "__main__":
    if len(sys.argv) < 3 or Path(sys.argv[-1]).exists() or not sys.argv[-1].endswith((*NIFTI, ".png")):
        sys.exit(f"{__doc__}\nMASK must be a new file that ends in .nii, .nii.gz or .png.")
    write(predict(Path(__file__).resolve().parent, sys.argv[1:-1]), sys.argv[1], sys.argv[-1])
