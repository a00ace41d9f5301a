"""Turn the named classes of whole images into numbers, and tell when they can hardly be classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import combinations

from bundle_trainer.data.case import Case, Finding
from bundle_trainer.data.discarded import doubtful_classes
from bundle_trainer.data.finding_lists import may_list_findings, separator_in
from bundle_trainer.data.labels import LabelMap
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.wording import plural

TWO_NAMES = "two names"
DOUBTFUL_FOLDERS = "doubtful folders"
_NO_CLASS = re.compile(
    r"[\[(<']?(\?+|--+|tbd|todo|pending|missing|unlabell?ed|unavailable|n\.a|#value!|#ref!|#div/0!"
    r"|no (data|label|value)|not[ -]?(available|reported|recorded|assessed|evaluated|done|known|labell?ed|provided))"
    r"[\])>]?"
)
_ANSWERS = ({"yes", "y", "true", "1"}, {"no", "n", "false", "0"}, {"pos", "positive"}, {"neg", "negative"})


def number_categories(cases: list[Case], known: Mapping[int, str]) -> tuple[list[Case], dict[int, str], list[Finding]]:
    """Number the classes of all sources at once: as `known` does if it has them all, else by the alphabet."""
    spellings = defaultdict(list)
    for name, _ in Counter(sorted(case.category for case in cases if case.category is not None)).most_common():
        spellings[category_key(name)].append(name)
    numbers = {category_key(name): value for value, name in known.items()}
    if all(key.isdecimal() for key in spellings):
        numbers = {key: int(key) for key in spellings}
    elif not spellings.keys() <= numbers.keys():
        if bare := [case for case in cases if case.category is None and isinstance(case.fields.get("label"), int)]:
            raise InputError(
                f"{bare[0].origin or bare[0].name}: the label is {bare[0].fields['label']}, but others are names such "
                f"as {min(spellings)!r}, and nothing tells which number is which. Write names in all sources."
            )
        numbers = {key: value for value, key in enumerate(sorted(spellings, key=lambda key: spellings[key][0]))}
    numbered = [
        case
        if case.category is None
        else replace(case, fields={**case.fields, "label": numbers[category_key(case.category)]})
        for case in cases
    ]
    findings = [
        Finding("warning", None, f"{' and '.join(map(repr, names))} count as one class. Rename one if they differ.")
        for names in spellings.values()
        if len(names) > 1
    ]
    return numbered, dict(sorted((numbers[key], names[0]) for key, names in spellings.items())), findings


def map_category(case: Case, label_map: Mapping[int, int]) -> Case:
    """Apply `--label-map` to the class of a whole image. A mask is mapped when it is loaded."""
    label = case.fields.get("label")
    if label_map and isinstance(label, int):
        return replace(case, fields={**case.fields, "label": LabelMap(label_map)(label)})
    if label_map and isinstance(label, float) and label.is_integer():  # It stays a float, which the loss may need.
        return replace(case, fields={**case.fields, "label": float(LabelMap(label_map)(int(label)))})
    return case


def with_whole_classes(cases: list[Case]) -> list[Case]:
    """Read labels such as 1.0 as classes, unless some are fractions: then all are measurements."""
    floats = [label for case in cases if isinstance(label := case.fields.get("label"), float)]
    if not all(label.is_integer() for label in floats):
        return cases
    return [
        replace(case, fields={**case.fields, "label": int(label)})
        if isinstance(label := case.fields.get("label"), float)
        else case
        for case in cases
    ]


def ignored_cases(cases: list[Case], value: int | None) -> set[str]:
    """Return the names of the cases whose class is that of `--ignore-label`."""
    if value is None:
        return set()
    for case in cases:
        if isinstance(label := case.fields.get("label"), list) and value in label:
            raise InputError(
                f"{case.origin or case.name}: its label is a list, and --ignore-label cannot leave out a part of one. "
                f"Remove such cases, or replace each {value}."
            )
    return {case.name for case in cases if case.fields.get("label") == value}


def category_key(name: str) -> str:
    """`A|B` is the class `B|A`."""
    parts = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split("|")
    return "|".join(sorted(" ".join(part.split()).rstrip(".") for part in parts))


def spelled_alike(one: str, other: str) -> bool:
    """Tell `tumour` and `Tumor` from `rib 1` and `rib 2`, or `normal` and `abnormal`."""
    first, second = sorted((category_key(one), category_key(other)), key=len)
    marks = [re.findall(r"\d+|[+-]$|\b[a-z]\b|\b[ivx]+\b", name) for name in (first, second)]
    is_negated = second.endswith(first) and len(second) > len(first) + 1
    return marks[0] == marks[1] and not is_negated and SequenceMatcher(None, first, second).ratio() > 0.82


def merged_classes(sources: Iterable[Mapping[int, str]]) -> tuple[dict[int, str], list[Finding]]:
    """Return the name of each value in all these sources, and an error wherever two name it differently."""
    classes: dict[int, str] = {}
    findings = []
    for value, name in (pair for names in sources for pair in names.items()):
        if not spelled_alike(classes.setdefault(value, name), name) and value:
            message = f"Label {value} is {classes[value]} in one source and {name} in another. Make them agree."
            message += " If both mean the same, name the classes with --classes."
            findings.append(Finding("error", None, message, TWO_NAMES))
    return classes, findings


def check_categories(cases: Sequence[Case], settings: Settings, known: Mapping[int, str]) -> Iterator[Finding]:
    """Stop at labels that are more likely slips than classes. `--classes` says that they are meant, as `known` may."""
    names = Counter(case.category for case in cases if case.category is not None)
    if not settings.task and separator_in(names):
        message = "Some labels list several findings, but the bundle learns one class for each image. Train without it"
        yield Finding("error", None, f"{message}, or make each list a class with --task classification.", "classes")
    elif not (settings.task or settings.classes) and (cell := may_list_findings(names)):
        message = (
            f"The label {cell!r} may be one class or a list. Say which, with --task classification or --task findings."
        )
        yield Finding("error", None, message, "classes")
    elif settings.classes in (None, "auto") and (
        doubt := _odd_name(names) or _discarded(names, known) or _odd_number(cases, settings)
    ):
        yield Finding("error", None, f"{doubt} If the classes are right, give their number with --classes.", "classes")


def _odd_name(names: Counter[str]) -> str | None:
    counts, spelled = Counter[str](), {category_key(name): name for name in names}
    for name, count in names.items():
        counts[category_key(name)] += count
    if len(counts) >= 10 and 2 * len(counts) > counts.total():
        return (
            f"{counts.total():,} cases have {len(counts):,} different labels. Name the column of classes with --labels."
        )
    units = {found and found[1] for key in counts for found in [re.fullmatch(r"[\d.,]+ ?([^\d\s]{1,6})", key)]}
    if len(counts) >= 10 and len(units) == 1 and None not in units:
        return f"The labels have a unit, as in {min(names)!r}. To learn a measurement, write the bare numbers."
    for key in sorted(filter(_NO_CLASS.fullmatch, counts)):
        return f"The label is {spelled[key]!r} in {plural(counts[key], 'case')}, which names no class. Leave those out."
    alike = [(one, other) for answers in _ANSWERS for one, other in combinations(sorted(answers & counts.keys()), 2)]
    rare = [key for key, count in counts.items() if count <= max(2, counts.total() // 100) or len(key) == 1]
    alike += [
        (key, other)
        for key in rare
        for other in counts
        if (spelled_alike(key, other) and counts[other] > 2 * counts[key])
        or (len(other) > 3 and other[0] == key and key.isalpha() and len(counts) < 5)
    ]
    for one, other in alike:
        return f"The labels {spelled[one]!r} and {spelled[other]!r} look like one class. Spell them alike."
    return None


def _discarded(names: Counter[str], known: Mapping[int, str]) -> str | None:
    for name in doubtful_classes(names):
        if category_key(name) not in map(category_key, known.values()):
            return f"The class {name!r} may hold discarded cases. If so, move them away, or name their folder excluded."
    return None


def _odd_number(cases: Sequence[Case], settings: Settings) -> str | None:
    labels = (case.fields.get("label") for case in cases)
    counts = Counter(LabelMap(settings.label_map)(label) for label in labels if isinstance(label, int))
    *others, last = sorted(counts.keys() - {settings.ignore_label}) or [0]
    if len(others) > 1 and set(str(last)) == {"9"} and last > 2 * others[-1]:
        return f"The label {last} looks like a code for no value. Leave its cases out with --ignore-label {last}."
    return None
