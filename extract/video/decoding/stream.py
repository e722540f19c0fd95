"""The frames of a file or a live stream as they arrive, and opening a pipe for FFmpeg."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from av.container import InputContainer
from PIL import Image

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.decoding.container import (
    READ_BYTES,
    SIGNATURE_BYTES,
    Video,
    format_of,
    naming_refusals,
    open_container,
    open_video,
    tick_seconds,
    video_in,
)
from tapjepa.extract.video.decoding.display import Display
from tapjepa.extract.video.decoding.playback import Playback
from tapjepa.extract.video.decoding.watchdog import Watchdog

PROBE_SECONDS = (0.1, 0.25, 0.5, 1, 2, 5)
"""How much of a stream FFmpeg may probe. Each length is tried if the last was too short."""
MAX_INDEX_BYTES = 200_000_000


class StreamFrame(NamedTuple):
    """A frame, shown from `seconds` until the next. Times agree with the file readers'."""

    seconds: Fraction
    end_seconds: Fraction
    """When the video ends, if this frame is its last."""
    image: Callable[[], Image.Image]
    """Makes the image that a player shows. It may be called late, but by one thread at a time."""
    is_stand_in: bool
    """Whether this frame is damaged, so that `image` gives the last intact frame."""
    image_seconds: Fraction
    """When `image` was first shown. For a stand-in that is before `seconds`."""


def stream_frames(
    source: Path | BinaryIO, watchdog: Watchdog | None = None
) -> Generator[StreamFrame]:
    """Decode a file or a stream from its start, reading no further than each frame needs.

    Times never go back. If two frames have the same time, the later frame is shown.
    """
    display, intact, intact_seconds = Display(), None, Fraction(0)
    watchdog = watchdog or Watchdog()
    with _opened(source, watchdog) as video:
        tick = tick_seconds(video.stream)
        for played in Playback(video, watchdog.beat):
            seconds = played.tick * tick
            if played.decoded and played.is_intact:
                intact, intact_seconds = played.decoded, seconds
            if intact:
                image = partial(display.show, intact.frame, intact.pixel_shape)
                end_seconds = played.end_tick * tick
                yield StreamFrame(seconds, end_seconds, image, not played.is_intact, intact_seconds)
    if not intact:
        raise VideoError("has no decodable frame")


@contextmanager
def _opened(source: Path | BinaryIO, watchdog: Watchdog) -> Iterator[Video]:
    # A path may name a pipe too, and opening a pipe waits for its writer.
    with watchdog.paused():
        opened = source.open("rb", buffering=0) if isinstance(source, Path) else nullcontext(source)
    with opened as file:
        can_seek = hasattr(file, "seekable") and file.seekable()
        with open_video(file) if can_seek else _open_pipe(file, watchdog) as video:
            yield video


@contextmanager
def _open_pipe(file: BinaryIO, watchdog: Watchdog) -> Iterator[Video]:
    """Open a video in a file that cannot seek. FFmpeg's errors become `VideoError`s.

    Read it in the watchdog's thread: in the main thread, PyAV would swallow a Ctrl-C.
    """
    pipe = _Pipe(file, watchdog)
    head = pipe.peek(0, SIGNATURE_BYTES)
    if not head:
        raise VideoError("is empty")
    # FFmpeg would wait for kilobytes to recognise the container.
    format_name = format_of(head)
    # In an MP4's index FFmpeg steps back, which in a pipe it can do only within one read.
    read_bytes = READ_BYTES + (_receive_index(pipe) if format_name == "mov" else 0)
    with naming_refusals(head):
        for seconds in PROBE_SECONDS:
            pipe.rewind()
            microseconds = str(round(seconds * 10**6))
            container = open_container(
                pipe, format_name, read_bytes, analyzeduration=microseconds, fpsprobesize="0"
            )
            if _has_met_every_stream(container) or seconds == PROBE_SECONDS[-1]:
                break
            container.close()
        pipe.is_recording = False
        with container:
            yield video_in(container)


def _has_met_every_stream(container: InputContainer) -> bool:
    """Whether probing has found the picture's header and the sound's start.

    The decoder needs the header, and the clock depends on when the sound starts.
    """
    codecs = (stream.codec_context for stream in container.streams.video)
    has_picture = any(codec and codec.format for codec in codecs)
    return has_picture and all(sound.start_time is not None for sound in container.streams.audio)


class _Pipe(io.RawIOBase):
    """A pipe whose reads return what has arrived, without waiting for a full buffer.

    While `is_recording` is set it keeps what it has read, so that it can be rewound.
    """

    def __init__(self, file: BinaryIO, watchdog: Watchdog) -> None:
        self._read_file, self._watchdog = getattr(file, "read1", file.read), watchdog
        self._recorded, self._position = bytearray(), 0
        self.is_recording = True

    def readable(self) -> bool:
        return True

    def read(self, size: int = io.DEFAULT_BUFFER_SIZE, /) -> bytes:
        if self._position < len(self._recorded):
            chunk = bytes(self._recorded[self._position : self._position + size])
        else:
            chunk = self._receive(size)
            if self.is_recording:
                self._recorded += chunk
        self._position += len(chunk)
        return chunk

    def _receive(self, size: int) -> bytes:
        with self._watchdog.paused():
            return self._read_file(size)

    def peek(self, start: int, size: int) -> bytes:
        """These bytes, or fewer if the stream ends before them."""
        while len(self._recorded) < start + size and (chunk := self._receive(READ_BYTES)):
            self._recorded += chunk
        return bytes(self._recorded[start : start + size])

    def rewind(self) -> None:
        self._position = 0


def _receive_index(pipe: _Pipe) -> int:
    """Wait for all of an MP4's index, and give the number of bytes up to its end."""
    at = 0
    while at < MAX_INDEX_BYTES and len(box := pipe.peek(at, 8)) == 8:
        size, kind = int.from_bytes(box[:4]), box[4:]
        if kind == b"mdat":
            raise VideoError(
                "is an MP4 with its index at the end, which cannot be read from a pipe. Give the "
                "file's path, or send it as `ffmpeg -i FILE -c copy -f matroska -` does"
            )
        at += max(size, len(box))
        if kind == b"moov" and at < MAX_INDEX_BYTES:
            pipe.peek(at - 1, 1)
            return at
    raise VideoError("is truncated or is not a video (an MP4 with no index)")
