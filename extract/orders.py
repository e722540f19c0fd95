"""Turning the clips that a store wants into orders for the video reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tapjepa.core.data.windows import EVALUATION, SECOND_NS, View, gap_ns, instants_ns
from tapjepa.core.recipe import Recipe
from tapjepa.extract.video import clips
from tapjepa.extract.video.augment import Pixels
from tapjepa.extract.video.sources import Source
from tapjepa.extract.video.timeline import Heartbeat


@dataclass(frozen=True)
class Clip:
    view: View
    pixels: Pixels
    gap_seconds: float
    frame_times: list[float]
    stand_in_frames: int


def cut_clips(
    source: Source, views: Sequence[View], recipe: Recipe, use_decord: bool, beat: Heartbeat
) -> Iterator[Clip]:
    orders, gaps = [], {}
    for view in views:
        gaps[view] = gap_ns(recipe.cache.seed, view.narration_id, view.draw)
        instants = instants_ns(view.start_ns - gaps[view], recipe.clip.frames)
        seed = None
        if view.draw != EVALUATION:
            entropy = [recipe.cache.seed, view.draw, *view.narration_id.encode()]
            (seed,) = np.random.SeedSequence(entropy).spawn(1)
        orders.append(clips.Order(view, instants, recipe.clip.resolution, seed))
    for result in clips.cut_clips(source, orders, use_decord, beat):
        if isinstance(result, clips.Clip):
            view, pixels, times, stand_ins = result
            yield Clip(view, pixels, gaps[view] / SECOND_NS, times, stand_ins)
