"""Choose the cases that validate: as the options or the data say, as an earlier run had them, or else by a seed."""

from collections.abc import Sequence

from bundle_trainer.data import splits
from bundle_trainer.data.case import Case, Finding, Listing, Split
from bundle_trainer.data.names import main_path
from bundle_trainer.data.unlabelled import count_patients, of_other_patients
from bundle_trainer.errors import InputError
from bundle_trainer.settings import DEFAULT_VAL_SPLIT, Settings
from bundle_trainer.wording import plural

# A fifth of fewer patients is one at most, whose score cannot rank epochs.
_FEWEST_TO_VALIDATE = 10


def seed_of(settings: Settings) -> int:
    return (settings.seed or 0) if settings.split_seed is None else settings.split_seed


def first_sides(
    given: Listing, apart: Listing, settings: Settings, findings: list[Finding]
) -> tuple[splits.Cases, splits.Cases]:
    own_train, own_val = _sections(given)
    if settings.val_data:
        val = _sections(apart)[1] or apart.cases
        if own_val and settings.val_data != settings.data:
            message = f"--val-data replaces the {len(own_val)} validation cases of --data, so those are left out."
            findings.append(Finding("warning", None, message))
        return own_train, val
    if not given.cases:
        return (), ()
    if settings.fold is not None or settings.folds:
        return _fold(given, settings, findings)
    if settings.val_split in (0, "bundle"):
        return given.cases, ()
    if settings.val_split is None and own_train and own_val:
        return own_train, own_val
    return splits.hold_out(given.cases, float(settings.val_split or DEFAULT_VAL_SPLIT), seed_of(settings))


def _sections(listing: Listing) -> tuple[splits.Cases, splits.Cases]:
    train = tuple(case for place, case in enumerate(listing.cases) if place not in listing.held_out)
    return train, tuple(listing.cases[place] for place in listing.held_out)


def own_fold(listing: Listing, settings: Settings) -> int | None:
    """Return the data's own number of the fold that validates, if its folds are used. Some lists count from 1."""
    if not settings.folds:
        return settings.fold
    return sorted(listing.folds)[settings.fold or 0] if len(listing.folds) == settings.folds else None


def _fold(listing: Listing, settings: Settings, findings: list[Finding]) -> tuple[splits.Cases, splits.Cases]:
    fold, numbers = own_fold(listing, settings), sorted(listing.folds)
    if fold is None:
        assert settings.folds
        if numbers:
            message = (
                f"The data has {len(numbers)} folds of its own, but --folds is {settings.folds}, so it is divided anew."
            )
            findings.append(Finding("warning", None, message))
        return splits.take_fold(listing.cases, settings.fold or 0, settings.folds, seed_of(settings))
    if not numbers:
        raise InputError(f"--fold {fold} needs folds, but the data carries none. Add --folds N to make them.")
    if fold not in numbers:
        raise InputError(f"--fold is {fold}, but the data's folds are {', '.join(map(str, numbers))}. Choose one.")
    findings += [
        Finding("warning", case.name, "Its fold is empty, so it is never validated. Fill it in.", "no fold")
        for case in listing.cases
        if case.fields.get("fold", 0) is None
    ]
    sides = listing.folds[fold]
    if not sides.train or not sides.val:
        raise InputError(
            f"Fold {fold} has {len(sides.train)} training and {len(sides.val)} validation cases. "
            "Correct the list, or use --val-split in place of --fold."
        )
    return tuple(listing.cases[place] for place in sides.train), tuple(listing.cases[place] for place in sides.val)


def has_few_masks(given: Listing, settings: Settings) -> bool:
    chosen = (settings.val_split, settings.fold, settings.folds, settings.patience, settings.min_metric)
    is_open = all(each is None for each in chosen) and not (settings.val_data or given.held_out)
    return is_open and count_patients(given.cases) < _FEWEST_TO_VALIDATE


def sides_after(
    earlier: Split, given: Listing, apart: Listing, settings: Settings, notes: list[str], grouped_by: str | None
) -> tuple[splits.Cases, splits.Cases]:
    """An earlier run's patients keep their sides. New ones train, unless there would be no validation without them."""
    if settings.val_split == 0:
        return given.cases, ()
    files = {main_path(case.fields) for case in given.cases}
    cases = [*given.cases, *(case for case in apart.cases if main_path(case.fields) not in files)]
    kept, trained = (_among(cases, side) for side in (earlier.val, earlier.train))
    rest = _without(cases, kept)
    others = of_other_patients(rest, (*kept, *earlier.val), settings, grouped_by) if kept else rest
    if count := len(rest) - len(others):
        notes.append(f"Left out: {plural(count, 'new case')} of validation patients, so that the runs can be compared.")
    new = of_other_patients(others, trained, settings, grouped_by)
    stated = {main_path(case.fields) for case in (*_sections(given)[1], *(_sections(apart)[1] or apart.cases))}
    val = [*kept, *(case for case in new if main_path(case.fields) in stated)]
    # The earlier weights know the scans that had no mask then, so those validate only on request.
    unseen = of_other_patients(new, [*earlier.unlabelled, *_among(new, earlier.unlabelled)], settings, grouped_by)
    if settings.val_split or not (val or (trained and count_patients(unseen) < _FEWEST_TO_VALIDATE)):
        among = new if settings.val_split and count_patients(unseen) < _FEWEST_TO_VALIDATE else unseen
        val += splits.hold_out(among, float(settings.val_split or DEFAULT_VAL_SPLIT), seed_of(settings))[1]
    if seen := len(_among(val, earlier.unlabelled)):
        notes.append(f"The earlier run has learnt from {plural(seen, 'validation scan')}, so scores may be optimistic.")
    if not val:
        notes.append(
            "No case validates, as in the earlier run, and the last epoch is kept. --val-split takes new ones."
        )
    return tuple(_without(others, val)), tuple(val)


def _without(cases: Sequence[Case], others: Sequence[Case]) -> list[Case]:
    names = {case.name for case in others}
    return [case for case in cases if case.name not in names]


def _among(cases: Sequence[Case], earlier: Sequence[Case]) -> list[Case]:
    """Find an earlier run's cases by their images, or by their names if they have moved."""
    files, here = ({main_path(case.fields) for case in each} for each in (earlier, cases))
    moved = {case.name for case in earlier if main_path(case.fields) not in here}
    return [case for case in cases if main_path(case.fields) in files or case.name in moved]
