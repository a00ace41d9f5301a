"""Refuse a run that would stop at a reference that leads nowhere, or at a package or file that its bundle lacks."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from bundle_trainer.bundle import Bundle, code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.contents import how_to_get
from bundle_trainer.bundle.dangling import Dangling, dangling_in
from bundle_trainer.bundle.requirements import missing_packages
from bundle_trainer.errors import InputError
from bundle_trainer.rewriting.draft import Change, Draft, warning


def check_needs(draft: Draft) -> Iterator[Change]:
    """Only warn, since a plan may be run elsewhere or later. The worker refuses."""
    yield from map(warning, _absent_files(draft.config, draft.used()))


def check_packages(draft: Draft) -> Iterator[Change]:
    if missing := draft.bundle.missing_packages():
        yield warning(f"The bundle seems to need packages that are missing: pip install {shlex.join(missing)}")


def check_weights(draft: Draft) -> Iterator[Change]:
    settings, bundle = draft.settings, draft.bundle
    if settings.pretrained and not (settings.weights or bundle.weights) and (advice := how_to_get(bundle.root)):
        yield warning(f"{advice}\nTo train without them, pass --no-pretrained.")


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


def require_parts(bundle: Bundle) -> None:
    """Look at the parts that the planner builds on, before it finds some other fault with one that is not there."""
    ids = bundle.ids
    parts = [ids.network, *ids.optimizers, *filter(None, (ids.train_loader, ids.val_loader))]
    _require_defined(bundle, bundle.config, parts)


def check_references(draft: Draft) -> Iterator[Change]:
    """Look at the planned config, in which --data and other options have replaced some references."""
    for user, target in _require_defined(draft.bundle, draft.config, draft.used()):
        yield warning(
            f"`{user}` refers to `{target}`, which is not defined. MONAI_ALLOW_MISSING_REFERENCE keeps it as text."
        )


def _require_defined(bundle: Bundle, config: Config, ids: Iterable[str]) -> list[Dangling]:
    """Return the dangling references that MONAI is told to overlook, and refuse any other."""
    from monai.bundle import ReferenceResolver

    found = dangling_in(config, bundle.metadata, ids)
    fatal = found
    if ReferenceResolver.allow_missing_reference:  # The reference then stays as it is written, even in code.
        fatal = [each for each in found if not code.can_run_with(config[each.user], unresolved=each.target)]
    if fatal:
        raise InputError(bundle.explain(fatal))
    return found
