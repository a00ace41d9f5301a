"""Rewrite the names that NumPy and MONAI have removed. `bt` lends them to a bundle's code, but stock MONAI does not."""

import re
from importlib import import_module

from bundle_trainer.compat.old_bundles import ALIASES

# What a config may call a module without importing it.
_GIVEN_NAMES = {"numpy": ["np"]}


def with_current_names(python: str) -> str:
    """Return a script, or a config's expression, with the successor of each removed name."""
    for module, successors in ALIASES.items():
        renamed = re.findall(rf"\bimport {re.escape(module)} as (\w+)", python)
        spellings = "|".join(map(re.escape, [module, *_GIVEN_NAMES.get(module, []), *renamed]))
        for old, successor in successors.items():
            if old not in python or old in dir(import_module(module)):
                continue
            home, _, new = successor.rpartition(".")
            python = re.sub(rf"(?<![\w.@])({spellings})\.{old}\b", new if home == "builtins" else rf"\1.{new}", python)
            if home == module:
                imported = rf"(from {re.escape(module)} import (?:\([^)]*?|[^\n(]*?))(?<!as )\b{old}\b"
                python = re.sub(rf"{imported}(?= as )", rf"\1{new}", python)
                python = re.sub(imported, rf"\1{new} as {old}", python)
    return python
