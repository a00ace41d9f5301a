"""Refuse a bundle that lacks a package or a file of its own, before anything is built."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from bundle_trainer.bundle.config import Config, references
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.errors import InputError
from bundle_trainer.plan.draft import Change, Draft, warning

_LOADS = re.compile(r"torch\.load\(\s*(?:f\s*=\s*)?(@[\w:#]+)\s*[,)]")
_CONDITIONAL = re.compile(r"\b(if|and|or|lambda)\b")
_MAKES_FILES = re.compile(r"download|bundle\.load|extractall|save\(", re.IGNORECASE)


def check_needs(draft: Draft) -> Iterator[Change]:
    """With `--no-check` or `--slurm` this only warns: what is absent here may be there when the run starts."""
    config, used = draft.config, draft.used()
    code = " ".join(text for id in used if isinstance(text := config[id], str) and text.startswith("$"))
    targets = " ".join(str(config[id]["_target_"]) for id in draft.components())
    needs = [] if _MAKES_FILES.search(code + targets) else list(_absent_files(config, used))
    if not draft.settings.check or draft.settings.slurm:
        yield from map(warning, needs)
        return
    if "sys.path" not in code.replace("sys.path.append(@bundle_root)", ""):
        ids = ("initialize", draft.ids.run)
        if missing := missing_packages(draft.bundle.root, config, *ids, certain=True):
            needs.append(f"The bundle needs packages that are missing: pip install {shlex.join(missing)}")
    if needs:
        raise InputError("\n".join(needs))


def _absent_files(config: Config, used: list[str]) -> Iterator[str]:
    for id in used:
        text = config[id]
        if not references(text) or _CONDITIONAL.search(text):
            continue
        for source in (config.source(references(found)[0]) for found in _LOADS.findall(text)):
            if isinstance(path := config.value(source), str) and not Path(path).exists():
                yield (
                    f"The bundle needs the file {path}, which is missing. Download it with the bundle's weights or "
                    f"train the stage that makes it. If it lies elsewhere, name it with --set {source}=FILE."
                )
