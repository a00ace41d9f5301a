"""Read which channel a file, a column or a dataset's description says that it holds."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from bundle_trainer.data import limits
from bundle_trainer.data.names import DESCRIPTION, stem
from bundle_trainer.errors import InputError

Tokens = tuple[str, ...]

# nnU-Net's ending for the number of a channel.
NUMBERED = re.compile(r"(.+)_(\d{4})")
_SPELLINGS = {
    "t1": ("t1w", "t1n"),
    "t1c": ("t1ce", "t1gd", "t1post", "t1contrast", "t1wce", "t1wc", "t1wgd", "t1wpost", "t1wcontrast"),
    "t2": ("t2w",),
    "t2star": ("t2starw",),
    "flair": ("t2f", "t2flair", "t2wflair"),
    "adc": (),
    "dwi": (),
    "ct": (),
    "pet": ("suv",),
}
_MODALITIES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
_TOKEN = re.compile(
    r"""t1w?[ _+-]+(?:ce|c|gd|post|contrast)(?![^\W_]) | t2w?[ _-](?:flair|star)  # One modality in two words
    | t[12](?!\d)[a-z]*
    | (?:flair|adc|dwi|ct|pet)(?=\d)
    | [^\W\d_]+\d* | \d+""",
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def tokens(text: str) -> Tokens:
    """Split a name into its parts: `p01T1_ce` gives `p01` and `t1ce`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return tuple(re.sub(r"[ _+-]", "", token) for token in _TOKEN.findall(spaced))


def unified(parts: Iterable[str]) -> Tokens:
    """Give each modality one spelling, so that `t1gd` equals `t1ce`."""
    return tuple(_MODALITIES.get(part, part) for part in parts)


def modality(parts: Iterable[str]) -> str | None:
    """Return the last of these tokens that is a well-known modality, in its one spelling."""
    return next((_MODALITIES[part] for part in reversed(tuple(parts)) if part in _MODALITIES), None)


def shortened(name: str) -> str:
    """Return `t2` for `ax_t2_tse`, and any name without exactly one well-known modality as it is."""
    known = [token for token in tokens(name) if token in _MODALITIES]
    return known[0] if len(known) == 1 and len(tokens(name)) > 1 else name


def named_in(parts: Tokens, names: Sequence[str]) -> int | None:
    """Return the place of the name that these tokens hold. Of several, the last counts, and then the longest."""
    parts, found = unified(parts), []
    for place, name in enumerate(names):
        wanted = unified(tokens(name))
        ends = [end for end in range(len(wanted), len(parts) + 1) if parts[end - len(wanted) : end] == wanted]
        if wanted and ends:
            found.append((ends[-1], len(wanted), place))
    return max(found)[2] if found else None


def file_labels(files: Sequence[str]) -> list[list[Tokens]]:
    """Return what sets each file of a case apart from the others: by their names, and then by their folders."""
    stems = [tokens(stem(file)) for file in files]
    folders = [tuple(token for name in Path(file).parent.parts for token in tokens(name)) for file in files]
    return [_differences(stems), _differences(folders)]


def _differences(names: Sequence[Tokens]) -> list[Tokens]:
    shared = Counter(names[0])
    for name in names[1:]:
        shared &= Counter(name)
    differences = []
    for name in names:
        own = list(name)
        for token in shared.elements():
            own.remove(token)
        differences.append(tuple(own))
    return differences


def described(files: Sequence[str]) -> tuple[str, ...]:
    """Return the names that the `dataset.json` of nnU-Net or the Decathlon gives to the channels of these files."""
    folder = Path(files[0]).parent
    names = channel_names(folder.parent / DESCRIPTION) if folder.name in ("imagesTr", "imagesTs") else {}
    if not names and len(files) > 1:
        names = channel_names(folder / DESCRIPTION)
    numbers = [int(match[2]) for file in files if (match := NUMBERED.fullmatch(stem(file)))]
    if len(files) == 1:  # It holds all channels.
        numbers = sorted(names)
    elif len(numbers) < len(files):
        return ()
    return tuple(names[number] for number in numbers) if names.keys() >= set(numbers) else ()


def channel_names(file: Path) -> dict[int, str]:
    try:
        content = _read_names(file, file.stat().st_ctime_ns)
        return {int(number): str(name) for number, name in content.items()}
    except (OSError, InputError, ValueError, AttributeError):
        return {}  # The names are a help. Reading the cases reports a description that they need and that is faulty.


@lru_cache(maxsize=16)
def _read_names(file: Path, changed: int) -> dict[str, str]:
    """Read the description once for all cases, and again when it has `changed`."""
    content = json.loads(limits.read_list(file))
    return dict(content.get("channel_names") or content.get("modality") or {})
