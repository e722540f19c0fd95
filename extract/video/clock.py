"""When a player shows each frame that a decoder gives."""

import av
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from tapjepa.extract.video.container import Video, tick_seconds

WITHOUT_DISPLAY_TIMES = ("avi", "asf")
RESTART_SECONDS = 1
"""Stamps that go back further than this belong to a second recording, joined on."""


class Clock:
    """Gives frames their times in ticks of the stream's time base. They never go back.

    A frame normally has its own display time. AVI and WMV store none, and a copy of such a file
    has false ones that come out of order. Then a frame is due when the decoder releases it, less
    the decoder's delay.
    """

    def __init__(self, video: Video) -> None:
        self._video = video
        self._by_release = video.format_name in WITHOUT_DISPLAY_TIMES
        self._restart_ticks = RESTART_SECONDS / tick_seconds(video.stream)
        self._earliest: int | None = None
        self._last_dts: int | None = None
        self._last_tick: int | None = None
        self._zero = self._delay = self._shortest_gap = self._latest_end = 0
        self.step = 0
        """The latest distance between two frames."""

    def see(self, packet: "av.Packet[VideoStream]") -> None:
        """Take note of a packet, before it is decoded."""
        if self._video.format_name in WITHOUT_DISPLAY_TIMES:
            packet.pts = packet.dts
        if packet.dts is not None:
            if self._last_dts is not None and (gap := packet.dts - self._last_dts) > 0:
                self._shortest_gap = min(gap, self._shortest_gap or gap)
            self._last_dts = packet.dts
        if packet.pts is not None and not packet.is_discard:
            if self._earliest is None or packet.pts < self._earliest:
                self._earliest = packet.pts
            self._latest_end = max(self._latest_end, packet.pts + (packet.duration or 0))

    @property
    def packets_end(self) -> int:
        """When the packets seen so far end, whether or not they gave frames."""
        return self._latest_end - self._zero

    def length(self, frame: VideoFrame) -> int:
        """For how long a frame should be shown."""
        return max(frame.duration or self.step, self._shortest_gap, 1)

    def tick_of(self, frame: VideoFrame) -> int:
        """The time of the next frame."""
        last = self._last_tick
        if last is None:
            self._zero = self._video.zero_tick(self._earliest or 0)
            if frame.pts is not None and frame.dts is not None:
                self._delay = frame.dts - frame.pts
            tick = max(0, self._stamped(frame) or 0)
        else:
            tick = self._following(frame, last)
            self.step = tick - last or self.step
        self._last_tick = tick
        return tick

    def _following(self, frame: VideoFrame, last: int) -> int:
        tick = self._stamped(frame)
        if tick is None:
            return last + self.length(frame)
        if tick < last - self._restart_ticks:
            self._zero -= last + self.length(frame) - tick
            return last + self.length(frame)
        if self._by_release:
            # A decoder may release several frames at once.
            return max(tick, last + self._shortest_gap)
        self._by_release = tick < last
        return max(tick, last)

    def _stamped(self, frame: VideoFrame) -> int | None:
        is_first = self._last_tick is None
        if frame.pts is not None and (is_first or not self._by_release):
            return frame.pts - self._zero
        return None if frame.dts is None else frame.dts - self._delay - self._zero
