"""What the labels say of any instant: what is under way, what starts next, and when."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tapjepa.core.arrays import Ints, Mask
from tapjepa.core.data.annotations import NEVER, Actions

UNKNOWN = -1
"""In the place of a row or a target that the labels do not give. No loss or figure counts it."""
IDLE = -2
"""In the place of a row, where no action is under way."""
WAIT_BINS = 5
"""A wait falls in one of this many equal bins up to the horizon, or in one more beyond it."""


def wait_bins(wait_ns: Ints, horizon_ns: int) -> Ints:
    """The bin of each positive wait. A bin includes its upper edge."""
    bins = (np.minimum(wait_ns, 2 * horizon_ns) * WAIT_BINS - 1) // horizon_ns
    return np.asarray(np.minimum(bins, WAIT_BINS))


@dataclass(frozen=True)
class Moments:
    """Some instants of labelled videos, and the truth about each."""

    actions: Actions
    video_ids: list[str]
    cutoffs_ns: Ints
    now: Ints
    """The row of the action under way, or IDLE. Of several actions, the last to start counts."""
    latest: Ints
    """The row of the action that started last, whether or not it has ended."""
    next: Ints
    """The row of the first action that starts after the instant."""
    wait_ns: Ints
    """The time until the next start. If nothing else starts, it is longer than any video."""
    remaining_ns: Ints
    """The time until the video ends. Nothing is known of what comes after that."""

    @classmethod
    def of(
        cls,
        actions: Actions,
        points: Actions,
        gap_ns: int,
        video_ends_ns: Mapping[str, int],
        horizon_ns: int,
    ) -> Self:
        """The moments at the cut-offs of a scan's points, which must rise within each video."""
        cutoffs = points.start_ns - gap_ns
        now, latest, following = np.full((3, len(points)), UNKNOWN)
        waits, remaining = np.zeros((2, len(points)), np.int64)
        rows_of = actions.rows_by_video()
        for video, some in points.rows_by_video().items():
            rows = rows_of[video][np.argsort(actions.start_ns[rows_of[video]], kind="stable")]
            starts, times = actions.start_ns[rows], cutoffs[some]
            now[some] = _under_way(actions, rows, times, horizon_ns)
            places = np.searchsorted(starts, times, side="right")
            latest[some] = np.append(UNKNOWN, rows)[places]
            following[some] = np.append(rows, UNKNOWN)[places]
            waits[some] = np.append(starts, NEVER)[places] - times
            remaining[some] = video_ends_ns.get(video, int(starts[-1])) - times
        return cls(actions, points.video_ids, cutoffs, now, latest, following, waits, remaining)

    def take(self, rows: Ints) -> Self:
        """The moments of these rows."""
        videos = [self.video_ids[row] for row in rows.tolist()]
        columns = self.cutoffs_ns, self.now, self.latest, self.next, self.wait_ns, self.remaining_ns
        return type(self)(self.actions, videos, *(column[rows] for column in columns))

    def wait_targets(self, horizon_ns: int) -> Ints:
        """The bin of each wait, or UNKNOWN."""
        return np.where(self.sees_ahead(horizon_ns), wait_bins(self.wait_ns, horizon_ns), UNKNOWN)

    def sees_ahead(self, span_ns: int) -> Mask:
        """Whether each video goes on for long enough to tell if a start comes within a span.

        Near the end only a start could be seen, and never its absence, so such moments do not
        count.
        """
        return self.remaining_ns >= span_ns


def _under_way(actions: Actions, rows: Ints, times_ns: Ints, horizon_ns: int) -> Ints:
    """For one video's rows in the order of their starts, the row under way at each time."""
    video, found = actions.take(rows), np.full(len(times_ns), IDLE)
    ends = video.ends_ns()
    # A last action without a stop time counts for one horizon. After that, nobody can say.
    if (is_open := ends == NEVER).any():
        ends = np.where(is_open, video.start_ns + horizon_ns, ends)
        found[times_ns > video.start_ns[-1]] = UNKNOWN
    firsts = np.searchsorted(times_ns, video.start_ns, side="left")
    stops = np.searchsorted(times_ns, ends, side="right")
    for row, first, stop in zip(rows.tolist(), firsts.tolist(), stops.tolist(), strict=True):
        found[first:stop] = row
    return found
