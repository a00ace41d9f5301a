"""Read a mask that has a channel for each class as one map of classes. Its channels then count as named segments."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bundle_trainer.data.formats.segments import merge_segments, segment_key
from bundle_trainer.data.grid import Scan
from bundle_trainer.errors import InputError


def are_channels(segments: Mapping[str, int]) -> bool:
    return all(re.fullmatch(r"channel\d+", segment_key(name)) for name in segments)


def with_channels_first(mask: Scan, image: Scan | None) -> Scan:
    """An array does not say which axis holds its channels. Its image's shape does."""
    if image is None or mask.affine is not None or len(mask.array) > 1 or len(mask.shape) != len(image.shape) + 1:
        return mask
    array = mask.array[0]
    return replace(mask, array=np.moveaxis(array, -1, 0) if array.shape[:-1] == image.shape else array)


def background_channel(masks: Sequence[np.ndarray]) -> int | None:
    """Where the channels cover every voxel once, the first is the background, unless the last fills the corners.

    A mask of one class throughout tells nothing of that.
    """
    if not all((np.count_nonzero(channels, axis=0) == 1).all() for channels in masks):
        return None
    mixed = [channels for channels in masks if not any(map(np.all, channels))]
    corners = [channels[-1][np.ix_(*[[0, -1]] * (channels.ndim - 1))] != 0 for channels in mixed]
    return len(masks[0]) - 1 if corners and np.mean([each.mean() for each in corners]) > 0.85 else 0


def merge_channels(mask: Scan, image: Scan | None, segments: Mapping[str, int]) -> tuple[Scan, list[str]]:
    """A mask of one channel is a map already."""
    mask = with_channels_first(mask, image)
    if len(channels := mask.array) == 1:
        return mask, []
    marked = channels[channels != 0]
    if marked.size and marked.min() != marked.max():
        raise InputError(
            f"its label has {len(channels)} channels with values from {marked.min():g} to {marked.max():g}, but a "
            "channel for a class holds 0 and one other value. Save it as one map of classes."
        )
    places = {name: int(segment_key(name).removeprefix("channel")) for name in segments}
    spare = set(range(len(channels))).symmetric_difference(places.values())
    is_rest = len(spare) == 1 and max(spare) < len(channels) and (np.count_nonzero(channels, axis=0) == 1).all()
    if spare and not is_rest:
        raise InputError(f"its label has {len(channels)} channels, unlike the first case's. Save all masks alike.")
    merged, notes = merge_segments(
        ((name, channels[at] != 0, False) for name, at in places.items()), mask, segments, {}
    )
    return replace(mask, array=merged.array), notes
