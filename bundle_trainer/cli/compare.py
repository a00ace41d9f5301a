"""`bt compare`."""

from typing import TYPE_CHECKING, Annotated, Any

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.cli.output import Output


@o.takes_settings(
    "compare",
    most_used=("data",),
    reworded={
        "data": "Labelled cases. Default: the validation cases, which the runs must share.",
        "group_by": "The patient. Default: as in the runs.",
        "classes": "For a folder of masks: the names of the true masks' values, in order.",
        "regions": "For a folder of masks: score these overlapping classes.",
        "task": "For folders of masks: instances, if they number their objects.",
        "speed": o.PLAIN_SPEED,
    },
)
def compare(
    targets: Annotated[list[str], o.argument("A B...", "Runs, cross-validations, sweeps, bundles or masks.")],
    split: o.Section = None,
    tolerance: o.Tolerance = None,
    force: o.Force = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Tell whether models really differ, on the same cases.

    Example: bt compare runs/a runs/b nnunet_masks --data unseen/
    """
    from bundle_trainer.cli.output import Output
    from bundle_trainer.cli.startup import suit_process
    from bundle_trainer.settings import Settings

    begin = suit_process(targets[0], lambda: Settings.gather(device=options.get("device"), speed=options.get("speed")))
    with Output(json) as output:
        begin()
        from bundle_trainer import api

        result = api.compare(*targets, split=split, tolerance=tolerance, force=force, **options)
        output.document(result)
        _show(output, result)


def _show(output: "Output", result: dict[str, Any]) -> None:
    from bundle_trainer.report.tables import metric_title, number

    for a, b in dict.fromkeys((pair["a"], pair["b"]) for pair in result["pairs"]):
        pairs = [pair for pair in result["pairs"] if (pair["a"], pair["b"]) == (a, b)]
        output.clear_progress()
        output.results.print(f"\nA is {a}, and B is {b}.")
        rows = [
            [
                metric_title(pair["metric"]),
                *(number(result["means"][name][pair["metric"]], 4) for name in (a, b)),
                number(pair["difference"], 4),
                " to ".join(number(end, 4) for end in pair["interval"] or ()),
                f"{pair['p']:.3f}" if pair["p"] >= 0.001 else "<0.001",
            ]
            for pair in pairs
        ]
        output.table(["Metric", "A", "B", "B - A", "95% interval", "Corrected p"], rows)
        if changed := pairs[0].get("changed_most"):
            rows = [[each["case"], number(each["a"]), number(each["b"])] for each in changed]
            output.table([f"Changed most ({result['case_metric']})", "A", "B"], rows)
        if verdict := pairs[0].get("verdict"):
            output.results.print(verdict, style="bold")
    for note in result["notes"]:
        output.results.print(note)
