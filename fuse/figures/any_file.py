"""The figures of any tool's file of scores, alone or against another file."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from tapjepa.core.data.folder import read_annotations
from tapjepa.core.errors import TapJepaError
from tapjepa.core.scoring.metrics import Figures, hits_of, subset_figures
from tapjepa.core.system.console import format_table
from tapjepa.fuse.challenge.reader import read_results, require_ids, scores_in


def evaluate(
    path: Path, folder: Path, against: Path | None, split: Literal["validation", "test"]
) -> tuple[Figures, Figures | None]:
    """A file's figures, and their paired differences from the figures of `against`.

    For one's own data without a validation.csv, the file may hold any actions of train.csv.
    """
    annotations, results = read_annotations(folder, [split]), read_results(path)
    actions = annotations.split(split)
    if split == "validation" and not len(actions):
        train = annotations.split("train")
        actions = train.take(np.flatnonzero(np.isin(train.ids, list(results))))
    if not (len(actions) and actions.annotated):
        raise TapJepaError(f"{folder} has no labelled {split} actions that {path} could be for.")
    hits = []
    for file in filter(None, (path, against)):
        results = results if file is path else read_results(file)
        require_ids(file, list(results), actions.ids, actions.ids)
        top = scores_in(file, results, actions.ids, annotations.space).top_labels()
        hits.append(hits_of(top, actions))
    difference = subset_figures(hits[0], actions, annotations, hits[1]) if against else None
    return subset_figures(hits[0], actions, annotations), difference


def figures_as_json(figures: Figures) -> dict[str, Any]:
    """The values by subset and field, and their intervals under `intervals`."""
    values = {subset: {f: one.value for f, one in row.items()} for subset, row in figures.items()}
    ends = {s: {f: [one.low, one.high] for f, one in row.items()} for s, row in figures.items()}
    return {**values, "intervals": ends}  # type: ignore[dict-item]


def figures_as_text(title: str, figures: Figures) -> str:
    """A table with a row for each subset, and a column for each field."""
    rows = [[subset, *row.values()] for subset, row in figures.items()]
    return format_table([[title, *figures["overall"]], *rows])
