"""Put the files or columns of a case into the order of a model's channels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bundle_trainer.data.case import Case, Finding, Listing
from bundle_trainer.data.channels.clues import NUMBERED, Tokens, described, file_labels, modality, named_in, tokens
from bundle_trainer.data.channels.naming import (
    UNMARKED,
    Channels,
    Naming,
    each_label,
    is_numbered,
    is_renumbered,
    name_channels,
)
from bundle_trainer.data.names import MASK_WORDS, paths, plain, scan_suffix, stem, with_signs, words
from bundle_trainer.errors import InputError

# The kind of finding that leaves a case without an image to give to the model.
NO_ORDER = "no order"
# The kind of warning that tells the order in which a folder's files were joined.
ALPHABETICAL = "alphabetical order"
# The kinds of warning that tell what was assumed in putting an image together.
ORDER_ASSUMED, JOINED_BY_FOLDER = ASSUMPTIONS = ("order assumed", "joined by folder")


def in_order(listing: Listing, channels: Channels | None) -> Listing:
    """Order the files that a list gives for each image. Without a model, for training, they stay as they are."""
    if channels is None:
        return listing
    cases, findings = put_in_order(listing.cases, channels, listed=True)
    return replace(listing, cases=tuple(cases), findings=(*listing.findings, *findings))


def put_in_order(cases: Sequence[Case], channels: Channels, *, listed: bool) -> tuple[list[Case], list[Finding]]:
    """Order each case's files by their names. Failing that, their order stands if the user `listed` or numbered it."""
    ordered, findings = [], []
    for case in cases:
        files = paths(case.fields.get("image"))
        if len(files) > 1 and channels.files > 1:
            files, finding = _order_files(case.origin or case.name, files, channels, listed)
            case = replace(case, fields={**case.fields, "image": files})
            findings += [finding] if finding else []
        ordered.append(case)
    return ordered, findings


def _order_files(case: str, files: list[str], channels: Channels, listed: bool) -> tuple[list[str], Finding | None]:
    def refusal(reason: str) -> Finding:
        return Finding("error", case, f"{reason} The model takes {channels.wanted}. {channels.remedy}", NO_ORDER)

    shown = _shown(files)
    if not described(files) and (order := _by_whole_names(files, channels.names)):
        return [files[place] for place in order], None
    for labels, source in _labellings(files):
        for names in channels.namings:
            order = _pick(labels, names)
            # Numbers mean the same only among as many files.
            if order and (len(files) == len(names) or not is_numbered(names)):
                is_as_trained = listed and order == sorted(order) and names == channels.names
                if _may_be_places(names, channels) and not is_as_trained:
                    return files, refusal(
                        f"The numbers of {shown} may follow the model's channels, or its training files, which were "
                        "numbered in another order."
                    )
                return [files[place] for place in order], None
        if _contradicts(labels, channels.names):
            named = {named_in(label, channels.names) for label in labels}
            missing = [name for place, name in enumerate(channels.names) if place not in named]
            if missing:
                return files, refusal(f"It has no {' or '.join(missing)} among {shown}, by {source}.")
            return files, refusal(f"Several of {shown} name the same channel.")
    if channels.names and len(files) != channels.files:
        return files, refusal(f"It has {len(files)} files: {shown}.")
    if not listed and not all(NUMBERED.fullmatch(stem(file)) for file in files):
        return files, refusal(f"The names {shown} do not tell which channel each file is.")
    if not channels.names:
        return files, None
    message = f"The names {shown} do not tell their channels, so they are taken as {', '.join(channels.names)}."
    return files, Finding("warning", case, f"{message} If that is wrong, list them in this order.", ORDER_ASSUMED)


def _by_whole_names(files: Sequence[str], names: Naming) -> list[int] | None:
    """Match names such as `mr_water` and `mr_fat`, which have a part that does not set their files apart."""
    named = {token for name in names for token in tokens(name)} if not is_numbered(names) else set()
    for labels in ([tokens(stem(file)) for file in files], [tokens(file.rpartition("/")[0]) for file in files]):
        if named.intersection(*labels) and (order := _pick(labels, names)):
            return order
    return None


