"""The stretches of a video in which there is nothing to predict from.

A file, a pipe and `watch` all follow these rules, so that they leave out the same predictions.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.errors import VideoError
from tapjepa.core.system.console import say
from tapjepa.extract.stream_clips import Frame
from tapjepa.extract.video.clips import Clip, NoFrame
from tapjepa.extract.video.timeline import LONGEST_FRAME_SECONDS, OLDEST_STAND_IN_SECONDS

LONGEST_STILL_NS = 600 * SECOND_NS
"""A screen recording has no frames while nothing moves. A longer silence is a jump of the clock."""
BLIND_AFTER_NS = SECOND_NS
"""The model counts as blind once an intact frame has stood in for damaged frames this long."""


class Breaks:
    """The jumps of a video's clock, and its end, as far as they are known."""

    def __init__(self) -> None:
        self._begins_ns: list[int] = []
        self._ends_ns: list[float] = []

    def note_step(self, frame_ns: int, next_frame_ns: int) -> None:
        """Take note of two frames that follow each other."""
        if next_frame_ns - frame_ns > LONGEST_STILL_NS:
            self._add(frame_ns, next_frame_ns)
            say(
                f"The clock jumps from {frame_ns / SECOND_NS:.3f} s to "
                f"{next_frame_ns / SECOND_NS:.3f} s. The time between is skipped."
            )

    def note_end(self, last_frame_ns: int, end_ns: int) -> None:
        """Take note of the last frame, and of when it leaves the screen."""
        # `watch` cannot know how long its last frame lasts, so an ordinary length does not count.
        is_held = LONGEST_FRAME_SECONDS * SECOND_NS < end_ns - last_frame_ns <= LONGEST_STILL_NS
        self._add(end_ns - 1 if is_held else last_frame_ns, math.inf)

    def noting(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Pass on a stream's frames, noting each break before giving the frame that follows it."""
        previous = None
        for frame in frames:
            if previous:
                self.note_step(previous.ns, frame.ns)
            yield (previous := frame)
        if previous:
            self.note_end(previous.ns, previous.end_ns)

    def resume_ns(self, cutoff_ns: int) -> float:
        """The end of the break that holds a cut-off, or the cut-off itself if no break does."""
        begun = bisect_left(self._begins_ns, cutoff_ns)
        return max(cutoff_ns, self._ends_ns[begun - 1]) if begun else cutoff_ns

    def _add(self, begin_ns: int, end_ns: float) -> None:
        self._begins_ns.append(begin_ns)
        self._ends_ns.append(end_ns)


def unless_blind(
    clips: Iterable[Clip[ClipId] | NoFrame[ClipId]], is_optional: Callable[[ClipId], bool]
) -> Iterator[Clip[ClipId]]:
    """Pass on the clips, but drop optional clips that end in a damaged stretch.

    A clip that is not optional may end on a stand-in frame that is as old as `extract` allows.
    """
    was_blind = False
    for clip in clips:
        if isinstance(clip, NoFrame):
            if not is_optional(clip.key):
                seconds = clip.first_frame_ns / SECOND_NS
                raise VideoError(f"shows nothing until {seconds:.3f} s, after {clip.key}")
            continue
        is_blind, last_seen = clip.blind_ns > BLIND_AFTER_NS, f"{clip.frame_times[-1]:.3f} s"
        if clip.blind_ns > OLDEST_STAND_IN_SECONDS * SECOND_NS and not is_optional(clip.key):
            raise VideoError(
                f"is undecodable for a long stretch after {last_seen}, so the model is blind in "
                f"{clip.key.action_id}"
            )
        if is_blind and not was_blind:
            say(f"The model is blind from {last_seen} to the next keyframe: the video is damaged.")
        if was_blind and not is_blind:
            say(f"The model sees again at {last_seen}.")
        was_blind = is_blind
        if not (is_blind and is_optional(clip.key)):
            yield clip
