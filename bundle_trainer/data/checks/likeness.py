"""Compare a new image with those that a model was trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bundle_trainer.data.case import Case, FieldOfView, Finding, Profile, Spread
from bundle_trainer.data.channels.naming import Channels
from bundle_trainer.data.checks.case_checks import as_taken, extent_of, finding, misses_spacing, misses_window, size_in
from bundle_trainer.data.checks.facts import ImageFacts
from bundle_trainer.data.expectations import Expectations
from bundle_trainer.data.names import STACK, file_format, main_path
from bundle_trainer.data.spacing import spacing_of
from bundle_trainer.wording import plural, times

# How many times beyond the most extreme training image a new one may lie.
_SPAN = 5
_SPACING = 2
_EXTENT = 1.1
# Resampling makes up for finer voxels, unless the unit is wrong, and in part for coarser ones.
_RESAMPLED_FINER, _RESAMPLED_COARSER = 10, 3
_OTHER_UNIT = 50
_VIEW, _PICTURE, _ROUGHER, _SIZE = 2, 1.4, 2.5, 2
# The least roughness that is doubtful, and that of noise.
_ROUGH, _NOISE = 0.5, 0.9
# It takes so many masks to tell that a class is always there, or how large it gets.
_FEWEST_MASKS = 8


@dataclass(frozen=True)
class TrainingDistribution:
    """The images that a model knows: the `profile` of its training data, if kept, and what its transforms expect.

    It has a `field_of_view` if its results hold only for that. `image_format` is that of the training files.
    """

    channels: Channels
    profile: Profile | None
    expected: Expectations
    field_of_view: FieldOfView | None = None
    image_format: str | None = None

    def wrong_dimensions(self, image: ImageFacts) -> str | None:
        shape, profile = as_taken(image, self.expected).shape, self.profile
        wanted = len(profile.shape.median) if profile and profile.shape else self.expected.dimensions
        if wanted in (None, len(shape)):
            return None
        return f"the image is {len(shape)}D ({times(shape)}), but the model takes {wanted}D. Convert it."

    def wrong_channels(self, image: ImageFacts) -> str | None:
        image, profile = as_taken(image, self.expected), self.profile
        counts = (self.channels.count, *(profile.channels if profile else ()))
        if self.channels.count is None or image.channels in counts:
            return None
        own = f"the image has {plural(image.channels, 'channel')}"
        if image.picture and self.channels.count in (1, 3) and not self.channels.names:
            return f"{own}, but the model takes {self.channels.wanted}. Save it as the training pictures were."
        return f"{own}, but the model takes {self.channels.wanted}. {self.channels.remedy}"

    def compare(self, case: Case, image: ImageFacts) -> Iterator[Finding]:
        """Yield a warning for each way in which the image is unlike them, and an error if its result would be wrong."""
        doubt = "The prediction may be wrong."
        image = as_taken(image, self.expected, case)
        if difference := self._extent(image):
            yield finding(
                case,
                "unlike extent",
                f"{difference}, so it would be measured wrongly. Crop or pad it to that.",
                error=True,
            )
        elif self._measures_in_pixels and (sizes := image.spacing or spacing_of(case.fields)):
            message = f"its pixels are {times(sizes)} mm, but the model does not go by their size."
            yield finding(case, "unknown scale", f"{message} A size holds only if training had the same.", error=False)
        if masks := self._masks(image):
            message = f"{masks} looks like a mask: it holds patches of a few whole numbers."
            yield finding(case, "like a mask", f"{message} Give the scan itself.", error=False)
        elif wrong := self._not_hounsfield(image):
            yield finding(case, "other unit", f"{wrong}. Give a CT in Hounsfield units.", error=True)
        elif difference := self._intensity(image):
            yield finding(case, "unlike intensity", f"{difference}. Check its modality and scale. {doubt}", error=False)
        if self.profile and not image.picture and (wrong := self.wrong_channels(image)):
            yield finding(case, "unlike channels", wrong, error=False)
        if self.expected.spacing and (difference := self._spacing(image, _OTHER_UNIT)):
            yield finding(case, "other unit", f"{difference}. Correct its spacing, or its unit.", error=True)
        elif difference := self._spacing(image):
            yield finding(case, "unlike spacing", f"{difference}. Check its header. {doubt}", error=False)
        elif difference := self._picture_size(image):
            yield finding(
                case, "unlike size", f"{difference}. Resize it so that its structures have their size.", error=True
            )
        elif not self.field_of_view and (difference := self._view(image)):
            yield finding(case, "unlike view", f"{difference}. {doubt}", error=False)
        is_stack = file_format(main_path(case.fields) or "") == STACK
        if is_stack and self.expected.orientation and self.image_format != STACK:
            message = "a TIFF stack does not tell how the patient lies, which the model goes by. Give NIfTI or DICOM."
            yield finding(case, "no orientation", message, error=True)
        yield from self._texture(case, image)

    @property
    def _measures_in_pixels(self) -> bool:
        return bool(self.field_of_view and self.field_of_view.unit == "pixels")

    def compare_scales(self, cases: Sequence[Case]) -> Iterator[Finding]:
        """A model that was trained without pixel sizes can be right at one scale at most."""
        sizes = [own[:2] for case in cases if self._measures_in_pixels and (own := spacing_of(case.fields))]
        if sizes and max(sizes)[0] > _EXTENT * min(sizes)[0]:
            message = (
                f"The pixels measure from {times(min(sizes))} to {times(max(sizes))} mm, but the model does not go by "
                "their size, and would measure all alike. Train it with pixel sizes and without a bundle."
            )
            yield Finding("error", None, message, "unknown scale")

    def compare_mask(self, voxels: Mapping[int, int], names: Mapping[int, str], image: ImageFacts) -> dict[int, str]:
        """Return how each class of a prediction is unlike the training masks', given its voxels by label value."""
        profile, image, doubts = self.profile, as_taken(image, self.expected), {}
        if not profile or bool(image.spacing) != bool(profile.spacing):
            return {}
        for share in (each for each in profile.classes if each.value in names and each.cases >= _FEWEST_MASKS):
            name, size = names[share.value], size_in(image, voxels.get(share.value, 0))
            if not size and share.cases == profile.train + profile.val:
                doubts[share.value] = f"It has no {name}, which every training mask had."
            elif size and share.sizes and size > _SIZE * share.sizes[1]:
                doubts[share.value] = f"Its {name} is {size / share.sizes[1]:.1f} times the largest in training."
            elif size and share.sizes and size < share.sizes[0] / _SIZE:
                doubts[share.value] = f"Its {name} is only {size / share.sizes[0]:.0%} of the smallest in training."
        return doubts

    def _not_hounsfield(self, image: ImageFacts) -> str | None:
        """A window is certain to miss the tissue if that has been shifted, or if there is no air and no fat."""
        profile, window = self.profile, self.expected.window
        known = profile.each_channel if profile else ()
        for place, own in enumerate(image.sampled):
            has_air = place in self.channels_with_air
            if not (has_air if known else window and -1100 < window[0] < 0 < window[1] < 800):
                continue
            usual = known[place].dense if known else 0
            if usual is not None and own.dense > max(0.08, 4 * usual) and own.high < 4200:
                return f"{own.dense:.0%} of its voxels lie near 1,000, as soft tissue does if 1,024 was added"
            if has_air and len(image.sampled) == 1 and 0 <= image.low < image.high:
                return "it has no value below 0, but every training image had air, near -1,000"
        return None

    @property
    def channels_with_air(self) -> list[int]:
        """The channels that had air, in Hounsfield units, in every training image."""
        known = self.profile.each_channel if self.profile else ()
        return [place for place, own in enumerate(known) if own.intensity.most[0] < -500 < own.intensity.least[1]]

    @property
    def picture_sides(self) -> tuple[float, float] | None:
        """What a picture's longer side must exceed, and its shorter one stay under, if the model needs its scale.

        Nothing tells whether a picture of another size shows more, or the same at another scale.
        """
        profile, expected = self.profile, self.expected
        if not (profile and profile.shape and expected.labels.are_masks) or profile.spacing or expected.resizes:
            return None
        least, most = profile.shape.least, profile.shape.most
        return (max(least) / _PICTURE, min(most) * _PICTURE) if len(most) == 2 else None

    def _picture_size(self, image: ImageFacts) -> str | None:
        if not (sides := self.picture_sides) or len(image.shape) != 2:
            return None
        if max(image.shape) > sides[0] and min(image.shape) < sides[1]:
            return None
        assert self.profile and self.profile.shape
        least, most = self.profile.shape.least, self.profile.shape.most
        usual = times(least) if least == most else f"{times(least)} to {times(most)}"
        return f"it has {times(image.shape)} pixels, but the training pictures had {usual}, so its scale is unknown"

    def _view(self, image: ImageFacts) -> str | None:
        known = self.profile.field_of_view if self.profile and self.profile.spacing and image.spacing else None
        own = extent_of(image, self.expected)
        if known is None or len(own) != len(known.least):
            return None
        sides = zip(sorted(own), sorted(known.least), sorted(known.most), strict=True)
        if all(least / _VIEW < side < most * _VIEW for side, least, most in sides):
            return None
        return f"its field of view is {times(own)} mm, but the training images' was {known}"

    def _texture(self, case: Case, image: ImageFacts) -> Iterator[Finding]:
        for own, known in zip(image.sampled, self.profile.each_channel if self.profile else (), strict=False):
            if known.roughness and own.roughness > max(_ROUGH, min(_ROUGHER * known.roughness, 0.3 + known.roughness)):
                message = f"neighbouring voxels differ {own.roughness / known.roughness:.1f} times as much as in any"
                is_noise = own.roughness > _NOISE and known.roughness < _ROUGH
                verdict = "It holds little but noise: give the scan itself." if is_noise else "It may be too noisy."
                yield finding(case, "unlike texture", f"{message} training image. {verdict}", error=is_noise)
                return

    def _masks(self, image: ImageFacts) -> str | None:
        """Name the first channel that looks like a mask, unless it did so in training too."""
        profile = self.profile
        for place, channel in enumerate(image.sampled):
            usual = self.channels.takes_mask
            if profile and place < len(profile.each_channel):
                usual = profile.each_channel[place].masks > 0.1 * (profile.train + profile.val)
            if channel.like_mask and not usual:
                return "the image" if len(image.sampled) == 1 else self._channel(place, image)
        return None

    def _intensity(self, image: ImageFacts) -> str | None:
        profile = self.profile
        if image.low == image.high:
            return f"every voxel is {image.low:g}"
        if profile is None or profile.intensity is None:
            return misses_window(image, self.expected)
        if profile.each_channel:
            pairs = zip(image.sampled, profile.each_channel, strict=False)
            ranges = [(own.low, own.high, known.intensity) for own, known in pairs]
        else:
            ranges = [(image.low, image.high, _with_spans(profile.intensity))]
        for place, (low, high, known) in enumerate(ranges):
            if _other_sign(low, high, known) or (self._scale_matters(known) and _other_scale(low, high, known)):
                whose = "its intensities" if len(ranges) == 1 else f"the intensities of {self._channel(place, image)}"
                usual = f"{known.median[0]:.4g} to {known.median[1]:.4g}"
                return f"{whose} run from {low:.4g} to {high:.4g}, but the training images' typically from {usual}"
        return None

    def _scale_matters(self, known: Spread) -> bool:
        """MRI has no unit, so a model that scales each image takes any. Values below 0 tell of a unit, as in CT."""
        return not self.expected.scales_each_image or _is_signed(known)

    def _spacing(self, image: ImageFacts, factor: float | None = None) -> str | None:
        """Describe a spacing that lies beyond what the transforms make up for, or beyond this `factor`."""
        known = self.profile.spacing if self.profile else None
        if known is None:
            return None if factor else misses_spacing(image, self.expected)
        if not image.spacing or len(image.spacing) != len(known.median):
            return None
        finer = factor or (_RESAMPLED_FINER if self.expected.spacing else _SPACING)
        coarser = factor or (_RESAMPLED_COARSER if self.expected.spacing else _SPACING)
        # Sorted, since files differ in which axis is which.
        axes = zip(sorted(image.spacing), sorted(known.least), sorted(known.most), strict=True)
        if all(least / finer < own < most * coarser for own, least, most in axes):
            return None
        least, most = times(known.least), times(known.most)
        usual = least if least == most else f"{least} to {most}"
        return f"its voxels are {times(image.spacing)} mm, but the training images' were {usual} mm"

    def _extent(self, image: ImageFacts) -> str | None:
        """Resizing changes every size in an image. Resampling keeps them, but a larger image loses its edges."""
        if (known := self.field_of_view) is None:
            return None
        if known.unit == "pixels" and not self.expected.spacing:
            image = image.model_copy(update={"spacing": None})
        if len(own := extent_of(image, self.expected)) != len(known.least):
            return None
        sides = list(zip(own, known.least, known.most, strict=True))
        if self.profile and not self.profile.extent and self.expected.orientation:  # Its axes are those of the files.
            sides = list(zip(sorted(own), sorted(known.least), sorted(known.most), strict=True))
        slack = _EXTENT if self.expected.spacing or any(most > _EXTENT * least for _, least, most in sides) else 1.02
        if all(least / slack <= side <= most * slack for side, least, most in sides):
            return None
        return f"its field of view is {times(own)} {known.unit}, but the training images' was {known}"

    def _channel(self, place: int, image: ImageFacts) -> str:
        names = self.channels.names
        return f"channel {names[place] if len(names) == image.channels else place}"


def _with_spans(extremes: Spread) -> Spread:
    """Bound the spans for a profile that kept only each image's minimum and maximum."""
    least, median, most = extremes.least, extremes.median, extremes.most
    narrowest = least[1] - most[0] if least[1] > most[0] else (median[1] - median[0]) / _SPAN
    return Spread((*least, narrowest), (*median, median[1] - median[0]), (*most, most[1] - least[0]))


def _is_signed(known: Spread) -> bool:
    """Tell whether every training image reaches well below 0, as CT does. MRI and PET do so by little, if at all."""
    return known.most[0] < 0.02 * known.median[0] and known.median[0] < -0.05 * known.median[2]


def _other_sign(low: float, high: float, known: Spread) -> bool:
    if _is_signed(known):
        return low > 0.02 * known.median[0]
    return known.least[0] > -0.02 * known.median[2] and low < -0.2 * (high - low)


def _other_scale(low: float, high: float, known: Spread) -> bool:
    apart = max(low - known.most[1], known.least[0] - high) > known.median[2]
    has_more_bits = known.most[1] <= 255 < high / 2 and known.least[1] > 50
    return apart or has_more_bits or not known.least[2] / _SPAN <= high - low <= known.most[2] * _SPAN
