"""How a video usually goes on, as the training labels tell; and where in that a video now is.

This is a hidden semi-Markov model for one annotated field. Its state is the class that started
last, and the number of ticks until the next start. A tick is as long as a bin of the wait.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import NamedTuple, Self, get_args

import numpy as np
import safetensors.numpy

from tapjepa.core.arrays import Doubles, Floats, Ints
from tapjepa.core.data.labels import FieldName
from tapjepa.core.data.moments import IDLE, UNKNOWN, WAIT_BINS, Moments

TICKS = 64
"""The last of them stands for every longer wait, and is left at a rate of one in this many."""
SMOOTHING = 3.0
"""A class starts with this many observations of what all classes do."""
LOG_SPREAD = 0.2
"""One interval between starts counts for those whose logarithm is about this near."""
TRUST = 0.7
"""The power of a clip's evidence. It is below 1 because neighbouring clips err together."""
MOST_TICKS_AT_ONCE = 4 * TICKS
"""After so long without a clip nothing is left of the past, so further ticks change nothing."""


class Probabilities(NamedTuple):
    """What is said of one moment and one field. Where a class is under way, the last is none."""

    now: Floats
    next: Floats
    wait: Floats
    """[class under way, bin]"""


@dataclass(frozen=True)
class Routine:
    """The model's tables. Each has one more row than there are classes, for a video's beginning."""

    follows: Floats
    """[class, class]: which class starts next."""
    intervals: Floats
    """[class, tick]: the time from its start to the next start."""
    under_way: Floats
    """[class, bin]: the probability that an action is still under way, given the wait."""
    usual_now: Floats
    usual_next: Floats
    usual_wait: Floats

    @classmethod
    def learn(cls, moments: Moments, field: FieldName, classes: int, horizon_ns: int) -> Self:
        """From the moments of the training videos, and their actions."""
        labels = moments.actions.annotated[field]
        # UNKNOWN and IDLE count from the end, so they find the last row.
        label_of = np.append(labels, [classes, classes])
        earlier, later, ticks = _steps(moments, horizon_ns)
        follows = _count(label_of[earlier], label_of[later], (classes + 1, classes + 1))[:, :-1]
        intervals = _count(label_of[earlier], ticks, (classes + 1, TICKS)) @ _blur()

        bins, shape = moments.wait_targets(horizon_ns), (classes + 1, WAIT_BINS + 1)
        is_known = (moments.now != UNKNOWN) & (bins != UNKNOWN)
        busy, idle = (
            _count(label_of[moments.latest[rows]], bins[rows], shape)
            for rows in (is_known & (moments.now != IDLE), is_known & (moments.now == IDLE))
        )
        usually_busy = (busy.sum(axis=0) + 1) / ((busy + idle).sum(axis=0) + 2)
        under_way = (busy + SMOOTHING * usually_busy) / (busy + idle + SMOOTHING)
        under_way[-1] = 0
        usual_now = _frequencies(label_of[moments.now[moments.now != UNKNOWN]], classes + 1)
        waits = _smoothed(_count(label_of[moments.now[is_known]], bins[is_known], shape))
        return cls(
            _smoothed(follows),
            _smoothed(intervals),
            under_way.astype(np.float32),
            usual_now,
            _frequencies(labels[moments.next[moments.next != UNKNOWN]], classes),
            usual_now[:, None] * waits,
        )

    @property
    def usual(self) -> Probabilities:
        """What to expect of a moment about which nothing is known."""
        return Probabilities(self.usual_now, self.usual_next, self.usual_wait)


Routines = Mapping[FieldName, Routine]


def routines_bytes(routines: Routines) -> bytes:
    """Each field's tables, as a safetensors file."""
    return safetensors.numpy.save(
        {
            f"{field}.{name}": table
            for field, routine in routines.items()
            for name, table in asdict(routine).items()
        }
    )


def routines_in(data: bytes) -> Routines:
    """The routines of such a file."""
    tables, names = safetensors.numpy.load(data), [table.name for table in fields(Routine)]
    return {
        field: Routine(*(tables[f"{field}.{name}"] for name in names))
        for field in get_args(FieldName)
        if f"{field}.{names[0]}" in tables
    }


