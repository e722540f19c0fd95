"""Telling without decoding whether a video file is whole, and how long it is."""

import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.container import Video, open_video, tick_seconds
from tapjepa.extract.video.timeline import Heartbeat, require_few_faults

SAMPLED_PACKETS = 100
BLANK_BYTES = 8

Span = tuple[Fraction, Fraction]
"""When a stream starts and ends, in seconds."""


class Lengths(NamedTuple):
    """Seconds of picture, and seconds on a player's clock until the last stream ends."""

    stream: float
    container: float


def measure_whole(path: Path, beat: Heartbeat) -> Lengths:
    """The lengths of a video, once the file is seen to hold what they count."""
    with open_video(path) as video:
        # Only MP4's index lists every packet. Other headers say the same of a truncated file.
        has_full_index = video.format_name == "mov" and video.stream.duration
        spans = _indexed_spans(video, path) if has_full_index else _scanned_spans(video, beat)
        if video.stream.index not in spans:
            raise VideoError("has no decodable frame")
        (start, end), tick = spans[video.stream.index], tick_seconds(video.stream)
        zero = video.zero_tick(int(start / tick)) * tick
        return Lengths(float(end - start), float(max(end for _, end in spans.values()) - zero))


def is_blank(packet: bytes | memoryview) -> bool:
    """Whether a packet is a hole: an unfinished torrent has zeros where pieces are missing."""
    return not any(packet[:BLANK_BYTES])


def require_few_blanks(video: Video, blanks: Sequence[bool]) -> None:
    """Refuse a video with many holes. In a lossless codec, zeros may be a black picture."""
    if video.stream.codec_context.codec.lossy:
        require_few_faults(sum(blanks), len(blanks))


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
    ticks: dict[int, tuple[int, int]] = {}
    blanks = []
    for packet in video.packets(of_every_stream=True):
        beat()
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None and packet.stream_index in ticks:
            # MPEG-PS stamps only some packets. The others follow on.
            stamp = ticks[packet.stream_index][1]
        if stamp is not None:
            start, end = ticks.get(packet.stream_index, (stamp, stamp))
            ticks[packet.stream_index] = min(start, stamp), max(end, stamp + (packet.duration or 0))
            if packet.stream_index == video.stream.index:
                blanks.append(is_blank(memoryview(packet)))
    require_few_blanks(video, blanks)
    units = [tick_seconds(stream) for stream in video.container.streams]
    return {i: (start * units[i], end * units[i]) for i, (start, end) in ticks.items()}
