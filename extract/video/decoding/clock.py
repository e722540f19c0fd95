"""When a player shows each frame that a decoder gives."""

import av
from av.video.frame import PictureType, VideoFrame
from av.video.stream import VideoStream

from tapjepa.extract.video.decoding.container import Video, tick_seconds

WITHOUT_DISPLAY_TIMES = ("avi", "asf")
WITH_GUESSED_DISPLAY_TIMES = (("mpeg", "mpeg1video"), ("mpeg", "mpeg2video"))
RESTART_SECONDS = 1
"""Stamps that go back further than this belong to a second recording, joined on."""


class Clock:
    """Gives each frame its time, in ticks of the stream's time base. Times never go back.

    A frame normally has its own display time. AVI and WMV store no display times, and a copy of
    such a file into MP4 has false ones. In those files a frame is due when the decoder releases it,
    less the decoder's delay.
    """

    def __init__(self, video: Video) -> None:
        self._video = video
        self._has_no_display_times = video.format_name in WITHOUT_DISPLAY_TIMES
        kind = video.format_name, video.stream.codec_context.name
        self._by_release = self._has_no_display_times or kind in WITH_GUESSED_DISPLAY_TIMES
        self._restart_ticks = round(RESTART_SECONDS / tick_seconds(video.stream))
        self._lowest_pts: int | None = None
        self._highest_pts: int | None = None
        self._packet_dts: int | None = None
        self._frame_dts: int | None = None
        self._last_tick: int | None = None
        self._stamps_are_reordered = False
        self._zero = self._first_delay = self._held_frames = self._shortest_gap = 0
        self.step = 0
        """The latest distance between two frames."""

    def see(self, packet: av.Packet[VideoStream]) -> None:
        """Take note of a packet, before it is decoded."""
        if self._has_no_display_times:
            packet.pts = packet.dts
        if packet.dts is not None and self._packet_dts is not None:
            gap = packet.dts - self._packet_dts
            if gap > 0:
                self._shortest_gap = min(gap, self._shortest_gap or gap)
        self._packet_dts = packet.dts
        if (pts := packet.pts) is not None:
            if not packet.is_discard:
                self._lowest_pts = pts if self._lowest_pts is None else min(pts, self._lowest_pts)
            self._highest_pts = pts if self._highest_pts is None else max(pts, self._highest_pts)
            self._stamps_are_reordered |= pts < self._highest_pts

    @property
    def last_packet_tick(self) -> int:
        """The latest time of any packet so far, whether or not it gave a frame."""
        return (self._highest_pts or 0) - self._zero

    def length(self, frame: VideoFrame) -> int:
        """For how many ticks a frame should be shown."""
        return max(frame.duration or self.step, self._shortest_gap, 1)

    def tick_of(self, frame: VideoFrame) -> int:
        """The time of a frame. Call this once for each frame, in the order of display."""
        if self._last_tick is None:
            self._start(frame)
            tick = max(0, self._stamped(frame) or 0)
        else:
            tick = self._following(frame, self._last_tick)
            self.step = tick - self._last_tick or self.step
        self._last_tick, self._frame_dts = tick, frame.dts
        return tick

    def _start(self, frame: VideoFrame) -> None:
        self._zero = self._video.zero_tick(self._lowest_pts or 0)
        self._held_frames = self._video.stream.codec_context.reorder_depth
        if frame.pts is not None and frame.dts is not None:
            self._first_delay = frame.dts - frame.pts

    def _following(self, frame: VideoFrame, last: int) -> int:
        # A B-frame is shown before a frame that was decoded earlier. True stamps would say so.
        if frame.pict_type == PictureType.B and not self._stamps_are_reordered:
            self._by_release |= self._first_delay > 0
        tick, next_turn = self._stamped(frame), last + self.length(frame)
        is_released_with_the_last = self._by_release and frame.dts == self._frame_dts
        if tick is None or is_released_with_the_last:
            return next_turn
        if tick < last - self._restart_ticks:
            self._zero -= next_turn - tick
            return next_turn
        # Frames are released in order, so here an earlier stamp must be wrong.
        is_wrong = self._by_release and tick < last - self.length(frame) // 2
        return next_turn if is_wrong else max(tick, last)

    def _stamped(self, frame: VideoFrame) -> int | None:
        if frame.pts is not None and not self._by_release:
            return frame.pts - self._zero
        if frame.dts is None:
            return None
        # The first frame waits longer than the rest if the frames after it were dropped.
        delay = min(self._first_delay, self._held_frames * self._shortest_gap)
        return frame.dts - delay - self._zero
