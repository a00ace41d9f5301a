"""`bt report`."""

from bundle_trainer.cli import options as o


def report(run: o.RunFolder, json: o.Json = False) -> None:
    """Write the report: one HTML page, and its methods and tables as Markdown and LaTeX.

    Example: bt report runs/spleen-20260101-120000
    """
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        page = api.report(run)
        output.document({"report": page})
        output.results.print(str(page))
