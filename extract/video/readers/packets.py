"""Proving from a video's packets that it can be read by seeking and skipping."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tapjepa.core.arrays import Ints, Mask
from tapjepa.extract.video.decoding.container import Video, open_video, tick_seconds
from tapjepa.extract.video.decoding.nal_units import HEVC, UnitParser, unit_parser
from tapjepa.extract.video.decoding.wholeness import is_blank, require_few_blanks
from tapjepa.extract.video.timeline import LONGEST_FRAME_SECONDS, Heartbeat, Timeline

PROGRESSIVE_OR_UNKNOWN = (0, 1)
ENTRY_EVERY_SECONDS = 2
"""Some cameras flag keyframes that are not entries. Entries this close make that harmless."""


@dataclass(frozen=True)
class Packets:
    """The packets of a stream with one picture a packet, numbered in the order of decoding."""

    pts: Ints
    disposable: Mask
    entries: Ints
    """The packets at which decoding can start."""
    shown: Ints
    """The packet of each frame. An edit list may hide some packets."""
    timeline: Timeline
    is_simple: bool
    """Every packet is shown, at a steady rate and one size, in closed groups between keyframes."""

    @cached_property
    def _entry_pts(self) -> Ints:
        return self.pts[self.entries]

    def entry_before(self, frame: int) -> int:
        """The packet from which decoding must start to reach a frame."""
        after = np.searchsorted(self._entry_pts, self.pts[self.shown[frame]], "right")
        return int(self.entries[after - 1])

    def dependants(self, packet: int) -> Mask:
        """The frames that may refer to a packet: the frames decoded from it to the next entry."""
        if self.disposable[packet]:
            return np.asarray(self.shown == packet)
        later = self.entries[self.entries > packet]
        until = self.pts[later[0]] if len(later) else np.inf
        return (self.shown >= packet) & (self.pts[self.shown] < until)


def prove_seekable(path: Path, beat: Heartbeat) -> Packets | None:
    """A video's packets, if they prove that seeking gives the frames of a plain decode.

    Only progressive H.264 or HEVC in MP4 or MKV can qualify.
    """
    with open_video(path) as video:
        parser = unit_parser(video.stream)
        has_index = video.format_name in ("mov", "matroska")
        is_progressive = video.stream.codec_context.field_order in PROGRESSIVE_OR_UNKNOWN
        return _scan(video, parser, beat) if parser and has_index and is_progressive else None


def _scan(video: Video, parser: UnitParser, beat: Heartbeat) -> Packets | None:
    stamps, flags = [], []
    for packet in video.packets():
        beat()
        if packet.pts is None or packet.has_sidedata("new_extradata"):
            return None
        content = memoryview(packet)
        stamps.append((packet.pts, packet.dts or 0, packet.duration or 0))
        flags.append(
            (packet.is_keyframe, packet.is_discard, is_blank(content), *parser.parse(content))
        )
    pts, dts, durations = np.array(stamps, np.int64).reshape(-1, 3).T
    is_keyframe, is_hidden, blank, is_entry, disposable, is_b_frame = (
        np.array(flags, bool).reshape(-1, 6).T
    )
    require_few_blanks(video, blank.tolist())
    order, entries = np.argsort(pts), np.flatnonzero(is_entry & is_keyframe)
    shown, tick = order[~is_hidden[order]], tick_seconds(video.stream)
    if not len(shown) or 0 not in entries or pts[shown[0]] < pts[0]:
        return None

    codec = video.stream.codec_context
    may_reorder = codec.has_b_frames if parser.syntax is HEVC else is_b_frame.any()
    stamps_ignore_reordering = may_reorder and (np.diff(pts) > 0).all()
    stamps_are_distinct = (np.diff(pts[order]) > 0).all()
    follows_all_earlier = (np.maximum.accumulate(pts)[entries] == pts[entries]).all()
    only_entries_are_keyframes = len(entries) == is_keyframe.sum()
    longest_group = int(np.diff(pts[entries], append=pts.max()).max()) * tick
    if stamps_ignore_reordering or not stamps_are_distinct or not follows_all_earlier:
        return None
    if not only_entries_are_keyframes and longest_group > ENTRY_EVERY_SECONDS:
        return None

    ticks = pts[shown] - video.zero_tick(int(pts[shown[0]]))
    last_step = np.diff(ticks[-2:]).clip(max=LONGEST_FRAME_SECONDS // tick)
    end_tick = int(ticks[-1] + max(durations[shown[-1]], *last_step, 1))
    timeline = Timeline(ticks, tick, end_tick, np.ones(len(shown), bool))
    groups_are_closed = only_entries_are_keyframes and bool((order[entries] == entries).all())
    # decord seeks forwards, to the first keyframe decoded at or after a display time less the
    # first packet's delay. Any other delay makes it land a whole group in the future.
    delays_are_equal = ((pts - dts)[entries] == -dts[0]).all()
    seeks_are_exact = delays_are_equal and len(np.unique(np.diff(ticks))) == 1
    is_uniform = not is_hidden.any() and not parser.parameters_changed
    is_simple = bool(groups_are_closed and seeks_are_exact and is_uniform)
    return Packets(pts, disposable, entries, shown, timeline, is_simple)
