"""Tell masks from images, and pair them by name. Sort order never pairs anything."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

from bundle_trainer.data.annotators import by_two_annotators, two_annotators, without_annotator
from bundle_trainer.data.layouts.tree import Entry
from bundle_trainer.data.names import IMAGE_WORDS, MASK_WORDS, words
from bundle_trainer.errors import InputError

Key = Callable[[Entry], Hashable]
Pairs = dict[Entry, list[Entry]]
SETTLE = "Choose them with --images and --labels, as in --images '*/ct.nii.gz' --labels '*/tumour.nii.gz'."
UNLABELLED_WORDS = {"unlabelled", "unlabeled", "unannotated", "unsegmented"}
_ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | UNLABELLED_WORDS


def find_masks(entries: Sequence[Entry]) -> set[Entry]:
    """Where masks have folders of their own, a file's folder outweighs its name, as for `images/seg_01.png`."""
    nearest = {entry: next(filter(names_role, reversed(entry.folders)), "") for entry in entries}
    by_folder = {entry for entry, folder in nearest.items() if not MASK_WORDS.isdisjoint(words(folder))}
    masks = by_folder | {
        entry
        for entry, folder in nearest.items()
        if entry.segments or (not (folder and by_folder) and not MASK_WORDS.isdisjoint(words(entry.stem)))
    }
    if masks:
        return masks
    folders = {name for entry in entries for name in entry.folders}
    of_images = {bare(name) for name in folders if not IMAGE_WORDS.isdisjoint(words(name))}
    # A challenge's folder may have a number in it: `ISBI2016_Part1_GroundTruth`, or `masks_C1` beside `images_C1`.
    of_masks = {
        name for name in folders if MASK_WORDS.intersection(words(name)[0 if bare(name) in of_images else -1 :])
    }
    numbered = {entry for entry in entries if not of_masks.isdisjoint(entry.folders)}
    return numbered if len(numbered) < len(entries) else set()


@lru_cache(maxsize=4096)
def names_role(folder: str) -> bool:
    """Tell `labelsTr` and `train_images` from the folder of a patient, such as `seg_001`."""
    parts = words(folder)
    return not _ROLE_WORDS.isdisjoint(parts) and not any(part.isdecimal() for part in parts)


def pair(images: Sequence[Entry], masks: Sequence[Entry], first: Iterable[Key] = ()) -> Pairs:
    """Return each mask's images, trying the surest likeness first. Several images are the modalities of a case."""
    pairs: Pairs = {}
    keys: list[Key] = [
        lambda entry: entry.series,
        *first,
        lambda entry: (_home(entry), entry.stem),
        lambda entry: (_home(entry), bare(entry.stem)),
        lambda entry: (tuple(name for name in entry.folders if not names_role(name)), bare(entry.stem)),
    ]
    for key in keys:
        pairs |= _pair_by_key(*_free(images, masks, pairs), key)
    pairs |= _pair_by_start(*_free(images, masks, pairs))
    return pairs | _pair_by_folder(images, masks, pairs)


def pairing_keys(entry: Entry) -> tuple[Hashable, ...]:
    """Return what an image and its mask have in common where their names or headers leave no doubt."""
    return (_home(entry), bare(entry.stem)), entry.series or entry.path


def pair_across(images: Mapping[Entry, Hashable], masks: Mapping[Entry, Hashable]) -> Pairs:
    """Pair files in unlike folders by these names: with the folders that vary, or else alone if none comes twice."""
    names = {**images, **masks}
    fixed = set().union(*(set.intersection(*(set(entry.folders) for entry in side)) for side in (images, masks)))

    def within_folders(entry: Entry) -> Hashable:
        return tuple(name for name in entry.folders if name not in fixed and not names_role(name)), names[entry]

    if pairs := _pair_by_key(list(images), list(masks), within_folders):
        return pairs
    are_unique = all(len(set(side.values())) == len(side) for side in (images, masks))
    return _pair_by_key(list(images), list(masks), lambda entry: names[entry] or None) if are_unique else {}


