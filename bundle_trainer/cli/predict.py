"""`bt predict`."""

from typing import Annotated

import typer

from bundle_trainer.cli import options as o


def predict(
    context: typer.Context,
    target: o.Target,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Files, folders or lists of cases.", show_default=False)
    ],
    out: Annotated[str, o.option(o.MAIN, "DIR", "Where the masks, or the table of classes, go.")],
    mirror: o.Mirror = False,
    overwrite: Annotated[bool, o.option(o.MAIN, None, "Replace earlier predictions.", "--overwrite")] = False,
    weights: o.BundleWeights = None,
    config: o.Config = None,
    set: o.Set = None,
    task: o.Task = None,
    device: o.Device = None,
    callback: o.Callback = None,
    json: o.Json = False,
) -> None:
    """Predict on each image's own grid. Exits with 2 if an image fails, after doing all the others.

    Example: bt predict runs/spleen-20260101-120000 new_scans/ --out masks
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from dataclasses import asdict

        from bundle_trainer import api
        from bundle_trainer.data.wording import plural
        from bundle_trainer.errors import InputError

        result = api.predict(target, images, **o.given(context, "target", "images", "json"))
        output.document(asdict(result))
        output.clear_progress()
        output.results.print(f"Predicted {plural(len(result.done), 'image')}: {result.folder}")
        if result.failed:
            names = ", ".join(list(result.failed)[:10]) + ", ..." * (len(result.failed) > 10)
            raise InputError(f"{plural(len(result.failed), 'image')} failed, for the reasons above: {names}")
