"""One HTML page about a run, made from its folder alone."""

import logging
from pathlib import Path
from typing import Any

from bundle_trainer.data.case import Finding
from bundle_trainer.data.wording import duration, lines, plural, times
from bundle_trainer.files import atomic_write
from bundle_trainer.report import charts, score_rows
from bundle_trainer.report.command import command_of
from bundle_trainer.runs import BEFORE, EVALUATIONS, VALIDATION, Run
from bundle_trainer.runs.events import emit

_ACTIVITIES = {"data": "Waiting for data", "compute": "Training steps"}


def write_report(run: Run) -> Path:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": score_rows.number, "duration": duration, "plural": plural, "times": times}
    page = environment.get_template("page.html").render(_content(run))
    with atomic_write(run.report) as file:
        file.write(page.encode(errors="replace"))
    return run.report


def refresh_report(run: Run) -> None:
    """Write the report after other work, which stands whatever happens here."""
    try:
        write_report(run)
    except Exception as error:
        logging.getLogger("bundle_trainer").exception("The report failed.")
        emit("warning", f"The report was not written ({error}). To try again: {run.command('report')}")


def _content(run: Run) -> dict[str, Any]:
    from bundle_trainer.scores.overlays import COLOURS

    record, rows, described = run.record, run.metrics, run.read("findings.json")
    findings = [Finding(**finding) for finding in described["findings"]]
    return {
        "name": run.folder.name,
        "record": record,
        "status": run.status,
        "worse": bool(record.best and record.before is not None and record.best.is_worse_than(record.before)),
        "cases": {side: len(cases) for side, cases in run.read("split.json").items()},
        "seconds": sum(row["seconds"] for row in rows),
        "box": charts,
        "charts": charts.curves(rows, record),
        "sections": _sections(run),
        "colours": COLOURS,
        "profile": described["profile"],
        "findings": [(severity, line) for severity in ("error", "warning") for line in lines(findings, severity)],
        "spent": {
            _ACTIVITIES.get(name, name.capitalize()): seconds
            for name, seconds in sorted(record.seconds.items(), key=lambda item: -item[1])
            if seconds > 0
        },
        "command": command_of(record),
    }


def _sections(run: Run) -> list[dict[str, Any]]:
    """Return the scores of the present weights. Those of `bt evaluate` take the place of training's own."""
    found = {}
    if scores := run.scores(VALIDATION):
        found["validation"] = scores
    for file in sorted(run.folder.glob(f"{EVALUATIONS}/*/scores.json")):
        if scores := run.scores(str(file.relative_to(run.folder))):
            found[file.parent.name] = scores | {
                "examples": run.read_if_sound(str(file.with_name("examples.json"))) or []
            }
    before = run.read_if_sound(BEFORE)
    return [
        {
            "title": "Validation cases" if name == "validation" else f"Evaluation: {name}",
            "scores": scores,
            "tables": score_rows.tables(scores, before if name == "validation" else None),
            "remarks": score_rows.remarks(scores),
            "plots": list(map(charts.square_plot, scores.get("plots", [])[: charts.MOST_CHARTS])),
            "rows": {row["case"]: row for row in scores["cases"]},
        }
        for name, scores in sorted(found.items(), key=lambda item: item[0] != "validation")
    ]
