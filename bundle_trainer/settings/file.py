"""Read the options in a settings file."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from bundle_trainer.errors import InputError
from bundle_trainer.settings.callback_specs import spelled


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
    """No field says what type a callback's argument has, so what is a number or a truth value in JSON is one here."""


_ArgumentLoader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("(true|false)$", re.I), "tTfF")
_ArgumentLoader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"-?(0|[1-9]\d*)$"), "-0123456789")
_ArgumentLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"), "-.0123456789"
)


def read_file(path: Path) -> dict[str, Any]:
    """Return the options in a file, with its paths made relative to the file."""
    try:
        content = yaml.load(raw := path.read_bytes(), TextLoader) or {}
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML in UTF-8. Correct it:\n{error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one `option: value` on each line, such as `epochs: 50`.")
    values = _options(content)
    for name in ("data", "val_data", "weights", "out"):
        if isinstance(values.get(name), str):
            values[name] = path.parent / Path(values[name]).expanduser()
        elif isinstance(values.get(name), list):
            values[name] = [path.parent / Path(str(item)).expanduser() for item in values[name]]
    if "config" in values:  # A name may also be that of one of the bundle's.
        names = _items(values["config"])
        values["config"] = [own if (own := path.parent.absolute() / str(name)).is_file() else name for name in names]
    if "callback" in values:
        values["callback"] = given = _items(_options(yaml.load(raw, _ArgumentLoader))["callback"])
        with suppress(ValueError):  # `Settings` reports it, together with any other fault.
            values["callback"] = [spelled(each, path.parent.absolute()) for each in given]
    return values


def _options(content: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lstrip("-").replace("-", "_"): value for key, value in content.items() if value is not None}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
