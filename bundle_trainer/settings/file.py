"""Read the options in a settings file, and tell what a typed word means where no field gives its type."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from bundle_trainer.errors import InputError
from bundle_trainer.settings.callback_specs import spelled
from bundle_trainer.settings.groups import FLAGS
from bundle_trainer.settings.values import ON_THE_HUB

TRUTH_VALUE = r"(?i:true|false)"
NUMBER = r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"


def read_scalar(text: str) -> bool | int | float | str | None:
    """Return the truth value, number or None that `text` spells, else the text itself, as for `007` or `off`."""
    if text.lower() in ("null", "none"):
        return None
    if re.fullmatch(TRUTH_VALUE, text):
        return text.lower() == "true"
    if re.fullmatch(NUMBER, text):
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    return text


class TextLoader(yaml.SafeLoader):
    """YAML whose scalars stay text, because YAML 1.1 reads `010` as 8, `1:30` as 90 and `off` as false."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.MarkedYAMLError(problem=f"{twice[0]} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


class _ArgumentLoader(TextLoader):
    """No field gives a callback's argument its type, so unquoted numbers and truth values are read as such.

    `none` stays text, as in `reduction: none`. YAML has its own `null`.
    """


_ArgumentLoader.add_implicit_resolver("!scalar", re.compile(f"({TRUTH_VALUE}|{NUMBER})$"), None)
_ArgumentLoader.add_constructor("!scalar", lambda loader, node: read_scalar(node.value))


def read_file(path: Path) -> dict[str, Any]:
    """Return the options in a file, with its paths made relative to the file."""
    try:
        raw = path.read_bytes()
        content = yaml.load(raw, TextLoader) or {}
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML in UTF-8. Correct it:\n{error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one `option: value` on each line, such as `epochs: 50`.")
    values, folder = _options(content), path.parent.absolute()
    for name, value in values.items():
        is_word = (name, value) == ("unlabelled", "none") or (name == "weights" and str(value).startswith(ON_THE_HUB))
        if name in FLAGS and FLAGS[name].is_path and not is_word:
            values[name] = _below(folder, value)
    if "config" in values:  # A name that is no file here may be that of one of the bundle's.
        names = _items(values["config"])
        values["config"] = [folder / str(name) if (folder / str(name)).is_file() else name for name in names]
    if "callback" in values:
        values["callback"] = _items(_options(yaml.load(raw, _ArgumentLoader))["callback"])
        with suppress(ValueError):  # `Settings` reports it, together with any other fault.
            values["callback"] = [spelled(each, folder) for each in values["callback"]]
    return values


def _below(folder: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_below(folder, str(item)) for item in value]
    return folder / Path(value).expanduser() if isinstance(value, str) else value


def _options(content: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in content.items() if value is not None}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
