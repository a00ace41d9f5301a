"""Augment a whole batch on the training device, with one resampling."""

from collections.abc import Sequence
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch.nn import functional

_MOST_CLASSES = 256


class Augmentation:
    """A handler that cuts each patch from a larger crop: turned, zoomed and mirrored, with other intensities.

    Every tensor of the batch that lies on the image's grid moves with it. `turning_axes` are the two or three axes
    within which patches turn and zoom. Along any other they keep their voxels, and so along `slice_axis`, where the
    label also loses the `neighbours` on either side. A share `warped` of the patches turns by up to `rotation` radians
    and zooms by up to `zoom`, and moves by up to a share `shift` of the crop. The rest is not interpolated.
    A share `spun` turns by any angle. `contrast` is the strength of the changes of gamma, brightness and noise,
    which spare the channels that are `fixed`.

    As if from another scanner, a share `coarsened` loses resolution. In the channels that are `unitless`, a share
    `biased` gets a bias field, a share `dimmed` loses signal, and a share `noised` gets coarse noise. In a share
    `relevelled`, each class gets another brightness, and in a share `spotted`, parts of it do. A share `recontrasted`
    gets another contrast by a random network (GIN: Ouyang et al., "Causality-inspired single-source domain
    generalization for medical image segmentation", 2022).
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        spacing: Sequence[float],
        turning_axes: Sequence[int],
        mirror_axes: Sequence[int],
        warped: float,
        rotation: float,
        zoom: float,
        contrast: float,
        slice_axis: int | None = None,
        neighbours: int = 0,
        shift: float = 0.0,
        spun: float = 0.0,
        coarsened: float = 0.0,
        biased: float = 0.0,
        dimmed: float = 0.0,
        noised: float = 0.0,
        relevelled: float = 0.0,
        spotted: float = 0.0,
        recontrasted: float = 0.0,
        unitless: Sequence[int] = (),
        fixed: Sequence[int] = (),
    ) -> None:
        self.patch_size, self.spacing = list(patch_size), list(spacing)
        self.turning_axes, self.mirror_axes = list(turning_axes), list(mirror_axes)
        self.warped, self.rotation, self.zoom, self.contrast = warped, rotation, zoom, contrast
        self.slice_axis, self.neighbours, self.shift = slice_axis, neighbours, shift
        self.spun, self.coarsened, self.biased, self.recontrasted = spun, coarsened, biased, recontrasted
        self.dimmed, self.noised, self.relevelled, self.unitless = dimmed, noised, relevelled, list(unitless)
        self.spotted, self.fixed = spotted, list(fixed)

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def __call__(self, trainer: Engine) -> None:
        trainer.state.batch = self.augment(trainer.state.batch, trainer.state.device)

    def augment(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        patches = self.cut(batch, device)
        return patches | {"image": self.vary(patches["image"], patches.get("label"))}

    def cut(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        count, _, *crop = batch["image"].shape
        if device.type == "mps" and len(self._axes) == 3:
            device = torch.device("cpu")  # Apple's GPUs cannot sample a volume's labels, up to torch 2.11 at least.
        grid = self._grid(count, crop, device)
        patches = {}
        for key, value in batch.items():
            if isinstance(value, torch.Tensor) and list(value.shape[2:]) == crop:
                values = value.as_subclass(torch.Tensor).to(device, non_blocking=True)
                patches[key] = self._resample(values, grid, is_image=key == "image")
        return batch | patches

    def vary(self, image: torch.Tensor, label: Any) -> torch.Tensor:
        for share, change in ((self.relevelled, _other_levels), (self.spotted, _spots)):
            for place in _some(len(image), share):
                for channel in self.unitless:
                    image[place, channel] += change(image[place, channel], _classes(label[place], image.shape[2:]))
        return self._vary_intensities(self._from_other_scanners(image))

    @property
    def _axes(self) -> list[int]:
        return [axis for axis in range(len(self.patch_size)) if axis != self.slice_axis]

    def _grid(self, count: int, crop: list[int], device: torch.device) -> torch.Tensor:
        """Return where each voxel of each patch lies in its crop. The few numbers are drawn on the host."""
        axes = self._axes
        patch, whole, spacing = (
            torch.tensor([float(sizes[axis]) for axis in axes]) for sizes in (self.patch_size, crop, self.spacing)
        )
        turns = torch.tensor([float(axis in self.turning_axes) for axis in axes])
        mirrors = torch.tensor([axis in self.mirror_axes for axis in axes])
        warps = (torch.rand(count, 1, 1) < self.warped).float()

        reach = self.rotation * warps
        if self.spun:
            reach = torch.where(torch.rand(count, 1, 1) < self.spun, torch.pi, reach)
        angles = (_uniform(count, len(axes), len(axes)) * reach * turns * turns[:, None]).triu(1)
        in_millimetres = torch.matrix_exp(angles - angles.mT) * (1 + self.zoom) ** (
            _uniform(count, 1, 1) * warps * turns
        )
        signs = torch.where(mirrors & (torch.rand(count, 1, len(axes)) < 0.5), -1, 1)
        in_voxels = in_millimetres * signs * spacing / spacing[:, None]

        # torch counts from -1 to 1 along each axis, and lists the last axis first.
        linear = (in_voxels * patch / whole[:, None]).flip(1, 2)
        affine = functional.pad(linear, [0, 1])
        if self.shift:
            affine[..., -1] = (2 * self.shift * _uniform(count, len(axes)) * warps[:, 0] * turns).flip(1)
        affine = affine.to(device, non_blocking=True)
        return functional.affine_grid(
            affine, [count, 1, *(self.patch_size[axis] for axis in axes)], align_corners=False
        )

    def _resample(self, values: torch.Tensor, grid: torch.Tensor, is_image: bool) -> torch.Tensor:
        mode = "bilinear" if is_image else "nearest"
        if self.slice_axis is None:
            return functional.grid_sample(values.float(), grid, mode, align_corners=False)
        slices = values.movedim(2 + self.slice_axis, 2)
        if not is_image:
            slices = slices[:, :, self.neighbours : slices.shape[2] - self.neighbours]
        sampled = functional.grid_sample(slices.flatten(1, 2).float(), grid, mode, align_corners=False)
        return sampled.unflatten(1, slices.shape[1:3]).movedim(2, 2 + self.slice_axis)

    def _from_other_scanners(self, image: torch.Tensor) -> torch.Tensor:
        for place in _some(len(image), self.coarsened):
            image[place] = self._coarser(image[place : place + 1])[0]
        for share, change in (
            (self.biased, _with_bias_field),
            (self.recontrasted, self._in_other_contrast),
            (self.dimmed, _dimmer),
            (self.noised, _noisier),
        ):
            if self.unitless and (places := _some(len(image), share)):
                chosen = torch.tensor(places)[:, None], torch.tensor(self.unitless)
                image[chosen] = change(image[chosen])
        return image

    def _coarser(self, patch: torch.Tensor) -> torch.Tensor:
        """All axes get up to half the voxels. Or one gets down to a third, or neighbours blend, as in thick slices."""
        sides, factor = patch.shape[2:], 2 ** float(torch.rand(()))
        if self.slice_axis is not None and self.neighbours and torch.rand(()) < 0.5:
            return patch.lerp(patch.mean(2 + self.slice_axis, keepdim=True), min(1, 2 * (factor - 1)))
        factors = [factor if axis in self.turning_axes else 1 for axis in range(len(sides))]
        if len(self._axes) == 3 and torch.rand(()) < 0.5:
            across = int(torch.randint(3, ()))
            factors = [factor**1.6 if axis == across else 1 for axis in range(3)]
        fewer = [max(1, round(side / each)) for side, each in zip(sides, factors, strict=True)]
        return _stretched(_stretched(patch, fewer), sides)

    def _in_other_contrast(self, image: torch.Tensor) -> torch.Tensor:
        """Each channel of each patch goes through four random layers of its own, and is blended with what they give."""
        rank, groups = image.ndim - 2, image.shape[0] * image.shape[1]
        plane = [2 + axis for axis in self.turning_axes[:2]]
        # Slices go as the batch of a 2D convolution, and each gets the same kernels.
        slices = image.movedim(plane, (-2, -1))
        features = slices.reshape(groups, -1, *slices.shape[-2:]).transpose(0, 1)
        for inputs, outputs in ((1, 2), (2, 2), (2, 2), (2, 1)):
            side = 1 + 2 * int(torch.randint(2, ()))
            kernels = torch.randn(groups * outputs, inputs, side, side).to(image.device, non_blocking=True)
            biases = torch.randn(groups * outputs).to(image.device, non_blocking=True)
            features = functional.conv2d(features, kernels, biases, padding=side // 2, groups=groups)
            features = functional.leaky_relu(features) if outputs > 1 else features
        other = features.transpose(0, 1).reshape(slices.shape).movedim((-2, -1), plane)
        blend = other.lerp(image, torch.rand(*image.shape[:2], *[1] * rank).to(image.device, non_blocking=True))
        (deviation, mean), (own_deviation, own_mean) = (
            torch.std_mean(each, list(range(2, image.ndim)), keepdim=True) for each in (image, blend)
        )
        return (blend - own_mean) / own_deviation.clamp(min=1e-6) * deviation + mean

    def _vary_intensities(self, image: torch.Tensor) -> torch.Tensor:
        """Change the gamma, contrast and brightness of each channel of each patch, and add noise to some."""
        axes = list(range(2, image.ndim))
        draws = _uniform(4, *image.shape[:2], *[1] * len(axes))
        draws[:, :, self.fixed] = 0
        gamma, gain, offset, noise = draws.to(image.device, non_blocking=True) * self.contrast
        low, high = image.amin(axes, keepdim=True), image.amax(axes, keepdim=True)
        span = (high - low).clamp(min=1e-6)
        bent = low + span * ((image - low) / span) ** gamma.exp()
        return bent * gain.exp() + offset + torch.randn_like(image) * (noise - self.contrast / 2).clamp(min=0)


def _uniform(*shape: int) -> torch.Tensor:
    return 2 * torch.rand(shape) - 1


def _some(count: int, share: float) -> list[int]:
    return (torch.rand(count) < share).nonzero()[:, 0].tolist() if share else []


def _stretched(values: torch.Tensor, sides: Sequence[int], align_corners: bool = False) -> torch.Tensor:
    mode = "bilinear" if len(sides) == 2 else "trilinear"
    return functional.interpolate(values, sides, mode=mode, align_corners=align_corners)


def _field(like: torch.Tensor, knots: int) -> torch.Tensor:
    """Return smooth values from -1 to 1 for each channel of each patch, which are level along a thin axis."""
    drawn = _uniform(*like.shape[:2], *(knots if side > 8 else 1 for side in like.shape[2:]))
    return _stretched(drawn.to(like.device, non_blocking=True), like.shape[2:], align_corners=True)


def _with_gain(image: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    darkest = image.amin(list(range(2, image.ndim)), keepdim=True)
    return darkest + (image - darkest) * gain


def _with_bias_field(image: torch.Tensor) -> torch.Tensor:
    """A coil's sensitivity multiplies what lies above the darkest value."""
    return _with_gain(image, (0.4 * _field(image, 3)).exp())


