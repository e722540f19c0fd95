"""A comparison as text, JSON, CSV or LaTeX."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from tapjepa.commands.compare.runs import Comparison, Row
from tapjepa.commands.formats import as_json_text, csv_line, latex_tabular, latex_text
from tapjepa.core.scoring.metrics import Figure
from tapjepa.core.system.console import format_table
from tapjepa.fuse.results import METRIC_NAMES, Metric, MetricFigures

UNKNOWN = Figure(math.nan)


class _Block(NamedTuple):
    """One field's figures of one kind, for every row."""

    field: str
    kind: str
    figures: list[dict[Metric, Figure] | None]


def _blocks(rows: list[Row]) -> Iterator[_Block]:
    """Rows that are classes name their own field, so they share one block."""
    if "field" in rows[0].keys:
        yield _Block("", "metrics", [row.metrics[row.keys["field"]] for row in rows])
        return
    for field in rows[0].metrics:
        for kind in ("metrics", "difference", "history_gain"):
            found: list[MetricFigures | None] = [getattr(row, kind) for row in rows]
            if any(found):
                yield _Block(field, kind, [figures and figures[field] for figures in found])  # type: ignore[misc]


def _leading_cells(rows: list[Row]) -> tuple[list[str], list[list[Any]]]:
    """The header and cells that say what each row is."""
    keys = list(dict.fromkeys(key for row in rows for key in row.keys))
    settings = list(dict.fromkeys(key for row in rows for key in row.settings))
    cells = [
        [
            row.run,
            *(row.keys.get(k, "") for k in keys),
            *(_setting(row.settings.get(k, "")) for k in settings),
        ]
        for row in rows
    ]
    return ["run", *keys, *settings], cells


def _setting(value: Any) -> Any:
    """A setting's value, written as `--set` takes it."""
    if isinstance(value, list):
        return value[0] if len(value) == 1 else ",".join(map(str, value))
    return orjson.dumps(value).decode() if isinstance(value, bool | dict) else value


def _short(figure: Figure, signed: bool = False) -> str:
    if math.isnan(figure.value):
        return ""
    style = "+.1f" if signed else ".1f"
    interval = "" if math.isnan(figure.low) else f" [{figure.low:{style}}, {figure.high:{style}}]"
    return f"{figure.value:{style}}{interval}"


def as_text(comparison: Comparison) -> str:
    """A table for each field, then its paired differences and what history gains."""
    (header, leading), rows = _leading_cells(comparison.rows), comparison.rows
    named = 1 + len(rows[0].keys)
    first = " ".join([rows[0].run, *(f"{key} {value}" for key, value in rows[0].keys.items())])
    if "participant" in rows[0].keys:
        first = rows[0].run
    titles = {"metrics": "", "difference": f", minus {first}", "history_gain": ", history's gain"}
    sections = [f"In percent, on {comparison.title}, with 95% intervals over videos."]
    for field, kind, figures in _blocks(rows):
        shown = len(header) if kind == "metrics" else named
        lines = [[*header[:shown], *METRIC_NAMES.values()]] + [
            [*cells[:shown], *(_short(figure, kind != "metrics") for figure in some.values())]
            for cells, some in zip(leading, figures, strict=True)
            if some
        ]
        sections.append(
            f"{field.capitalize()}{titles[kind]}\n{format_table(lines, shown)}".lstrip()
        )
    return "\n\n".join(sections)


def as_json(comparison: Comparison) -> str:
    """A list with one object for each row."""

    def described(figures: MetricFigures) -> dict[str, Any]:
        values = {f: {m: figure.value for m, figure in some.items()} for f, some in figures.items()}
        ends = {
            f: {m: list(figure[1:]) for m, figure in some.items()} for f, some in figures.items()
        }
        return {"metrics": values, "intervals": ends}

    objects = []
    for row in comparison.rows:
        paired = {"difference": row.difference, "history_gain": row.history_gain}
        others = {key: described(figures) for key, figures in paired.items() if figures}
        objects.append(
            {
                "run": row.run,
                **row.keys,
                "settings": row.settings,
                **described(row.metrics),
                **others,
            }
        )
    return as_json_text(objects)


def as_csv(comparison: Comparison) -> str:
    """One line for each row, with columns for each figure and for its interval's ends."""
    header, lines = _leading_cells(comparison.rows)
    for field, kind, figures in _blocks(comparison.rows):
        for metric in METRIC_NAMES:
            name = "_".join(filter(None, [field, metric, "" if kind == "metrics" else kind]))
            header += [name, f"{name}_low", f"{name}_high"]
            for cells, some in zip(lines, figures, strict=True):
                figure = some[metric] if some else UNKNOWN
                cells += ["" if math.isnan(number) else round(number, 4) for number in figure]
    return "".join(map(csv_line, [header, *lines])).removesuffix("\n")


def as_latex(comparison: Comparison) -> str:
    """A `tabular` that needs no package. It has the figures, and the action's differences."""
    header, leading = _leading_cells(comparison.rows)
    lines = [[latex_text(str(cell)) for cell in cells] for cells in [header, *leading]]
    alignment = "l" * len(header)
    for field, kind, figures in _blocks(comparison.rows):
        if kind == "metrics" or (field, kind) == ("action", "difference"):
            alignment += "r" * len(METRIC_NAMES)
            lead = r"$\Delta$" if kind == "difference" else field.capitalize()
            lines[0] += [f"{lead} {name}".strip() for name in METRIC_NAMES.values()]
            for cells, some in zip(lines[1:], figures, strict=True):
                texts = (
                    _short(some[m] if some else UNKNOWN, kind != "metrics") for m in METRIC_NAMES
                )
                cells += [f"${text.replace(' [', '~[')}$" if text else "" for text in texts]
    return latex_tabular(lines, alignment)
