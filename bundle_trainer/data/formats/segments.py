"""Masks that name their segments: 3D Slicer's `.seg.nrrd`, DICOM SEG, RTSTRUCT, and CVAT's colours."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bundle_trainer.data.annotators import mostly_agree
from bundle_trainer.data.case import Case
from bundle_trainer.data.formats import dicom, pictures
from bundle_trainer.data.formats.dicom_masks import Segment, rtstruct_segments, seg_segments
from bundle_trainer.data.formats.mask_legends import read_legend
from bundle_trainer.data.formats.readers import nrrd_header, read_nrrd
from bundle_trainer.data.formats.sheets import read_text
from bundle_trainer.data.grid import Scan, resample
from bundle_trainer.data.labels import BACKGROUND
from bundle_trainer.data.names import colour_list, paths, plain, scan_suffix, structures, visible_files, with_signs
from bundle_trainer.errors import InputError
from bundle_trainer.extras import MissingExtra
from bundle_trainer.wording import first_few


def segment_key(name: str) -> str:
    """Return what two spellings of one name share."""
    return with_signs(name)


def is_background(name: str) -> bool:
    return segment_key(name) == BACKGROUND


def segment_file(path: Path) -> Path | None:
    """Return the file that may name segments, given it or the folder that holds it alone."""
    if scan_suffix(path) in (".seg.nrrd", ".nrrd"):
        return path
    if scan_suffix(path) not in ("", ".dcm"):
        return path if colour_list(path) and pictures.may_have_colours(path) else None
    files = [file for file in (visible_files(path) if path.is_dir() else [path]) if dicom.is_dicom(file)]
    return files[0] if len(files) == 1 else None


def segment_names(file: Path) -> dict[str, int] | None:
    """Return each segment's own number, from the header alone. None stands for a plain mask."""
    if colours := _listed_colours(file):
        return {name: value for value, name in enumerate(dict.fromkeys(filter(None, colours.values())), 1)}
    if scan_suffix(file).endswith(".nrrd"):
        with file.open("rb") as stream:
            if not re.search(rb"\nSegment(0|ation)_", stream.read(2**16)):
                return None
            stream.seek(0)
            segments = _slicer_segments(nrrd_header(stream))
        distinct = len({value for _, _, value in segments}) == len(segments)
        return {name: value if distinct else place for place, (name, _, value) in enumerate(segments, 1)}
    if not dicom.is_dicom(file):
        return None
    header = dicom.read_header(file, ["Modality", "SegmentSequence", "StructureSetROISequence"])
    if header.get("Modality") == "SEG":
        return {str(one.SegmentLabel): int(one.SegmentNumber) for one in header.SegmentSequence if one.SegmentNumber}
    if header.get("Modality") == "RTSTRUCT":
        return {str(roi.ROIName): place for place, roi in enumerate(header.StructureSetROISequence, 1)}
    return None


def names_in_mask(path: Path) -> dict[str, int] | None:
    """Return the number of each name, by the mask's header or by the legend beside it."""
    if (file := segment_file(path)) and (names := segment_names(file)) is not None:
        return names
    return {name: value for value, name in reversed(read_legend(path).items())} or None


