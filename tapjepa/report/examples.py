"""Held-out successes and failures for the report, with their frames where videos are at hand."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tapjepa.core.data.annotations import Mask
from tapjepa.core.data.classes import class_name, pair_codes
from tapjepa.core.data.windows import EVALUATION_GAP_NS, SECOND_NS, instants_ns
from tapjepa.core.errors import VideoError
from tapjepa.core.scoring.metrics import top_labels
from tapjepa.extract.footage import jpeg_stills
from tapjepa.extract.video.sources import Source, find_sources
from tapjepa.fuse.holdout import Holdout

EXAMPLES, OBSERVED_STILLS = 3, 4
FUTURE_NS = (0, SECOND_NS // 4)


@dataclass(frozen=True)
class Still:
    jpeg: bytes
    seconds_from_start: float


@dataclass(frozen=True)
class Example:
    narration_id: str
    truth: str
    guesses: list[str]
    stills: list[Still]


def choose_examples(holdout: Holdout, wanted: Mask, roots: Sequence[Path]) -> list[Example]:
    """A few wanted rows that have a clip, of different classes, and the same every time."""
    actions, run = holdout.actions, holdout.runs[0]
    annotations = run.work.annotations
    names = annotations.verb_names, annotations.noun_names
    rows = np.flatnonzero(wanted & ~np.isnan(holdout.fit.paper[:, 0]))
    truths, rng = pair_codes(actions.verbs, actions.nouns), np.random.default_rng(0)
    rows = rng.permutation(rows[np.unique(truths[rows], return_index=True)[1]])[:EXAMPLES]
    videos = {actions.video_ids[row] for row in rows}
    sources = find_sources([root for root in roots if root.is_dir()], videos, annotations)
    top = top_labels(holdout.fit.out_of_fold[rows], holdout.ensemble.classes)["action"]
    return [
        Example(
            actions.narration_ids[row],
            class_name("action", int(truths[row]), *names),
            [class_name("action", label, *names) for label in guesses],
            _stills(
                sources[actions.video_ids[row]], int(actions.start_ns[row]), run.recipe.clip.frames
            ),
        )
        for row, guesses in zip(rows, top.tolist(), strict=True)
    ]


def _stills(candidates: list[Source], start_ns: int, frames: int) -> list[Still]:
    window = instants_ns(start_ns - EVALUATION_GAP_NS, frames)
    shown = np.unique(np.linspace(0, frames - 1, OBSERVED_STILLS).round().astype(int))
    instants = [max(0, window[index]) for index in shown] + [start_ns + ns for ns in FUTURE_NS]
    for source in candidates:
        # The page says when an example has no frames.
        with suppress(VideoError):
            pictured = zip(jpeg_stills(source, instants), instants, strict=True)
            return [Still(jpeg, (instant - start_ns) / SECOND_NS) for jpeg, instant in pictured]
    return []
