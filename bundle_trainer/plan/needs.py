"""Find the packages and the files of its own that a bundle lacks, without building any of it."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from bundle_trainer.bundle.config import Config, references
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.plan.draft import Change, Draft, warning

_LOADS = re.compile(r"torch\.load\(\s*(?:f\s*=\s*)?(@[\w:#]+)\s*[,)]")
_CONDITIONAL = re.compile(r"\b(if|and|or|lambda)\b")
_MAKES_FILES = re.compile(r"download|bundle\.load|extractall|save\(", re.IGNORECASE)


def check_needs(draft: Draft) -> Iterator[Change]:
    """Only warn, since a plan may be run elsewhere or later. The worker refuses."""
    yield from map(warning, _absent_files(draft.config, draft.used()))


def unmet_needs(root: Path, config: Config, *ids: str) -> list[str]:
    """Return a sentence for each thing without which `ids` certainly cannot be built on this machine."""
    used = config.reachable(*ids)
    needs = list(_absent_files(config, used))
    finds_own = "sys.path" in _code(config, used).replace("sys.path.append(@bundle_root)", "")
    if not finds_own and (missing := missing_packages(root, config, *ids, certain=True)):
        needs.append(f"The bundle needs packages that are missing: pip install {shlex.join(missing)}")
    return needs


def _code(config: Config, ids: list[str]) -> str:
    texts = ((id, text) for id in ids if isinstance(text := config[id], str))
    return " ".join(text for id, text in texts if text.startswith("$") or id.endswith("_target_"))


def _absent_files(config: Config, used: list[str]) -> Iterator[str]:
    if _MAKES_FILES.search(_code(config, used)):
        return
    others = [config[id] for id in used if references(config[id]) and not _LOADS.search(config[id])]
    # Whatever else is handed the path may be what writes the file.
    handed = {config.source(each) for text in others if text.startswith("$") for each in references(text)}
    for id in used:
        text = config[id]
        if not references(text) or _CONDITIONAL.search(text):
            continue
        for source in (config.source(references(found)[0]) for found in _LOADS.findall(text)):
            if source not in handed and isinstance(path := config.value(source), str) and not Path(path).exists():
                yield (
                    f"The bundle needs the file {path}, which is missing. Download it with the bundle's weights or "
                    f"train the stage that makes it. If it lies elsewhere, name it with --set {source}=FILE."
                )
