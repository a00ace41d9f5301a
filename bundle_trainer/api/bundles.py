"""The commands that come before training: fetch, write or inspect a bundle, and check the cases."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from bundle_trainer.errors import InputError
from bundle_trainer.events import Listener, listening
from bundle_trainer.settings import flag
from bundle_trainer.settings.combined import Given, settle

if TYPE_CHECKING:
    from bundle_trainer.data.checks.check import Check
    from bundle_trainer.report.describe import Description


def get(name: str, folder: Path | str, *, version: str | None = None, on_event: Listener | None = None) -> Path:
    """Fetch a bundle with its weights into `folder`, which must be new or empty, and return that folder.

    `name` is that of a bundle in MONAI's model zoo, `OWNER/NAME` on the Hugging Face Hub, or the URL of a ZIP file.
    """
    from bundle_trainer.model.published import fetch_bundle

    with listening(on_event):
        return fetch_bundle(name, Path(folder).expanduser(), version)


def new(
    starter: str, folder: Path | str, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> Path:
    """Write a bundle into `folder`, which must be new or empty, and return that folder.

    `starter` names one to copy. With `auto`, the bundle is planned from `data` and the other options.
    """
    from bundle_trainer.autoconfig import starters

    if starter != starters.AUTO:
        if given := [name for name, value in {**options, "settings": settings}.items() if value is not None]:
            raise InputError(
                f"{flag(given[0])} is for `bt new auto`. The starter {starter} is copied as it is, so drop that."
            )
        return starters.new(starter, folder)
    from bundle_trainer.training.configure import write_planned_bundle

    with listening(on_event):
        return write_planned_bundle(Path(folder).expanduser(), settle("new", settings, options))


def inspect(bundle: Path | str, **options: Any) -> "Description":
    """Describe a bundle without running any of its code. `options` may be `config`, `set`, `id` and `task`.

    A bundle that `bt` cannot train is described as far as can be, and its `form` and `obstacle` say why.
    """
    from bundle_trainer.report.describe import describe_bundle

    settings = settle("inspect", None, options)
    return describe_bundle(Path(bundle).expanduser().resolve(), settings)


def check(
    bundle: Path | str | None = None, settings: Given = None, *, on_event: Listener | None = None, **options: Any
) -> "Check":
    """Read and check cases, against a bundle if one is given. Faulty cases are returned as findings, not raised."""
    from bundle_trainer.training.checking import check_cases

    with listening(on_event):
        return check_cases(bundle, settle("check", settings, options))
