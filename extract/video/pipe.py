"""Opening a video that arrives through a pipe, without waiting for more of it than is needed."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from av.container import InputContainer

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.container import (
    SIGNATURE_BYTES,
    Video,
    format_of,
    naming_refusals,
    open_container,
    video_in,
)

PROBE_SECONDS = (0.1, 0.25, 0.5, 1, 2, 5)
"""How much of a stream FFmpeg may study. Each is tried only if the one before was too little."""
BOXES_SEARCHED_BYTES = 2**20


class _Pipe(io.RawIOBase):
    """Gives what has arrived rather than a full buffer. While recording, it can start again."""

    def __init__(self, file: BinaryIO) -> None:
        self._receive = getattr(file, "read1", file.read)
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

    def peek(self, start: int, size: int) -> bytes:
        """These bytes, or fewer if the stream ends before them."""
        while len(self._recorded) < start + size and (chunk := self._receive(size + start)):
            self._recorded += chunk
        return bytes(self._recorded[start : start + size])

    def rewind(self) -> None:
        self._position = 0


@contextmanager
def open_pipe(file: BinaryIO) -> Iterator[Video]:
    """A video in a file that cannot seek. FFmpeg's errors become `VideoError`s."""
    pipe = _Pipe(file)
    head = pipe.peek(0, SIGNATURE_BYTES)
    if not head:
        raise VideoError("is empty")
    # FFmpeg would wait for kilobytes to recognise the container.
    format_name = format_of(head)
    if format_name == "mov":
        _require_index_first(pipe)
    with naming_refusals(head):
        for seconds in PROBE_SECONDS:
            pipe.rewind()
            microseconds = str(round(seconds * 10**6))
            container = open_container(
                pipe, format_name, analyzeduration=microseconds, fpsprobesize="0"
            )
            if _has_met_every_stream(container) or seconds == PROBE_SECONDS[-1]:
                break
            container.close()
        pipe.is_recording = False
        with container:
            yield video_in(container)


def _has_met_every_stream(container: InputContainer) -> bool:
    """The clock depends on when the sound starts, and the decoder on the picture's header."""
    has_picture = any(stream.codec_context and stream.format for stream in container.streams.video)
    return has_picture and all(sound.start_time is not None for sound in container.streams.audio)


def _require_index_first(pipe: _Pipe) -> None:
    at = 0
    while at < BOXES_SEARCHED_BYTES:
        box = pipe.peek(at, 8)
        size, kind = int.from_bytes(box[:4]), box[4:]
        if kind == b"mdat":
            raise VideoError(
                "is an MP4 with its index at the end, which cannot be read from a pipe. Give the "
                "file's path, or send it as `ffmpeg -i FILE -c copy -f matroska -` does"
            )
        if kind == b"moov" or size < len(box) or not box:
            return
        at += size
