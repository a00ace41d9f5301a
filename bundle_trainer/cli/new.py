"""`bt new`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from bundle_trainer.cli import options as o


@o.takes_settings(
    "new",
    most_used=("data", "time_limit", "gpu_memory"),
    reworded={
        "data": "For auto: the cases to plan from. May repeat.",
        "time_limit": "For auto: plan a training of this length.",
        "gpu_memory": "For auto: plan for a GPU of this size, here or elsewhere.",
        "fold": "Plan from the training cases of fold K, counted from 0.",
        "weights": "For auto: plan the network for the weights of this ResNet from ImageNet.",
        "folds": "The number of folds.",
        "seed": "The run's seed, which the split follows. Default: BT_SEED, else 0.",
    },
)
def new(
    starter: Annotated[str, o.argument("STARTER", "auto, seg3d, seg2d or classify2d")],
    folder: o.NewFolder,
    settings: o.SettingsFile = None,
    **options: Any,
) -> None:
    """Copy a starter bundle, or with `auto` plan one from your cases.

    Example: bt new auto my_bundle --data scans --time-limit 2h --gpu-memory 24G
    """
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    # The pace is measured under the environment that training will have.
    begin = suit_process(None, lambda: Settings.gather(settings, **options)) if starter == "auto" else None
    from bundle_trainer.cli.output import Output

    with Output() as output:
        if begin:
            begin()
        from bundle_trainer import api
        from bundle_trainer.report.command import words_of

        target = api.new(starter, folder, settings, **options)
        data = "--data FOLDER --group-by REGEX" if starter == "seg2d" else "--data dataset.json"
        if starter == "auto":
            chosen = Settings.gather(settings, **options).replace(gpu_memory=None)
            data = shlex.join(word for words in words_of(chosen, Path.cwd()).values() for word in words)
        output.say(f"Created {target}. Next: bt train {shlex.quote(str(target))} {data}")
