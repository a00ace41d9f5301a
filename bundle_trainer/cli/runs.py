"""`bt runs`."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

from bundle_trainer.cli import options as o

if TYPE_CHECKING:
    from bundle_trainer.cli.output import Output


def runs(
    folder: Annotated[str, o.argument("[DIR]", "The folder that holds the runs. Default: runs.")] = "runs",
    json: o.Json = False,
) -> None:
    """List runs in a table.

    Example: bt runs
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        found = api.runs(folder)
        output.document(found)
        if found:
            _show(output, found)
        else:
            output.say(f"There are no runs in {folder}.")


def _show(output: "Output", found: list[dict[str, Any]]) -> None:
    """What is long stands below the table, where it can take a whole line."""
    from bundle_trainer.report.tables import number
    from bundle_trainer.wording import duration

    measures = list(dict.fromkeys((row["best"]["metric"], row["validation"]) for row in found if row["best"]))
    marks = {measure: f"({place})" if len(measures) > 1 else "" for place, measure in enumerate(measures, 1)}
    rows = [
        [
            row["run"],
            f"{row['status']}, missed --min-metric" if row["missed"] else row["status"],
            "" if row["before"] is None else number(row["before"], 4),
            f"{number(best['value'], 4)} {marks[best['metric'], row['validation']]}" if (best := row["best"]) else "",
            f"{row['epochs_done']}/{row['epochs'] or '?'}",
            duration(row["seconds"]),
        ]
        for row in found
    ]
    output.table(["Run", "Status", "Before", "Best", "Epochs", "Time"], rows, 2)
    if len(measures) > 1:
        legend = ", ".join(f"{mark} {metric}" for (metric, _), mark in marks.items())
        output.results.print(
            f"Scores with different numbers are not comparable: their validation cases or metrics differ. {legend}."
        )
    elif measures:
        output.results.print(f"The score is {measures[0][0]}.")
    has_one_bundle = len({row["bundle"] for row in found}) == 1
    for row in found:
        words = [] if has_one_bundle else [row["bundle"]]
        if words := words + [word for option in row["options"].values() for word in option]:
            output.results.print(f"{row['run']}: {shlex.join(words)}")
