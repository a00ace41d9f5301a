"""`bt runs`."""

from typing import Annotated

from bundle_trainer.cli import options as o


def runs(
    folder: Annotated[str, o.argument("[DIR]", "The folder that holds the runs. Default: runs.")] = "runs",
    json: o.Json = False,
) -> None:
    """Compare runs in a table.

    Example: bt runs
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        import shlex

        from bundle_trainer import api
        from bundle_trainer.data.wording import duration
        from bundle_trainer.report.score_rows import number

        found = api.runs(folder)
        output.document(found)
        if not found:
            output.say(f"There are no runs in {folder}.")
            return
        rows = [
            [
                row["run"],
                row["bundle"],
                f"{row['status']}, missed --min-metric" if row["missed"] else row["status"],
                shlex.join(word for words in row["options"].values() for word in words),
                row["best"]["metric"] if row["best"] else "",
                "" if row["before"] is None else number(row["before"], 4),
                number(row["best"]["value"], 4) if row["best"] else "",
                f"{row['epochs_done']}/{row['epochs'] or '?'}",
                duration(row["seconds"]),
            ]
            for row in found
        ]
        output.table(["Run", "Bundle", "Status", "Differs by", "Metric", "Before", "Best", "Epochs", "Time"], rows, 5)
