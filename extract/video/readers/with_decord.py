"""Decoding with decord, for the files that it reads correctly. Its pixels equal PyAV's."""

import importlib.util
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
from PIL import Image

from tapjepa.extract.video.decoding.container import open_video
from tapjepa.extract.video.decoding.display import is_shown_as_stored
from tapjepa.extract.video.decoding.playback import Playback
from tapjepa.extract.video.readers.seeking import SeekingReader
from tapjepa.extract.video.timeline import Heartbeat

BURST_BYTES = 400_000_000
EIGHT_BIT_420 = ("yuv420p", "yuvj420p")
MAX_PIXELS = 1280 * 720
"""decord decodes and converts every frame, which for larger frames is nearly all the cost."""


def suits_decord(reader: SeekingReader) -> bool:
    """Whether a stream's frames are small, and decord would give those of a plain decode."""
    if not reader.packets.is_simple or not importlib.util.find_spec("decord"):
        return False
    with open_video(reader.path) as video:
        container, stream, codec = *video, video.stream.codec_context
        is_plain_h264 = codec.name == "h264" and codec.pix_fmt in EIGHT_BIT_420
        is_plain_mp4 = video.format_name == "mov" and len(container.streams.video) == 1
        has_every_packet = stream.frames == len(reader.packets.pts)
        is_small = video.pixels <= MAX_PIXELS
        if not (is_plain_h264 and is_plain_mp4 and has_every_packet and is_small):
            return False
        first = next(iter(Playback(video, reader.beat)), None)
    if not first or not first.decoded:
        return False
    return is_shown_as_stored(first.decoded.frame, first.decoded.pixel_shape)


class DecordReader:
    """A reader that uses decord until its first complaint, and PyAV from then on.

    decord counts frames, so a lost frame shifts all the rest into the future. It reports a loss
    only on standard error.
    """

    def __init__(self, fallback: SeekingReader) -> None:
        self.fallback, self.timeline = fallback, fallback.timeline
        self.trusted = True

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, given in rising order. May raise `DamageFound`."""
        done = 0
        if self.trusted:
            for image in self._read_until_doubt(frames):
                done += 1
                yield image
        if done < len(frames):
            self.trusted = False
            yield from self.fallback.read(frames[done:])

    def _read_until_doubt(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        import decord

        with open_video(self.fallback.path) as opened:
            most = max(1, BURST_BYTES // (3 * opened.pixels))
        try:
            with _beating_while_reading(self.fallback.beat), _watching_stderr():
                video = decord.VideoReader(str(self.fallback.path), num_threads=1)
            if len(video) != len(self.timeline.ticks):
                return
            for burst in self._bursts(frames, most):
                with _watching_stderr() as complained:
                    decoded = self._decode(video, burst)
                    if complained():
                        return
                while decoded:
                    yield Image.fromarray(decoded.pop(0).asnumpy())
        except decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError:
            return

    def _bursts(self, frames: Sequence[int], most: int) -> Iterator[list[int]]:
        """Split frames into bursts of up to `most`: at keyframes if possible, and before seeks."""
        keyframes = [self.fallback.packets.entry_before(frame) for frame in frames]
        start = 0
        while start < len(frames):
            stop = start + 1
            while stop < len(frames) and stop - start < most:
                if keyframes[stop] > frames[stop - 1] + 16:
                    break
                stop += 1
            if stop < len(frames) and keyframes[stop] != keyframes[start]:
                stop = keyframes.index(keyframes[stop], start)
            yield list(frames[start:stop])
            start = stop

    def _decode(self, video: Any, burst: list[int]) -> list[Any]:
        video.seek_accurate(position := burst[0])
        decoded = []
        for frame in burst:
            if frame > position:
                video.skip_frames(frame - position)
            decoded.append(video.next())
            position = frame + 1
            self.fallback.beat()
        # An idle reader goes on decoding into memory until it is rewound.
        video.seek(0)
        return decoded


@contextmanager
def _beating_while_reading(beat: Heartbeat) -> Iterator[None]:
    """Keep the heartbeat going for as long as this process reads from the disk.

    decord reads a whole file to open it, which can take minutes on a shared disk.
    """
    over, process = threading.Event(), psutil.Process()

    def watch() -> None:
        before = process.io_counters().read_chars
        while not over.wait(0.5):
            if (now := process.io_counters().read_chars) > before + 100_000:
                beat()
                before = now

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


@contextmanager
def _watching_stderr() -> Iterator[Callable[[], bool]]:
    """Swallow this process's standard error, and tell whether anything was written to it."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield lambda: os.fstat(log.fileno()).st_size > 0
        finally:
            os.dup2(original, 2)
            os.close(original)
