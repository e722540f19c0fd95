"""Comparing continuous runs over the whole videos that all of them held out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tapjepa.commands.compare.runs import Folds, Rows, runs_to_compare, scored_part
from tapjepa.commands.formats import as_json_text, csv_line, latex_table
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import format_table
from tapjepa.fuse.continuous.figures import (
    NO_VIDEO,
    Measure,
    Outcomes,
    among,
    measures,
    unseen_outcomes,
)
from tapjepa.fuse.members import Selection


class Column(NamedTuple):
    """The figures of a run or of the baseline, on every video or on one participant's."""

    run: str
    participant: str | None
    measures: list[Measure]


class ContinuousComparison(NamedTuple):
    """Columns of figures, and what they were scored on."""

    title: str
    columns: list[Column]


def compare_continuous(
    root: Path, names: Sequence[str], rows: Rows, by_participant: bool
) -> ContinuousComparison:
    """Compare continuous runs. The last column is the first run's baseline."""
    every_run = runs_to_compare(root, names, rows)
    runs = [folds for folds in every_run if folds[0].recipe.continuous.enabled]
    if not runs or (names and len(runs) < len(every_run)):
        plain = next(folds[0] for folds in every_run if not folds[0].recipe.continuous.enabled)
        raise TapJepaError(
            f"Run {plain.name} was not trained on every moment. Give --set continuous.enabled=true "
            "to `tapjepa extract`, and train a new run."
        )
    both = [outcomes_of(folds, rows) for folds in runs]
    titles = [*(names or [folds[0].name for folds in runs]), NO_VIDEO]
    videos = set.intersection(*(set(model["video"].tolist()) for model, _ in both))
    if not videos:
        raise TapJepaError("These runs have no held-out video in common. Name only those that do.")
    outcomes = [among(some, "video", videos) for some in [*(m for m, _ in both), both[0][1]]]
    people = sorted(set(outcomes[0]["participant"].tolist())) if by_participant else [None]
    columns = [
        Column(title, person, measures(among(some, "participant", [person]) if person else some))
        for person in people
        for title, some in zip(titles, outcomes, strict=True)
    ]
    moments, minutes = len(outcomes[0]["video"]), outcomes[0]["minutes"].sum()
    scope = f"{moments:,} moments of {len(videos)} whole videos, {minutes:,.1f} minutes in all"
    return ContinuousComparison(scope, columns)


def outcomes_of(folds: Folds, rows: Rows) -> tuple[Outcomes, Outcomes]:
    """The outcomes of a run, and of its baseline."""
    part = scored_part(folds[0], rows)
    if not folds[0].table(part).annotated:
        raise TapJepaError("The test split has no labels, so it cannot be scored.")
    model, baseline = unseen_outcomes([Selection.of(run, run.recipe.fusion) for run in folds], part)
    if not len(model["video"]):
        raise TapJepaError(
            f"Run {folds[0].name} has no video that can be scored fairly. A held-out video is "
            "calibrated on the others, so two are needed. Raise train.holdout, or set train.folds."
        )
    return model, baseline


def _tables(comparison: ContinuousComparison) -> list[list[list[str]]]:
    """A header and rows for each participant, or for all together."""
    tables = []
    for person in dict.fromkeys(column.participant for column in comparison.columns):
        columns = [column for column in comparison.columns if column.participant == person]
        lines = zip(*(column.measures for column in columns), strict=True)
        header = [person or "", *(column.run for column in columns)]
        tables.append([header, *([line[0].title, *map(str, line)] for line in lines)])
    return tables


def as_text(comparison: ContinuousComparison) -> str:
    """A table for each participant, or one table for all."""
    title = f"{comparison.title}, with 95% intervals over videos"
    return "\n\n".join([title, *map(format_table, _tables(comparison))])


def as_json(comparison: ContinuousComparison) -> str:
    """A list with one object for each run, and each participant if they are told apart."""
    return as_json_text(
        [
            {"run": run}
            | ({"participant": person} if person else {})
            | {"metrics": {measure.key: measure.figure._asdict() for measure in some}}
            for run, person, some in comparison.columns
        ]
    )


def as_csv(comparison: ContinuousComparison) -> str:
    """One line for each figure."""
    lines: list[list[object]] = [["run", "participant", "metric", "value", "low", "high"]]
    for run, person, some in comparison.columns:
        for key, _, _, figure in some:
            lines.append([run, person, key, *("" if math.isnan(n) else n for n in figure)])
    return "".join(map(csv_line, lines)).removesuffix("\n")


def as_latex(comparison: ContinuousComparison) -> str:
    """A `tabular` that needs no package."""
    return "\n\n".join(latex_table(table, "l") for table in _tables(comparison))
