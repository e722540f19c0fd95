"""Which clips a series of predictions needs, and in what order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import takewhile
from operator import itemgetter

from tapjepa.core.data.windows import EVALUATION, ClipId, View, Window, format_seconds, to_ns
from tapjepa.core.errors import TapJepaError
from tapjepa.extract.breaks import Breaks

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


def times_of(every: float | None, start: float, stop: float) -> Times | None:
    """The regular times that the user asks for, if any."""
    if every is None and (start, stop) != (0, math.inf):
        raise TapJepaError("A range of times needs --every.")
    return None if every is None else Times(every, start, stop)


class PredictionSchedule:
    """The times to predict at in one video, and the clips that they need.

    The starts that the user names take the first rows, and must be answered. The regular times and
    the scan are optional: they leave out the video's breaks, which a stream notes as it goes.
    """

    def __init__(
        self, starts_ns: Sequence[int], times: Times | None, window: Window, scan: View | None
    ) -> None:
        self.starts_ns, self.times, self.breaks = starts_ns, times, Breaks()
        self._window, self._scan = window, scan

    def rows(self, first_frame_ns: int) -> Iterator[tuple[int, int]]:
        """The row and the start of each prediction, in the order of time. There may be no end."""
        named = sorted(enumerate(self.starts_ns), key=itemgetter(1))
        regular = enumerate(self._regular_starts_ns(first_frame_ns), len(named))
        return merge(named, regular, key=itemgetter(1))

    def clips(self, first_frame_ns: int) -> Iterator[ClipId]:
        """Every clip that the rows need, in the order of their cut-offs."""
        rows = self.rows(first_frame_ns)
        return clips_needed(rows, self._window, self._scan, first_frame_ns, self.breaks)

    def is_optional(self, clip: ClipId) -> bool:
        """Whether a clip may be left out."""
        return clip.view.kind == "scan" or clip.row >= len(self.starts_ns)

    def still_wants(self, clip: ClipId) -> bool:
        """Whether a planned clip is still wanted.

        An optional clip in a newly found break is not.
        """
        cutoff_ns = self._window.cutoff_ns(clip)
        return not self.is_optional(clip) or self.breaks.resume_ns(cutoff_ns) == cutoff_ns

    def _regular_starts_ns(self, first_frame_ns: int) -> Iterator[int]:
        if not (times := self.times):
            return iter(())
        gap_ns = self._window.gap_ns
        earliest = max(first_frame_ns + gap_ns, to_ns(times.start))
        stop = to_ns(times.stop) if times.stop < math.inf else math.inf
        starts = _multiples(to_ns(times.every), earliest, self.breaks, gap_ns)
        return takewhile(lambda ns: ns <= stop, starts)


def _multiples(step: int, least: int, breaks: Breaks, gap_ns: int = 0) -> Iterator[int]:
    """The positive multiples of `step` from `least` on, except where the cut-off is in a break."""
    while True:
        steps = (least + step - 1) // step
        multiple = max(1, steps) * step
        resume_ns = breaks.resume_ns(multiple - gap_ns) + gap_ns
        if resume_ns == math.inf:
            return
        if resume_ns == multiple:
            yield multiple
        least = max(multiple + 1, int(resume_ns))


def clips_needed(
    starts_ns: Iterable[tuple[int, int]],
    window: Window,
    scan: View | None,
    first_frame_ns: int,
    breaks: Breaks | None = None,
) -> Iterator[ClipId]:
    """For each row and rising start, the scan's clips up to its cut-off and then its own clip.

    A point of the scan that has exactly a row's cut-off shares that row's clip.
    """
    grid = _multiples(scan.number, first_frame_ns, breaks or Breaks()) if scan else iter(())
    cutoff = next(grid, None)
    for row, start_ns in starts_ns:
        while scan and cutoff is not None and cutoff <= start_ns - window.gap_ns:
            if cutoff + window.gap_ns < start_ns:
                name = f"the scan at {format_seconds(cutoff)} s"
                yield ClipId(scan, 0, name, "", cutoff + window.gap_ns)
            cutoff = next(grid, None)
        yield ClipId(EVALUATION, row, f"the clip for {format_seconds(start_ns)} s", "", start_ns)
