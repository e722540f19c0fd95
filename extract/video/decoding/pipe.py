"""Opening a video that arrives through a pipe, without waiting for more of it than is needed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from av.container import InputContainer

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.decoding.container import (
    READ_BYTES,
    SIGNATURE_BYTES,
    Video,
    format_of,
    naming_refusals,
    open_container,
    video_in,
)
from tapjepa.extract.video.decoding.watchdog import Watchdog

PROBE_SECONDS = (0.1, 0.25, 0.5, 1, 2, 5)
"""How much of a stream FFmpeg may study. Each is tried only if the one before was too little."""
MAX_INDEX_BYTES = 200_000_000


class _Pipe(io.RawIOBase):
    """Gives what has arrived rather than a full buffer. While recording, it can start again."""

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


@contextmanager
def open_pipe(file: BinaryIO, watchdog: Watchdog) -> Iterator[Video]:
    """A video in a file that cannot seek. FFmpeg's errors become `VideoError`s.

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
    """The clock depends on when the sound starts, and the decoder on the picture's header."""
    codecs = (stream.codec_context for stream in container.streams.video)
    has_picture = any(codec and codec.format for codec in codecs)
    return has_picture and all(sound.start_time is not None for sound in container.streams.audio)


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