def _pair_by_key(images: Sequence[Entry], masks: Sequence[Entry], key: Key) -> Pairs:
    pairs, candidates = {}, _by(images, key)
    for value, alike in _by(masks, key).items():
        if value is not None and value in candidates:
            if len(alike) > 1 or len(candidates[value]) > 1:
                raise ambiguous(candidates[value], alike)
            pairs[alike[0]] = candidates[value]
    return pairs


def _pair_by_start(images: Sequence[Entry], masks: Sequence[Entry]) -> Pairs:
    """Give `p1_t1` and `p1_t2` to the mask `p1_seg`, whose name they start with."""
    pairs: Pairs = {}
    by_name = _by(masks, lambda entry: (_home(entry), bare(entry.stem)))
    for image in images:
        name = bare(image.stem)
        starts = ((_home(image), name[:length]) for length in range(len(name) - 1, 0, -1))
        owners = next((by_name[start] for start in starts if start in by_name), [])
        if len(owners) == 1:
            pairs.setdefault(owners[0], []).append(image)
    return pairs


def _pair_by_folder(images: Sequence[Entry], masks: Sequence[Entry], known: Pairs) -> Pairs:
    """Give all images of a patient's folder to its one mask, if nothing in it has been paired by name."""
    pairs = {}
    beside, taken = _by(images, _home), {image for found in known.values() for image in found}
    for home, alike in _by(masks, _home).items():
        found = beside.get(home, [])
        if found and taken.isdisjoint(found) and not any(mask in known for mask in alike):
            if len(alike) == 1 and all(_may_share(alike[0], image) for image in found):
                pairs[alike[0]] = found
            elif len(alike) > 1 and all(_may_share(mask, found[0]) for mask in alike):
                raise ambiguous(found, alike)
    return pairs


def modalities(images: Sequence[Entry]) -> tuple[str, ...]:
    """Return what tells the images of one case apart, such as `t1` and `flair`."""
    names = [name_parts(image.stem) for image in images]
    shared = set.intersection(*map(set, names))
    return tuple("_".join(part for part in name if part not in shared) for name in names)


def name_parts(name: str) -> list[str]:
    return name.lower().replace("-", "_").split("_")


def _may_share(mask: Entry, image: Entry) -> bool:
    """Tell whether a mask can belong to an image of another name, because their folder is the case."""
    home = {word for folder in _home(mask) for word in folder}
    numbers = [set(filter(str.isdecimal, without_annotator(one.stem).split())) - home for one in (mask, image)]
    together = mask.folders == image.folders or bool(home) or mask.segments
    return together and (not numbers[0] or numbers[0] <= numbers[1] or mask.segments)


@lru_cache(maxsize=4096)
def bare(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in _ROLE_WORDS)


def _home(entry: Entry) -> tuple[tuple[str, ...], ...]:
    return tuple(filter(None, map(bare, entry.folders)))


def _by(entries: Iterable[Entry], key: Key) -> dict[Hashable, list[Entry]]:
    alike = defaultdict(list)
    for entry in entries:
        alike[key(entry)].append(entry)
    return dict(alike)


def _free(images: Sequence[Entry], masks: Sequence[Entry], pairs: Pairs) -> tuple[list[Entry], list[Entry]]:
    taken = {image for found in pairs.values() for image in found}
    return [image for image in images if image not in taken], [mask for mask in masks if mask not in pairs]


def ambiguous(images: Sequence[Entry], masks: Sequence[Entry]) -> InputError:
    one, other = (", ".join(entry.relative for entry in entries[:4]) for entries in (images, masks))
    each = " If each mask is another structure, repeat --labels for each." if len(masks) > 1 else ""
    if pair := by_two_annotators({mask.relative for mask in masks}):
        each = f" {two_annotators(pair)} Choose one of them."
    return InputError(
        f"It is unclear which of the masks ({other}) goes with which of the images ({one}). {SETTLE}{each}"
    )
