"""What a video's packets tell without being decoded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from tapjepa.core.data.annotations import Ints, Mask
from tapjepa.core.errors import VideoError
from tapjepa.extract.video.timeline import Beat, Timeline, require_few_faults, require_frame_size

# Playlists and scripts that point at other files or hosts are not videos.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "file"}

SAMPLED_PACKETS = 100
CODEC_DELAY_SECONDS = Fraction(1, 10)


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        with av.open(
            str(path.absolute()), container_options=_OPEN_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not (stream := container.streams.best("video")):
                raise VideoError("has no video stream")
            assert isinstance(stream, VideoStream)
            require_frame_size(stream.width, stream.height)
            yield container, stream
    except av.FFmpegError as error:
        raise VideoError(f"is truncated or is not a video ({error.strerror})") from error


def header_seconds(path: Path) -> float:
    """The duration in the header, or 0, once the file is seen to hold what its index lists."""
    with open_video(path) as (_, stream), path.open("rb", buffering=0) as file:
        index, size = stream.index_entries, path.stat().st_size
        if count := len(index):
            if (needed := index[count - 1].pos + index[count - 1].size) > size:
                raise VideoError(f"is truncated: {size:,} of {needed:,} bytes")
            sample = [index[i].pos for i in range(0, count, max(1, count // SAMPLED_PACKETS))]
            blank = sum(_is_blank(os.pread(file.fileno(), 8, position)) for position in sample)
            require_few_faults(blank, len(sample))
        return float((stream.duration or 0) * (stream.time_base or 0))


def _is_blank(packet: bytes | memoryview) -> bool:
    """An unfinished torrent has its full size, with zeros where pieces are missing."""
    return not any(packet[:8])


def _is_disposable(packet: memoryview) -> bool:
    """Whether an H.264 packet's picture is one that no other refers to."""
    at = 0
    while at + 4 < len(packet):
        is_reference, kind = packet[at + 4] >> 5, packet[at + 4] & 31
        if kind <= 5:
            return kind == 1 and not is_reference
        at += 4 + int.from_bytes(packet[at : at + 4])
    return False


@dataclass(frozen=True)
class Packets:
    """Packets count in decode order. `shown[i]` is the packet of frame i."""

    pts: Ints
    disposable: Mask
    keyframes: Ints
    shown: Ints
    timeline: Timeline
    plain_h264: bool
    """Closed groups of pictures, and no packet hidden or lost. decord misreads other files."""

    @cached_property
    def _keyframe_pts(self) -> Ints:
        return self.pts[self.keyframes]

    def keyframe_before(self, frame: int) -> int:
        """The packet from which decoding must start to reach a frame."""
        after = np.searchsorted(self._keyframe_pts, self.pts[self.shown[frame]], "right")
        return int(self.keyframes[after - 1])

    def dependants(self, packet: int) -> Mask:
        """The frames that may refer to a packet: those decoded from it to the next keyframe."""
        if self.disposable[packet]:
            return np.asarray(self.shown == packet)
        later = self.keyframes[self.keyframes > packet]
        until = self.pts[later[0]] if len(later) else np.inf
        return (self.shown >= packet) & (self.pts[self.shown] < until)


def scan_packets(path: Path, beat: Beat) -> Packets:
    rows, disposable, blank = [], [], 0
    with open_video(path) as (container, stream):
        # The header says whether units are framed by four bytes of length.
        header = stream.codec_context.extradata or b""
        framed = stream.codec_context.name == "h264" and header[:5:4] == b"\x01\xff"
        for packet in container.demux(stream):
            if packet.size:
                if packet.pts is None:
                    raise VideoError("has frames without times; convert it to MP4")
                rows.append(
                    (packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard)
                )
                disposable.append(framed and _is_disposable(memoryview(packet)))
                blank += _is_blank(memoryview(packet))
                beat()
        assert stream.time_base is not None
        tick_seconds = stream.time_base
        sound_starts = [
            int(max(0, sound.start_time) * sound.time_base / tick_seconds)
            for sound in container.streams.audio
            if sound.start_time is not None and sound.time_base
        ]
        plain = (
            "mp4" in container.format.name
            and stream.codec_context.name == "h264"
            and stream.codec_context.pix_fmt in ("yuv420p", "yuvj420p")
            and len(container.streams.video) == 1
            and stream.frames == len(rows)
        )
    require_few_faults(blank, len(rows))
    pts, durations, is_keyframe, is_hidden = np.array(rows, np.int64).reshape(-1, 4).T
    keyframes, order = np.flatnonzero(is_keyframe), np.argsort(pts)
    if not len(keyframes) or is_hidden.all():
        raise VideoError("has no decodable frame")
    if len(np.unique(pts)) < len(pts):
        raise VideoError("shows two frames at one time; convert it to a constant rate")
    visible = order[is_hidden[order] == 0]
    shown = visible[pts[visible] >= pts[keyframes[0]]]
    # Time is a player's clock: it starts with the picture, or with the sound if that is earlier
    # by more than a codec's own delay.
    picture_start = int(pts[visible[0]])
    earlier = [s for s in sound_starts if (picture_start - s) * tick_seconds > CODEC_DELAY_SECONDS]
    ticks = pts[shown] - min(earlier, default=picture_start)
    last_duration = max(durations[shown[-1]], *np.diff(ticks[-2:]), 0)
    timeline = Timeline(
        ticks, tick_seconds, int(ticks[-1] + last_duration), np.ones(len(shown), bool)
    )
    plain = plain and len(shown) == len(pts) and bool((order[keyframes] == keyframes).all())
    return Packets(pts, np.array(disposable), keyframes, shown, timeline, plain)
