"""The frames of a file or a live stream, one at a time as they arrive."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL import Image

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.decoding.container import Video, open_video, tick_seconds
from tapjepa.extract.video.decoding.display import Display
from tapjepa.extract.video.decoding.pipe import open_pipe
from tapjepa.extract.video.decoding.playback import Playback
from tapjepa.extract.video.decoding.watchdog import Watchdog


class StreamFrame(NamedTuple):
    """What is on the screen from `seconds` until the next frame, on the file readers' clock."""

    seconds: Fraction
    end_seconds: Fraction
    """When the video ends, if this frame is its last."""
    image: Callable[[], Image.Image]
    """Makes the image that a player shows. It may be called late, but by one thread at a time."""
    is_stand_in: bool
    """Whether this frame is damaged, so that `image` gives the last intact one."""
    image_seconds: Fraction
    """When `image` was first shown. For a stand-in that is before `seconds`."""


def stream_frames(
    source: Path | BinaryIO, watchdog: Watchdog | None = None
) -> Generator[StreamFrame, None, None]:
    """A plain decode, which reads no further than the frame that it gives.

    Times never go back. Of two frames with one time, the later is the one shown.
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
        with open_video(file) if can_seek else open_pipe(file, watchdog) as video:
            yield video
