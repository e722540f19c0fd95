"""Runs' confusion matrices as text, JSON, CSV or LaTeX."""

from collections.abc import Iterator, Sequence
from itertools import product

from tapjepa.commands.formats import as_json_text, csv_line, latex_table
from tapjepa.core.data.labels import FieldName, LabelSpace
from tapjepa.core.system.console import format_table
from tapjepa.fuse.figures.confusion import Confusion, confusions
from tapjepa.fuse.results import Results

NamedResults = Sequence[tuple[str, Results, LabelSpace]]
"""For each run: its name, its results and its class names."""


def _matrices(runs: NamedResults) -> Iterator[tuple[str, FieldName, Confusion]]:
    for run, results, space in runs:
        for field, matrix in confusions(results, space).items():
            yield run, field, matrix


def _numbered(matrix: Confusion) -> list[list[str]]:
    """A header and rows. Columns go by their rows' numbers, since names would be too wide."""
    rows = enumerate(zip(matrix.names, matrix.counts.tolist(), strict=True), start=1)
    body = [[str(number), name, *map(str, counts)] for number, (name, counts) in rows]
    return [["", "", *(row[0] for row in body)], *body]


def as_text(runs: NamedResults) -> str:
    """A table for each run and field."""
    sections = ["Each row is a true class, and counts its actions by their likeliest guess."]
    for run, field, matrix in _matrices(runs):
        sections.append(f"{field.capitalize()}, {run}\n{format_table(_numbered(matrix), 2)}")
    return "\n\n".join(sections)


def as_json(runs: NamedResults) -> str:
    """A list with one object for each run and field. `counts` is [true, predicted]."""
    return as_json_text(
        [
            {
                "run": run,
                "field": field,
                "classes": matrix.names,
                "last_is_other": len(matrix.names) > len(matrix.classes),
                "counts": matrix.counts,
            }
            for run, field, matrix in _matrices(runs)
        ]
    )


def as_csv(runs: NamedResults) -> str:
    """One line for each cell, so that matrices of any size share the columns."""
    lines: list[list[object]] = [["run", "field", "true", "predicted", "actions"]]
    for run, field, matrix in _matrices(runs):
        cells = zip(product(matrix.names, repeat=2), matrix.counts.ravel().tolist(), strict=True)
        lines += [[run, field, *names, count] for names, count in cells]
    return "".join(map(csv_line, lines)).removesuffix("\n")


def as_latex(runs: NamedResults) -> str:
    """A `tabular` that needs no package, for each run and field."""
    tables = []
    for run, field, matrix in _matrices(runs):
        lines = _numbered(matrix)
        lines[0][1] = f"{field.capitalize()}, {run}"
        tables.append(latex_table(lines, "rl"))
    return "\n\n".join(tables)
