"""The sources that a video may be read from, and the first of them that is whole."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from tapjepa.core.data.annotations import Annotations, VideoInfo
from tapjepa.core.data.epic_files import official_jpeg_rate
from tapjepa.core.errors import VideoError, first_few
from tapjepa.extract.video.decoding.wholeness import Measures, measure_whole
from tapjepa.extract.video.readers.images import ImageReader
from tapjepa.extract.video.readers.packets import prove_seekable
from tapjepa.extract.video.readers.plain import PlainReader
from tapjepa.extract.video.readers.seeking import SeekingReader
from tapjepa.extract.video.readers.with_decord import DecordReader, suits_decord
from tapjepa.extract.video.sources.identity import content_id
from tapjepa.extract.video.sources.search import EXACT, Kind, NameFit, Search
from tapjepa.extract.video.timeline import FrameReader, Heartbeat

LENGTH_SLACK_SECONDS = 0.2
"""How far a copy's length may be from the listed length.

A copy that lacked more of its beginning could show a training clip its own action.
"""
FEWER_IMAGES, MORE_IMAGES = 6, 16
"""How many images may be missing or extra. Official tars have up to a dozen extra."""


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
    fit: NameFit = EXACT
    is_official: bool = False
    """Whether the id is EK-100's, so that all files of that name are copies at other sizes."""
    measures: Measures | None = None
    """Known once `first_whole` has chosen this source."""

    def open(
        self, beat: Heartbeat, use_decord: bool = False, until_ns: int | None = None
    ) -> FrameReader:
        """The fastest reader that is proved to give the frames of a plain decode.

        decord gives the same frames more slowly, so it is used only on request.
        If nothing after `until_ns` will be asked for, the timeline may stop shortly after it.
        """
        if self.kind != "video":
            return self._open_images(beat)
        if not (packets := prove_seekable(self.path, beat)):
            return PlainReader(self.path, beat, until_ns)
        reader = SeekingReader(self.path, packets, beat)
        return DecordReader(reader) if use_decord and suits_decord(reader) else reader

    def require_whole(self, beat: Heartbeat) -> Measures:
        """Measure the source, and refuse it if it is truncated, has holes or has a wrong length."""
        if self.kind != "video":
            seconds = self._open_images(beat).timeline.end_seconds
            return Measures(seconds, seconds, seconds, float(self._image_rate()))
        found = measure_whole(self.path, beat)
        lengths = found.picture_seconds, found.container_seconds
        if self.info and all(abs(s - self.info.seconds) > LENGTH_SLACK_SECONDS for s in lengths):
            raise VideoError(
                f"lasts {found.picture_seconds:.2f} s, not the {self.info.seconds:.2f} s listed"
            )
        return found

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
    """The candidate sources of each video, best first."""
    search = Search(roots, {*video_ids, *annotations.videos, *annotations.video_ids})
    candidates = {}
    for video in sorted(video_ids):
        info = annotations.videos.get(video)
        is_official = annotations.layout == "epic" and official_jpeg_rate(video) is not None
        candidates[video] = [
            Source(video, path, kind, info, fit=fit, is_official=is_official)
            for path, kind, fit in search.matches(video, annotations.endings.get(video, []))
        ]
    return candidates


def first_whole(
    candidates: Sequence[Source], beat: Heartbeat, replaced_id: str | None = None
) -> Iterator[Source]:
    """A decoding task that gives the best candidate that is whole, with its `passed_over`.

    A name that fits two different videos is refused, unless one of the two is the file being
    replaced, whose content id is `replaced_id`.
    """
    candidates = [source for source in candidates if not source.fit.is_outranked] or candidates
    faults = []
    for place, source in enumerate(candidates):
        try:
            measures = source.require_whole(beat)
        except (VideoError, OSError) as error:
            faults.append(f"{source.path} {error}")
        else:
            others = _other_contents(source, candidates[place + 1 :], beat)
            _require_no_rival(source, others, replaced_id, beat)
            doubts = [f"{other.path} has the same name and other content" for other in others]
            notes = (*faults, *source.fit.doubts(source.path), *doubts)
            yield replace(source, passed_over=notes, measures=measures)
            return
    raise VideoError("; ".join(faults) or "is missing: no video, frame folder or tar has its name")


def _other_contents(chosen: Source, rest: Sequence[Source], beat: Heartbeat) -> dict[Source, str]:
    # A video and its frames, or a tar and its unpacked folder, are not compared.
    same_kind = [source for source in rest if source.kind == chosen.kind]
    own_id, others = content_id(chosen.path) if same_kind else None, {}
    for source in same_kind:
        beat()
        with suppress(OSError):
            if (found := content_id(source.path)) != own_id:
                others[source] = found
    return others


def _require_no_rival(
    chosen: Source, others: Mapping[Source, str], replaced_id: str | None, beat: Heartbeat
) -> None:
    """Refuse a name that also fits a rival: a whole source with other content.

    A rival's name must fit as exactly as the chosen source's does.
    """
    if chosen.is_official or not others:
        return
    paths = {content_id(chosen.path): chosen.path}
    for source, found in others.items():
        if source.fit == chosen.fit:
            with suppress(VideoError, OSError):
                source.require_whole(beat)
                paths.setdefault(found, source.path)
    if len(paths.keys() - {replaced_id}) > 1:
        raise VideoError(
            f"fits {len(paths)} different videos: {first_few(paths.values())}. Move the wrong one "
            "out of --data, or name the right one in the csv files by its path and ending, as in "
            "take0/cam1.mp4 or ./cam1.mp4. Two videos' paths must differ in more than the ending"
        )