def _steps(moments: Moments, horizon_ns: int) -> tuple[Ints, Ints, Ints]:
    """Each action's row, that of the next to start, and the tick in which that comes.

    A video's beginning comes before its first action, and nothing ever comes after its last.
    """
    actions, earlier, later, ticks = moments.actions, [], [], []
    for rows in actions.rows_by_video().values():
        rows = rows[np.argsort(actions.start_ns[rows], kind="stable")]
        earlier.append(np.append(UNKNOWN, rows))
        later.append(np.append(rows, UNKNOWN))
        intervals = np.diff(actions.start_ns[rows], prepend=0) * WAIT_BINS / horizon_ns
        ticks.append(np.append(intervals.round().astype(np.int64) - 1, TICKS).clip(0, TICKS - 1))
    return np.concatenate(earlier), np.concatenate(later), np.concatenate(ticks)


def _count(rows: Ints, columns: Ints, shape: tuple[int, int]) -> Doubles:
    counts = np.zeros(shape)
    np.add.at(counts, (rows, columns), 1)
    return counts


def _blur() -> Doubles:
    """[tick, tick]: spreads each interval over those near it. The last tick stays as it is."""
    logs = np.log(np.arange(1, TICKS + 1))
    blur = np.exp(-0.5 * ((logs[:, None] - logs) / LOG_SPREAD) ** 2 - logs)
    blur[-1, :-1] = 0
    return np.asarray(blur / blur.sum(axis=1, keepdims=True))


def _smoothed(counts: Doubles) -> Floats:
    """Each row as probabilities, drawn towards those of all the rows together."""
    overall = counts.sum(axis=0) + 1 / counts.shape[1]
    counts = counts + SMOOTHING * overall / overall.sum()
    return np.asarray(counts / counts.sum(axis=1, keepdims=True), np.float32)


def _frequencies(values: Ints, size: int) -> Floats:
    counts = np.bincount(values, minlength=size) + 1
    return np.asarray(counts / counts.sum(), np.float32)


class Tracker:
    """Follows one video through a routine. It takes the same room however long the video is.

    `overlap` is how many clips of the scan show each instant, and so repeat each other.
    """

    def __init__(self, routine: Routine, horizon_ns: int, overlap: float) -> None:
        self._routine, self._horizon_ns, self._overlap = routine, horizon_ns, max(1.0, overlap)
        self._bins = np.minimum(np.arange(TICKS), WAIT_BINS)
        self._under_way = routine.under_way[:, self._bins]
        self._state = np.zeros_like(routine.intervals)
        self._state[-1] = routine.intervals[-1]
        self._cutoff_ns = 0
        self._with_scan_clip: Floats | None = None

    def look(self, cutoff_ns: int, seen_wait: Floats, is_on_grid: bool) -> Probabilities:
        """What a clip and the scan before it say together. Cut-offs must not fall.

        `seen_wait` is the clip's probabilities [class under way, bin]. Only the scan's clips leave
        a trace, so an answer does not depend on which others are asked.
        """
        self._advance(cutoff_ns)
        routine = self._routine
        likelihood = ((seen_wait / routine.usual_wait) ** (TRUST / self._overlap))[:, self._bins]
        busy = self._state * self._under_way * likelihood
        idle = self._state * (1 - self._under_way) * likelihood[-1]
        total = busy.sum() + idle.sum()
        state = (busy + idle) / total
        if is_on_grid:
            self._with_scan_clip = state
        by_tick = np.vstack([busy[:-1], idle.sum(axis=0)]) / total
        wait = np.add.reduceat(by_tick, range(WAIT_BINS + 1), axis=1)
        return Probabilities(wait.sum(axis=1), state.sum(axis=1) @ routine.follows, wait)

    def _advance(self, cutoff_ns: int) -> None:
        if cutoff_ns > self._cutoff_ns and self._with_scan_clip is not None:
            self._state, self._with_scan_clip = self._with_scan_clip, None
        ticks = self._tick_at(cutoff_ns) - self._tick_at(self._cutoff_ns)
        self._cutoff_ns, state = cutoff_ns, self._state
        for _ in range(min(ticks, MOST_TICKS_AT_ONCE)):
            starting, leaving = state[:, 0] @ self._routine.follows, state[:, -1] / TICKS
            state[:, :-2] = state[:, 1:-1]
            state[:, -2] = leaving
            state[:, -1] -= leaving
            state[:-1] += starting[:, None] * self._routine.intervals[:-1]

    def _tick_at(self, time_ns: int) -> int:
        return time_ns * WAIT_BINS // self._horizon_ns