def _dimmer(image: torch.Tensor) -> torch.Tensor:
    """Where other tissue is far brighter than in training, standardising leaves these down to a quarter."""
    return _with_gain(image, 0.25 ** _each(image))


def _noisier(image: torch.Tensor) -> torch.Tensor:
    """The noise has up to half the patch's own spread, and grains of up to 2.5 voxels."""
    sides, grain = image.shape[2:], 2.5 ** float(torch.rand(()))
    fewer = [round(side / grain) if side > 8 else side for side in sides]
    noise = _stretched(torch.randn(*image.shape[:2], *fewer, device=image.device), sides)
    return image + noise * 0.5 * _each(image) * image.std(list(range(2, image.ndim)), keepdim=True)


def _each(image: torch.Tensor) -> torch.Tensor:
    return torch.rand(*image.shape[:2], *[1] * (image.ndim - 2), device=image.device)


def _classes(label: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A label has one map of classes, or a channel for each region. That of one slice also serves its neighbours."""
    weights = torch.arange(1, len(label) + 1, device=label.device).reshape(-1, *[1] * len(shape))
    return ((label * weights).sum(0).long() % _MOST_CLASSES).expand(shape)


def _other_levels(image: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Return what moves each class of one patch unevenly towards a random brightness."""
    sums, counts = (
        image.new_zeros(_MOST_CLASSES).index_add_(0, classes.flatten(), each.flatten())
        for each in (image, torch.ones_like(image))
    )
    moves = image.mean() + 0.7 * torch.randn_like(sums) - sums / counts.clamp(min=1)
    return _softened(moves[classes] * (classes > 0)) * (0.75 + 0.5 * _field(image[None, None], 6)[0, 0])


def _spots(image: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Return what makes parts of every other class of one patch brighter or darker, each up to its border."""
    draws = torch.rand(2, _MOST_CLASSES, device=image.device)
    moves = (3 * draws[0] - 0.75) * (draws[1] < 0.5)
    spots = (6 * _field(image[None, None], 10)[0, 0] - 1).clamp(0, 1)
    return _softened(moves[classes] * (classes > 0) * spots) * (1 + 0.4 * _field(image[None, None], 48)[0, 0])


def _softened(values: torch.Tensor) -> torch.Tensor:
    for axis in (axis for axis, side in enumerate(values.shape) if side > 8):
        values = (values + values.roll(1, axis) + values.roll(-1, axis)) / 3
    return values
