"""Reading any video the plain way, with no seeking and no skipping."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import VideoError
from tapjepa.extract.video.decoding.container import open_video, tick_seconds
from tapjepa.extract.video.decoding.damage import LONGEST_REORDERING
from tapjepa.extract.video.decoding.display import Display
from tapjepa.extract.video.decoding.playback import Playback
from tapjepa.extract.video.timeline import Heartbeat, Timeline, require_few_faults


class PlainReader:
    """A reader that decodes a video once to list its frames, and again for each `read`.

    With `until_ns`, the timeline stops shortly after that instant.
    """

    def __init__(self, path: Path, beat: Heartbeat, until_ns: int | None = None) -> None:
        self._path, self._beat, self._display = path, beat, Display()
        self.timeline = _play_through(path, beat, until_ns)

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, given in rising order, as a player shows them."""
        with open_video(self._path) as video:
            playback, position = iter(Playback(video, self._beat)), 0
            for frame in frames:
                played = next(islice(playback, frame - position, None), None)
                if not played or not played.decoded or played.tick != self.timeline.ticks[frame]:
                    raise VideoError("changed while it was being read")
                yield self._display.show(played.decoded.frame, played.decoded.pixel_shape)
                position = frame + 1


def _play_through(path: Path, beat: Heartbeat, until_ns: int | None) -> Timeline:
    rows, beyond = [], 0
    with open_video(path) as video:
        tick, playback = tick_seconds(video.stream), Playback(video, beat)
        last_tick = np.inf if until_ns is None else Fraction(until_ns, SECOND_NS) // tick
        for played in playback:
            packet = played.decoded.packet if played.decoded else np.iinfo(np.int64).max
            rows.append((played.tick, packet, played.is_intact))
            beyond += played.tick > last_tick
            if beyond > LONGEST_REORDERING:
                break
        require_few_faults(playback.damage.faults, max(len(rows), video.stream.frames))
    if not rows:
        raise VideoError("has no decodable frame")
    ticks, packets, is_intact = np.array(rows, np.int64).T
    # A B-frame is shown before the frame that it refers to, so before that frame is known to be
    # corrupt.
    damaged_packets = np.where(is_intact, np.iinfo(np.int64).max, packets)
    first_damaged_later = np.minimum.accumulate(damaged_packets[::-1])[::-1]
    return Timeline(ticks, tick, played.end_tick, packets < first_damaged_later)
