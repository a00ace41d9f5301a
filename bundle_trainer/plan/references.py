"""Refuse a run that would stop at a reference that leads nowhere."""

from collections.abc import Iterable, Iterator

from bundle_trainer.bundle import Bundle, code
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.dangling import Dangling, dangling_in
from bundle_trainer.errors import InputError
from bundle_trainer.plan.draft import Change, Draft, warning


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
