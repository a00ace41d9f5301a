"""Spell a report's methods and tables as Markdown and as LaTeX, in which the user's text stays text."""

from collections.abc import Iterator
from dataclasses import dataclass

from bundle_trainer.report.methods import Methods
from bundle_trainer.report.tables import Table
from bundle_trainer.wording import as_markdown

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\textquotedbl{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # After the end of a row, a bracket or a star would be taken for an option.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "×": r"$\times$", "±": r"$\pm$", "²": r"$^2$"}
)
_PACKAGES = r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,adjustbox}."


@dataclass(frozen=True)
class WriteUp:
    """Each of the `tables` has its caption."""

    title: str
    methods: Methods | None
    tables: list[tuple[str, Table]]

    def markdown(self) -> str:
        blocks = [f"# {as_markdown(self.title)}"]
        if methods := self.methods:
            details = "\n".join(f"- **{name}:** {as_markdown(text)}" for name, text in methods.details.items())
            blocks += ["## Methods", *map(as_markdown, methods.paragraphs), details]
        blocks += ["## Results"] if self.tables else []
        for caption, table in self.tables:
            header, *rows = (f"| {' | '.join(map(as_markdown, row))} |" for row in table)
            blocks += [as_markdown(caption), "\n".join([header, "|:--" + "|--:" * (len(table[0]) - 1) + "|", *rows])]
        if methods:
            cited = (f"{number}. {as_markdown(text)}" for number, text in enumerate(methods.references, 1))
            blocks += ["## References", "\n".join(cited)]
        return "\n\n".join(blocks) + "\n"

    def latex(self) -> str:
        blocks = [_PACKAGES]
        if methods := self.methods:
            details = (rf"\item[{name}] {_as_latex(text)}" for name, text in methods.details.items())
            blocks += [r"\section*{Methods}", *map(_as_latex, methods.paragraphs), _within("description", details)]
        for caption, table in self.tables:
            blocks.append("\n".join(_latex_table(caption, table)))
        if methods:
            cited = (rf"\item {_as_latex(text)}" for text in methods.references)
            blocks += [r"\section*{References}", _within("enumerate", cited)]
        return "\n\n".join(blocks) + "\n"


def _latex_table(caption: str, table: Table) -> Iterator[str]:
    header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in table)
    yield from (r"\begin{table}[ht]", r"\centering", rf"\caption{{{_as_latex(caption)}}}")
    yield from (r"\begin{adjustbox}{max width=\linewidth}", rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}")
    yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule")
    yield from (r"\end{tabular}", r"\end{adjustbox}", r"\end{table}")


def _within(environment: str, items: Iterator[str]) -> str:
    return "\n".join([rf"\begin{{{environment}}}\raggedright", *items, rf"\end{{{environment}}}"])


def _as_latex(value: object) -> str:
    text = " ".join(str(value).split()).translate(_LATEX).replace("--", "-{}-")
    return f"{{}}{text}" if text.startswith("(") else text  # booktabs would read it as an option of the rule before.
