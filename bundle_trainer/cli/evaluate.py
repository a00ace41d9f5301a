"""`bt evaluate`."""

from typing import TYPE_CHECKING, Annotated, Any

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.cli.output import Output


@o.takes_settings(
    "evaluate",
    most_used=("data", "out"),
    reworded={
        "data": "Labelled cases. Default: the run's validation cases.",
        "out": "For the JSON and CSV. Default: RUN/evaluations/NAME.",
        "group_by": "The patient. Default: as in the run.",
        "classes": "For a folder of masks: the names of the true masks' values, in order.",
        "regions": "For a folder of masks: score these overlapping classes.",
        "check": "Stop at a faulty case.",
        "weights": o.OTHER_WEIGHTS,
        "speed": o.PLAIN_SPEED,
    },
)
def evaluate(
    target: Annotated[str, o.argument("MODEL_OR_MASKS", "A run, a cross-validation, a bundle or a folder of masks.")],
    split: o.Section = None,
    by: Annotated[str | None, o.option("COLUMN", "Also score each subgroup of this column, such as a site.")] = None,
    mirror: o.Mirror = False,
    tolerance: o.Tolerance = None,
    choose_postprocessing: Annotated[
        bool,
        o.switch("--choose-postprocessing", "Drop small or stray components, where that helps on validation."),
    ] = False,
    force: o.Force = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Score a model per case and class, on each image's own grid.

    Example: bt evaluate runs/spleen-20260101-120000 --data unseen/
    """
    from bundle_trainer.cli.output import Output
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    begin = suit_process(target, lambda: Settings.gather(device=options.get("device"), speed=options.get("speed")))
    with Output(json) as output:
        begin()
        from bundle_trainer import api

        options |= {"choose_postprocessing": choose_postprocessing, "force": force}
        result = api.evaluate(target, split=split, by=by, mirror=mirror, tolerance=tolerance, **options)
        output.document(result.scores)
        _show(output, result.scores)
        output.say(f"Scores: {result.folder / ('scores.csv' if result.scores['classes'] else 'scores.json')}")


def _show(output: "Output", scores: dict[str, Any]) -> None:
    from bundle_trainer.report.cases import worst_cases
    from bundle_trainer.report.tables import fitted, headline, remarks, tables

    for table in tables(scores):
        header, *rows = fitted(table, output.results.width) if output.results.is_terminal else table
        output.table([cell.text for cell in header], rows)
        output.results.print()
    if matrix := scores.get("confusion"):
        names = list(scores["classes"])
        output.table(["True \\ predicted", *names], [[name, *row] for name, row in zip(names, matrix, strict=True)])
        output.results.print()
    if result := headline(scores):
        output.prose(result, style="bold")
    for line in (*worst_cases(scores), *remarks(scores), *scores["notes"]):
        output.prose(line)
