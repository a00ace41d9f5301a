"""Find masks that are one object each, in a folder for each image."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from bundle_trainer.data.annotators import names_annotator
from bundle_trainer.data.layouts.pairing import Pairs, bare, names_role
from bundle_trainer.data.layouts.tree import Entry


def pair_object_folders(masks: Sequence[Entry], images: Collection[Entry]) -> Pairs:
    """Return an entry for each folder of masks with its image, or nothing unless all masks lie so.

    That is `CASE/masks/` beside `CASE/images/` or the image itself, or `masks/CASE/` for `images/CASE.png`.
    """
    folders, owners = defaultdict(list), defaultdict(list)
    for mask in masks:
        folders[mask.folders].append(mask)
    for image in images:
        home = _without_roles(image.folders)
        for key in {home, (*home, image.stem)}:
            owners[key].append(image)
    counts, homes = {len(found) for found in folders.values()}, {image.folders for image in images}
    # A few masks for every image alike are more likely versions of one.
    if not (len(counts) > 1 or max(counts) > 2) or any(mask.segments or mask.structures for mask in masks):
        return {}
    pairs = {}
    for place, found in folders.items():
        own = owners[_without_roles(place)]
        if not place or place in homes or len(own) != 1 or any(names_annotator(mask.stem) for mask in found):
            return {}
        pairs[Entry(found[0].path.rpartition("/")[0], place[:-1], place[-1], side=found[0].side)] = own
    are_namesakes = all(
        any(bare(mask.stem) == bare(own[0].stem) for mask in found)
        for found, own in zip(folders.values(), pairs.values(), strict=True)
    )
    return {} if are_namesakes or len({own[0] for own in pairs.values()}) < len(pairs) else pairs


def _without_roles(folders: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in folders if not names_role(name))
