"""Cut all names at their separators, and find the fields whose values repeat as those of patients do."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Literal

from bundle_trainer.data.identities import FEWEST_NAMED, FEWEST_SUGGESTED, are_patients, is_source, numbers_others
from bundle_trainer.data.names import form_of
from bundle_trainer.data.occasions import DATE, names_occasion

# An `id` is a code or a surname. A few `words` may as well be organs or sites, and `numbers` may count anything.
Kind = Literal["id", "words", "numbers"]
_FIELD, _GAP = r"[^\W_]+", r"[\W_]+"
_MOST_FIELDS = 16


@dataclass(frozen=True)
class NameField:
    """`values` has the field of each file or folder. Its `place` is below 0 if it is counted from the end."""

    place: int
    kind: Kind
    values: Mapping[str, str]

    @property
    def regex(self) -> str:
        """The `--group-by` that captures it in a file's name."""
        if self.place >= 0:
            return f"^{f'(?:{_FIELD}{_GAP}){{{self.place}}}' * bool(self.place)}({_FIELD})"
        return rf"({_FIELD})(?:{_GAP}{_FIELD}){{{-self.place - 1}}}\W*?(?<!\.nii)\.\w+(?:\.gz)?$"


def repeating_fields(names: Mapping[str, str], classes: int) -> list[NameField]:
    """Return them from the left, then from the right. One with no more values than there are classes names those."""
    # The parts of a date all become one word, so that the other fields keep their places.
    undated = (re.sub(f"(?i){DATE}", lambda date: re.sub(r"\d+", "date", date[0]), name) for name in names.values())
    cut = {unit: re.findall(_FIELD, name) for unit, name in zip(names, undated, strict=True)}
    lengths = set(map(len, cut.values()))
    most = min(max(lengths, default=0), _MOST_FIELDS)
    fields = []
    for place in (*range(most), *(range(-1, -most - 1, -1) if len(lengths) > 1 else ())):
        values = {unit: own[place].casefold() for unit, own in cut.items() if -len(own) <= place < len(own)}
        values = _without_set_words(values)
        spelled = {values[unit]: cut[unit][place] for unit in sorted(values)}
        if max(classes, FEWEST_SUGGESTED - 1) < len(spelled) < len(values) and (kind := _kind(values, cut, place)):
            fields.append(NameField(place, kind, {unit: spelled[value] for unit, value in values.items()}))
    anywhere = Counter(field.casefold() for own in cut.values() for field in own)

    def strays(field: NameField) -> int:
        return sum(anywhere[value.casefold()] for value in set(field.values.values())) - len(field.values)

    # Among names of several lengths, a count from the wrong end mixes a field with its neighbours.
    return [
        one
        for one in fields
        if not any(strays(other) < strays(one) and _is_seen_twice(one, other, cut) for other in fields)
    ]


def _without_set_words(values: dict[str, str]) -> dict[str, str]:
    """A word that is far more frequent than any number or code in its place belongs to another naming scheme."""
    counts = Counter(values.values())
    codes = [count for value, count in counts.items() if not value.isalpha()]
    if not len(counts) - len(codes) < FEWEST_SUGGESTED <= len(codes):
        return values
    most = 2 * max(codes)
    return {unit: value for unit, value in values.items() if counts[value] <= most}


def is_one_word_mostly(values: Collection[str]) -> bool:
    """Tell whether a word far outnumbers the other values, as that for a set or a class does among codes."""
    counts = Counter(values)
    return any(
        count > max(len(values) / 5, 6 * median(counts.values())) and re.search(r"(^|[\W_])[^\W\d_]+$", value)
        for value, count in counts.most_common(1)
    )


def _is_seen_twice(one: NameField, other: NameField, cut: Mapping[str, list[str]]) -> bool:
    same = sum(abs(one.place - other.place) == len(own) for own in cut.values())
    return one.kind == other.kind and 2 * same > len(cut)


def _kind(values: Mapping[str, str], cut: Mapping[str, list[str]], place: int) -> Kind | None:
    distinct = set(values.values())
    if 2 * sum(map(names_occasion, distinct)) > len(distinct) or is_one_word_mostly(values.values()):
        return None
    is_numbered = 2 * len(set(map(form_of, distinct))) <= len(distinct)
    codes = sum(len(value) > 5 and bool(re.search(r"\d\D+\d|\d{3}", value)) for value in distinct)
    # Equal names in different folders show only that each folder counts anew, unless nobody would count so.
    counts = Counter(value for value, _ in {(value, tuple(cut[unit])) for unit, value in values.items()})
    if _are_records(counts) if is_numbered else 2 * codes > len(distinct):
        return "id"
    if len(counts) == counts.total() or all(map(numbers_others, distinct)):
        return None
    if is_numbered:
        homes = {(unit.rpartition("/")[0], *filter(is_source, cut[unit]), value) for unit, value in values.items()}
        return "numbers" if len(homes) < len(values) else None
    if len(counts) < FEWEST_NAMED or 2 * sum(len(value) > 2 for value in distinct) < len(distinct):
        return None
    others = {field for unit in values for field in cut[unit] if field != cut[unit][place]}
    varying = others.difference(set.intersection(*(set(cut[unit]) for unit in values)))
    if (are_patients(counts) and len(counts) ** 2 >= counts.total()) or all(map(names_occasion, varying)):
        return "id"
    return None if all(value in unit.casefold().split("/")[:-1] for unit, value in values.items()) else "words"


def _are_records(counts: Counter[str]) -> bool:
    """Tell the numbers of records from those that count, from a tile's coordinates, and from chance."""
    numbers = [int(max(re.findall(r"\d+", value) or ["0"], key=len)) for value in counts]
    is_sparse = max(numbers) - min(numbers) > 4 * len(numbers) and math.gcd(*numbers) == 1
    return is_sparse and median(numbers) >= (10**3 if counts.total() >= 1.5 * len(counts) else 10**6)


def joined_by_fields(
    starts: Mapping[str, str], units: Collection[str], fields: Collection[NameField], freely: bool
) -> dict[str, str]:
    """Widen the groups of `starts` by each id that does not cut across them.

    Where nothing else groups, and a needless group can contradict no given split, numbers do so `freely`.
    """
    chosen = [field for field in fields if field.kind == "id"]
    if freely and not (starts or chosen) and all(field.kind == "numbers" for field in fields):
        chosen = sorted(fields, key=lambda field: len(set(field.values.values())), reverse=True)[:1]
    for field in chosen:
        joined = _joined(starts, field.values)
        now, own, new = (len({each.get(unit, unit) for unit in units}) for each in (starts, field.values, joined))
        if max(FEWEST_SUGGESTED, min(now, own) / 2) <= new < now:
            starts = joined
    return dict(starts)


def _joined(starts: Mapping[str, str], values: Mapping[str, str]) -> dict[str, str]:
    """Return the smallest groups that part neither. They are named after the values."""
    above: dict[str, str] = {}

    def top(name: str) -> str:
        while name in above:
            name = above[name]
        return name

    first: dict[str, str] = {}
    for unit in values.keys() & starts.keys():
        low, high = sorted((top(first.setdefault(starts[unit], values[unit])), top(values[unit])))
        above |= {high: low} if low != high else {}
    named = {unit: top(first[start]) if start in first else start for unit, start in starts.items()}
    return named | {unit: top(value) for unit, value in values.items()}
