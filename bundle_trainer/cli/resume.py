"""`bt resume`."""

from typing import Annotated

import typer

from bundle_trainer.cli import options as o


def resume(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's folder.", show_default=False)],
    epochs: Annotated[o.Text, o.option(o.MAIN, "N", "A new total of epochs.")] = None,
    time_limit: o.TimeLimit = None,
    gpus: o.Gpus = None,
    batch_size: o.BatchSize = None,
    force: Annotated[bool, o.option(o.MAIN, None, "Accept data or a bundle that has changed.", "--force")] = False,
    device: o.Device = None,
    procs: o.Procs = None,
    workers: o.Workers = None,
    amp: o.Amp = None,
    amp_dtype: o.AmpDtype = None,
    max_iterations: o.MaxIterations = None,
    patience: o.Patience = None,
    min_metric: o.MinMetric = None,
    nodes: o.Nodes = None,
    node_rank: o.NodeRank = None,
    rendezvous: o.Rendezvous = None,
    rank_timeout: o.RankTimeout = None,
    checkpoint_every: o.CheckpointEvery = None,
    json: o.Json = False,
) -> None:
    """Start a planned run, continue a broken one, or extend a finished one.

    Example: bt resume runs/spleen-20260101-120000 --epochs 100
    """
    from bundle_trainer.cli.output import Output
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.runs import Run

    begin = suit_process(run, lambda: Run.open(run).record.settings, plans=False)
    with Output(json) as output:
        begin()
        from bundle_trainer import api
        from bundle_trainer.cli.folds import show_folds
        from bundle_trainer.cli.summary import show_run

        options = o.given(context, "run", "json")
        if folds := api.CrossValidation.find(run):
            show_folds(output, api.resume_folds(folds, **options))
        else:
            show_run(output, api.resume(run, **options))
