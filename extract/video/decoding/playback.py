"""The reference for every reader: a plain decode from the first packet to the last."""

from collections.abc import Iterator
from typing import NamedTuple

import av
from av.video.stream import VideoStream

from tapjepa.extract.video.decoding.clock import Clock
from tapjepa.extract.video.decoding.container import Video, tick_seconds
from tapjepa.extract.video.decoding.damage import Damage
from tapjepa.extract.video.decoding.decoder import Decoded, Decoder, Undecodable
from tapjepa.extract.video.decoding.nal_units import unit_parser
from tapjepa.extract.video.timeline import LONGEST_FRAME_SECONDS, Heartbeat

PLACEHOLDER_BYTES = 16
"""An MPEG-4 packet up to this size only says that nothing has changed."""
LOSS_FLAG_LEAD = 2
"""FFmpeg flags a loss in MPEG-TS this many packets before the packet that follows the loss."""


class Played(NamedTuple):
    """A frame and its time on the screen, in ticks of the stream's time base."""

    tick: int
    end_tick: int
    """When the video ends, if this frame is its last."""
    decoded: Decoded | None
    """None stands for frames that were lost."""
    is_intact: bool


class Playback:
    """The frames of a video in the order of display, each as soon as the decoder gives it.

    A packet that merely gives no frame is no fault. A copy that was cut between two keyframes is
    not damaged either: it shows nothing until its first keyframe.
    """

    def __init__(self, video: Video, beat: Heartbeat) -> None:
        self._video, self._beat = video, beat
        self._clock, self.damage = Clock(video), Damage()

    def __iter__(self) -> Iterator[Played]:
        clock, damage = self._clock, self.damage
        due, slack, decoded = 0, 0, None
        longest_step = LONGEST_FRAME_SECONDS // tick_seconds(self._video.stream)
        for decoded in self._frames():
            tick, length = clock.tick_of(decoded.frame), clock.length(decoded.frame)
            was_unhealed, is_intact = damage.is_unhealed, damage.spares(decoded)
            if tick > due + slack and (was_unhealed or damage.may_explain_gap(decoded)):
                yield Played(due, tick, None, is_intact=False)
            end_tick = tick + max(length, min(clock.step, longest_step))
            yield Played(tick, end_tick, decoded, is_intact)
            due, slack = tick + length, length // 2
        if decoded and clock.last_packet_tick >= due - slack and damage.may_explain_gap(decoded):
            yield Played(due, max(due, clock.last_packet_tick) + length, None, is_intact=False)

    def _frames(self) -> Iterator[Decoded]:
        stream, damage = self._video.stream, self.damage
        decoder, parser = Decoder(stream), unit_parser(stream)
        is_mpeg4 = stream.codec_context.name == "mpeg4"
        keyframe, first_keyframe = None, None
        has_counter, after_loss = self._video.format_name == "mpegts", set()
        for number, packet in enumerate(self._video.packets()):
            self._beat()
            self._clock.see(packet)
            if has_counter and packet.is_corrupt:
                after_loss.add(number + LOSS_FLAG_LEAD)
            is_disposable = parser and parser.parse(memoryview(packet)).is_disposable
            if packet.is_keyframe or (number == 0 and self._is_indexed_as_keyframe(packet)):
                keyframe = packet
                if first_keyframe is None:
                    first_keyframe = packet
                # MPEG-4's decoder drops a bad keyframe silently, and can take noise for a header.
                is_picture = packet.size > PLACEHOLDER_BYTES and not packet.is_discard
                damage.add_keyframe(number, must_give_frame=is_mpeg4 and is_picture)
                if is_mpeg4 and damage.is_unhealed:
                    decoder.reread_header()
            if keyframe is None:
                # Some decoders would draw a frame that precedes the first keyframe on grey.
                continue
            # A decoder often misses a loss. Before a keyframe, the break may be only a join.
            if number in after_loss and not packet.is_keyframe:
                damage.add_fault(number)
            after_loss.discard(number)
            # In an open group, a picture that is shown before its keyframe refers to the previous
            # group.
            is_leading = _is_shown_before(packet, keyframe)
            if is_disposable or (is_leading and damage.is_unhealed):
                damage.contain(number)
            try:
                yield from decoder.decode(packet, number)
            except Undecodable:
                if not (is_leading and keyframe is first_keyframe):
                    damage.add_fault(number)
        yield from decoder.drain()

    def _is_indexed_as_keyframe(self, packet: av.Packet[VideoStream]) -> bool:
        """Whether the index calls the first packet a keyframe.

        Damage can cost a packet its flag, and the index tells such damage from a cut.
        """
        index = self._video.stream.index_entries
        return (
            len(index) > 0
            and index[0].is_keyframe
            and index[0].timestamp in (packet.pts, packet.dts)
        )


def _is_shown_before(packet: av.Packet[VideoStream], other: av.Packet[VideoStream]) -> bool:
    return packet.pts is not None and other.pts is not None and packet.pts < other.pts
