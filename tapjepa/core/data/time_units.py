"""Telling when a file's times are not seconds, and which unit they may have instead."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.arrays import Ints, Mask
from tapjepa.core.data.annotations import Actions, VideoInfo
from tapjepa.core.data.windows import SECOND_NS

LATE_START_SECONDS = 1
"""An action may start this long after its video ends, since its clip ends this much earlier."""
HIGHEST_USUAL_FPS = 60
BRIEFEST_USUAL_ACTION_SECONDS = 0.25


def video_seconds(actions: Actions, videos: Mapping[str, VideoInfo]) -> NDArray[np.float64]:
    """The length of each action's video. Where it is not known, infinity."""
    return np.array([videos[v].seconds if v in videos else np.inf for v in actions.video_ids])


def advice_on_late_starts(actions: Actions, videos: Mapping[str, VideoInfo], late: Mask) -> str:
    """A sentence on the unit that would fit. Empty if the late rows look like single slips."""
    affected = actions.in_videos({actions.video_ids[row] for row in np.flatnonzero(late)})
    known = np.isfinite(video_seconds(actions, videos))
    are_many = late.sum() >= 3 and late.sum() > affected.sum() / 4
    if not (are_many or late.sum() > known.sum() / 2):
        return ""
    suspects = actions.take(np.flatnonzero(affected))
    ends = video_seconds(suspects, videos) + LATE_START_SECONDS
    # How many of the file's units a second must have, for each start to lie in its video.
    least_rates = suspects.start_ns / SECOND_NS / ends
    are_whole = not (suspects.start_ns % SECOND_NS).any()
    if are_whole and (least_rates <= [videos[video].fps for video in suspects.video_ids]).all():
        return _advice("frames", "each video's frame rate")
    if are_whole and least_rates.max() <= HIGHEST_USUAL_FPS:
        return _advice("milliseconds, or frames at another rate,", "1,000 or by that rate")
    # A video that is merely cut short would fit milliseconds too, but by a far wider margin.
    return _advice("milliseconds", "1,000") if 20 < least_rates.max() <= 1000 else ""


def advice_on_huge_times(actions: Actions) -> str:
    """A sentence on the unit that would fit times past the limit, or "".

    No video's length is used, only the actions' durations and spacing.
    """
    if np.median(actions.start_ns) < 3600 * SECOND_NS:
        return ""
    # Half a second is brief for an action, and 500 frames are long.
    if (_usual_duration(actions) or _usual_spacing(actions) or np.inf) < 500:
        return _advice("frames", "each video's frame rate")
    return _advice("milliseconds", "1,000")


def fits_minutes(actions: Actions, videos: Mapping[str, VideoInfo]) -> bool:
    """Whether the actions would still lie in their videos if their times were minutes."""
    ends = video_seconds(actions, videos)
    known = np.isfinite(ends) & (actions.start_ns > 0)
    fits = 60 * (actions.start_ns / SECOND_NS) <= ends + LATE_START_SECONDS
    # Nine in ten are enough, so that one slip or one short copy does not hide the unit.
    return bool(known.any() and fits[known].mean() > 0.9)


def is_hurried(actions: Actions) -> bool:
    """Whether the actions, if timed in seconds, are briefer or closer together than is human."""
    duration, spacing = _usual_duration(actions), _usual_spacing(actions)
    if duration and duration < BRIEFEST_USUAL_ACTION_SECONDS:
        return True
    return 0 < spacing < 1 and duration < 1


def _advice(unit: str, divisor: str) -> str:
    return f"Times in {unit} would fit. If that is what these are, divide them by {divisor}."


def _usual_duration(actions: Actions) -> float:
    return _median_seconds(actions.stop_ns - actions.start_ns)


def _usual_spacing(actions: Actions) -> float:
    """The median time to a start from the previous start, or from its video's beginning."""
    starts = (np.sort(actions.start_ns[rows]) for rows in actions.rows_by_video().values())
    return _median_seconds(np.concatenate([np.diff(some, prepend=0) for some in starts]))


def _median_seconds(spans_ns: Ints) -> float:
    """The median of the positive spans, or 0 if there are none."""
    positive = spans_ns[spans_ns > 0]
    return float(np.median(positive)) / SECOND_NS if len(positive) else 0.0
