"""Dividing clips among jobs, processes and decoding workers."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple, TypeVar

from tapjepa.core.data.windows import View, split_draws
from tapjepa.core.store.work import Work
from tapjepa.core.system.processes import Rank


class _Load(NamedTuple):
    video_id: str
    start_ns: int
    narration_id: str
    clips: int


Timed = TypeVar("Timed", _Load, View)


def share(work: Work, pending: Iterable[View], shard: Rank, rank: Rank) -> list[View]:
    """This process's part of the pending clips: its job's shard, divided among that job's ranks.

    Processes start at different times and do not talk. So the division depends on the
    annotations alone, never on what is done already.
    """
    everything: list[_Load] = []
    for split, actions in work.annotations.splits.items():
        clips = repeat(len(split_draws(split, work.recipe.cache.draws)))
        starts = actions.start_ns.tolist()
        everything += map(_Load, actions.video_ids, starts, actions.narration_ids, clips)
    mine = {load.narration_id for load in _divide(_divide(everything, shard), rank)}
    return [view for view in pending if view.narration_id in mine]


def _divide(loads: list[_Load], rank: Rank) -> list[_Load]:
    """Videos go, largest first, to whoever has the fewest clips."""
    parts = _by_video(loads, most=math.ceil(len(loads) / (4 * rank.total)))
    totals = [(0, number) for number in range(rank.total)]
    mine = []
    for clips, part in sorted(((sum(a.clips for a in part), part) for part in parts), reverse=True):
        total, number = totals[0]
        heapq.heapreplace(totals, (total + clips, number))
        if number == rank.number:
            mine += part
    return mine


def passes(views: list[View], workers: int) -> list[list[View]]:
    """One pass a video, longest first. A video is cut up only if it would leave workers idle."""
    parts = _by_video(views, most=max(64, math.ceil(len(views) / workers)))
    return sorted(parts, key=len, reverse=True)


def _by_video(items: list[Timed], most: int) -> list[list[Timed]]:
    """Runs of at most `most` items that follow each other in one video."""
    videos = defaultdict(list)
    for item in sorted(items, key=lambda item: item.start_ns):
        videos[item.video_id].append(item)
    return [v[start : start + most] for v in videos.values() for start in range(0, len(v), most)]
