"""Reading numbered images from a folder, or from a tar in place."""

import io
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tapjepa.core.errors import VideoError, first_few
from tapjepa.extract.video.timeline import Heartbeat, Timeline, require_frame_size

IMAGE_NAME = re.compile(r"(?!\.)(.*?)(\d{1,18})\.(jpe?g|png|bmp|webp|tiff?)", re.IGNORECASE)
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
FLOW_SERIES = re.compile(r"(^|/)(u/|v/|flow_[xy])")
MAX_IMAGE_BYTES = 250_000_000
STRAY_FRACTION = 0.1
"""Images of another series are ignored if they are under this fraction of the main series."""


class ImageName(NamedTuple):
    """The parts of a name such as `img_00012.jpg`: the series `img_*.jpg`, and 12."""

    series: str
    number: int


class _Span(NamedTuple):
    path: str
    offset: int
    length: int


def numbered_image(name: str) -> ImageName | None:
    """The parts of a file's name, if it is that of a numbered image."""
    if not (match := IMAGE_NAME.fullmatch(name)):
        return None
    return ImageName(f"{match[1]}*.{match[3]}".lower().replace(".jpeg", ".jpg"), int(match[2]))


class ImageReader:
    """Reads images numbered from 0 or 1. The first shows time 0, and each lasts 1 / rate."""

    def __init__(self, path: Path, rate: Fraction, beat: Heartbeat) -> None:
        self._beat = beat
        spans = _main_series(_folder_files(path) if path.is_dir() else _tar_files(path), beat)
        if (first := min(spans)) > 1:
            raise VideoError(f"numbers its frames from {first}, not from 0 or 1")
        if missing := max(spans) - first + 1 - len(spans):
            holes = sorted(number + 1 for number in spans if number + 1 not in spans)[:-1]
            raise VideoError(f"lacks {missing:,} frames, in holes from frame {first_few(holes)}")
        self._spans = [spans[number] for number in sorted(spans)]
        count = len(spans)
        self.timeline = Timeline(np.arange(count), 1 / rate, count, np.ones(count, bool))

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, upright and in RGB. May raise `DamageFound`."""
        for frame in frames:
            self._beat()
            path, offset, length = self._spans[frame]
            with Path(path).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                content = os.pread(file.fileno(), min(length, size, MAX_IMAGE_BYTES), offset)
            try:
                image = _decode(content)
            except OSError, SyntaxError, ValueError, Image.DecompressionBombError:
                raise self.timeline.mark_damaged(frame) from None
            yield image


def _decode(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
    require_frame_size(*image.size)
    image.load()
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):
        # Pillow would clip 16-bit grey to white.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _main_series(files: Iterable[tuple[str, _Span]], beat: Heartbeat) -> dict[int, _Span]:
    found: dict[str, dict[int, _Span]] = defaultdict(dict)
    for name, span in files:
        beat()
        folder, slash, base = name.removeprefix("./").rpartition("/")
        if image := numbered_image(base):
            found[folder + slash + image.series][image.number] = span
    if not found:
        raise VideoError("has no numbered images, such as frame_0000000001.jpg or 0001.png")
    colour = [series for series in found if not FLOW_SERIES.search(series)]
    if not colour:
        raise VideoError("holds optical flow, not RGB frames")
    main, *others = sorted(colour, key=lambda series: (-len(found[series]), series))
    if others and len(found[others[0]]) > STRAY_FRACTION * len(found[main]):
        raise VideoError(f"holds several series of images, such as {main} and {others[0]}")
    return found[main]


def _folder_files(folder: Path) -> Iterator[tuple[str, _Span]]:
    with os.scandir(folder) as listing:
        for entry in listing:
            yield entry.name, _Span(entry.path, 0, MAX_IMAGE_BYTES)


def _tar_files(path: Path) -> Iterator[tuple[str, _Span]]:
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile():
                    yield member.name, _Span(str(path), member.offset_data, member.size)
            if archive.offset + tarfile.BLOCKSIZE > path.stat().st_size:
                raise tarfile.ReadError("no end marker")
    except tarfile.TarError as error:
        raise VideoError(f"is truncated or is not a plain tar ({error})") from error
