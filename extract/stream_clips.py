"""Cutting clips from frames that arrive one at a time, and never come again."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import say
from tapjepa.extract.video.augment import Pixels, evaluation_pixels
from tapjepa.extract.video.clips import Clip, Cutter
from tapjepa.extract.video.decoding.clock import RESTART_SECONDS
from tapjepa.extract.video.decoding.stream import StreamFrame
from tapjepa.extract.video.timeline import LONGEST_FRAME_SECONDS

MOST_FRAMES_AT_ONE_TIME = 20
"""With more, the clock is stuck, or counts whole seconds and so dates frames too early."""


class Frame(NamedTuple):
    """A frame, shown from `ns` on. Its image is made only if a clip uses it."""

    ns: int
    end_ns: int
    """When the video ends, if this frame is its last."""
    image_seconds: Fraction
    """When the image was first shown. For a stand-in that is before `ns`."""
    image: Callable[[], Image.Image]
    is_stand_in: bool = False
    may_be_replaced: bool = False
    """Whether the next frame can have the same time, and so be shown in place of this frame."""


def decoded_frames(frames: Iterable[StreamFrame]) -> Iterator[Frame]:
    """A decoder's frames, with their times in nanoseconds."""
    for frame in frames:
        yield Frame(
            math.ceil(frame.seconds * SECOND_NS),
            math.floor(frame.end_seconds * SECOND_NS),
            frame.image_seconds,
            frame.image,
            frame.is_stand_in,
            may_be_replaced=True,
        )


def array_frames(frames: Iterable[tuple[float, Any]]) -> Iterator[Frame]:
    """Frames from a caller who yields (seconds, uint8 [H, W, 3]).

    If the caller's clock is set back, times go on rising, as they do where a file joins two
    recordings.
    """
    latest = step = offset = Fraction(0)
    frames_at_latest = 0
    for given, pixels in _checked(frames):
        if given + offset < latest - RESTART_SECONDS:
            say(
                f"The clock goes back from {float(latest - offset):.3f} s to {float(given):.3f} s. "
                f"Times go on from {float(latest + step):.3f} s."
            )
            offset = latest + step - given
        seconds = given + offset
        if seconds < latest:
            raise TapJepaError(
                f"Frame times must rise, and {float(given)} follows {float(latest - offset)}."
            )
        if seconds > latest:
            step = min(seconds - latest, Fraction(LONGEST_FRAME_SECONDS))
            latest, frames_at_latest = seconds, 0
        frames_at_latest += 1
        if frames_at_latest > MOST_FRAMES_AT_ONE_TIME:
            raise TapJepaError(
                f"Frame times must rise, and over {MOST_FRAMES_AT_ONE_TIME} frames have the time "
                f"{float(given)}. Give each frame the time at which it was taken, in seconds."
            )
        ns = round(seconds * SECOND_NS)
        yield Frame(ns, ns, seconds, partial(Image.fromarray, pixels))


def _checked(frames: Any) -> Iterator[tuple[Fraction, Pixels]]:
    """Each frame's exact time, and a copy of its pixels."""
    if not isinstance(frames, Iterable) and not hasattr(frames, "__getitem__"):
        raise TapJepaError(f"Frames must be an iterable of (seconds, pixels), not {frames!r:.40}.")
    for frame in frames:
        try:
            seconds, values = frame
        except TypeError, ValueError:
            raise TapJepaError(
                "Each frame must come with its time, as (seconds, pixels), and not as a "
                f"{type(frame).__name__} alone."
            ) from None
        yield _exact_seconds(seconds), _copied_pixels(values)


def _exact_seconds(seconds: Any) -> Fraction:
    # float() would also read text, and the True with which OpenCV's read() begins its pair.
    if not isinstance(seconds, str | bytes | bool):
        with suppress(TypeError, ValueError):
            if 0 <= float(seconds) < math.inf:
                return seconds if isinstance(seconds, Fraction) else Fraction(str(float(seconds)))
    raise TapJepaError(
        f"Each frame must come with its time, a number of seconds from 0 up, not {seconds!r:.40}."
    )


def _copied_pixels(values: Any) -> Pixels:
    """A checked copy, since a camera's driver may reuse its buffer before the frame is used."""
    pixels = np.asarray(values).copy()
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        found = "None" if values is None else f"{pixels.dtype} {list(pixels.shape)}"
        raise TapJepaError(f"A frame must be uint8 [H, W, 3], not {found}.")
    return pixels


class _Shown(NamedTuple):
    pixels: Pixels
    frame: Frame


class _Open(NamedTuple):
    """A clip that has begun, with the frames that it has so far."""

    key: ClipId
    instants_ns: list[int]
    shown: list[_Shown]


def collect_clips(
    frames: Iterable[Frame], plan: Callable[[int], Iterator[ClipId]], cutter: Cutter
) -> Iterator[Clip[ClipId]]:
    """Yield each clip once its last instant has passed. No frame is read before it is needed.

    `plan` takes the time of the first frame, and gives the clips that end from then on, in order.
    """
    remaining = iter(frames)
    if (current := next(remaining, None)) is None:
        return
    collector = _Collector(plan(current.ns), cutter)
    while True:
        crop = cache(partial(_crop, current, cutter.resolution))
        if not current.may_be_replaced:
            yield from collector.show(crop, current.ns)
        if collector.is_done:
            return
        following = next(remaining, None)
        yield from collector.show(crop, following.ns - 1 if following else current.end_ns)
        if following is None:
            return
        current = following


def _crop(frame: Frame, resolution: int) -> _Shown:
    # The frame is kept without its image, so that an open clip holds no full frame.
    return _Shown(evaluation_pixels(frame.image(), resolution), frame._replace(image=Image.Image))


class _Collector:
    def __init__(self, wanted: Iterator[ClipId], cutter: Cutter) -> None:
        self._wanted = (_Open(key, list(cutter.spec(key).instants_ns), []) for key in wanted)
        self._next = next(self._wanted, None)
        self._open: deque[_Open] = deque()

    @property
    def is_done(self) -> bool:
        return not (self._next or self._open)

    def show(self, crop: Callable[[], _Shown], until_ns: int) -> Iterator[Clip[ClipId]]:
        """Give a frame to every unfilled instant up to `until_ns`, and yield the finished clips."""
        for clip in self._open:
            _fill(clip, crop, until_ns)
        while True:
            while self._open and len(self._open[0].shown) == len(self._open[0].instants_ns):
                yield _finished(self._open.popleft())
            if not self._next or self._next.instants_ns[0] > until_ns:
                return
            _fill(self._next, crop, until_ns)
            self._open.append(self._next)
            self._next = next(self._wanted, None)


def _finished(clip: _Open) -> Clip[ClipId]:
    frames = [one.frame for one in clip.shown]
    times = [float(frame.image_seconds) for frame in frames]
    stand_ins = sum(frame.is_stand_in for frame in frames)
    age_ns = clip.instants_ns[-1] - math.ceil(frames[-1].image_seconds * SECOND_NS)
    pixels = np.stack([one.pixels for one in clip.shown])
    return Clip(clip.key, pixels, times, stand_ins, age_ns if frames[-1].is_stand_in else 0)


def _fill(clip: _Open, crop: Callable[[], _Shown], until_ns: int) -> None:
    due = bisect_right(clip.instants_ns, until_ns) - len(clip.shown)
    if due > 0:
        clip.shown.extend([crop()] * due)
