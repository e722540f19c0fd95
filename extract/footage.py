"""Clips and stills from a single video, at times that the user chooses."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from tapjepa.core.data.windows import EVALUATION, EVALUATION_GAP_NS, SECOND_NS, View
from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.core.recipe import Recipe
from tapjepa.extract.orders import Clip, cut_clips
from tapjepa.extract.video.sources import Source
from tapjepa.extract.video.timeline import DamageFound, Heartbeat
from tapjepa.extract.video.workers import Failure, Task, run_tasks

MAX_SECONDS = 360_000
STILL_SIZE = (320, 240)

T = TypeVar("T")


def source_at(path: Path) -> Source:
    if not path.exists():
        raise TapJepaError(f"{path} does not exist.")
    if path.is_dir():
        return Source(path.name, path, "folder")
    return Source(path.stem, path, "tar" if path.suffix.lower() == ".tar" else "video")


def start_ns(seconds: float) -> int:
    if not EVALUATION_GAP_NS / SECOND_NS <= seconds <= MAX_SECONDS:
        raise TapJepaError(
            f"An action's start must be from 1 to {MAX_SECONDS:,} s, not {seconds:g}: "
            "the model watches only until 1 s before it."
        )
    return round(seconds * SECOND_NS)


def duration_seconds(source: Source) -> float:
    (seconds,) = _in_a_worker(source, partial(_duration, source))
    return seconds


def clips_before(source: Source, starts_ns: Sequence[int], recipe: Recipe) -> Iterator[Clip]:
    """Evaluation views, in any order. A view's row is its place in `starts_ns`."""
    views = [
        View("test", row, EVALUATION, f"the clip for {start / SECOND_NS:g} s", "", start)
        for row, start in enumerate(starts_ns)
    ]
    return _in_a_worker(source, partial(cut_clips, source, views, recipe, True))


def jpeg_stills(source: Source, instants_ns: Sequence[int]) -> list[bytes]:
    """Small pictures of rising instants. One past the video's end shows its last frame."""
    return list(_in_a_worker(source, partial(_stills, source, instants_ns)))


def _duration(source: Source, beat: Heartbeat) -> Iterator[float]:
    if source.kind == "video":
        source.require_whole(beat)
    yield source.open(beat, use_decord=False).timeline.end_seconds


def _stills(source: Source, instants_ns: Sequence[int], beat: Heartbeat) -> Iterator[bytes]:
    reader = source.open(beat, use_decord=False)
    end_ns = int(reader.timeline.end_tick * reader.timeline.tick_seconds * SECOND_NS)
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


def _in_a_worker(source: Source, run: Callable[[Heartbeat], Iterator[T]]) -> Iterator[T]:
    for result in run_tasks([Task(source.video_id, run)], workers=1):
        if isinstance(result, Failure):
            raise VideoError(f"{source.path} {result.cause}.")
        yield result
