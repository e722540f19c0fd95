"""Opening a video file or pipe, and refusing anything but a video in a supported container."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
from av.container import InputContainer
from av.stream import Stream
from av.video.stream import VideoStream

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.timeline import require_frame_size

SIGNATURES = {
    "mov": rb"....(ftyp|moov)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "mpegts": rb"\x47\x40",
    "mpeg": rb"\x00\x00\x01\xba",
    "asf": rb"\x30\x26\xb2\x75",
    "flv": rb"FLV\x01",
}
"""FFmpeg's names for the containers that are read, and how each usually begins."""
SIGNATURE_BYTES = 16
READ_BYTES = 32_768
CONTAINER_NAMES = "MP4, MOV, 3GP, MKV, WebM, AVI, MPEG-TS, MPEG-PS, WMV and FLV"
PLAYLIST = re.compile(rb"#EXTM3U|ffconcat|\[playlist|v=0\s|<\?xml|<MPD")
CODEC_DELAY_SECONDS = Fraction(1, 10)
MAKE_UP_DISPLAY_TIMES = 1
"""FFmpeg's AVFMT_FLAG_GENPTS, which PyAV sets."""


class Video(NamedTuple):
    """An open container and its picture stream."""

    container: InputContainer
    stream: VideoStream

    @property
    def format_name(self) -> str:
        """The container's key in `SIGNATURES`."""
        return self.container.format.name.split(",")[0]

    @property
    def pixels(self) -> int:
        """How many pixels a frame has, by the header."""
        return self.stream.codec_context.width * self.stream.codec_context.height

    def packets(self, of_every_stream: bool = False) -> Iterator[av.Packet[Any]]:
        """The picture's packets, or every stream's, from the container's current position."""
        packets = self.container.demux() if of_every_stream else self.container.demux(self.stream)
        # PyAV raises this after the last packet if a stream turned up late, as in broadcasts.
        with suppress(IndexError):
            yield from (packet for packet in packets if packet.size)

    def zero_tick(self, picture_start: int) -> int:
        """The stamp at which a player's clock starts.

        That is the picture's first stamp, or the sound's if the sound starts earlier by more than a
        codec's own delay.
        """
        tick = tick_seconds(self.stream)
        sound_starts = [
            int(max(0, sound.start_time) * tick_seconds(sound) / tick)
            for sound in self.container.streams.audio
            if sound.start_time is not None
        ]
        earliest = min(sound_starts, default=picture_start)
        sound_leads = (picture_start - earliest) * tick > CODEC_DELAY_SECONDS
        return earliest if sound_leads else picture_start


def tick_seconds(stream: Stream) -> Fraction:
    """The length of one tick of a stream's stamps, in seconds."""
    return as_fraction(stream.time_base)


def as_fraction(ratio: Any) -> Fraction:
    """One of PyAV's ratios, whose type differs between its versions. 0 if it is not set."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(0)


@contextmanager
def open_video(source: Path | BinaryIO) -> Iterator[Video]:
    """Open a video in a file that can seek. FFmpeg's errors become `VideoError`s."""
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
        file.seek(0)
        head = file.read(SIGNATURE_BYTES)
        file.seek(0)
    name_or_file = str(source.absolute()) if isinstance(source, Path) else source
    with naming_refusals(head), open_container(name_or_file) as container:
        yield video_in(container)


def open_container(
    file: str | BinaryIO | io.RawIOBase,
    format_name: str | None = None,
    read_bytes: int = READ_BYTES,
    **options: str,
) -> InputContainer:
    """Open a container of a supported kind. No such kind can open another file or a host."""
    options |= {"format_whitelist": ",".join(SIGNATURES), "protocol_whitelist": "file"}
    # PyAV 18 fails on tags that are not UTF-8 unless told otherwise, and 19 has no such argument.
    strict_about_tags = hasattr(InputContainer, "metadata_errors")
    leniency: dict[str, Any] = {"metadata_errors": "ignore"} if strict_about_tags else {}
    container: InputContainer = av.open(
        file, "r", format_name, container_options=options, buffer_size=read_bytes, **leniency
    )
    # FFmpeg would read ahead to make up display times, and with B-frames those times would be
    # wrong.
    container.flags &= ~MAKE_UP_DISPLAY_TIMES
    return container


def video_in(container: InputContainer) -> Video:
    """A container with its main picture stream."""
    stream = container.streams.best("video") or next(iter(container.streams.video), None)
    if not isinstance(stream, VideoStream):
        raise VideoError("has no video stream")
    if not stream.codec_context:
        raise VideoError("uses a codec that FFmpeg cannot decode; convert it to H.264")
    require_frame_size(stream.codec_context.width, stream.codec_context.height)
    return Video(container, stream)


@contextmanager
def naming_refusals(head: bytes) -> Iterator[None]:
    """Turn FFmpeg's errors into `VideoError`s that say why. `head` is the file's first bytes."""
    if PLAYLIST.match(head):
        raise VideoError(
            "is a playlist or script that points at other files; give the video itself"
        )
    try:
        yield
    except av.FFmpegError as error:
        # This is how FFmpeg refuses a container that it recognises but was not allowed.
        if isinstance(error, av.error.ArgumentError) and not format_of(head):
            reason = f"is in a container that is not read; those that are: {CONTAINER_NAMES}"
        else:
            reason = f"is truncated or is not a video ({error.strerror})"
        raise VideoError(reason) from error


def format_of(head: bytes) -> str | None:
    """The container that these first bytes announce, if any."""
    matches = (name for name, start in SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(matches, None)
