"""`bt export`."""

from typing import Annotated

from bundle_trainer.cli import options as o


def export(
    run: o.RunFolder,
    folder: o.NewFolder,
    version: Annotated[str | None, o.option("1.0.0", "Default: the next minor version of the bundle.")] = None,
    torchscript: Annotated[bool, o.switch("--torchscript", "Also write models/model.ts.")] = False,
    onnx: Annotated[bool, o.switch("--onnx", "Also write models/model.onnx.")] = False,
    json: o.Json = False,
) -> None:
    """Write a run as a complete bundle, which stock MONAI and MONAI Label can use.

    Example: bt export runs/spleen-20260101-120000 my_spleen
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        target = api.export(run, folder, version=version, torchscript=torchscript, onnx=onnx)
        output.document({"folder": target})
        output.results.print(f"Bundle: {target}")
        output.say(f"Its model card, {target / 'docs' / 'README.md'}, shows how to run it.")
