"""`bt evaluate`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.cli.output import Output


def evaluate(
    context: typer.Context,
    target: o.Target,
    data: Annotated[o.Texts, o.option(o.MAIN, "PATH", "Labelled cases. Default: the run's validation cases.")] = None,
    out: Annotated[o.Text, o.option(o.MAIN, "DIR", "For the JSON and CSV. Default: RUN/evaluations/NAME.")] = None,
    mirror: o.Mirror = False,
    tolerance: Annotated[float, o.option(o.MAIN, "MM", "How far off a surface may lie for the surface Dice: 1.")] = 1.0,
    group_by: Annotated[o.Text, o.option(o.CASES, "FIELD|REGEX", "The patient. Default: as in the run.")] = None,
    per_slice: Annotated[
        bool, o.option(o.CASES, None, "A row for each slice, not each patient.", "--per-slice")
    ] = False,
    images: o.Images = None,
    labels: o.Labels = None,
    label_map: o.LabelMap = None,
    align_labels: o.AlignLabels = None,
    check: Annotated[o.Switch, o.option(o.CASES, None, "Stop at a faulty case.", "--check/--no-check")] = None,
    weights: o.BundleWeights = None,
    config: o.Config = None,
    set: o.Set = None,
    task: o.Task = None,
    device: o.Device = None,
    json: o.Json = False,
) -> None:
    """Score a model per case and class, on each image's own grid.

    Example: bt evaluate runs/spleen-20260101-120000 --data unseen/
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        result = api.evaluate(target, **o.given(context, "target", "json"))
        output.document(result.scores)
        _show(output, result.scores)
        output.say(f"Scores of each case: {result.folder / 'scores.csv'} and scores.json")


def _show(output: "Output", scores: dict[str, Any]) -> None:
    from bundle_trainer.report.score_rows import class_table, number

    header, *rows = class_table(scores)
    output.table(
        [cell.text for cell in header], [[f"{cell.text} {cell.detail}".strip() for cell in row] for row in rows]
    )
    if matrix := scores.get("confusion"):
        names = list(scores["classes"])
        output.table(["True \\ predicted", *names], [[name, *row] for name, row in zip(names, matrix, strict=True)])
    lines = ["Means, with 95% bootstrap intervals."] if scores["interval"] else []
    if "loss" in scores["mean"]:
        lines.append(f"Mean loss: {number(scores['mean']['loss'])}")
    output.results.print("\n".join([*lines, *scores["notes"]]))
