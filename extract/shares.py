"""Dividing clips among jobs, processes and decoding workers."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable

from tapjepa.core.data.windows import ClipId
from tapjepa.core.system.processes import Rank

PARTS_FOR_EACH = 4
FEWEST_CLIPS_A_PASS = 64


def share(clips: list[ClipId], rank: Rank) -> list[ClipId]:
    """One job's or process's share of the clips.

    Videos go, largest first, to whoever has the fewest clips. Processes start at different times
    and do not talk, so each must divide all the dataset's clips, never just the clips that are left
    to do.
    """
    if rank.total == 1:
        return clips
    most = math.ceil(len(clips) / (PARTS_FOR_EACH * rank.total))
    totals = [(0, number) for number in range(rank.total)]
    mine = []
    for part in _runs_of_at_most(most, clips):
        total, number = totals[0]
        heapq.heapreplace(totals, (total + len(part), number))
        if number == rank.number:
            mine += part
    return mine


def share_of_each_video(clips: list[ClipId], rank: Rank) -> list[ClipId]:
    """One process's stretch of every video, which is fair whichever videos are at hand."""
    mine = []
    for video in _by_video(clips):
        start, stop = (len(video) * n // rank.total for n in (rank.number, rank.number + 1))
        mine += video[start:stop]
    return mine


def passes(clips: list[ClipId], workers: int) -> list[list[ClipId]]:
    """Group clips into decoding passes, longest first.

    Each video is one pass, unless that would leave workers idle.
    """
    return _runs_of_at_most(max(FEWEST_CLIPS_A_PASS, math.ceil(len(clips) / workers)), clips)


def _runs_of_at_most(most: int, clips: Iterable[ClipId]) -> list[list[ClipId]]:
    """Runs of clips that follow each other in one video, longest first."""
    videos = _by_video(clips)
    runs = [video[start : start + most] for video in videos for start in range(0, len(video), most)]
    return sorted(runs, key=len, reverse=True)


def _by_video(clips: Iterable[ClipId]) -> list[list[ClipId]]:
    videos = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.start_ns):
        videos[clip.video_id].append(clip)
    return list(videos.values())
