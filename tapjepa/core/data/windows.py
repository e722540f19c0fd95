"""Which instants a clip shows. Times are whole nanoseconds, so comparisons are exact."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tapjepa.core.data.annotations import Actions, Mask, Split

SECOND_NS = 10**9
FPS = 8
EVALUATION_GAP_NS = SECOND_NS
LONGEST_GAP_NS = 1_750_000_000
EVALUATION = -1
"""The draw number of the evaluation view. Augmented draws count from 0."""


class View(NamedTuple):
    """One way of looking at one action: its evaluation view or an augmented draw."""

    split: Split
    row: int
    draw: int
    narration_id: str
    video_id: str
    start_ns: int

    def __str__(self) -> str:
        return f"{self.narration_id} ({draw_name(self.draw)})"


def draw_name(draw: int) -> str:
    return "evaluation" if draw == EVALUATION else f"draw{draw}"


def split_draws(split: Split, draws: int) -> range:
    """Validation has both kinds of view, so that the hold-out can change without extraction."""
    return range(0 if split == "train" else EVALUATION, 0 if split == "test" else draws)


def make_views(actions: Actions, split: Split, draw: int, rows: Iterable[int]) -> list[View]:
    ids, videos, starts = actions.narration_ids, actions.video_ids, actions.start_ns
    return [View(split, row, draw, ids[row], videos[row], int(starts[row])) for row in rows]


def clip_rng(seed: int, narration_id: str, draw: int) -> np.random.Generator:
    # The built-in hash() differs between processes, so seed with the id's bytes.
    return np.random.default_rng([seed, draw, *narration_id.encode()])


def gap_ns(seed: int, narration_id: str, draw: int) -> int:
    """The time from a clip's last instant to its action. It is always positive."""
    if draw == EVALUATION:
        return EVALUATION_GAP_NS
    rng = clip_rng(seed, narration_id, draw)
    quarter = SECOND_NS // 4
    return int(rng.integers(quarter, LONGEST_GAP_NS) - rng.integers(0, quarter))


def instants_ns(last_ns: int, frames: int) -> range:
    step = SECOND_NS // FPS
    return range(last_ns - (frames - 1) * step, last_ns + 1, step)


def has_legal_frame(actions: Actions, seed: int, draw: int) -> Mask:
    """False for the actions whose view would end before their video begins."""
    legal = actions.start_ns >= LONGEST_GAP_NS
    for row in np.flatnonzero(~legal):
        legal[row] = actions.start_ns[row] >= gap_ns(seed, actions.narration_ids[row], draw)
    return legal
