"""One HTML page about a run or a group of runs, and its methods and tables for a paper, made from the folder alone."""

import logging
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_trainer.errors import InputError
from bundle_trainer.events import emit
from bundle_trainer.files import atomic_write
from bundle_trainer.report import charts, content, tables, write_up
from bundle_trainer.report.command import command_of as command_of
from bundle_trainer.report.methods import Methods, methods_of
from bundle_trainer.runs import Run
from bundle_trainer.runs.folds import CrossValidation
from bundle_trainer.runs.sweep import Sweep
from bundle_trainer.wording import duration, plural, times

if TYPE_CHECKING:
    import jinja2

Reported = Run | CrossValidation | Sweep


def write_report(target: Reported) -> Path:
    """A damaged file that only the methods need costs only those."""
    try:
        methods = methods_of(target)
    except InputError as error:
        emit("warning", f"The report has no methods. {str(error).splitlines()[0]}")
        methods = None
    return _write(target, methods)


@cache  # Compiling the templates takes far longer than filling them.
def _templates() -> "jinja2.Environment":
    import jinja2

    from bundle_trainer.scores.overlays import COLOURS

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": tables.number, "duration": duration, "plural": plural, "times": times}
    environment.globals |= {"box": charts, "colours": COLOURS}
    return environment


def _write(target: Reported, methods: Methods | None) -> Path:
    if isinstance(target, Run):
        template, shown = "run.html", content.of_run(target)
    elif isinstance(target, Sweep):
        template, shown = "group.html", content.of_sweep(target)
    else:
        template, shown = "group.html", content.of_folds(target)
    paper = write_up.WriteUp(target.folder.name, methods, content.captioned_tables(shown))
    page = _templates().get_template(template).render(shown, name=target.folder.name, methods=methods, paper=paper)
    for suffix, text in ((".md", paper.markdown()), (".tex", paper.latex()), (".html", page)):
        with atomic_write(target.report.with_suffix(suffix)) as file:
            file.write(text.encode(errors="replace"))
    return target.report


def refresh_report(target: Reported) -> None:
    """Write the report after other work, which stands whatever happens here. No poorer one replaces the last."""
    try:
        _write(target, methods_of(target))
    except Exception as error:
        logging.getLogger("bundle_trainer").exception("The report failed.")
        emit("warning", f"The report was not written ({error}). To try again: {target.command('report')}")


def ensure_report(target: Reported) -> None:
    """Write the report if a record has changed since the last one."""
    changed = max((run.folder / "run.json").stat().st_mtime for run in target.runs)
    if not target.report.exists() or target.report.stat().st_mtime < changed:
        refresh_report(target)
