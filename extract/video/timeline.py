"""When each frame of a source is shown, and so which frame an instant takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tapjepa.core.arrays import Ints, Mask
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import VideoError

MAX_FRAME_PIXELS = 8192 * 4320
OLDEST_STAND_IN_SECONDS = 12
"""Longer than the usual time between keyframes, all of which one bad packet can spoil."""
LONGEST_FRAME_SECONDS = 1
"""A last frame stays on the screen for longer than this only if its container says so."""

Heartbeat = Callable[[], None]
"""Called often during long work, to show that the decoder has not hung."""


class DamageFound(Exception):
    """A reader has marked more frames as unusable. Frames not yet read must be picked again."""


class Pick(NamedTuple):
    """The frame for each instant of a clip, and how many of them stand in for damaged ones."""

    frames: list[int]
    stand_ins: int
    blind_ns: int
    """The age of the last instant's frame if that is a stand-in, and otherwise 0."""


@dataclass
class Timeline:
    """The times of a source's frames, and which of them are usable.

    Frame i is shown from `ticks[i] * tick_seconds`; the last one, until `end_tick`.
    """

    ticks: Ints
    tick_seconds: Fraction
    end_tick: int
    usable: Mask
    faults: int = 0

    def seconds(self, frame: int) -> float:
        """When a frame is first shown."""
        return float(int(self.ticks[frame]) * self.tick_seconds)

    def frame_ns(self, frame: int) -> int:
        """The least whole nanosecond at which a frame is shown."""
        return math.ceil(int(self.ticks[frame]) * self.tick_seconds * SECOND_NS)

    @property
    def first_frame_ns(self) -> int:
        """When the first frame is shown."""
        return self.frame_ns(0)

    @property
    def end_ns(self) -> int:
        """The last whole nanosecond of the video."""
        return math.floor(self.end_tick * self.tick_seconds * SECOND_NS)

    @property
    def end_seconds(self) -> float:
        """When the last frame ends."""
        return float(self.end_tick * self.tick_seconds)

    def pick(
        self, instants_ns: Sequence[int], oldest_seconds: float = OLDEST_STAND_IN_SECONDS
    ) -> Pick:
        """Pick for each instant the last usable frame that is shown at or before it."""
        tick, last = self.tick_seconds, Fraction(instants_ns[-1], SECOND_NS)
        if last > self.end_tick * tick:
            raise VideoError(f"ends at {self.end_seconds:.3f} s, before {float(last):.3f} s")
        if instants_ns[-1] < self.first_frame_ns:
            raise VideoError(f"shows nothing until {self.seconds(0):.3f} s")
        floors = [ns * tick.denominator // (tick.numerator * SECOND_NS) for ns in instants_ns]
        frames = np.maximum(np.searchsorted(self.ticks, floors, side="right") - 1, 0)
        due, lost = frames, ~self.usable[frames]
        if lost.any():
            usable = np.flatnonzero(self.usable[: frames[-1] + 1])
            if not len(usable):
                raise VideoError(f"has no decodable frame up to {float(last):.3f} s")
            # Where the video begins with damage, its first usable frame acts as its first frame.
            frames = usable[np.maximum(np.searchsorted(usable, frames, side="right") - 1, 0)]
            if int((self.ticks[due] - self.ticks[frames]).max()) * tick > oldest_seconds:
                raise VideoError(f"is undecodable for a long stretch before {float(last):.3f} s")
        blind_ns = instants_ns[-1] - self.frame_ns(int(frames[-1])) if lost[-1] else 0
        return Pick(frames.tolist(), int(lost.sum()), blind_ns)

    def mark_damaged(self, frames: Mask | int) -> DamageFound:
        """Record one fault that spoils these frames, and return the exception to raise."""
        self.usable[frames] = False
        self.faults += 1
        require_few_faults(self.faults, len(self.ticks))
        return DamageFound()


class FrameReader(Protocol):
    """An open source."""

    timeline: Timeline

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, given in rising order, as a player shows them. May raise `DamageFound`."""


def require_few_faults(faults: int, frames: int) -> None:
    """Refuse a video with too many undecodable packets to be worth standing in for."""
    if faults > max(10, frames // 1000):
        raise VideoError(f"has {faults:,} undecodable packets or more. Is it only partly fetched?")


def require_frame_size(width: int, height: int) -> None:
    """Refuse frames too large to hold."""
    if width * height > MAX_FRAME_PIXELS:
        raise VideoError(f"has frames of {width}x{height}; the limit is 8192x4320")
