"""`bt export`."""

from typing import Annotated

from bundle_trainer.cli import options as o


def export(
    run: Annotated[str, o.argument("RUN", "A run, or a cross-validation, whose folds the bundle then averages.")],
    folder: o.NewFolder,
    version: Annotated[str | None, o.option("1.0.0", "Default: the next minor version of the bundle.")] = None,
    authors: Annotated[str | None, o.option("NAMES", "Who made the new model, for its metadata.")] = None,
    torchscript: Annotated[bool, o.switch("--torchscript", "Also write models/model.ts.")] = False,
    onnx: Annotated[bool, o.switch("--onnx", "Also write models/model.onnx.")] = False,
    no_check: Annotated[bool, o.switch("--no-check", "Skip the export check under stock MONAI.")] = False,
    force: o.Force = False,
    json: o.Json = False,
) -> None:
    """Write a run as a complete bundle, which stock MONAI and MONAI Label can use.

    It is first run on a case under stock MONAI, and not written if it differs from bt predict.

    Example: bt export runs/spleen-20260101-120000 my_spleen
    """
    from bundle_trainer.cli.output import Output
    from bundle_trainer.events import Event, current_listener

    with Output(json) as output:
        from bundle_trainer import api

        show, told = current_listener(), {}

        def listen(event: Event) -> None:
            assert show
            show(event)
            told.update(event.values)

        target = api.export(
            run,
            folder,
            version=version,
            authors=authors,
            torchscript=torchscript,
            onnx=onnx,
            check=not no_check,
            force=force,
            on_event=listen,
        )
        output.document({"folder": target, "trial": told["trial"]})
        output.results.print(f"Bundle: {target}")
        output.say(f"Its model card, {target / 'docs' / 'README.md'}, shows how to run it.")
