"""`bt train`."""

from typing import Annotated, Any

from bundle_trainer.cli import options as o
from bundle_trainer.settings.groups import OutputSettings


@o.takes_settings(
    "train", most_used=("data", "epochs", "batch_size", "lr", "gpus", "weights", "val_split", "time_limit", "out")
)
def train(
    bundle: Annotated[
        str | None, o.argument("[BUNDLE]", "Or a run to go on from. Default: planned from --data.")
    ] = None,
    dry_run: Annotated[bool, o.switch("--dry-run", "Show the plan and write nothing.")] = False,
    settings: o.SettingsFile = None,
    plan_only: Annotated[bool, o.switch("--plan-only", "Write the run folder and stop.", OutputSettings.panel)] = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Check, plan and train. Training runs the bundle's code, so train only bundles that you trust.

    Example: bt train ./spleen --data dataset.json --epochs 50 --gpus 0,1

    Example: bt train --data scans --time-limit 10m
    """
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    begin = suit_process(bundle, lambda: Settings.gather(settings, **options))
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        begin()
        from bundle_trainer import api
        from bundle_trainer.cli.summary import show_folds, show_plan, show_run

        chosen = Settings.gather(settings, **options)
        if dry_run:
            show_plan(output, api.plan(bundle, chosen))
        elif chosen.folds and chosen.fold is None:
            show_folds(output, (api.prepare_folds if plan_only else api.cross_validate)(bundle, chosen))
        else:
            show_run(output, (api.prepare if plan_only else api.train)(bundle, chosen))