def number_segments(
    cases: Sequence[Case], classes: Mapping[int, str], expected: Collection[str], earlier: Mapping[int, str]
) -> dict[str, int]:
    """Give each name one value for all cases: the files' own where they agree, else its place in the alphabet.

    A name of an `earlier` run keeps its value, and so does `class_3`. The `expected` ones get theirs from a bundle.
    """
    found: set[tuple[str, int]] = set()
    unnamed = []
    labels = [case.fields.get("label") for case in cases]
    names = dict.fromkeys(name for label in labels for name in structures(label))
    found.update((name, value) for value, name in enumerate(names, 1))
    for text in {text for label in labels if not structures(label) for text in paths(label)}:
        try:
            named = names_in_mask(Path(text))
            found.update((named or {}).items())
            unnamed += [text] if named is None else []
        except MissingExtra:
            raise
        except Exception:  # The check names a damaged file together with every other fault.
            continue
    spelled = {segment_key(name): name for name, _ in sorted(found)}
    own = {(segment_key(name), value) for name, value in found}
    if agree := len(own) == len(spelled) == len({value for _, value in own}):
        numbers = {spelled[key]: value for key, value in sorted(own, key=lambda pair: pair[1])}
    else:
        numbers = {spelled[key]: value for value, key in enumerate(sorted(spelled), 1)}
    kept = {int(match[1]): name for name in numbers if (match := re.fullmatch(r"class_(\d+)", name))} | dict(earlier)
    stated = map(segment_key, (*classes.values(), *expected, *kept.values()))
    if unnamed and not agree and spelled.keys().isdisjoint(stated):
        raise InputError(
            f"Some masks number their segments ({first_few(list(numbers))}) in different ways, and "
            f"{min(unnamed)} has only numbers. Name its values in the `labels` of a dataset.json."
        )
    return match_segments(match_segments(numbers, kept, adds=True), classes)


def match_segments(
    segments: Mapping[str, int],
    classes: Mapping[int, str],
    label_map: Mapping[int, int] | None = None,
    adds: bool = False,
) -> dict[str, int]:
    """Give segments the values of the classes with their names, or those that `label_map` will turn into them.

    Once every class has its segment, the others are background. Until then they get values past the classes, so
    that a misspelt name is reported and not lost, and so they do where the caller `adds` classes. A segment for the
    background gets the value that `label_map` turns into 0, if there is one.
    """
    moved, keys = label_map or {}, {name: segment_key(name) for name in segments}
    has_background = BACKGROUND in keys.values()  # Only then may a class be what no segment covers.
    before = {new: old for old, new in moved.items() if (old or has_background) and moved.get(new, new) != new}
    values = {segment_key(name): before.get(value, value) for value, name in classes.items() if value}
    origins = [old for old, new in moved.items() if old and not new]
    background = {BACKGROUND: min(origins)} if origins and BACKGROUND not in values else {}
    if values.keys().isdisjoint(keys.values()):
        return {name: background.get(key, segments[name]) for name, key in keys.items()}
    complete = not adds and values.keys() <= set(keys.values())
    spare, values = itertools.count(max([*classes, *before.values(), *background.values()]) + 1), values | background
    return {name: values[key] if key in values else 0 if complete else next(spare) for name, key in keys.items()}


def paint(file: Path, image: Scan, values: Mapping[str, int]) -> tuple[Scan, list[str]]:
    """Return one mask on the image's grid, and what was noticed. Where segments overlap, the smaller one wins."""
    doubts: dict[str, str] = {}
    if colours := _listed_colours(file):
        return _by_colour(file, colours, values)
    return merge_segments(segments_in(file, image, doubts), image, values, doubts)


def segments_in(file: Path, image: Scan, doubts: dict[str, str]) -> Iterator[Segment]:
    """Yield those of a `.seg.nrrd`, SEG or RTSTRUCT, which may overlap."""
    if scan_suffix(file).endswith(".nrrd"):
        return _slicer(file, image)
    if dicom.read_header(file, ["Modality"]).Modality == "SEG":
        return seg_segments(file, image)
    return rtstruct_segments(file, image, doubts)


