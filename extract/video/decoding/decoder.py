"""FFmpeg's decoder, with each frame traced to the packet that it came from."""

from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from tapjepa.extract.video.decoding.container import as_fraction

NEARLY_SQUARE = 0.01
"""Pixels this near to square count as square, since resampling would only blur them.

For example, scaling 1080p to 456x256 leaves pixels of 512:513.
"""


class Decoded(NamedTuple):
    """A frame, the number of its packet, and the width of its pixels over their height."""

    frame: VideoFrame
    packet: int
    pixel_shape: Fraction


class Undecodable(Exception):
    """The decoder refused a packet."""


class Decoder:
    """Decodes one stream, on one thread: more threads would delay frames and errors."""

    def __init__(self, stream: VideoStream) -> None:
        self._context = context = stream.codec_context
        context.thread_count = 1
        context.copy_opaque = True
        if context.name == "hevc":
            # This decoder would hide an error, where H.264's flags the frame.
            context.options = {"err_detect": "explode"}
        # The container's pixel shape overrules the codec's, which may change along the stream.
        stated = as_fraction(stream.sample_aspect_ratio)
        self._overruling_shape = stated if stated != as_fraction(context.sample_aspect_ratio) else 0

    def decode(self, packet: av.Packet[VideoStream], number: int) -> list[Decoded]:
        """Decode a packet, and return the frames that come out. They may be earlier packets'."""
        packet.opaque = tag = _PacketTag(number)
        frames = self._send(packet)
        coded_shape = as_fraction(self._context.sample_aspect_ratio)
        shape = Fraction(self._overruling_shape or coded_shape or 1)
        tag.pixel_shape = shape if abs(shape - 1) > NEARLY_SQUARE else Fraction(1)
        return list(map(_traced, frames))

    def drain(self) -> list[Decoded]:
        """The frames that the decoder still holds. It can then start again at a keyframe."""
        try:
            return list(map(_traced, self._send(None)))
        except Undecodable:
            return []
        finally:
            self._context.flush_buffers()

    def reread_header(self) -> None:
        """Give the decoder the stream's own settings again."""
        if header := self._context.extradata:
            with suppress(Undecodable):
                self._send(av.Packet(header))

    def _send(self, packet: av.Packet[Any] | None) -> list[VideoFrame]:
        try:
            return self._context.decode(packet)
        except av.error.MemoryError:
            raise MemoryError from None
        except av.FFmpegError:
            raise Undecodable from None


class _PacketTag:
    """A packet's number and pixel shape, which the decoder hands on to the packet's frame."""

    def __init__(self, packet: int) -> None:
        self.packet, self.pixel_shape = packet, Fraction(1)


def _traced(frame: VideoFrame) -> Decoded:
    tag = frame.opaque
    assert isinstance(tag, _PacketTag)
    # PyAV 19 loses the exception that is being raised, if it frees a frame's tag meanwhile.
    frame.opaque = None
    return Decoded(frame, tag.packet, tag.pixel_shape)
