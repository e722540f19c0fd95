"""Cutting clips from frames that arrive one at a time, and never come again."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.errors import TapJepaError
from tapjepa.extract.orders import Cutter
from tapjepa.extract.video.augment import Pixels, evaluation_pixels
from tapjepa.extract.video.clips import Clip
from tapjepa.extract.video.stream import StreamFrame


class Frame(NamedTuple):
    """What is shown from a time on. Its image is made only if a clip takes it."""

    ns: int
    seconds: float
    image: Callable[[], Image.Image]
    is_stand_in: bool = False
    may_be_replaced: bool = False
    """Whether the next frame can have the same time, and would then be the one shown."""


def decoded_frames(frames: Iterable[StreamFrame]) -> Iterator[Frame]:
    """The frames of a decoder."""
    for frame in frames:
        ns = math.ceil(frame.seconds * SECOND_NS)
        yield Frame(ns, float(frame.seconds), frame.image, frame.is_stand_in, may_be_replaced=True)


def array_frames(frames: Iterable[tuple[float, Any]]) -> Iterator[Frame]:
    """The frames of a caller who yields (seconds, uint8 [H, W, 3])."""
    latest = 0.0
    for frame in frames:
        if len(frame) != 2 or frame[0] is None:
            raise TapJepaError("Each frame must come with its time, as (seconds, pixels).")
        seconds, values = frame
        # A camera's driver may reuse its buffer before the frame is known to be needed.
        pixels = np.asarray(values).copy()
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            shape = list(pixels.shape)
            raise TapJepaError(f"A frame must be uint8 [H, W, 3], not {pixels.dtype} {shape}.")
        if not latest <= seconds < math.inf:
            raise TapJepaError(f"Frame times must rise from 0, and {seconds} follows {latest}.")
        latest = seconds
        exact = seconds if isinstance(seconds, Fraction) else Fraction(str(float(seconds)))
        yield Frame(round(exact * SECOND_NS), float(seconds), partial(Image.fromarray, pixels))


class _Shown(NamedTuple):
    pixels: Pixels
    frame: Frame


class _Open(NamedTuple):
    key: ClipId
    instants_ns: list[int]
    shown: list[_Shown]


def collect_clips(
    frames: Iterable[Frame], plan: Callable[[int], Iterator[ClipId]], cutter: Cutter
) -> Iterator[Clip[ClipId]]:
    """Each clip as soon as its last instant has passed. No frame is read before it is needed.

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
        yield from collector.show(crop, following.ns - 1 if following else current.ns)
        if following is None:
            return
        current = following


def _crop(frame: Frame, resolution: int) -> _Shown:
    # Without its image, so that an open clip holds no full frame.
    return _Shown(evaluation_pixels(frame.image(), resolution), frame._replace(image=Image.Image))


class _Collector:
    def __init__(self, wanted: Iterator[ClipId], cutter: Cutter) -> None:
        self._wanted = (_Open(key, list(cutter.order(key).instants_ns), []) for key in wanted)
        self._next = next(self._wanted, None)
        self._open: deque[_Open] = deque()

    @property
    def is_done(self) -> bool:
        return not (self._next or self._open)

    def show(self, crop: Callable[[], _Shown], until_ns: int) -> Iterator[Clip[ClipId]]:
        """Give one frame to every instant up to a time that has none yet."""
        for clip in self._open:
            _fill(clip, crop, until_ns)
        while True:
            while self._open and len(self._open[0].shown) == len(self._open[0].instants_ns):
                key, _, shown = self._open.popleft()
                times = [one.frame.seconds for one in shown]
                stand_ins = sum(one.frame.is_stand_in for one in shown)
                yield Clip(key, np.stack([one.pixels for one in shown]), times, stand_ins)
            if not self._next or self._next.instants_ns[0] > until_ns:
                return
            _fill(self._next, crop, until_ns)
            self._open.append(self._next)
            self._next = next(self._wanted, None)


def _fill(clip: _Open, crop: Callable[[], _Shown], until_ns: int) -> None:
    due = bisect_right(clip.instants_ns, until_ns) - len(clip.shown)
    if due > 0:
        clip.shown.extend([crop()] * due)
