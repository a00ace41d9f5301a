"""Find the packages and the files of its own that a bundle lacks, without building any of it."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.large_files import how_to_get
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.plan.draft import Change, Draft, warning


def check_needs(draft: Draft) -> Iterator[Change]:
    """Only warn, since a plan may be run elsewhere or later. The worker refuses."""
    yield from map(warning, _absent_files(draft.config, draft.used()))


def check_packages(draft: Draft) -> Iterator[Change]:
    if missing := draft.bundle.missing_packages():
        yield warning(f"The bundle seems to need packages that are missing: pip install {shlex.join(missing)}")


def check_weights(draft: Draft) -> Iterator[Change]:
    settings, bundle = draft.settings, draft.bundle
    if settings.pretrained and not (settings.weights or bundle.weights) and (advice := how_to_get(bundle.root)):
        yield warning(f"{advice}\nTo start from scratch without this warning, pass --no-pretrained.")


def unmet_needs(root: Path, config: Config, *ids: str) -> list[str]:
    """Return a sentence for each thing without which `ids` certainly cannot be built on this machine."""
    used = config.reachable(*ids)
    needs = list(_absent_files(config, used))
    finds_own = any(map(code.extends_import_path, _code_and_targets(config, used)))
    if not finds_own and (missing := missing_packages(root, config, *ids, certain=True)):
        needs.append(f"The bundle needs packages that are missing: pip install {shlex.join(missing)}")
    return needs


def _code_and_targets(config: Config, ids: list[str]) -> list[str]:
    return [str(config[id]) for id in ids if code.is_expression(config[id]) or id.endswith("_target_")]


def _absent_files(config: Config, used: list[str]) -> Iterator[str]:
    if any(map(code.may_make_files, _code_and_targets(config, used))):
        return
    expressions = [config[id] for id in used if code.is_expression(config[id])]
    # Whatever else is handed the path may be what writes the file.
    handed = {config.source(id) for text in expressions if not code.torch_loaded(text) for id in code.references(text)}
    for text in expressions:
        if code.has_branches(text) or code.has_lambda(text):
            continue
        for source in map(config.source, code.torch_loaded(text)):
            path = config.value(source)
            if source not in handed and isinstance(path, str) and not Path(path).exists():
                yield (
                    f"The bundle needs the file {path}, which is missing. Download it with the bundle's weights or "
                    f"train the stage that makes it. If it lies elsewhere, name it with --set {source}=FILE."
                )