def _may_be_places(names: Naming, channels: Channels) -> bool:
    """Under stock MONAI, an export takes `_0000` for its first channel, whatever that file was called in training."""
    are_places = sorted(names) == [f"{place:04}" for place in range(len(names))]
    return is_renumbered(names) and not channels.images and (are_places or not is_numbered(channels.names))


def choose_columns(record: Mapping[str, Any], channels: Channels) -> list[str]:
    """Return the columns or fields of a list that hold the model's channels, or none. `record` is its first case."""
    inherited = [find_column(record, name) for name in channels.images]
    scans = [key for key, value in record.items() if isinstance(value, str) and _may_be_image(key, value, channels)]
    by_column = [tokens(key) for key in scans]
    if channels.files > 1 and len(scans) > 1:
        exact = [find_column(record, name) for name in channels.names]
        if exact and all(exact) and all(modality(tokens(name)) for name in channels.names):
            return [str(key) for key in exact]
        by_file = file_labels([record[key] for key in scans])
        for names in channels.namings:
            for labels in (by_column, *by_file):
                if not is_numbered(names) and (order := _pick(labels, names)):
                    return [scans[place] for place in order]
    if inherited and all(inherited):
        return [str(key) for key in inherited]
    if find_column(record, "image"):
        return []
    if channels.files == 1:
        return [scans[place] for place in _pick(by_column, channels.names) or ()]
    if len(scans) > 1 or any(named_in(label, channels.names) is not None for label in by_column):
        raise InputError(
            f"The list has images under {', '.join(scans)}, but the model takes {channels.wanted}. "
            "Repeat --images with the column or field of each, in the model's order."
        )
    return []


def find_column(record: Mapping[str, Any], name: str | None) -> str | None:
    """`Head size` is `head_size`, but `T2*` is not `T2`."""
    for spelled in (lambda text: "_".join(text.lower().split()), with_signs):
        if name and len(found := [key for key in record if spelled(key) == spelled(name)]) == 1:
            return found[0]
    return None


def label_columns(record: Mapping[str, Any], channels: Channels) -> list[str]:
    """Return the columns that the run's `--labels` name, if the list has them all."""
    found = [find_column(record, name) for name in each_label(channels.labels)]
    named = each_label(channels.labels)
    cells = (key for key, cell in record.items() if not scan_suffix(str(cell)) and len(named) == 1)
    near = (key for key in cells if set(words(named[0])[:1]) <= set(words(key)) and not scan_suffix(named[0]))
    if not all(found) and "label" in record and (key := next(near, "label")) != "label":
        raise InputError(f"The model has learnt {named[0]}, which may be {key} or label. Say which with --labels.")
    return [str(key) for key in found] if all(found) else []


def _may_be_image(column: str, text: str, channels: Channels) -> bool:
    is_label = not MASK_WORDS.isdisjoint(words(column)) or plain(column) in map(plain, each_label(channels.labels))
    return not is_label and bool(scan_suffix(text) or "/" in text or "\\" in text)


def check_order(cases: Sequence[Case], channels: Channels, images: Sequence[str] = ()) -> Iterator[Finding]:
    """Find cases whose order stands though their names deny it: set by `--images`, or within one file.

    It is an error where they name the model's own channels in another order.
    """
    if not channels.names:
        return
    for case in cases:
        namings = name_channels([case], images)
        files = paths(case.fields.get("image"))
        if len(files) == len(channels.names) == 1 and (own := modality(tokens(stem(files[0])))):
            namings = ((own,),)
        if namings and contradict(namings[0], channels.names):
            message = f"By name it has {', '.join(namings[0])}, but the model takes {', '.join(channels.names)}."
            named = [named_in(tokens(name), channels.names) for name in namings[0]]
            if any(own not in (None, place) for place, own in enumerate(named)):
                yield Finding("error", case.name, f"{message} Give them in that order.", "order")
            else:
                yield Finding("warning", case.name, f"{message} It is used as given.", "order")


def in_declared_order(case: Case, declared: Naming) -> Case:
    """Return a training case with its files in the order of the bundle's channels, if their names tell it."""
    files = paths(case.fields.get("image"))
    if len(files) != len(declared) or len(files) < 2 or (is_numbered(declared) and not is_renumbered(declared)):
        return case
    ordered = _order_files(case.name, files, Channels(len(files), (declared,)), listed=True)[0]
    return case if ordered == files else replace(case, fields={**case.fields, "image": ordered})


