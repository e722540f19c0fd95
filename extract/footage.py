"""Clips and stills from a single video, at times that the user chooses."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from tapjepa.core.data.tables import MAX_SECONDS
from tapjepa.core.data.windows import SECOND_NS, ClipId, Window, to_ns
from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS
from tapjepa.extract.breaks import LONGEST_STILL_NS, Breaks, unless_blind
from tapjepa.extract.video.clips import Clip, Cutter, cut_in_order
from tapjepa.extract.video.decoding.watchdog import Watchdog
from tapjepa.extract.video.sources.source import Source
from tapjepa.extract.video.timeline import DamageFound, Heartbeat
from tapjepa.extract.video.workers import Failure, Task, run_tasks

STILL_SIZE = (320, 240)


class Footage:
    """One open video, frame folder or tar. It is decoded in this process, so it opens at once."""

    def __init__(
        self, path: Path, fps: float | None = None, timeout_seconds: float = DECODE_TIMEOUT_SECONDS
    ) -> None:
        if not path.exists():
            raise TapJepaError(f"{path} does not exist.")
        self.path = path
        if path.is_dir():
            source = Source(path.name, path, "folder", fps=fps)
        elif path.suffix.lower() == ".tar":
            source = Source(path.stem, path, "tar", fps=fps)
        elif fps is None:
            source = Source(path.stem, path, "video")
        else:
            raise TapJepaError(f"{path} has its own frame times. A rate is given only for images.")
        self._watchdog = watchdog = Watchdog(timeout_seconds)
        with naming(path):
            if source.kind == "video":
                watchdog.call(partial(source.require_whole, watchdog.beat))
            self._reader = watchdog.call(partial(source.open, watchdog.beat))
        timeline = self._reader.timeline
        self.end_seconds, self.first_frame_ns = timeline.end_seconds, timeline.first_frame_ns

    def note_breaks(self, breaks: Breaks) -> None:
        """Tell `breaks` of the jumps of this video's clock, and of its end."""
        timeline = self._reader.timeline
        longest_step = LONGEST_STILL_NS // (timeline.tick_seconds * SECOND_NS)
        for frame in np.flatnonzero(np.diff(timeline.ticks) > longest_step).tolist():
            breaks.note_step(timeline.frame_ns(frame), timeline.frame_ns(frame + 1))
        breaks.note_end(timeline.frame_ns(-1), timeline.end_ns)

    def clips(
        self,
        cutter: Cutter,
        wanted: Sequence[ClipId],
        is_optional: Callable[[ClipId], bool] = lambda clip: False,
    ) -> Iterator[Clip[ClipId]]:
        """The pixels of clips whose cut-offs rise. Optional clips may be dropped for damage."""
        clips = cut_in_order(self._reader, list(map(cutter.spec, wanted)))
        with naming(self.path):
            yield from unless_blind(self._watchdog.each(clips), is_optional)


@contextmanager
def naming(video: object) -> Iterator[None]:
    """Put a video's name at the start of any `VideoError` that is raised inside."""
    try:
        yield
    except VideoError as error:
        raise VideoError(f"{video} {error}.") from None


def start_ns(seconds: float, window: Window) -> int:
    """Check an action's start, as a user gives it in seconds, and convert it to nanoseconds."""
    gap = window.gap_ns / SECOND_NS
    if not gap <= seconds <= MAX_SECONDS:
        raise TapJepaError(
            f"An action's start must be from {gap:g} to {MAX_SECONDS:,} s, not {seconds:g}: "
            f"the model watches only until {gap:g} s before it."
        )
    return to_ns(seconds)


def jpeg_stills(source: Source, instants_ns: Sequence[int]) -> list[bytes]:
    """Small pictures of rising instants, or none if the source cannot give them.

    An instant past the video's end shows its last frame.
    """
    stills = list(run_tasks([Task(source.video_id, partial(_stills, source, instants_ns))], 1))
    return [] if any(isinstance(s, Failure) for s in stills) else stills  # type: ignore[return-value]


def _stills(source: Source, instants_ns: Sequence[int], beat: Heartbeat) -> Iterator[bytes]:
    reader = source.open(beat, until_ns=instants_ns[-1])
    end_ns = reader.timeline.end_ns
    frames = reader.timeline.pick([min(instant, end_ns) for instant in instants_ns]).frames
    distinct = sorted(set(frames))
    try:
        images = dict(zip(distinct, reader.read(distinct), strict=True))
    except DamageFound:
        raise VideoError("is damaged at that time") from None
    for frame in frames:
        images[frame].thumbnail(STILL_SIZE)
        images[frame].save(jpeg := io.BytesIO(), "JPEG", quality=80)
        yield jpeg.getvalue()
