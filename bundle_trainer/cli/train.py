"""`bt train`."""

from typing import Annotated

import typer

from bundle_trainer.cli import options as o


def train(
    context: typer.Context,
    bundle: o.BundleFolder,
    data: o.Data = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    lr: Annotated[o.Text, o.option(o.MAIN, "RATE", "The learning rate.")] = None,
    gpus: o.Gpus = None,
    weights: Annotated[o.Text, o.option(o.MAIN, "FILE", "Start from these. Default: models/model.pt.")] = None,
    val_split: Annotated[o.Text, o.option(o.MAIN, "F", "Share to validate on: 0.2. 0: none. bundle: its own.")] = None,
    time_limit: o.TimeLimit = None,
    out: Annotated[o.Text, o.option(o.MAIN, "DIR", "The run folder. Default: runs/BUNDLE-TIMESTAMP.")] = None,
    dry_run: Annotated[bool, o.option(o.MAIN, None, "Show the plan and write nothing.", "--dry-run")] = False,
    val_data: Annotated[o.Texts, o.option(o.CASES, "PATH", "Separate cases to validate on.")] = None,
    fold: Annotated[o.Text, o.option(o.CASES, "K", "Validate on fold K, counted from 0.")] = None,
    folds: Annotated[o.Text, o.option(o.CASES, "N", "Cross-validate: train N runs, and report their mean.")] = None,
    group_by: o.GroupBy = None,
    limit: o.Limit = None,
    images: o.Images = None,
    labels: o.Labels = None,
    label_map: o.LabelMap = None,
    align_labels: o.AlignLabels = None,
    check: Annotated[o.Switch, o.option(o.CASES, None, "Check every case first.", "--check/--no-check")] = None,
    config: o.Config = None,
    set: o.Set = None,
    task: o.Task = None,
    id: o.Id = None,
    settings: Annotated[o.Text, o.option(o.BUNDLE, "FILE", "These options as YAML. Flags win over it.")] = None,
    classes: o.Classes = None,
    channels: o.Channels = None,
    freeze: Annotated[o.Texts, o.option(o.WEIGHTS, "PATTERN", "Layers not to train, by glob. May repeat.")] = None,
    freeze_epochs: Annotated[o.Text, o.option(o.WEIGHTS, "N", "Freeze for the first N epochs only.")] = None,
    pretrained: Annotated[
        o.Switch, o.option(o.WEIGHTS, None, "Start from the bundle's weights.", "--pretrained/--no-pretrained")
    ] = None,
    min_weights_match: Annotated[o.Text, o.option(o.WEIGHTS, "F", "Share of the network they must fill: 0.5.")] = None,
    callback: o.Callback = None,
    clip_grad: Annotated[o.Text, o.option(o.STEPS, "NORM", "Scale the gradient down to at most this norm.")] = None,
    ema: Annotated[o.Text, o.option(o.STEPS, "DECAY", "Validate and save a moving average of the weights.")] = None,
    accumulate: Annotated[o.Text, o.option(o.STEPS, "N", "Make one update from N batches.")] = None,
    substeps: Annotated[o.Text, o.option(o.STEPS, "N", "Make N updates from each batch.")] = None,
    inputs: Annotated[o.Text, o.option(o.STEPS, "KEY,...", "The items of a batch that the network gets.")] = None,
    outputs: Annotated[o.Text, o.option(o.STEPS, "KEY,...", "The outputs, by key or position, for the loss.")] = None,
    truth: Annotated[o.Text, o.option(o.STEPS, "KEY,...", "The items of a batch that the loss gets.")] = None,
    device: o.Device = None,
    procs: o.Procs = None,
    speed: Annotated[
        o.Text, o.option(o.COMPUTE, "off|safe|max", "Default: safe, the same mathematics up to rounding.")
    ] = None,
    workers: o.Workers = None,
    seed: Annotated[o.Text, o.option(o.COMPUTE, "N", "Default: BT_SEED, else the bundle's, else 0.")] = None,
    deterministic: Annotated[
        o.Switch,
        o.option(
            o.COMPUTE, None, "Repeatable kernels. Default: BT_DETERMINISTIC.", "--deterministic/--no-deterministic"
        ),
    ] = None,
    amp: o.Amp = None,
    amp_dtype: o.AmpDtype = None,
    channels_last: Annotated[
        o.Switch, o.option(o.COMPUTE, None, "Channels-last memory layout.", "--channels-last/--no-channels-last")
    ] = None,
    non_blocking: Annotated[
        o.Switch, o.option(o.COMPUTE, None, "Copy to the GPU in the background.", "--non-blocking/--no-non-blocking")
    ] = None,
    max_iterations: o.MaxIterations = None,
    patience: o.Patience = None,
    min_metric: o.MinMetric = None,
    nodes: o.Nodes = None,
    node_rank: o.NodeRank = None,
    rendezvous: o.Rendezvous = None,
    rank_timeout: o.RankTimeout = None,
    slurm: Annotated[o.Switch, o.option(o.CLUSTERS, None, "Write the plan and an sbatch script.", "--slurm")] = None,
    plan_only: Annotated[bool, o.option(o.OUTPUT, None, "Write the run folder and stop.", "--plan-only")] = False,
    checkpoint_every: o.CheckpointEvery = None,
    tracking: Annotated[o.Text, o.option(o.OUTPUT, "mlflow", "Also log the run to MLflow.")] = None,
    tracking_uri: Annotated[o.Text, o.option(o.OUTPUT, "URI", "Default: MLFLOW_TRACKING_URI, else SQLite.")] = None,
    experiment: Annotated[o.Text, o.option(o.OUTPUT, "NAME", "MLflow's experiment. Default: the bundle.")] = None,
    run_name: Annotated[o.Text, o.option(o.OUTPUT, "NAME", "MLflow's run name. Default: the folder.")] = None,
    boundary_loss: Annotated[o.Text, o.option(o.BUNDLE, "WEIGHT", "Add the boundary loss, with this share.")] = None,
    allow_pickle: Annotated[
        o.Switch,
        o.option(o.BUNDLE, None, "Let an old bundle unpickle its files, which can run code.", "--allow-pickle"),
    ] = None,
    per_slice: Annotated[o.Switch, o.option(o.CASES, None, "Score slices, not patients.", "--per-slice")] = None,
    json: o.Json = False,
) -> None:
    """Check, plan and train. Training runs the bundle's code, so train only bundles that you trust.

    Example: bt train ./spleen --data dataset.json --epochs 50 --gpus 0,1
    """
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    typed = o.given(context, "bundle", "settings", "dry_run", "plan_only", "json")
    begin = suit_process(bundle, lambda: Settings.gather(settings, **typed))
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        begin()
        from bundle_trainer import api
        from bundle_trainer.cli.folds import show_folds
        from bundle_trainer.cli.summary import show_plan, show_run

        chosen = Settings.gather(settings, **typed)
        if dry_run:
            show_plan(output, api.plan(bundle, chosen))
        elif chosen.folds and chosen.fold is None:
            show_folds(output, (api.prepare_folds if plan_only else api.cross_validate)(bundle, chosen))
        else:
            show_run(output, (api.prepare if plan_only else api.train)(bundle, chosen))
