"""Held-out successes and failures for the report, with their frames where videos are at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tapjepa.core.arrays import Mask
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.windows import SECOND_NS, Window
from tapjepa.core.scoring.metrics import leading_metric
from tapjepa.core.store.runs import HOLDOUT
from tapjepa.extract.footage import jpeg_stills
from tapjepa.extract.video.sources.source import Source, find_sources
from tapjepa.fuse.figures.summary import Summary
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.history.recall import describe_remembered, remembered_names

EXAMPLES, OBSERVED_STILLS = 3, 4
FUTURE_NS = (0, SECOND_NS // 4)


@dataclass(frozen=True)
class Still:
    """A small picture of one frame."""

    jpeg: bytes
    seconds_from_start: float


@dataclass(frozen=True)
class Example:
    """One held-out action, with the five best guesses for it."""

    action_id: str
    truth: str
    guesses: list[str]
    remembered: str
    stills: list[Still]


def choose_examples(summary: Summary, wanted: Mask, roots: Sequence[Path]) -> list[Example]:
    """A few of the wanted rows, the same every time, each with a clip and of another class."""
    fusion, results = summary.fusion, summary.results
    rows = np.flatnonzero(wanted & ~np.isnan(fusion.paper_scores[fusion.held_rows, 0]))
    one_of_each = rows[np.unique(results.actions.labels["action"][rows], return_index=True)[1]]
    chosen = results.take(np.random.default_rng(0).permutation(one_of_each)[:EXAMPLES])
    actions, annotations = chosen.actions, fusion.annotations
    sources = find_sources([r for r in roots if r.is_dir()], set(actions.video_ids), annotations)
    remembered, space = _remembered(fusion, actions), annotations.space
    ranking = chosen.plain if leading_metric(space) == "top1" else chosen.final
    return [
        Example(
            actions.ids[row],
            space.name("action", int(actions.labels["action"][row])),
            [space.name("action", label) for label in ranking["action"][row].tolist()],
            remembered.get(row, ""),
            _stills(sources[video], int(actions.start_ns[row]), fusion.runs[0].recipe.window),
        )
        for row, video in enumerate(actions.video_ids)
    ]


def _remembered(fusion: Fusion, actions: Actions) -> dict[int, str]:
    if not fusion.fit.settings.history_weights:
        return {}
    classes, space = fusion.ensemble().classes, fusion.annotations.space
    return {
        row: describe_remembered(remembered_names(recalled, classes, space))
        for rows, some in fusion.recollections(HOLDOUT, actions)
        for row, recalled in zip(rows.tolist(), some, strict=True)
    }


def _stills(candidates: list[Source], start_ns: int, window: Window) -> list[Still]:
    observed = window.instants_ns(start_ns - window.gap_ns)
    shown = np.unique(np.linspace(0, window.frames - 1, OBSERVED_STILLS).round().astype(int))
    instants = [max(0, observed[index]) for index in shown] + [start_ns + ns for ns in FUTURE_NS]
    for source in candidates:
        if jpegs := jpeg_stills(source, instants):
            pictured = zip(jpegs, instants, strict=True)
            return [Still(jpeg, (instant - start_ns) / SECOND_NS) for jpeg, instant in pictured]
    return []
