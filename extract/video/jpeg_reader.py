"""Reading JPEG frames from a folder, or from a tar in place."""

import io
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from tapjepa.core.errors import VideoError, first_few
from tapjepa.extract.video.timeline import Beat, Timeline, require_frame_size

FRAME_NAME = re.compile(r"frame_(\d{1,10})\.jpe?g", re.IGNORECASE)
MAX_JPEG_BYTES = 100_000_000

Span = tuple[str, int, int]
"""A file, and the offset and length of one JPEG in it."""


class JpegReader:
    """Frame n, counted from 1, shows time (n - 1) / rate."""

    def __init__(self, path: Path, rate: Fraction, beat: Beat) -> None:
        self.beat = beat
        spans = _folder_spans(path, beat) if path.is_dir() else _tar_spans(path, beat)
        if not spans:
            raise VideoError("has no frames named like frame_0000000001.jpg")
        if min(spans) != 1:
            raise VideoError(f"numbers its frames from {min(spans)}, not from 1")
        if missing := max(spans) - len(spans):
            holes = sorted(number + 1 for number in spans if number + 1 not in spans)[:-1]
            raise VideoError(f"lacks {missing:,} frames, in holes from frame {first_few(holes)}")
        self._spans = [spans[number] for number in sorted(spans)]
        count = len(spans)
        self.timeline = Timeline(np.arange(count), 1 / rate, count, np.ones(count, bool))

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        for frame in frames:
            self.beat()
            path, offset, length = self._spans[frame]
            with Path(path).open("rb") as file:
                file.seek(offset)
                data = file.read(min(length, MAX_JPEG_BYTES))
            try:
                image = Image.open(io.BytesIO(data), formats=["JPEG"])
                require_frame_size(*image.size)
                rgb = image.convert("RGB")
            except (OSError, Image.DecompressionBombError):
                raise self.timeline.mark_damaged(frame) from None
            yield rgb


def _folder_spans(folder: Path, beat: Beat) -> dict[int, Span]:
    spans = {}
    for entry in os.scandir(folder):
        beat()
        if match := FRAME_NAME.fullmatch(entry.name):
            spans[int(match[1])] = (entry.path, 0, MAX_JPEG_BYTES)
    return spans


def _tar_spans(path: Path, beat: Beat) -> dict[int, Span]:
    spans = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                beat()
                *folders, name = member.name.split("/")
                if {"u", "v"}.intersection(folders):
                    raise VideoError("holds optical flow, not RGB frames")
                if member.isfile() and (match := FRAME_NAME.fullmatch(name)):
                    spans[int(match[1])] = (str(path), member.offset_data, member.size)
            if archive.offset + tarfile.BLOCKSIZE > path.stat().st_size:
                raise tarfile.ReadError("no end marker")
    except tarfile.TarError as error:
        raise VideoError(f"is truncated or is not a plain tar ({error})") from error
    return spans
