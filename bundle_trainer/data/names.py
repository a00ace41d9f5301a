"""What the names of files and fields say: the format, the case, and whether a text is a path."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bundle_trainer.data.case import Case

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff")
HDF5 = (".h5", ".hdf5")
SUFFIXES = (".nii.gz", ".nii", ".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd", ".npy", *HDF5, ".dcm", *PICTURES)
DESCRIPTION = "dataset.json"
LABEL_NAMES = "label_names.txt"
# A TIFF of several pages is a volume, with or without the size of its voxels.
STACKS = (STACK, BARE_STACK) = ("TIFF stack", "TIFF stack without calibration")
BARE_DICOM = "DICOM picture without a pixel spacing"
WITHOUT_POSITION = (*PICTURES, ".npy", BARE_STACK, BARE_DICOM)
IMAGE_WORDS = {"image", "images", "img", "imgs", "imaging", "volume", "volumes", "vol", "scan", "scans", "jpegimages"}
MASK_WORDS = {
    *(
        "label",
        "labels",
        "labelmap",
        "labelmaps",
        "lbl",
        "mask",
        "masks",
        "msk",
        "gt",
        "ground",
        "truth",
        "groundtruth",
    ),
    *("seg", "segs", "dseg", "segmentation", "segmentations", "annotation", "annotations", "labelcol"),
}
_WORD, _CAMEL = re.compile(r"[^\W\d_]+|\d+"), re.compile(r"(?<=[a-z])(?=[A-Z])")
_JUNK = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir"}


def scan_suffix(path: str | Path) -> str:
    """Return the ending that tells a scan's format, in lower case, or nothing for another kind of file."""
    text = os.fspath(path).lower()
    return next(filter(text.endswith, SUFFIXES)) if text.endswith(SUFFIXES) else ""


def file_format(path: str | Path) -> str:
    """Return the format that a file is used like: its ending, `.npy` for HDF5, one of `STACKS` or `BARE_DICOM`."""
    suffix = scan_suffix(path)
    if suffix.startswith(".tif") and os.path.isfile(path):  # noqa: PTH113
        from bundle_trainer.data.formats.stacks import stack_format

        return stack_format(os.fspath(path), os.stat(path).st_ctime_ns) or suffix  # noqa: PTH116
    if suffix in ("", ".dcm") and os.path.isfile(path):  # noqa: PTH113
        from bundle_trainer.data.formats.dicom_frames import lacks_spacing

        return BARE_DICOM if lacks_spacing(os.fspath(path), os.stat(path).st_ctime_ns) else suffix  # noqa: PTH116
    return ".npy" if suffix in HDF5 else suffix


def colour_list(mask: str | Path) -> Path | None:
    """Return CVAT's list of the classes' colours, if one lies beside a PNG or in one of the two folders above."""
    if scan_suffix(mask) != ".png":
        return None
    return next((file for folder in Path(mask).parents[:3] if (file := folder / "labelmap.txt").is_file()), None)


def legend_file(mask: str | Path) -> Path | None:
    """Return the file in which 3D Slicer or labelme has named the values of this one mask."""
    text, suffix = os.fspath(mask), scan_suffix(mask)
    start = text[: len(text) - len(suffix)]
    files = [f"{start}{end}" for end in ("_ColorTable.ctbl", "_ColorTable.txt", "_ColorTable.csv", ".ctbl") if suffix]
    files += [start.removesuffix("label") + LABEL_NAMES] if text.endswith(f"{os.sep}label.png") else []
    return next(map(Path, filter(os.path.isfile, files)), None)


def stem(path: str | Path) -> str:
    """Return a scan's name without folder and format. macOS and Linux spell accents differently, so unify them."""
    name = os.fspath(path).rpartition(os.sep)[2]
    return unicodedata.normalize("NFC", name[: len(name) - len(scan_suffix(name))])


def words(text: str) -> list[str]:
    """Return the lower-case words and numbers of a name such as `labelsTr` or `CT_mask01`."""
    return _WORD.findall(_CAMEL.sub(" ", text).lower())


def plain(text: str) -> str:
    """Return a name without case, spaces and punctuation, so that `Patient ID` equals `patient_id`."""
    return "".join(words(text))


def form_of(text: str) -> str:
    """Return what names share that differ only in their numbers."""
    return re.sub(r"\d+", "0", text)


