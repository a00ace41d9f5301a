"""Keep a slice of the worst, the median and the best case, and draw prediction and truth on it."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import numpy as np
from PIL import Image

# Okabe and Ito's colours, which stay apart with colour blindness.
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#cc79a7", "#d55e00", "#0072b2", "#bbbbbb")
_PIXELS = 280
_SLICE_PIXELS = 256
_KEPT = 64


@dataclass(frozen=True)
class Slice:
    """Rows of grey values, with a mask for each class. `aspect` is a pixel's height over its width."""

    grey: np.ndarray
    predicted: Sequence[np.ndarray] = ()
    truth: Sequence[np.ndarray] = ()
    aspect: float = 1


@dataclass(frozen=True)
class Example:
    case: str
    score: float
    slice: Slice
    caption: str = ""


class Gallery:
    """Holds the two extremes and an even sample of `total` cases, so that its memory does not grow with them."""

    def __init__(self, total: int) -> None:
        self.scores: list[float] = []
        self.sample: list[Example] = []
        self.extremes: list[Example] = []
        self._stride = -(-max(total, 1) // _KEPT)

    def offer(self, case: str, score: float, cut: Callable[[], Slice], caption: str = "") -> None:
        sampled = len(self.scores) % self._stride == 0
        self.scores.append(score)
        if sampled or not self.extremes[0].score <= score <= self.extremes[-1].score:
            example = Example(case, score, cut(), caption)
            self.sample += [example] * sampled
            self._rank([example])

    def absorb(self, other: "Gallery") -> None:
        self.scores += other.scores
        self.sample += other.sample
        self._rank(other.extremes)

    def _rank(self, examples: list[Example]) -> None:
        ranked = sorted(self.extremes + examples, key=lambda example: example.score)
        self.extremes = ranked[:1] + ranked[-1:]

    def draw(self) -> list[dict[str, Any]]:
        if not self.scores:
            return []
        middle, ends = median_low(self.scores), [example.case for example in self.extremes]
        others = [example for example in self.sample if example.case not in ends]
        chosen = {
            "worst": self.extremes[0],
            "median": min(others, key=lambda example: abs(example.score - middle), default=None),
            "best": self.extremes[1] if ends[0] != ends[1] else None,
        }
        return [
            {"rank": rank, "case": example.case, "score": example.score, "png": _png(example.slice)}
            | ({"caption": example.caption} if example.caption else {})
            for rank, example in chosen.items()
            if example
        ]


def plane_of(voxels: Any, place: int, flip: bool) -> np.ndarray:
    """Return a picture, or the slice of a volume at `place`, as rows of a size fit to show."""
    plane = voxels[..., place] if voxels.ndim == 3 else voxels
    step = -(-max(plane.shape) // _SLICE_PIXELS)
    return plane[::step, ::step].cpu().numpy().T[:: -1 if flip else 1].copy()


def _png(cut: Slice) -> str:
    """Fill the prediction and outline the truth."""
    height, width = cut.grey.shape[0] * cut.aspect, cut.grey.shape[1]
    size = [max(1, round(side * _PIXELS / max(height, width))) for side in (width, height)]

    def enlarged(array: np.ndarray, mode: Image.Resampling = Image.Resampling.NEAREST) -> np.ndarray:
        return np.asarray(Image.fromarray(array.astype(np.uint8)).resize((size[0], size[1]), mode))

    grey = np.nan_to_num(cut.grey.astype(np.float32))
    low, high = np.percentile(grey, [0.5, 99.5])
    scaled = np.clip((grey - low) / (high - low or 1), 0, 1) * 255
    picture = np.repeat(enlarged(scaled, Image.Resampling.BILINEAR)[..., None], 3, axis=-1)
    colours = [np.array(list(bytes.fromhex(colour[1:]))) for colour in COLOURS]
    for number, mask in enumerate(cut.predicted):
        if mask.any():
            inside = enlarged(mask) > 0
            picture[inside] = 0.6 * picture[inside] + 0.4 * colours[number % len(colours)]
    for number, mask in enumerate(cut.truth):
        if mask.any():
            padded = np.pad(inside := enlarged(mask) > 0, 2)
            core = padded[4:, 2:-2] & padded[:-4, 2:-2] & padded[2:-2, 4:] & padded[2:-2, :-4]
            picture[inside & ~core] = colours[number % len(colours)]
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG", compress_level=3)
    return base64.b64encode(buffer.getvalue()).decode()
