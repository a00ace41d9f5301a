"""Notice masks that seem to leave slices or classes undrawn, which would be learnt and scored as background."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bundle_trainer.data.case import Finding
from bundle_trainer.data.checks.class_checks import Drawn
from bundle_trainer.data.checks.source_checks import FEWEST_PATIENTS, by_source, source_name
from bundle_trainer.data.names import words
from bundle_trainer.data.undrawn import states_drawn
from bundle_trainer.data.unlabelled import count_patients
from bundle_trainer.settings import Settings
from bundle_trainer.wording import listed, plural

KIND = "undrawn"
FINDING = re.compile(r"tumou?r|lesion|nodule|cyst|polyp|mass|metasta|cancer|carcinoma|bleed|ha?emorrh|infarct|[gc]tv")
# The standard deviation of the logarithm of an organ's volume.
ORGAN_VARIES = 0.9
_LACKS_BY_NATURE = re.compile(r"healthy|normal|control|negative|benign|left|right|.*ectomy|(fe)?male|post")


def check_undrawn(masks: Sequence[Drawn], names: Mapping[int, str], settings: Settings) -> Iterator[Finding]:
    masks = [mask for mask in masks if mask.values]
    for kind, doubt in (("slices", _skipped_slices(masks)), ("classes", _missing_class(masks, names, settings))):
        if doubt and not {kind, "none"}.intersection(settings.undrawn):
            meant = ",".join(sorted({kind, *settings.undrawn}, reverse=True))
            otherwise = "" if settings.undrawn else " If there is nothing to draw, pass --undrawn none."
            yield Finding("error", None, f"{doubt} If that was left undrawn, pass --undrawn {meant}.{otherwise}", KIND)


def usual_step(masks: Sequence[Drawn]) -> int:
    """Return n if nearly all masks that skip slices were drawn on every nth, and otherwise 0."""
    steps = Counter(mask.facts.layout.lone_step for mask in masks if mask.facts.layout.lone_slices > 1)
    return next((step for step, count in steps.items() if count >= max(3, 0.9 * steps.total())), 0)


def _skipped_slices(masks: Sequence[Drawn]) -> str | None:
    """A lesion may lie in one slice, or two above each other. The fewer the slices, the more masks it takes."""
    for slices, masks_needed in ((3, 1), (2, max(2, len(masks) / 5)), (1, max(3, 0.8 * len(masks)))):
        found = [mask for mask in masks if mask.facts.layout.lone_slices >= slices]
        if len(found) >= masks_needed:
            return (
                f"{len(found):,} of {plural(len(masks), 'mask')} are drawn in single slices with empty ones beside "
                f"them, as in {found[0].case.name}."
            )
    return None


def _missing_class(masks: Sequence[Drawn], names: Mapping[int, str], settings: Settings) -> str | None:
    """An organ is in nearly every other case, at about one size. A finding is absent from the healthy."""
    masks = [mask for mask in masks if not states_drawn(mask.case.fields)]
    values = set[int]().union(*(mask.values for mask in masks))
    organs = set()
    for value in values:
        sizes = [mask.counts[value] for mask in masks if value in mask.values]
        is_finding = any(map(FINDING.match, words(names.get(value, ""))))
        if FEWEST_PATIENTS <= len(sizes) <= len(masks) - FEWEST_PATIENTS and not is_finding:
            organs |= {value} if np.log(sizes).std() < ORGAN_VARIES else set()
    sources = by_source(masks, settings) if organs else {}
    root = os.path.commonprefix([mask.image for mask in masks]).rpartition("/")[0]  # noqa: RUF071
    for (kind, source), own in sorted(sources.items()):
        lacking = organs.difference(*(mask.values for mask in own))
        named = (f"{source.removeprefix(root)} {mask.image.removeprefix(root)}" for mask in own)
        if not lacking or all(any(map(_LACKS_BY_NATURE.fullmatch, words(name))) for name in named):
            continue
        others = [each for (other, _), each in sources.items() if other == kind and len(each) >= FEWEST_PATIENTS]
        usual = {
            value
            for value in lacking
            if any(np.mean([value in mask.values for mask in each]) >= 0.8 for each in others)
        }
        if usual and count_patients([mask.case for mask in own]) >= FEWEST_PATIENTS:
            where = source_name(kind, source)
            return f"None of the {len(own):,} masks of {where} has class {listed(usual, names)}, as the others do."
    return None