def with_signs(text: str) -> str:
    """Return a plain name with the signs that tell `CD4+` from `CD4-`, `T2*` from `T2`, or `<5mm` from `>5mm`."""
    return plain(text) + "".join(re.findall(r"[+*%<>≤≥]|-(?=$|[/,;])", text.strip()))


def is_junk(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _JUNK


def visible_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_junk(path.name) and path.is_file())


def texts(value: Any) -> Iterator[str]:
    """Yield every text within a field."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts(item)


def paths(value: Any) -> list[str]:
    """Return the paths within a field. Readers make paths absolute, and that tells them from other text."""
    return [text for text in texts(value) if text.startswith(os.sep)]


def structures(label: Any) -> Mapping[str, str]:
    """Return the file of each structure, where a label is a mask for each."""
    is_named = isinstance(label, Mapping) and all(
        isinstance(file, str) and scan_suffix(file) for file in label.values()
    )
    return label if is_named else {}


def case_files(fields: Mapping[str, Any]) -> list[Path]:
    """Return every existing file that a case's fields name, with the files of a DICOM folder or detached header."""
    files: list[Path] = []
    for text in paths(fields):
        path = Path(text)
        if os.path.isdir(text):  # noqa: PTH112 - unlike Path.is_dir, it never raises
            files += visible_files(path) if os.access(text, os.R_OK | os.X_OK) else []
        elif os.path.isfile(text):  # noqa: PTH113
            files += [path, *(_detached(path) if scan_suffix(text) in (".mhd", ".nhdr") else ())]
    files += filter(None, (find(mask) for mask in paths(fields.get("label")) for find in (colour_list, legend_file)))
    return list(dict.fromkeys(files))


def _detached(header: Path) -> list[Path]:
    if not os.access(header, os.R_OK):
        return []
    with header.open("rb") as file:
        named = re.findall(rb"(?mi)^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", file.read(2**16))
    return [path for name in named if (path := header.parent / os.fsdecode(name)).is_file()]


def locate(text: str, folder: Path) -> str:
    """Return the absolute form of a path as a list spells it, perhaps with backslashes or stray spaces."""
    spellings = [text, text.strip().replace("\\", "/")]
    spellings += [unicodedata.normalize(form, spellings[1]) for form in ("NFC", "NFD")]
    places = [os.path.normpath(os.path.join(folder, name)) for name in dict.fromkeys(spellings)]  # noqa: PTH118
    if len(places) == 1:
        return places[0]
    return next((place for place in places if os.path.exists(place)), places[1 if spellings[0] != spellings[1] else 0])  # noqa: PTH110


def resolve(key: str, text: str, folder: Path) -> str:
    """Return a field's text as an absolute path if it names a file, and unchanged otherwise."""
    if not text.strip():
        return text
    if key == "image":
        return locate(text, folder)
    nested = "/" in text or "\\" in text
    if scan_suffix(text.strip()) and (key == "label" or nested) and "://" not in text:
        return locate(text, folder)
    # A bare word stays text even where a folder has its name, as the folders of classes and patients do, unless
    # it is a label that calls itself a mask.
    nested = nested or (key == "label" and not MASK_WORDS.isdisjoint(words(text)))
    if (nested or "." in text) and text.strip("./\\ "):
        place = locate(text, folder)
        if os.path.isfile(place) or (nested and os.path.isdir(place)):  # noqa: PTH112, PTH113
            return place
    return text


def main_path(fields: Mapping[str, Any]) -> str | None:
    """Return the path that stands for a case: that of its first channel."""
    return next(iter(paths(fields.get("image")) or paths(fields)), None)


def naming_path(fields: Mapping[str, Any]) -> str | None:
    """Return the path after which a case is named, whatever the order of its channels."""
    return min(paths(fields.get("image")), default=None) or main_path(fields)


def new_case(fields: Mapping[str, Any], origin: str | None = None, category: str | None = None) -> Case:
    """Return a case that is named after its image, or after what the files of its modalities have in common."""
    stems = [stem(path) for path in sorted(paths(fields.get("image")))] or [stem(main_path(fields) or origin or "case")]
    name = stems[0]
    if len(set(stems)) > 1:
        name = re.sub(r"[_\-. ][^_\-. ]*$", "", os.path.commonprefix(stems)) or name  # noqa: RUF071
    return Case(name, fields, origin=origin, category=category)