def tells_order(case: Case, declared: Naming) -> bool:
    """Tell whether a case's files are named after a bundle's channels, or are no file for each of them."""
    files = paths(case.fields.get("image"))
    if len(files) != len(declared) or len(files) < 2:
        return True
    return _order_files(case.name, files, Channels(len(files), (declared,)), listed=True)[1] is None


def declared_columns(columns: Sequence[str], declared: Naming) -> list[str]:
    """Return the column of each of a bundle's channels, in its order, or none if one of them has no column."""
    return [columns[place] for place in _pick([tokens(column) for column in columns], declared) or ()]


def check_training_order(
    cases: Sequence[Case], images: Sequence[str], declared: Naming, aliases: Sequence[Naming] = ()
) -> Iterator[Finding]:
    """Tell where the order of files differs from the bundle's, or between the cases."""
    names = next(iter(name_channels(cases, images)), ())
    own = as_declared(cases, declared) or names
    if contradict(own, declared):
        message = f"The data's channels are {', '.join(own)}, but the bundle's metadata has {', '.join(declared)}"
        remedy = "To start from weights that were trained so, give the files in that order, as with --images."
        yield Finding("warning", None, f"{message}, in this order. {remedy}", "order")
    file_counts = {len(paths(case.fields.get("image"))) for case in cases}
    numbers = next(filter(is_renumbered, (declared, *aliases)), ())
    if numbers and own and is_numbered(own) and own != numbers and not images:
        message = f"The bundle was trained on files with the numbers {', '.join(numbers)}, in this order."
        yield Finding("error", None, f"{message} Say which file is which: repeat --images for each.", "order")
    elif (
        is_numbered(own)
        and own not in aliases
        and not is_numbered(declared)
        and len(declared) > 1
        and len(declared) in file_counts
    ):
        message = f"The data does not name its channels, so they are taken as the bundle's: {', '.join(declared)}."
        remedy = "If they are others, name the files after them, or correct channel_def in the bundle's metadata."
        yield Finding("warning", None, f"{message} Prediction will order files by these names. {remedy}", "order")
    for case in cases if len(names) > 1 and not images else ():
        files = paths(case.fields.get("image"))
        if len(files) == len(names) and any(_contradicts(labels, names) for labels in file_labels(files)):
            message = f"Its files are {_shown(files)}, but most cases have {', '.join(names)}, in this order."
            yield Finding("error", case.name, f"{message} Make them agree.", "own order")


def as_declared(cases: Sequence[Case], declared: Naming) -> Naming:
    """Return the bundle's name for each of the first case's files, if it takes whole names to tell them."""
    files = paths(cases[0].fields.get("image")) if cases else []
    order = _by_whole_names(files, declared) if len(files) == len(declared) > 1 else None
    return tuple(declared[order.index(place)] for place in range(len(order))) if order else ()


def contradict(found: Naming, names: Naming) -> bool:
    return len(found) == len(names) and _contradicts([tokens(name) for name in found], names)


def _contradicts(labels: Sequence[Tokens], names: Naming) -> bool:
    """Tell whether a label names a channel of another place, or another modality than its own place has."""
    if is_numbered(names):
        return False
    for place, label in enumerate(labels):
        named, wanted = named_in(label, names), modality(tokens(names[place])) if place < len(names) else None
        if named not in (None, place) or (named is None and wanted and modality(label) not in (None, wanted)):
            return True
    return False


def _pick(labels: Sequence[Tokens], names: Naming) -> list[int] | None:
    """Return the place of each name's label, unless a name has none or several."""
    named = [named_in(label or (UNMARKED,), names) for label in labels]
    if any(named.count(channel) != 1 for channel in range(len(names))):
        return None
    return [named.index(channel) for channel in range(len(names))]


def _labellings(files: Sequence[str]) -> Iterator[tuple[list[Tokens], str]]:
    if names := described(files):
        yield [tokens(name) for name in names], f"dataset.json, which calls them {', '.join(names)}"
    for labels in file_labels(files):
        yield labels, "their names"


def _shown(files: Sequence[str]) -> str:
    """Show the folders too where the names alone are equal."""
    depth = 1 if len({stem(file) for file in files}) == len(files) else 2
    return ", ".join("/".join(file.split("/")[-depth:]) for file in files)
