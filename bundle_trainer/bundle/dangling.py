"""Find the references of a config that lead nowhere, and the config file that would define them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bundle_trainer.bundle import code, contents
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import read_metadata
from bundle_trainer.bundle.discovery import discover
from bundle_trainer.bundle.merge import merge, read_mapping
from bundle_trainer.errors import InputError, did_you_mean

_MOST_LISTED = 8


class Dangling(NamedTuple):
    """The value at `user` refers to `target`, which is not defined."""

    user: str
    target: str


def dangling_in(config: Config, metadata: Mapping[str, Any], ids: Iterable[str]) -> list[Dangling]:
    """Return the references at `ids` that MONAI would not find. It looks them up even in a disabled component."""
    # MONAI offers the metadata under this id.
    defined = _ids(config) | _ids(Config({"_meta_": metadata}))
    return [Dangling(id, target) for id in ids for target in code.references(config.get(id)) if target not in defined]


def dangling_macros(config: Config) -> list[Dangling]:
    """Return the macros that copy an id which is not defined. MONAI expands all, whether or not they are used."""
    defined = _ids(config)
    copied = {id: target for id, node in config.walk() if (target := code.copied_id(node))}
    # What lies inside another macro appears only once that is expanded.
    inside_macros = tuple(f"{id}#" for id in copied)
    return [
        Dangling(id, target)
        for id, target in copied.items()
        if target not in defined and not target.startswith(inside_macros)
    ]


def completed(root: Path, files: Sequence[Path]) -> list[Path] | None:
    """Return `files` if they can train by themselves, else with the bundle's config that they need before them."""
    for attempt in ([*files], *([other, *files] for other in _other_configs(root, files))):
        if _can_train(root, attempt):
            return attempt
    return None


def explain(root: Path, files: Sequence[Path], config: Config, found: Sequence[Dangling]) -> str:
    """Say which ids `files` lack, who refers to each, and what would mend that."""
    users: dict[str, list[str]] = {}
    for user, target in dict.fromkeys(found):
        users.setdefault(target, []).append(user)
    others = {file: _ids_in(file) for file in _other_configs(root, files)}
    lines = [f"{contents.names(files)} cannot be built, because of undefined references:"]
    for target in list(users)[:_MOST_LISTED]:
        line = f"  `{target}` is not defined, but `{users[target][0]}` refers to it."
        if defining := [file for file, ids in others.items() if target in ids]:
            line += f" It is defined in {contents.names(defining)}."
        elif hint := did_you_mean(target, _ids(config)):
            line += f" {hint}"
        lines.append(line)
    if len(users) > _MOST_LISTED:
        lines.append(f"  {len(users) - _MOST_LISTED} more ids have the same problem.")
    whole = completed(root, files)
    if whole and len(whole) > len(files):
        lines.append(f"Name the files in this order: {contents.as_flags(root, whole)}")
    else:
        lines.append("Define each id with --set ID=VALUE or in a further --config, or correct the reference.")
    return "\n".join(lines)


def _ids(config: Config) -> set[str]:
    return {code.normal_id(id) for id, _ in config.walk() if id}


def _ids_in(file: Path) -> set[str]:
    try:
        return _ids(Config(read_mapping(file)))
    except InputError:  # A broken file that the user did not ask for is no remedy, and no fault of this run.
        return set()


def _other_configs(root: Path, files: Sequence[Path]) -> list[Path]:
    """Those for inference come last: they repeat the network, but are not meant as a base for training."""
    candidates = contents.configs_in(root / "configs")
    others = [file for file in candidates if file not in files and not contents.is_overlay(file)]
    return sorted(others, key=lambda file: file.stem.startswith(("infer", "eval")))


def _can_train(root: Path, files: Sequence[Path]) -> bool:
    try:
        config = merge(files, {}, root).config
        config["bundle_root"] = ""
        ids = discover(config)
    except InputError:
        return False
    cases = filter(None, (ids.train_data, ids.val_data))  # --data takes their place.
    built = config.reachable("initialize", ids.run, "finalize", stop=cases)
    return not dangling_in(config, read_metadata(root), built)
