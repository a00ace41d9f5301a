"""Labels that are no masks and no single class: a yes or no for each of several findings, or measurements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, quantiles
from typing import Any

from bundle_trainer.data.case import Case, ColumnProfile, Finding, Split
from bundle_trainer.data.finding_lists import separator_in
from bundle_trainer.data.labels import LabelKind, LabelMap
from bundle_trainer.data.names import MASK_WORDS, paths, plain, words
from bundle_trainer.errors import InputError
from bundle_trainer.settings import Settings
from bundle_trainer.wording import plural

# Stands in a case's label for a finding of which nothing is known.
UNKNOWN = -1.0
OTHER_COLUMNS = "other columns"
KIND_OF_TASK: dict[str | None, LabelKind] = {
    "classification": "classes",
    "findings": "findings",
    "measurement": "measurements",
}
_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "present", "positive"), 1.0),
    **dict.fromkeys(("no", "n", "false", "absent", "negative"), 0.0),
}
_UNITS = {"age", "years", "months", "weeks", "days", "mm", "cm", "ml", "kg", "percent", "weight", "height", "volume"}
# So many times the range of the middle half from that half, a measurement is more likely a code or a slip.
_FAR_OUT, _APART = 10, 4
_CODES = (-1, -9, -99, -999, -9999)
_MAYBE_CODES = {*_CODES, 0, 99, 888, 999, 8888, 9999, 99999}
_OF_THE_BODY = {"age", "weight", "height", "bmi"}


def guess_kind(cases: Sequence[Case], columns: Sequence[str], ignored: int | None) -> LabelKind | None:
    """Return what the labels plainly are. Files, and lists of other things, are none of these."""
    if cells := {case.category for case in cases if case.category is not None}:
        return "findings" if separator_in(cells) else "classes"
    labels = [case.fields["label"] for case in cases if case.fields.get("label") is not None]
    if not labels or paths(labels):
        return None
    rows = [label if isinstance(label, list) else [label] for label in labels]
    numbers = [[_number(cell) for cell in row] for row in rows]
    is_table = len(set(map(len, rows))) == 1 and not any(None in row for row in numbers)
    if len(columns) < 2 and not is_table:
        return None
    names = columns if len(columns) == len(rows[0]) else [""] * len(rows[0])
    for name, column in zip(names, zip(*numbers, strict=True), strict=True):
        if _is_measured([value for value in column if value is not None and value not in (-1, ignored)], name):
            return "measurements"
    return "findings" if len(names) > 1 else None if isinstance(labels[0], list) else "classes"


def _is_measured(values: Sequence[float], name: str) -> bool:
    """Classes are few, or are counted from 0 or 1 with hardly a gap."""
    distinct = sorted({value for value in values if math.isfinite(value)})
    if not all(value.is_integer() for value in distinct):
        return True
    has_unit = not _UNITS.isdisjoint(words(name))
    are_many = len(distinct) > (5 if has_unit or len(values) < 2 * len(distinct) else 10)
    return are_many and (has_unit or distinct[0] not in (0, 1) or distinct[-1] >= 1.5 * len(distinct))


def _number(cell: Any) -> float | None:
    if isinstance(cell, str) and cell.strip().lower() in _ANSWERS:
        return _ANSWERS[cell.strip().lower()]
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None


def read_columns(
    cases: Sequence[Case], kind: LabelKind, columns: Sequence[str], wanted: Sequence[str], settings: Settings
) -> tuple[list[Case], tuple[str, ...], list[Finding]]:
    """Return the cases with numbers for labels, the name of each number, and what was noticed.

    `wanted` names a network's outputs. Columns with those names are put in their order.
    """
    rows = {place: _cells(case, columns) for place, case in enumerate(cases)}
    width = max(map(len, rows.values()), default=0)
    is_named = len(columns) == width and not all(set(words(name)) <= {*MASK_WORDS, "class"} for name in columns)
    names = list(columns) if is_named else []
    order, findings = _order(names, width, wanted)
    read = []
    for case, cells in zip(cases, rows.values(), strict=True):
        if not cells:  # The check names a case without a label.
            read.append(case)
            continue
        if len(cells) != width:
            raise InputError(f"{_place(case)}: its label has {plural(len(cells), 'value')}, but others have {width}.")
        titled = [(names[at] if names else "label", cells[at]) for at in order]
        label: Any = [(_finding if kind == "findings" else _measurement)(*each, case, settings) for each in titled]
        label = label[0] if kind == "measurements" and width == 1 else label
        fields = {**case.fields, "label": None if isinstance(label, list) and None in label else label}
        read.append(replace(case, fields=fields, category=None, is_measured=kind == "measurements"))
    return read, tuple(names[at] for at in order if names), findings


def _cells(case: Case, columns: Sequence[str]) -> list[Any]:
    label = case.fields.get("label") if case.category is None else case.category
    if label is None:
        return [None] * len(columns) if len(columns) > 1 else []
    return label if isinstance(label, list) else [label]


def _place(case: Case) -> str:
    return case.origin or case.name


def _order(names: Sequence[str], width: int, wanted: Sequence[str]) -> tuple[list[int], list[Finding]]:
    if width and wanted and len(wanted) != width:
        raise InputError(
            f"The labels have {plural(width, 'column')}, but the network has {plural(len(wanted), 'output')}. "
            "Give --labels once for each output, change their number with --set, or train without a bundle."
        )
    if not names or not wanted or not all(wanted):
        return list(range(width)), []
    places: dict[int, int] = {}
    for spelled in (str.casefold, plain):  # `CD4+` is not `CD4-`, but `Head size` is `head_size`.
        own = list(map(spelled, names))
        for output, name in enumerate(map(spelled, wanted)):
            if output not in places and own.count(name) == 1 and own.index(name) not in places.values():
                places[output] = own.index(name)
    rest = iter([place for place in range(width) if place not in places.values()])
    order = [places[output] if output in places else next(rest) for output in range(width)]
    if len(places) == width:
        return order, []
    given = ", ".join(names[place] for place in order)
    message = f"The network's outputs are {', '.join(wanted)}. They get {given}, in that order."
    return order, [Finding("warning", None, message, OTHER_COLUMNS)]


def _finding(name: str, cell: Any, case: Case, settings: Settings) -> float:
    value = _number(cell)
    if cell in (None, "") or (value is not None and math.isnan(value)):
        return UNKNOWN
    if value is not None and value.is_integer():
        whole = LabelMap(settings.label_map)(int(value))
        if whole == settings.ignore_label:
            return UNKNOWN
        if whole in (0, 1):
            return float(whole)
        remedy = f"Leave such cells out with --ignore-label {whole}, or map them, as in --label-map={int(value)}=1."
    else:
        remedy = "Write 1 or 0, yes or no, or leave the cell blank. For numbers, pass --task measurement."
    raise InputError(f"{_place(case)}: its {name} is {str(cell)[:60]!r}, but a finding is present or absent. {remedy}")


def _measurement(name: str, cell: Any, case: Case, settings: Settings) -> float | None:
    if cell in (None, ""):
        return None
    if (value := _number(cell)) is None or str(cell).strip().lower() in _ANSWERS:
        raise InputError(
            f"{_place(case)}: its {name} is {str(cell)[:60]!r}, but a measurement is a number. "
            "Write it with a decimal point and without a unit."
        )
    return value


def _columns_of(cases: Sequence[Case], kind: LabelKind) -> list[list[tuple[Case, float]]]:
    """Return, for each column, the cases of which it is known, with their values."""
    rows = [(case, _cells(case, ())) for case in cases]
    columns = zip(*([(case, value) for value in cells] for case, cells in rows if cells), strict=True)
    unknown = UNKNOWN if kind == "findings" else None
    return [[pair for pair in column if pair[1] != unknown and math.isfinite(pair[1])] for column in columns]


def column_name(split: Split, place: int) -> str:
    return split.columns[place] if split.columns else f"{str(split.label_kind).removesuffix('s')}_{place}"


def column_profiles(split: Split, cases: Sequence[Case]) -> tuple[ColumnProfile, ...]:
    if split.label_kind not in ("findings", "measurements"):
        return ()
    profiles = []
    for place, column in enumerate(_columns_of(cases, split.label_kind)):
        values = [value for _, value in column] or [0.0]
        mean = fmean(values)
        deviation = math.sqrt(fmean((value - mean) ** 2 for value in values))
        profiles.append(
            ColumnProfile(column_name(split, place), len(column), min(values), max(values), mean, deviation)
        )
    return tuple(profiles)


def check_columns(split: Split) -> Iterator[Finding]:
    for side, cases in (("training", split.train), ("validation", split.val)):
        for column in column_profiles(split, cases):
            if column.least == column.most:
                held = f"is {column.least:g} in every {side} case" if column.known else f"is blank in every {side} case"
                outcome = "learned" if side == "training" else "scored in full"
                remedy = "Add other cases, or split with another --split-seed."
                yield Finding("warning", None, f"{column.name} {held}, so it cannot be {outcome}. {remedy}", "absent")
    if split.label_kind == "measurements":
        for place, pairs in enumerate(_columns_of((*split.train, *split.val), "measurements")):
            yield from _odd_measurements(column_name(split, place), pairs)


def _odd_measurements(name: str, column: Sequence[tuple[Case, float]]) -> Iterator[Finding]:
    """A value far from all others is a code or in another unit, unless those spread as widely as volumes do."""
    values = [value for _, value in column]
    if len(values) < 8:
        return
    codes = _distant_codes(name, values)
    low, middle, high = quantiles([value for value in values if value not in codes])
    has_negatives = any(value < 0 and value not in _CODES for value in values)
    near = [value for value in sorted(values) if middle / 3 <= value <= 3 * middle]
    are_close = 0 < high < 2 * low and all(_is_apart(value, near) for value in set(values) - set(near) - {0})
    for case, value in column:
        is_far = high > low and max(low - value, value - high) > _FAR_OUT * (high - low)
        is_code = value in codes or (value in _CODES and not has_negatives and high > 1)
        is_wrong = is_code or (are_close and value and _is_apart(value, near))
        if is_far or is_wrong:
            message = f"Its {name} is {value:g}, but most lie between {low:.4g} and {high:.4g}. Check its unit."
            message += f" If it stands for no value, pass --ignore-label {value:g}." if value.is_integer() else ""
            yield Finding("error" if is_wrong else "warning", case.name, message, "odd measurement")


def _distant_codes(name: str, values: Sequence[float]) -> set[float]:
    """Return the usual codes for no value that lie further from the other values than those spread."""
    others = sorted(set(values) - _MAYBE_CODES)
    if len(others) < 5:
        return set()
    least, most = others[0], others[-1]
    codes = {code for code in set(values) & _MAYBE_CODES if max(least - code, code - most) > most - least}
    if not _OF_THE_BODY.isdisjoint(words(name)):  # Among adults, it takes less.
        return codes | ({0} if least >= max(10, (most - least) / 5) else set())
    return codes - ({0} if 4 * values.count(0) >= len(values) else set())  # So many may have none of it.


def _is_apart(value: float, others: Sequence[float]) -> bool:
    return bool(others) and not others[0] / _APART < value < _APART * others[-1]
