"""Which clips a series of predictions needs, and in what order."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, takewhile

from tapjepa.core.data.windows import EVALUATION, SECOND_NS, ClipId, View, Window, to_ns
from tapjepa.core.errors import TapJepaError

SHORTEST_STEP_SECONDS = 0.01


@dataclass(frozen=True)
class Times:
    """The multiples of a step, from `start` to `stop` seconds."""

    every: float
    start: float = 0.0
    stop: float = math.inf

    def __post_init__(self) -> None:
        if not SHORTEST_STEP_SECONDS <= self.every < math.inf:
            raise TapJepaError(
                f"--every must be at least {SHORTEST_STEP_SECONDS} s, not {self.every}."
            )
        if not (0 <= self.start <= self.stop and self.start < math.inf):
            raise TapJepaError(
                f"The range of times must rise from 0, not go from {self.start} to {self.stop}."
            )

    def starts_ns(self, earliest_ns: int) -> Iterator[int]:
        """Those that are no earlier than a time. There may be no end to them."""
        step, stop = to_ns(self.every), to_ns(self.stop) if self.stop < math.inf else math.inf
        return takewhile(
            lambda ns: ns <= stop, _multiples(step, max(earliest_ns, to_ns(self.start)))
        )


def times_of(every: float | None, start: float, stop: float) -> Times | None:
    """The regular times that the user asks for, if any."""
    if every is None and (start, stop) != (0, math.inf):
        raise TapJepaError("A range of times needs --every.")
    return None if every is None else Times(every, start, stop)


def _multiples(step: int, least: int) -> Iterator[int]:
    """The positive ones, from `least` on."""
    return count(max(1, -(-least // step)) * step, step)


def clips_needed(
    starts_ns: Iterable[tuple[int, int]], window: Window, scan: View | None, first_frame_ns: int
) -> Iterator[ClipId]:
    """For each row and rising start, the scan that it may use and then its own clip."""
    grid: Iterator[int] = _multiples(scan.number, first_frame_ns) if scan else iter(())
    cutoff = next(grid, None)
    for row, start_ns in starts_ns:
        while scan and cutoff is not None and cutoff <= start_ns - window.gap_ns:
            yield ClipId(
                scan, 0, f"the scan at {cutoff / SECOND_NS:g} s", "", cutoff + window.gap_ns
            )
            cutoff = next(grid)
        yield ClipId(EVALUATION, row, f"the clip for {start_ns / SECOND_NS:g} s", "", start_ns)
