"""JSON, CSV and LaTeX in which users' names stay text."""

import csv
import io
from collections.abc import Iterable, Sequence

import orjson

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " ", "\r": " "}
    # After a row's end, these would be read as its options.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


def as_json_text(value: object) -> str:
    """Indented JSON. NaN becomes null."""
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY).decode()


def csv_line(cells: Iterable[object]) -> str:
    """One row. A text that a spreadsheet would take for a formula gets an apostrophe before it."""
    guarded = (
        f"'{cell}"
        if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)
        else cell
        for cell in cells
    )
    csv.writer(line := io.StringIO()).writerow(guarded)
    return line.getvalue().removesuffix("\r\n") + "\n"


def latex_text(text: str) -> str:
    """Text that LaTeX prints as it is."""
    return text.translate(_LATEX)


def latex_table(lines: Sequence[Sequence[str]], first_columns: str) -> str:
    """A header and rows as a `tabular` that needs no package. Further columns align right."""
    escaped = [list(map(latex_text, cells)) for cells in lines]
    return latex_tabular(escaped, first_columns.ljust(len(lines[0]), "r"))


def latex_tabular(lines: Sequence[Sequence[str]], alignment: str) -> str:
    """A `tabular` of a header and rows whose cells are LaTeX already."""
    head, *body = (" & ".join(cells) + r" \\" for cells in lines)
    begin = rf"\begin{{tabular}}{{{alignment}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])
