"""The reference for every reader: a plain decode from the first packet to the last."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import av
from av.video.frame import PictureType
from av.video.stream import VideoStream

from tapjepa.extract.video.clock import Clock
from tapjepa.extract.video.container import Video
from tapjepa.extract.video.decoder import Decoded, Decoder, Undecodable
from tapjepa.extract.video.nal_units import unit_parser
from tapjepa.extract.video.timeline import Heartbeat

LONGEST_REORDERING = 16
"""The most frames by which the orders of decoding and of display differ."""


class Played(NamedTuple):
    """A frame's turn on the screen, in ticks of the stream's time base."""

    tick: int
    end_tick: int
    """When the video ends, if this frame is its last."""
    decoded: Decoded | None
    """None stands for frames that were lost."""
    is_intact: bool


class Playback:
    """The frames of a video in the order of display, each as soon as the decoder gives it.

    A packet is a fault only if the decoder says so. One that merely gives no frame is not.
    Nor is a copy that was cut between two keyframes damaged: it shows nothing until the next.
    """

    def __init__(self, video: Video, beat: Heartbeat) -> None:
        self._video, self._beat, self._clock = video, beat, Clock(video)
        self._disposable: deque[int] = deque(maxlen=2 * LONGEST_REORDERING)
        self._unhealed: list[int] = []
        self._last_keyframe = 0
        self._losses_until = -1
        self.faults = 0

    def __iter__(self) -> Iterator[Played]:
        clock, due, slack, decoded = self._clock, 0, 0, None
        for decoded in self._frames():
            tick = clock.tick_of(decoded.frame)
            if tick > due + slack and self._may_have_lost_frames(decoded):
                yield Played(due, tick, None, is_intact=False)
            length = clock.length(decoded.frame)
            yield Played(tick, tick + max(length, clock.step), decoded, self._judge(decoded))
            due, slack = tick + length, length // 2
        if (
            decoded
            and clock.last_packet_tick >= due - slack
            and self._may_have_lost_frames(decoded)
        ):
            yield Played(due, max(due, clock.last_packet_tick) + length, None, is_intact=False)

    def _frames(self) -> Iterator[Decoded]:
        decoder, parser = Decoder(self._video.stream), unit_parser(self._video.stream)
        first_keyframe = None
        for number, packet in enumerate(self._video.packets()):
            self._beat()
            self._clock.see(packet)
            if parser and parser.promise(memoryview(packet)).is_disposable:
                self._disposable.append(number)
            if first_keyframe is None:
                # Some decoders would draw the frames before it on grey.
                if not packet.is_keyframe:
                    continue
                first_keyframe = packet
            try:
                yield from decoder.decode(packet, number)
            except Undecodable:
                if not _is_shown_before(packet, first_keyframe):
                    self._note_fault(number)
        yield from decoder.drain()

    def _note_fault(self, packet: int) -> None:
        # Packets that fail because an earlier one did are not counted again.
        self.faults += not self._unhealed
        self._losses_until = packet + LONGEST_REORDERING
        if packet not in self._disposable:
            self._unhealed.append(packet)

    def _may_have_lost_frames(self, decoded: Decoded) -> bool:
        return bool(self._unhealed) or decoded.packet <= self._losses_until

    def _judge(self, decoded: Decoded) -> bool:
        """Whether a frame is intact: no fault lies between its last keyframe and itself."""
        frame, packet, _ = decoded
        if frame.key_frame:
            # With intra refresh a "keyframe" only begins the healing, which the next one ends.
            healed_before = packet if frame.pict_type == PictureType.I else self._last_keyframe
            self._unhealed = [fault for fault in self._unhealed if fault >= healed_before]
            self._last_keyframe = packet
        if frame.is_corrupt:
            self._note_fault(packet)
        return not frame.is_corrupt and all(fault > packet for fault in self._unhealed)


def _is_shown_before(packet: "av.Packet[VideoStream]", other: "av.Packet[VideoStream]") -> bool:
    return packet.pts is not None and other.pts is not None and packet.pts < other.pts
