"""`bt get`."""

import shlex
from typing import Annotated

from bundle_trainer.cli import options as o


def get(
    name: Annotated[str, o.argument("NAME", "A bundle of the model zoo, OWNER/NAME on Hugging Face, or a ZIP's URL.")],
    folder: o.NewFolder,
    version: Annotated[str | None, o.option("X.Y.Z", "Default: the latest.")] = None,
) -> None:
    """Fetch a published bundle with its weights.

    Example: bt get spleen_ct_segmentation spleen
    """
    from bundle_trainer.cli.output import Output

    with Output() as output:
        from bundle_trainer import api

        target = api.get(name, folder, version=version)
        output.say(f"Fetched {target}. Next: bt train {shlex.quote(str(target))} --data SCANS")
