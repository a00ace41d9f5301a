"""`bt sweep`."""

from typing import Annotated, Any

from bundle_trainer.cli import options as o
from bundle_trainer.settings.groups import OutputSettings

_REWORDED = {
    "gpus": "One trial trains on each of these GPUs at a time. Default: all.",
    "procs": "Train N trials at a time on the CPU.",
    "folds": "With --fold K: divide the cases into N folds.",
    "time_limit": "For each trial. Without --epochs, also fill it.",
    "min_metric": "Exit with 3 if the best trial's score is worse than X.",
    "slurm": "Write the plans and a job array.",
    "out": "The sweep's folder. Default: runs/BUNDLE-TIMESTAMP.",
}


@o.takes_settings(
    "sweep",
    most_used=("data", "epochs", "time_limit", "gpus", "out"),
    reworded=_REWORDED,
)
def sweep(
    bundle: Annotated[str | None, o.argument("[BUNDLE]", "Without one, a bundle is planned from --data.")] = None,
    vary: Annotated[
        list[str] | None, o.option("NAME=A,B,...", "An option, or an id of the bundle, with its values. May repeat.")
    ] = None,
    trials: Annotated[
        int | None, o.option("N", "Search with N trials. A value may then be a range: 1e-4..1e-2.")
    ] = None,
    settings: o.SettingsFile = None,
    plan_only: Annotated[bool, o.switch("--plan-only", "Write the folders and stop.", OutputSettings.panel)] = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Train a run for each combination of some values, on one split, and name the best.

    Example: bt sweep ./spleen --data dataset.json --vary lr=1e-3,3e-3 --vary seed=0,1,2
    """
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    begin = suit_process(bundle, lambda: Settings.gather(settings, **options))
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        begin()
        from bundle_trainer import api
        from bundle_trainer.cli.summary import show_sweep

        start = api.prepare_sweep if plan_only else api.sweep
        show_sweep(output, start(bundle, settings, vary=vary or (), trials=trials, **options))
