"""`bt resume`."""

from typing import Annotated, Any

from bundle_trainer.cli import options as o


@o.takes_settings(
    "resume",
    most_used=("epochs", "time_limit", "gpus", "batch_size"),
    reworded={"epochs": "A new total of epochs.", "batch_size": "Cases in a batch, on each device. Only a number."},
)
def resume(
    run: o.RunFolder,
    force: Annotated[bool, o.switch("--force", "Accept changed data or a changed bundle, or lost weights.")] = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Start a planned run, continue an interrupted one, or extend a finished one.

    Example: bt resume runs/spleen-20260101-120000 --epochs 100
    """
    from bundle_trainer.cli.output import Output
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.runs.opening import open_runs

    begin = suit_process(run, lambda: open_runs(run).runs[0].record.settings, plans=False)
    with Output(json) as output:
        begin()
        from bundle_trainer import api
        from bundle_trainer.cli.summary import show_folds, show_run, show_sweep
        from bundle_trainer.runs.folds import CrossValidation
        from bundle_trainer.runs.sweep import Sweep

        found = api.resume(run, force=force, **options)
        if isinstance(found, CrossValidation):
            show_folds(output, found)
        elif isinstance(found, Sweep):
            show_sweep(output, found)
        else:
            show_run(output, found)
