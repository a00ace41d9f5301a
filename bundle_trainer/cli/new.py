"""`bt new`."""

import shlex
from typing import Annotated

from bundle_trainer.cli import options as o


def new(starter: Annotated[str, o.argument("STARTER", "seg3d, seg2d or classify2d")], folder: o.NewFolder) -> None:
    """Copy a starter bundle.

    Example: bt new seg3d my_bundle
    """
    from bundle_trainer.cli.output import Output

    with Output() as output:
        from bundle_trainer import api

        target = api.new(starter, folder)
        data = "FOLDER --group-by REGEX" if starter == "seg2d" else "dataset.json"
        output.say(f"Created {target}. Next: bt train {shlex.quote(str(target))} --data {data}")
