"""Reading only the packets that the wanted frames need, in streams where that is proved safe."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream
from PIL import Image

from tapjepa.core.arrays import Ints
from tapjepa.core.errors import VideoError
from tapjepa.extract.video.decoding.container import Video, open_video
from tapjepa.extract.video.decoding.decoder import Decoded, Decoder, Undecodable
from tapjepa.extract.video.decoding.display import Display
from tapjepa.extract.video.readers.packets import Packets
from tapjepa.extract.video.timeline import DamageFound, Heartbeat

SEEK_OVER_PACKETS = 120
"""Seek only to skip more packets than this. Fewer are read through, without decoding."""


class SeekingReader:
    """A reader that decodes from the entry before each wanted frame, and checks every frame."""

    def __init__(self, path: Path, packets: Packets, beat: Heartbeat) -> None:
        self.path, self.packets, self.beat = path, packets, beat
        self.timeline = packets.timeline
        self._display = Display()
        self._is_shown = np.zeros(len(packets.pts), bool)
        self._is_shown[packets.shown] = True

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, given in rising order, as a player shows them. May raise `DamageFound`."""
        wanted = np.zeros(len(self.packets.pts), bool)
        wanted[self.packets.shown[frames]] = True
        needed = wanted | ~self.packets.disposable
        needed[self.packets.shown[~self.timeline.usable]] = False
        with open_video(self.path) as video:
            decoder, cursor = Decoder(video.stream), _Cursor(video, self.packets, self.beat)
            for entry, last in self._runs(frames):
                # Pictures shown before an entry may follow it. No later frame needs them.
                from_entry = self.packets.pts[entry : last + 1] >= self.packets.pts[entry]
                run = entry + np.flatnonzero(needed[entry : last + 1] & from_entry)
                for frame, packet, pixel_shape in self._intact(run, decoder, cursor):
                    if wanted[packet]:
                        yield self._display.show(frame, pixel_shape)

    def _runs(self, frames: Sequence[int]) -> list[tuple[int, int]]:
        """The first and last packets of the stretches that hold these frames."""
        runs: list[tuple[int, int]] = []
        for frame in frames:
            entry, packet = self.packets.entry_before(frame), int(self.packets.shown[frame])
            if runs and entry <= runs[-1][1]:
                entry, last = runs.pop()
                packet = max(packet, last)
            runs.append((entry, packet))
        return runs

    def _intact(self, run: Ints, decoder: Decoder, cursor: _Cursor) -> Iterator[Decoded]:
        """A run's frames, each held back until every frame that it may refer to proves intact."""
        visible = run[self._is_shown[run]]
        due = visible[np.argsort(self.packets.pts[visible])]
        references = np.where(self.packets.disposable[due], len(self.packets.pts), due)
        earliest_awaited = np.minimum.accumulate(references[::-1])[::-1]
        held: deque[Decoded] = deque()
        done = 0
        for decoded in self._decode(run, decoder, cursor):
            if done == len(due):
                break
            if decoded.packet != due[done] or decoded.frame.is_corrupt:
                raise self._damage(int(due[done]))
            held.append(decoded)
            done += 1
            while held and (done == len(due) or held[0].packet < earliest_awaited[done]):
                yield held.popleft()
        if done < len(due):
            raise self._damage(int(due[done]))

    def _decode(self, run: Ints, decoder: Decoder, cursor: _Cursor) -> Iterator[Decoded]:
        for number in run.tolist():
            try:
                yield from decoder.decode(cursor.packet(number), number)
            except Undecodable:
                raise self._damage(number) from None
        yield from decoder.drain()

    def _damage(self, packet: int) -> DamageFound:
        return self.timeline.mark_damaged(self.packets.dependants(packet))


class _Cursor:
    """Fetches packets by their numbers, which must rise, and recognises each by its stamp."""

    def __init__(self, video: Video, packets: Packets, beat: Heartbeat) -> None:
        self._video, self._packets, self._beat = video, packets, beat
        self._upcoming, self._position = video.packets(), 0

    def packet(self, number: int) -> av.Packet[VideoStream]:
        pts, entries = self._packets.pts, self._packets.entries
        if number - self._position > SEEK_OVER_PACKETS:
            # A container may seek to the keyframe after its target, so aim one entry earlier.
            before = entries[max(0, int(np.searchsorted(entries, number)) - 1)]
            self._video.container.seek(int(pts[before]), stream=self._video.stream)
            self._upcoming = self._video.packets()
        for packet in self._upcoming:
            self._beat()
            if packet.pts == pts[number]:
                self._position = number
                return packet
        raise VideoError("has a wrong index, or changed while it was being read")
