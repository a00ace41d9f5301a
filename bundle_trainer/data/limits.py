"""The limits on input. Each lies above real use, and is tested before anything is allocated."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from bundle_trainer.errors import InputError
from bundle_trainer.machine import usable_memory

LIST_BYTES = 256 * 2**20
CASES = 1_000_000
HEADER_ROWS = 50
FIELD_DEPTH = 16
FOLDER_DEPTH = 12
FOLDER_FILES = 2_000_000
VOXELS = 2**32
SHEET_CELLS = 20_000_000
LABEL_VALUES = 4096
_BYTES_FOR_PIXEL = 80  # The image, its outputs and their copies, in floats.
_BEST_DEFLATE = 1032  # No gzip stream expands by more than this factor.


def read_list(path: Path) -> bytes:
    """Return the bytes of a datalist or table."""
    try:
        if (size := path.stat().st_size) > LIST_BYTES:
            raise InputError(
                f"{path} has {size / 2**20:,.0f} MiB, but a list of cases may have {LIST_BYTES // 2**20} MiB. "
                "Divide it, and repeat --data."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Correct the path or its permissions.") from None


def limit_cases(count: int, source: Path) -> None:
    if count > CASES:
        raise InputError(f"{source} lists {count:,} cases, but the limit is {CASES:,}. Give a part of them.")


def limit_to_file(path: Path, shape: Sequence[int], item_bytes: int, packed: bool = False) -> None:
    """Refuse a header that claims more voxels than the limit, or than its file can hold."""
    limit_voxels(shape)
    needed, size = math.prod(shape) * item_bytes, path.stat().st_size
    if needed > size * (_BEST_DEFLATE if packed else 1):
        raise InputError(
            f"it is truncated: {'×'.join(map(str, shape))} voxels need {needed:,} bytes, but the file has {size:,}. "
            "Copy or export it again."
        )


def limit_voxels(shape: Iterable[int]) -> None:
    sizes = [int(size) for size in shape]
    if math.prod(sizes) > VOXELS:
        raise InputError(
            f"its header claims {'×'.join(map(str, sizes))} voxels, but the limit is {VOXELS:,}. "
            "If the header is right, crop or tile the scan."
        )


def limit_picture(shape: Sequence[int]) -> None:
    """A whole slide packs into a small file, and would fill the memory only after minutes."""
    needed = math.prod(sorted(shape)[-2:]) * _BYTES_FOR_PIXEL
    if needed > 2**30 and needed > (memory := usable_memory()):
        raise InputError(
            f"its {'×'.join(map(str, shape))} pixels need about {needed / 2**30:,.0f} GiB to be processed, but this "
            f"machine has {memory / 2**30:,.0f} GiB. Cut it into tiles, or scale it down."
        )
