"""Finding each video's frames on disk, and telling whether they are whole."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Literal

from tapjepa.core.data.annotations import Annotations, VideoInfo
from tapjepa.core.data.epic_files import official_jpeg_rate
from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.extract.video.decord_reader import DecordReader, suits_decord
from tapjepa.extract.video.identity import content_id
from tapjepa.extract.video.image_reader import ImageReader, numbered_image
from tapjepa.extract.video.packets import prove_seekable
from tapjepa.extract.video.plain_reader import PlainReader
from tapjepa.extract.video.seeking_reader import SeekingReader
from tapjepa.extract.video.timeline import FrameReader, Heartbeat
from tapjepa.extract.video.wholeness import measure_whole

Kind = Literal["video", "folder", "tar"]
PREFERENCE: tuple[Kind, ...] = ("video", "folder", "tar")
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".divx", ".wmv", ".asf"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".flv", ".f4v"),
)
UNREAD_SUFFIXES = (
    *(".ogv", ".mxf", ".dv", ".rm", ".rmvb", ".nut", ".y4m", ".gif", ".ivf", ".wtv", ".mjpeg"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".m2v", ".m3u", ".m3u8", ".mpd", ".ffconcat"),
)
"""Such files are found, so that they are refused for their true reason and not called missing."""
FLOW_FOLDERS = ("flow", "flow_frames")
SEARCH_DEPTH = 6
IMAGES_THAT_END_A_LISTING = 200
LENGTH_SLACK_SECONDS = 0.2
"""A copy that lacks more of its beginning could show a training clip its own action."""
FEWER_IMAGES, MORE_IMAGES = 6, 16
"""Official tars hold up to a dozen frames more than duration x rate."""


@dataclass(frozen=True)
class Source:
    """A video file, a folder of numbered images or a tar of them."""

    video_id: str
    path: Path
    kind: Kind
    info: VideoInfo | None = None
    fps: float | Fraction | None = None
    """The rate of the images, stated outright. A video file has its own."""
    passed_over: tuple[str, ...] = ()
    """What the user should know of how `first_whole` chose this source."""

    def open(
        self, beat: Heartbeat, use_decord: bool = True, until_ns: int | None = None
    ) -> FrameReader:
        """The fastest reader that is proved to give the frames of a plain decode.

        If nothing after `until_ns` will be asked for, the timeline may stop shortly after it.
        """
        if self.kind != "video":
            return self._open_images(beat)
        if not (packets := prove_seekable(self.path, beat)):
            return PlainReader(self.path, beat, until_ns)
        reader = SeekingReader(self.path, packets, beat)
        return DecordReader(reader) if use_decord and suits_decord(reader) else reader

    def require_whole(self, beat: Heartbeat) -> None:
        """Refuse a source that is truncated, has holes, or has not the listed length."""
        if self.kind != "video":
            self._open_images(beat)
            return
        lengths = measure_whole(self.path, beat)
        if self.info and all(abs(s - self.info.seconds) > LENGTH_SLACK_SECONDS for s in lengths):
            raise VideoError(
                f"lasts {lengths.stream:.2f} s, not the {self.info.seconds:.2f} s listed"
            )

    def _open_images(self, beat: Heartbeat) -> ImageReader:
        rate = self._image_rate()
        reader = ImageReader(self.path, rate, beat)
        if self.info:
            count, expected = len(reader.timeline.ticks), round(self.info.seconds * rate)
            fewer = min(FEWER_IMAGES, max(1, int(LENGTH_SLACK_SECONDS * rate)))
            if not expected - fewer <= count <= expected + MORE_IMAGES:
                raise VideoError(
                    f"has {count:,} frames, but {self.info.seconds:.2f} s at {float(rate):g} fps "
                    f"need {expected:,}"
                )
        return reader

    def _image_rate(self) -> Fraction:
        fps = self.fps
        # An official id alone proves nothing: images cut at another rate would leak.
        if fps is None and self.info:
            fps = official_jpeg_rate(self.video_id) or self.info.fps
        if fps is None:
            raise VideoError(
                "is a series of images whose rate is not known. Give `--fps` to predict; in a "
                "dataset it needs a row in EPIC_100_video_info.csv or videos.csv"
            )
        if not 0 < float(fps) < math.inf:
            raise VideoError(f"needs a positive frame rate, not {fps}")
        # 29.97 and its kin stand for 30000/1001; the difference would add up to whole frames.
        rate = Fraction(str(fps))
        ntsc = Fraction(round(rate) * 1000, 1001)
        is_ntsc = rate > 1 and rate.denominator > 1 and abs(ntsc - rate) < 0.005
        return ntsc if is_ntsc else rate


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
        for path, kind in _walk(root, SEARCH_DEPTH, visited):
            found[_name(path, kind).casefold()].append((path, kind))
    known_ids = {*video_ids, *annotations.videos}
    candidates = {}
    for video_id in sorted(video_ids):
        sources = [
            Source(video_id, path, kind, annotations.videos.get(video_id))
            for path, kind in found[video_id.casefold()]
            # Where two ids differ by letter case alone, neither takes the other's file.
            if _name(path, kind) == video_id or _name(path, kind) not in known_ids
        ]
        candidates[video_id] = sorted(sources, key=_rank)
    return candidates


def first_whole(candidates: Sequence[Source], beat: Heartbeat) -> Iterator[Source]:
    """A decoding task that gives the best candidate that is whole, with its `passed_over`."""
    faults = []
    for place, source in enumerate(candidates):
        try:
            source.require_whole(beat)
        except (VideoError, OSError) as error:
            faults.append(f"{source.path} {error}")
        else:
            doubts = _doubts(source, candidates[place + 1 :], beat)
            yield replace(source, passed_over=(*faults, *doubts))
            return
    raise VideoError("; ".join(faults) or "is missing: no video, frame folder or tar has its name")


def _doubts(chosen: Source, rest: Sequence[Source], beat: Heartbeat) -> Iterator[str]:
    if _name(chosen.path, chosen.kind) != chosen.video_id:
        yield f"{chosen.path} has the name only in another letter case"
    # A video and its frames, or a tar and its unpacked folder, are not rivals.
    rivals = [source.path for source in rest if source.kind == chosen.kind]
    own_id = content_id(chosen.path) if rivals else None
    for rival in rivals:
        beat()
        with suppress(OSError):
            if content_id(rival) != own_id:
                yield f"{rival} has the same name and other content"


def _name(path: Path, kind: Kind) -> str:
    return path.absolute().name if kind == "folder" else path.stem


def _rank(source: Source) -> tuple[bool, int, bool]:
    is_unread = source.kind == "video" and source.path.suffix.lower() in UNREAD_SUFFIXES
    has_other_case = _name(source.path, source.kind) != source.video_id
    return is_unread, PREFERENCE.index(source.kind), has_other_case


def _walk(folder: Path, depth: int, visited: set[Path]) -> Iterator[tuple[Path, Kind]]:
    if folder.resolve() in visited or not os.access(folder, os.R_OK | os.X_OK):
        return
    visited.add(folder.resolve())
    paths, images = [], 0
    with os.scandir(folder) as listing:
        for entry in listing:
            if numbered_image(entry.name):
                images += 1
            elif entry.is_dir() or _kind_of(Path(entry.name)):
                paths.append(Path(entry.path))
            if images >= IMAGES_THAT_END_A_LISTING and not paths:
                break
    if images:
        yield folder, "folder"
    for path in sorted(paths):
        if path.is_dir():
            unwanted = path.name.lower() in FLOW_FOLDERS or path.name.endswith(".zarr")
            if depth and not unwanted and not path.name.startswith("."):
                yield from _walk(path, depth - 1, visited)
        elif kind := _kind_of(path):
            yield path, kind


def _kind_of(file: Path) -> Kind | None:
    if file.suffix.lower() in VIDEO_SUFFIXES + UNREAD_SUFFIXES:
        return "video"
    return "tar" if file.suffix.lower() == ".tar" else None
