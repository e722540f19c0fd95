"""Telling without decoding whether a video file is whole, and how long it is."""

import os
from collections.abc import Sequence
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.video.reformatter import ColorPrimaries

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.decoding.clock import RESTART_SECONDS
from tapjepa.extract.video.decoding.container import Video, as_fraction, open_video, tick_seconds
from tapjepa.extract.video.decoding.display import HDR_CURVES
from tapjepa.extract.video.decoding.playback import Playback
from tapjepa.extract.video.timeline import Heartbeat, require_few_faults

SAMPLED_PACKETS = 100
BLANK_BYTES = 8

Span = tuple[Fraction, Fraction]
"""When a stream starts and ends, in seconds."""


class Measures(NamedTuple):
    """A source's lengths and frame rate, which are learnt without playing it."""

    picture_seconds: float
    end_seconds: float
    """When the picture ends, on a player's clock."""
    container_seconds: float
    """When the last stream ends, on that clock."""
    fps: float
    is_hdr: bool = False


def measure_whole(path: Path, beat: Heartbeat) -> Measures:
    """Measure a video, and refuse it if the file is truncated or has holes."""
    with open_video(path) as video:
        # Only MP4's index lists every packet. Other headers say the same of a truncated file.
        has_full_index = video.format_name == "mov" and video.stream.duration
        spans = _indexed_spans(video, path) if has_full_index else _scanned_spans(video, beat)
        if video.stream.index not in spans:
            raise VideoError("has no decodable frame")
        (start, end), tick = spans[video.stream.index], tick_seconds(video.stream)
        zero = video.zero_tick(int(start / tick)) * tick
        return Measures(
            picture_seconds=float(end - start),
            end_seconds=float(end - zero),
            container_seconds=float(max(end for _, end in spans.values()) - zero),
            fps=float(as_fraction(video.stream.average_rate or video.stream.guessed_rate)),
            is_hdr=_is_hdr(video, path, beat),
        )


def is_blank(packet: bytes | memoryview) -> bool:
    """Whether a packet is a hole: an unfinished torrent has zeros where pieces are missing."""
    return not any(packet[:BLANK_BYTES])


def require_few_blanks(video: Video, blanks: Sequence[bool]) -> None:
    """Refuse a video with many holes. In a lossless codec, zeros may be a black picture."""
    if video.stream.codec_context.codec.lossy:
        require_few_faults(sum(blanks), len(blanks))


def _is_hdr(video: Video, path: Path, beat: Heartbeat) -> bool:
    """Whether a video is HDR.

    Broadcasts name HLG only in their frames and not in the header, so in doubt the first frame is
    decoded.
    """
    codec = video.stream.codec_context
    is_deep = codec.format is not None and any(part.bits > 8 for part in codec.format.components)
    if codec.color_trc in HDR_CURVES:
        return True
    if not is_deep and codec.color_primaries != ColorPrimaries.BT2020:
        return False
    with open_video(path) as again:
        frames = (played.decoded.frame for played in Playback(again, beat) if played.decoded)
        return any(frame.color_trc in HDR_CURVES for frame in islice(frames, 1))


def _indexed_spans(video: Video, path: Path) -> dict[int, Span]:
    index, size = video.stream.index_entries, path.stat().st_size
    if not (count := len(index)):
        return {}
    if (needed := index[count - 1].pos + index[count - 1].size) > size:
        raise VideoError(f"is truncated: {size:,} of {needed:,} bytes")
    with path.open("rb", buffering=0) as file:
        sample = [index[i].pos for i in range(0, count, max(1, count // SAMPLED_PACKETS))]
        heads = [os.pread(file.fileno(), BLANK_BYTES, position) for position in sample]
    require_few_blanks(video, list(map(is_blank, heads)))
    spans = {}
    for stream in video.container.streams:
        start, tick = stream.start_time or 0, tick_seconds(stream)
        spans[stream.index] = start * tick, (start + (stream.duration or 0)) * tick
    return spans


def _scanned_spans(video: Video, beat: Heartbeat) -> dict[int, Span]:
    streams: dict[int, _Recordings] = {}
    blanks = []
    for packet in video.packets(of_every_stream=True):
        beat()
        if packet.stream_index not in streams:
            if packet.pts is None and packet.dts is None:
                continue
            tick = tick_seconds(video.container.streams[packet.stream_index])
            streams[packet.stream_index] = _Recordings(tick)
        streams[packet.stream_index].add(packet)
        if packet.stream_index == video.stream.index:
            blanks.append(is_blank(memoryview(packet)))
    require_few_blanks(video, blanks)
    return {index: recordings.span for index, recordings in streams.items()}


class _Recordings:
    """The stamps of one stream. Where they start again, a second recording follows the first."""

    def __init__(self, tick: Fraction) -> None:
        self._tick = tick
        self._restart_ticks = round(RESTART_SECONDS / tick) if tick else 0
        self._spans: list[tuple[int, int]] = []
        self._last_dts: int | None = None

    def add(self, packet: av.Packet[Any]) -> None:
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None:
            # MPEG-PS stamps only some packets. The others follow on.
            stamp = self._spans[-1][1]
        if not self._spans or self._starts_again(packet.dts):
            self._spans.append((stamp, stamp))
        if packet.dts is not None:
            self._last_dts = packet.dts
        start, end = self._spans[-1]
        self._spans[-1] = min(start, stamp), max(end, stamp + (packet.duration or 0))

    def _starts_again(self, dts: int | None) -> bool:
        """Whether decoding times have jumped back, so that a second recording begins.

        Display times cannot tell: at a low frame rate, B-frames go back by seconds.
        """
        if dts is None or self._last_dts is None:
            return False
        return dts < self._last_dts - self._restart_ticks

    @property
    def span(self) -> Span:
        first, length = self._spans[0][0], sum(end - start for start, end in self._spans)
        return first * self._tick, (first + length) * self._tick
