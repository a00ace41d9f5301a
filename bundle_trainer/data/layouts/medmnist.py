"""Read MedMNIST's `.npz`. A bundle loads a file for each case, so the images are unpacked into the cache folder."""

import hashlib
import io
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bundle_trainer.data import limits
from bundle_trainer.data.case import Case, Listing
from bundle_trainer.data.layouts.tree import find_scans
from bundle_trainer.data.names import new_case, visible_files
from bundle_trainer.errors import InputError
from bundle_trainer.machine import cache_dir
from bundle_trainer.wording import first_few


def unpacked_folder() -> Path:
    return cache_dir() / "unpacked"


def only_archive(root: Path) -> Path | None:
    """Return the `.npz` in a folder that holds no scans."""
    archives = [file for file in visible_files(root) if file.suffix.lower() == ".npz"]
    if not archives or find_scans(root, with_sides=False):
        return None
    if len(archives) > 1:
        raise InputError(f"{root} holds {first_few([file.name for file in archives])}. Give one of them as --data.")
    return archives[0]


def read_medmnist(path: Path, test: bool = False) -> Listing:
    """Return the training and validation cases, or those of the `test` section."""
    folder = unpacked_folder() / _digest(path)
    if test:
        return Listing(_cases(path, "test", folder))
    train, val = _cases(path, "train", folder), _cases(path, "val", folder)
    held_out = frozenset(range(len(train), len(train) + len(val)))
    return Listing((*train, *val), held_out, tests=len(_array(path, "test_labels")))


def unpack_again(sources: Iterable[Path], files: Iterable[str]) -> None:
    """Restore those of a run's `files` that the cache has lost, from the archive that they came from."""
    lost = {file.parent for file in map(Path, files) if file.parts[-3:-2] == ("unpacked",) and not file.exists()}
    for source in sources if lost else ():
        archives = sorted(source.glob("*.npz")) if source.is_dir() else [source]
        for archive in (each for each in archives if each.suffix.lower() == ".npz" and each.is_file()):
            for folder in (folder for folder in lost if folder.name == _digest(archive)):
                for section in ("train", "val"):
                    _cases(archive, section, folder)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _array(path: Path, name: str) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive:
            held = [member.removesuffix(".npy") for member in archive.namelist()]
            if name not in held:
                raise InputError(
                    f"{path} has no array {name}, as MedMNIST's files do; it holds {', '.join(held[:8])}. "
                    "Save each image in a file of its own."
                )
            with archive.open(f"{name}.npy") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"Cannot read {name} from {path}: {error}. Download or save it again.") from None


def _cases(path: Path, section: str, folder: Path) -> tuple[Case, ...]:
    images, labels = _array(path, f"{section}_images"), _array(path, f"{section}_labels")
    if images.ndim not in (3, 4) or labels.ndim not in (1, 2) or len(images) != len(labels):
        raise InputError(
            f"{path} has {section}_images of shape {images.shape} and {section}_labels of shape {labels.shape}. "
            "Give pictures or volumes, with a row of labels for each."
        )
    limits.limit_cases(len(images), path)
    are_pictures = images.dtype == np.uint8 and (images.ndim == 3 or images.shape[-1] == 3)
    cache_dir().mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    cases = []
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        file = folder / f"{section}_{number:06}{'.png' if are_pictures else '.npy'}"
        _write(file, image)
        value = label.item() if label.size == 1 else label.astype(float).tolist()
        cases.append(new_case({"image": str(file), "label": value}, f"{path.name}, {section} image {number}"))
    return tuple(cases)


def _write(file: Path, image: np.ndarray) -> None:
    """A file that is there stays, so that its dates do. One that a kill cut short has another size."""
    from PIL import Image

    content = io.BytesIO()
    if file.suffix == ".png":
        Image.fromarray(image).save(content, "PNG", compress_level=0)
    else:
        np.save(content, image)
    if not file.is_file() or file.stat().st_size != content.tell():
        file.write_bytes(content.getvalue())
