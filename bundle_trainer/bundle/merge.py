"""Merge a bundle's config files and `--set` into one config, and rewrite what it names and MONAI has since removed."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.errors import InputError, suggest
from bundle_trainer.settings.file import TextLoader, read_scalar

_D = "(?P<d>d|D|Dict|)"
SUFFIXES = (".json", ".yaml", ".yml")
MAX_CONFIG_VALUES = 2_000_000
_MACRO_DEPTH = 20
# With `val`, a mapping that is built into that value as it is. An export writes its handlers so, for MONAI Label.
AS_MAPPING = {"_target_": "typing.cast", "typ": None}


@dataclass(frozen=True)
class Migration:
    """For the classes that match `names`: their new name, and each argument's new name or None if it is gone.

    `defaults` are the arguments with which the new class does what the old one did.
    """

    names: str
    successor: str | None = None
    arguments: Mapping[str, str | None] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)


MIGRATIONS = (
    Migration("IgniteMetric", "IgniteMetricHandler"),
    Migration(f"AddChannel{_D}", r"EnsureChannelFirst\g<d>", defaults={"channel_dim": "no_channel"}),
    Migration(f"AsChannelFirst{_D}", r"EnsureChannelFirst\g<d>", defaults={"channel_dim": -1}),
    Migration(f"SplitChannel{_D}", r"SplitDim\g<d>", {"channel_dim": "dim"}, {"dim": 0, "update_meta": False}),
    # It only checked that the size is a multiple of 32, which the network now does for each input.
    Migration("SwinUNETR", arguments={"img_size": None}),
    Migration("UNETR|ViT|ViTAutoEnc", arguments={"pos_embed": "proj_type"}),
    Migration("(Basic)?U[Nn]et|(Var)?AutoEncoder", arguments={"dimensions": "spatial_dims"}),
    # These never set anything. MONAI hands them to the padding, which fails at the first zoom that shrinks.
    Migration(f"(Rand)?ZoomBox{_D}", arguments={"label_keys": None}),
    Migration(f"RandZoom{_D}", arguments={"min": None, "max": None}),
)


def migrate(config: Config) -> list[str]:
    """Edit a config in place, and return a sentence for each change."""
    notes: list[str] = []
    # Inner components first, while their ids still hold.
    for id in reversed([id for id, _ in config.walk() if config.kind(id)]):
        module, _, name = str(config[id]["_target_"]).rpartition(".")
        if module.partition(".")[0] in ("", "monai"):
            for migration in MIGRATIONS:
                if match := re.fullmatch(migration.names, name):
                    notes += _apply(config, id, match, migration)
    return list(dict.fromkeys(reversed(notes)))


def _apply(config: Config, id: str, match: re.Match[str], migration: Migration) -> Iterator[str]:
    node = config[id]
    if migration.successor:
        node["_target_"] = match.expand(migration.successor)
        yield f"MONAI has removed {match[0]}, so {node['_target_']} takes its place."
    for old, new in migration.arguments.items():
        if old in node:
            value = node.pop(old)
            if new:
                node[new] = value
            place = f"{id}#{new}" if new else f"{id}#{old}".replace("#", "_")
            if _redirect(config, f"{id}#{old}", place) and not new:
                config[place] = value
            if not migration.successor:
                yield f"MONAI's {match[0]} does not take {old}, so it is {f'passed as {new}' if new else 'left out'}."
    node.update({name: value for name, value in migration.defaults.items() if name not in node})


def _redirect(config: Config, old: str, new: str) -> bool:
    """Make the references to an id follow it, and tell whether there were any."""
    texts = {id: code.redirected(text, old, new) for id, text in config.walk() if isinstance(text, str)}
    edits = {id: text for id, text in texts.items() if text != config.get(id, text)}
    config.update(edits)
    return bool(edits)


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML file of a bundle. Keys become text, as they will be in `config.json`."""
    try:
        if not isinstance(content := _parse(path), dict):
            raise InputError(f"{path} must hold a mapping of ids to values, as a MONAI config does.")
        return _plain(content, path, iter(range(MAX_CONFIG_VALUES)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed. Correct it and save it as UTF-8: {error}") from None


def _parse(path: Path) -> Any:
    raw = path.read_bytes()
    return json.loads(raw) if path.suffix.lower() == ".json" else yaml.safe_load(raw)


def _plain(node: Any, path: Path, allowance: Iterator[int]) -> Any:
    """Copy `node` into what JSON can hold, so that a YAML anchor is no longer shared between ids."""
    if next(allowance, None) is None:
        raise InputError(f"{path} holds more than {MAX_CONFIG_VALUES:,} values. Pass long lists with --data.")
    if isinstance(node, list):
        return [_plain(item, path, allowance) for item in node]
    if isinstance(node, dict):
        if not all(isinstance(key, str) for key in node):
            if with_own_keys := code.literal_mapping(node):
                return with_own_keys
            if "_target_" not in node and path.stem != "metadata":
                raise InputError(f"{path}: a mapping mixes numeric keys with references. Write it as a $ expression.")
        return {str(key): _plain(item, path, allowance) for key, item in node.items()}
    return node if node is None or isinstance(node, str | int | float) else str(node)


class BrokenMacro(InputError):
    """MONAI could not expand one of the macros in `config`."""

    def __init__(self, config: Config, message: str) -> None:
        super().__init__(message)
        self.config = config


class Merged(NamedTuple):
    """A config, the ids in it that were overridden, and a note on each migration that it needed."""

    config: Config
    overridden: tuple[str, ...]
    migrations: tuple[str, ...]


def merge(files: Iterable[Path], overrides: Mapping[str, Any], root: Path) -> Merged:
    """Merge as `merge_as_written` does, and bring the result up to date with MONAI."""
    config, changed = merge_as_written(files, overrides, root)
    for id, node in list(config.walk()):
        if isinstance(node, dict) and node == {**AS_MAPPING, "val": node.get("val")}:
            config[id] = node["val"]
    notes = tuple(migrate(config))  # First, because it may remove an overridden id.
    config.overridden = {id: id for id in changed if id in config}
    return Merged(config, tuple(config.overridden), notes)


def merge_as_written(files: Iterable[Path], overrides: Mapping[str, Any], root: Path) -> tuple[Config, list[str]]:
    """Return the files merged in order with `overrides` last and macros expanded, and the ids overridden.

    The result is that of MONAI's `ConfigParser`, whose import would take seconds.
    """
    config = Config({})
    for file in files:
        for id, value in read_mapping(file).items():
            try:
                _merge_entry(config.content, id, value)
            except (LookupError, ValueError, TypeError):
                raise InputError(f"{file} sets {id}, which the files before it lack. Check --config.") from None
    changed = [_override(config, code.normal_id(id), value) for id, value in overrides.items()]

    for _ in range(_MACRO_DEPTH):
        try:
            _expand(config.content, (), config.content, root)
        except (LookupError, ValueError, OSError, yaml.YAMLError) as error:
            raise BrokenMacro(config, f"A %macro in the config of {root} leads nowhere: {error}. Correct it.") from None
        macros = [id for id, node in config.walk() if code.is_macro(node)]
        if not macros:
            return config, changed
    raise InputError(f"The %macro at {macros[0]} leads back to itself. Correct the config.")


def _merge_entry(content: dict[str, Any], id: str, value: Any) -> None:
    """An id that starts with `+` adds to the list or the mapping that is there."""
    parent, _, last = code.normal_id(id.removeprefix("+")).rpartition("#")
    holder = _look_up(content, parent)
    key = last if isinstance(holder, dict) else int(last)
    if not id.startswith("+") or (isinstance(holder, dict) and key not in holder):
        holder[key] = value
    elif isinstance(value, list | dict):
        holder[key] = holder[key] + value if isinstance(value, list) else holder[key] | value
    else:
        raise ValueError


def _expand(node: Any, place: tuple[str, ...], content: dict[str, Any], root: Path) -> Any:
    """Replace each macro below `node` by a copy of what it names. A file is relative to the bundle."""
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            node[key] = _expand(item, (*place, str(key)), content, root)
    elif isinstance(node, str) and code.is_macro(node := code.with_whole_ids(node, place)):
        file, id = code.macro_source(node)
        return copy.deepcopy(_look_up(_parse(root / file) if file else content, id))
    return node


def _look_up(node: Any, id: str) -> Any:
    """Unlike in a `Config`, a place in a list may count from its end."""
    for key in code.normal_id(id).split("#") if id else ():
        if not isinstance(node, dict | list) or (isinstance(node, dict) and key.strip() not in node):
            raise LookupError(f"there is no {code.normal_id(id)}")
        node = node[key.strip() if isinstance(node, dict) else int(key)]  # type: ignore[index]
    return node


def _override(config: Config, wanted: str, value: Any) -> str:
    """Set one id, passing through references and macros on the way to it, and return where it was written."""
    id = ""
    *parents, last = wanted.split("#")
    for key in parents:
        id = config.source(f"{id}#{key}" if id else key)
        copied = code.copied_id(config.get(id))
        if copied and copied in config:
            config[id] = config[config.source(copied)]
    # A component may be given an argument that the bundle left at its default.
    new_argument = bool(config.kind(id)) and last.isidentifier()
    parent, id = id, f"{id}#{last}" if id else last
    # A bundle may also leave an id for the command line to define.
    is_open = not parent and any(each.partition("#")[0] == id for each in code.references_within(config.content))
    if not wanted or (id not in config and not new_argument and not is_open):
        ids = [known for known, _ in config.walk() if known]
        same_name = [known for known in ids if known.endswith(f"#{last}")][:4]
        hint = f"Did you mean {' or '.join(same_name)}?" if same_name else suggest(wanted, ids)
        raise InputError(f"--set {wanted}: the bundle has no such id. {hint}")
    if id not in config and not is_open:
        _require_argument(config[parent]["_target_"], last, wanted)
    config[id] = _typed(value, keep_text=isinstance(config.value(id), str))
    return id


def _require_argument(target: str, argument: str, wanted: str) -> None:
    """Refuse an argument that a component lacks. Only MONAI's and torch's own code is imported to find out."""
    import inspect
    from pydoc import locate

    from monai.bundle import ConfigComponent

    path = ConfigComponent({"_target_": target}).resolve_module_name()
    if argument in ConfigComponent.non_arg_keys or not path.startswith(("monai.", "torch.", "ignite.")):
        return
    component = locate(path)
    names: list[str] = []
    for owner in component.__mro__[:-1] if isinstance(component, type) else [component]:
        parameters = inspect.signature(owner).parameters.values() if callable(owner) else []
        names += [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if parameters and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            if argument not in names:
                raise InputError(f"--set {wanted}: {target} has no such argument. {suggest(argument, names)}")
            break


def _typed(value: Any, keep_text: bool = False, nested: bool = False) -> Any:
    """Read a typed value. Where the bundle has text, as in a folder named 2024, the value stays text."""
    if isinstance(value, list | tuple):
        return [_typed(item, nested=True) for item in value]
    if isinstance(value, dict):
        return {str(key): _typed(item, nested=True) for key, item in value.items()}
    if isinstance(value, Path):
        return code.literal(str(value))
    if not isinstance(value, str) or code.is_syntax(value):
        return value
    scalar = read_scalar(value)
    if value == "null" or not (keep_text or isinstance(scalar, str)):
        return scalar
    if not nested and (value[:1], value[-1:]) in (("[", "]"), ("{", "}")):
        try:
            return _escaped(json.loads(value))
        except ValueError:
            try:
                return _typed(yaml.load(value, TextLoader))
            except yaml.YAMLError:
                raise InputError(f"--set: {value} is no list or mapping. Write it as JSON, such as [96, 96].") from None
    return code.literal(value)


def _escaped(node: Any) -> Any:
    """Protect the plain text inside a JSON value, whose quotes already tell text from numbers."""
    if isinstance(node, list):
        return [_escaped(item) for item in node]
    if isinstance(node, dict):
        return {key: _escaped(item) for key, item in node.items()}
    return code.literal(node) if isinstance(node, str) and not code.is_syntax(node) else node
