"""Notice a patient's scans of different modalities that would reach the network as one channel."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.channels.labels import Tokens, tokens, unified
from bundle_trainer.data.channels.labels import modality as known_modality
from bundle_trainer.data.identities import DicomFacts
from bundle_trainer.data.names import paths, stem
from bundle_trainer.errors import InputError

# Too broad or too short to order a model's channels by, but enough to tell scans apart.
_OTHERS = {"mr": "mr", "mri": "mr", "pt": "pet", "cbct": "cbct", "spect": "spect"}


def modality_in(parts: Tokens) -> str | None:
    return known_modality(parts) or next((_OTHERS[part] for part in reversed(parts) if part in _OTHERS), None)


def check_pooling(
    cases: Sequence[Case], patients: Mapping[str, str], headers: Mapping[str, DicomFacts], asked: bool
) -> Iterator[Finding]:
    """Refuse it, or warn if a list or `--images` has `asked` for these scans. `patients` go by the image's path."""
    by_patient: dict[object, dict[str, str]] = defaultdict(dict)
    for case in cases:
        if len(files := paths(case.fields.get("image"))) != 1:
            continue
        image = files[0]
        names = [stem(image), *reversed(image.split("/")[-4:-1])]
        named = next(filter(None, (modality_in(tokens(name)) for name in names)), None)
        declared = headers[image].modality.lower() if image in headers else ""
        own = _OTHERS.get(declared, declared) if declared not in ("", "mr") else named or declared
        if own:
            rest = tuple(part for name in names for part in tokens(name) if not modality_in((part,)))
            by_patient[patients.get(image, rest)].setdefault(own, image)
    mixed = max(by_patient.values(), key=len, default={})
    if len(mixed) < 2:
        return
    shown = ", ".join("/".join(Path(image).parts[-3 if image in headers else -2 :]) for image in mixed.values())
    fact = f"A patient's scans are of different modalities ({', '.join(mixed)}), as in {shown}."
    if asked:
        yield Finding("warning", None, f"{fact} Each is a case, and all reach the network as one channel.", "pooled")
        return
    first, second = (_selector(own, image) for own, image in list(mixed.items())[:2])
    raise InputError(
        f"{fact} They are not pooled as one channel unasked. Choose one with --images {first}, or take several as "
        f"channels with --images {first} --images {second}. To pool them, pass --images '*'."
    )


def _selector(own: str, image: str) -> str:
    """Return the word that stands for a modality in a scan's path. Without one, DICOM's header is read for it."""
    parts = [part for name in image.split("/")[-4:] for part in tokens(name)]
    return next((part for part in reversed(parts) if _OTHERS.get(part, unified([part])[0]) == own), own)
