"""Finding each video's frames on disk, and telling whether they are whole."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

from tapjepa.core.data.annotation_files import official_jpeg_rate
from tapjepa.core.data.annotations import Annotations, VideoInfo
from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.extract.video.decord_reader import DecordReader, suits_decord
from tapjepa.extract.video.jpeg_reader import FRAME_NAME, JpegReader
from tapjepa.extract.video.packets import header_seconds, scan_packets
from tapjepa.extract.video.pyav_reader import PyavReader
from tapjepa.extract.video.timeline import Beat, FrameReader

Kind = Literal["video", "folder", "tar"]
PREFERENCE: tuple[Kind, ...] = ("video", "folder", "tar")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
FLOW_FOLDERS = ("flow", "flow_frames")
SEARCH_DEPTH = 6
DURATION_SLACK_SECONDS = 1.0
FEWER_JPEGS, MORE_JPEGS = 6, 16
"""Official tars hold up to a dozen frames more than duration x rate."""


@dataclass(frozen=True)
class Source:
    video_id: str
    path: Path
    kind: Kind
    info: VideoInfo | None = None

    def open(self, beat: Beat, use_decord: bool = True) -> FrameReader:
        if self.kind != "video":
            return JpegReader(self.path, self._jpeg_rate(), beat)
        reader = PyavReader(self.path, scan_packets(self.path, beat), beat)
        return DecordReader(reader) if use_decord and suits_decord(reader) else reader

    def require_whole(self, beat: Beat) -> None:
        if self.kind == "video":
            seconds = header_seconds(self.path) or self.open(beat, False).timeline.end_seconds
            if self.info and abs(seconds - self.info.seconds) > DURATION_SLACK_SECONDS:
                raise VideoError(f"lasts {seconds:.2f} s, not the {self.info.seconds:.2f} s listed")
            return
        # Nothing else could show that the frames were cut at another rate, which would leak.
        if not self.info:
            raise VideoError("needs a row in EPIC_100_video_info.csv, to check its frames against")
        frames, rate = len(self.open(beat).timeline.ticks), self._jpeg_rate()
        expected = round(self.info.seconds * rate)
        if not expected - FEWER_JPEGS <= frames <= expected + MORE_JPEGS:
            raise VideoError(
                f"has {frames:,} frames, but {self.info.seconds:.2f} s at {float(rate):g} fps "
                f"need {expected:,}"
            )

    def _jpeg_rate(self) -> Fraction:
        if rate := official_jpeg_rate(self.video_id):
            return Fraction(rate)
        if not self.info:
            raise VideoError("needs its frame rate in EPIC_100_video_info.csv")
        # 29.97 and its kin stand for 30000/1001; the difference would add up to whole frames.
        ntsc = Fraction(round(self.info.fps) * 1000, 1001)
        return ntsc if abs(ntsc - self.info.fps) < 0.005 else Fraction(str(self.info.fps))


def find_sources(
    roots: Sequence[Path], video_ids: Collection[str], annotations: Annotations
) -> dict[str, list[Source]]:
    """The candidates for each video, best first.

    Ids are only compared with the names that a walk of the roots finds. None becomes a path.
    """
    found: dict[str, list[tuple[Path, Kind]]] = defaultdict(list)
    visited: set[Path] = set()
    for root in roots:
        if not root.is_dir():
            raise TapJepaError(f"The data folder {root} does not exist.")
        for name, path, kind in _walk(root, SEARCH_DEPTH, visited):
            found[name.casefold()].append((path, kind))
    return {
        video_id: [
            Source(video_id, path, kind, annotations.videos.get(video_id))
            for path, kind in sorted(
                found[video_id.casefold()],
                key=lambda hit: (PREFERENCE.index(hit[1]), not hit[0].name.startswith(video_id)),
            )
        ]
        for video_id in sorted(video_ids)
    }


def _walk(folder: Path, depth: int, visited: set[Path]) -> Iterator[tuple[str, Path, Kind]]:
    if folder.resolve() in visited or not os.access(folder, os.R_OK | os.X_OK):
        return
    visited.add(folder.resolve())
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            if FRAME_NAME.fullmatch(entry.name):
                yield folder.absolute().name, folder, "folder"
                return
            entries.append(entry)
    for entry in sorted(entries, key=lambda entry: entry.name):
        path = Path(entry.path)
        if entry.is_dir():
            unwanted = entry.name.lower() in FLOW_FOLDERS or entry.name.endswith(".zarr")
            if depth and not unwanted and not entry.name.startswith("."):
                yield from _walk(path, depth - 1, visited)
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            yield path.stem, path, "video"
        elif path.suffix.lower() == ".tar":
            yield path.stem, path, "tar"


def first_whole(candidates: Sequence[Source], beat: Beat) -> Iterator[Source]:
    """A decoding task that gives the best candidate that is whole."""
    faults = []
    for source in candidates:
        try:
            source.require_whole(beat)
        except (VideoError, OSError) as error:
            faults.append(f"{source.path} {error}")
        else:
            yield source
            return
    raise VideoError("; ".join(faults) or "is missing: no video, frame folder or tar has its name")