def merge_segments(
    segments: Iterable[Segment], image: Scan, values: Mapping[str, int], doubts: Mapping[str, str]
) -> tuple[Scan, list[str]]:
    """`doubts` has what to say of a segment, once it has been read."""
    numbers = {segment_key(name): value for name, value in values.items()}
    places, notes = [], []
    for name, voxels, drawn in segments:
        if segment_key(name) not in numbers:
            raise InputError(f"it has a segment {name!r}, but the known ones are {', '.join(values)}. Rename it.")
        if value := numbers[segment_key(name)]:
            places.append((name, value, np.flatnonzero(voxels)))
            notes += [doubts[name]] if name in doubts else []
            if drawn and not len(places[-1][2]):
                raise InputError(f"its segment {name!r} lies wholly outside the image. Pair it with its own scan.")
    _refuse_two_annotators(places)
    mask = np.zeros(image.shape, np.min_scalar_type(max(numbers.values(), default=0)))
    flat, named = mask.reshape(-1), {value: name for name, value, _ in places}
    for name, value, indices in sorted(places, key=lambda place: (-len(place[2]), place[1])):
        covered = np.bincount(flat[indices])
        notes += [
            f"The segments {named[other]!r} and {name!r} overlap in {covered[other]:,} voxels, which go to the "
            f"smaller, {name!r}. Edit them if that is wrong."
            for other in np.flatnonzero(covered).tolist()
            if other not in (0, value)
        ]
        flat[indices] = value
    return Scan(mask[None], image.affine), notes


def _refuse_two_annotators(places: Sequence[tuple[str, int, np.ndarray]]) -> None:
    """Segments of one name are joined, which is right for several lesions but not for two outlines of one."""
    for (name, _, one), (other_name, _, other) in itertools.combinations((own for own in places if len(own[2])), 2):
        if name == other_name and one[0] <= other[-1] and other[0] <= one[-1] and not np.array_equal(one, other):
            shared = len(np.intersect1d(one, other, assume_unique=True))
            if mostly_agree(len(one), len(other), shared):
                raise InputError(
                    f"its two segments named {name!r} look like two annotators' masks of one structure. "
                    "Remove one, or give each its own name."
                )


def _listed_colours(mask: Path) -> dict[int, str]:
    """Return the class of each colour, from lines such as `liver:128,0,0::`. The background has no name."""
    listed = colour_list(mask)
    lines = re.findall(r"(?m)^\s*([^#:\n][^:\n]*): *(\d+), *(\d+), *(\d+)", read_text(listed)) if listed else []
    colours: dict[int, str] = {}
    for name, red, green, blue in lines:
        own = "" if plain(name) == "background" else name.strip()
        if colours.setdefault(int(red) << 16 | int(green) << 8 | int(blue), own) != own:
            raise InputError(f"{listed} gives {red},{green},{blue} to two classes. Export the masks with one for each.")
    return colours and (colours if "" in colours.values() else {0: ""} | colours)


def _by_colour(file: Path, colours: Mapping[int, str], values: Mapping[str, int]) -> tuple[Scan, list[str]]:
    picture = pictures.read_picture(file).array.astype(np.int32)
    red, green, blue = picture[:3] if len(picture) > 2 else picture[[0, 0, 0]]
    codes = red << 16 | green << 8 | blue
    found = np.unique(codes).tolist()
    if strays := [code for code in found if code not in colours]:
        raise InputError(f"it has the colour #{strays[0]:06x}, which {colour_list(file)} does not list. Add its class.")
    segments = ((colours[code], codes == code, False) for code in found if colours[code])
    return merge_segments(segments, Scan(codes[None]), values, {})


def _slicer_segments(header: Mapping[str, Any]) -> list[tuple[str, int, int]]:
    """Return name, layer and value. Files from before Slicer 4.11 have a layer for each segment."""
    numbers = sorted(int(match[1]) for key in header if (match := re.fullmatch(r"Segment(\d+)_Name", key)))
    return [
        (
            header[f"Segment{number}_Name"],
            int(header.get(f"Segment{number}_Layer", number)),
            int(header.get(f"Segment{number}_LabelValue", 1)),
        )
        for number in numbers
    ]


def _slicer(file: Path, image: Scan) -> Iterator[Segment]:
    layers, header = read_nrrd(file)
    placed = resample(layers, image)
    if placed.shape != image.shape:
        raise InputError(f"it has {len(layers.shape)} dimensions but the image has {len(image.shape)}. Pair it anew.")
    for name, layer, value in _slicer_segments(header):
        voxels = placed.array[layer] == value
        yield name, voxels, bool(voxels.any() or (layers.array[layer] == value).any())
