"""Cutting all of a video's clips, for every action and draw, in one forward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from tapjepa.core.data.windows import EVALUATION, SECOND_NS, View, clip_rng, gap_ns, instants_ns
from tapjepa.core.errors import VideoError, first_few
from tapjepa.core.recipe import Recipe
from tapjepa.extract.video.augment import Augmentation, Pixels, evaluation_pixels
from tapjepa.extract.video.sources import Source
from tapjepa.extract.video.timeline import Beat, DamageFound, FrameReader, Pick

OPEN_CLIP_BYTES = 900_000_000


@dataclass(frozen=True)
class Clip:
    view: View
    pixels: Pixels
    gap_seconds: float
    frame_times: list[float]
    stand_in_frames: int


class _Wanted(NamedTuple):
    view: View
    gap_ns: int
    pick: Pick


def cut_clips(
    source: Source, views: Sequence[View], recipe: Recipe, use_decord: bool, beat: Beat
) -> Iterator[Clip]:
    """A decoding task. A view that cannot be had fails the video, after the others are cut."""
    reader = source.open(beat, use_decord)
    gaps = {view: gap_ns(recipe.cache.seed, view.narration_id, view.draw) for view in views}
    faults = []
    while gaps:
        wanted = []
        for view, gap in list(gaps.items()):
            try:
                pick = reader.timeline.pick(instants_ns(view.start_ns - gap, recipe.clip.frames))
                wanted.append(_Wanted(view, gap, pick))
            except VideoError as error:
                faults.append(f"{error}, the last instant of {view}")
                del gaps[view]
        try:
            for clip in _one_pass(reader, _within_memory(wanted, recipe), recipe):
                del gaps[clip.view]
                yield clip
        except DamageFound:
            continue
    if faults:
        raise VideoError(first_few(faults, "; ", most=2))


def _within_memory(wanted: list[_Wanted], recipe: Recipe) -> list[_Wanted]:
    """Where too many clips overlap to be held at once, the excess waits for another pass."""
    most = max(1, OPEN_CLIP_BYTES // (recipe.clip.frames * recipe.clip.resolution**2 * 3))
    chosen: list[_Wanted] = []
    last_frames: list[int] = []
    for clip in sorted(wanted, key=lambda clip: clip.pick.frames[0]):
        last_frames = [last for last in last_frames if last >= clip.pick.frames[0]]
        if len(last_frames) < most:
            chosen.append(clip)
            last_frames.append(clip.pick.frames[-1])
    return chosen


def _one_pass(reader: FrameReader, wanted: list[_Wanted], recipe: Recipe) -> Iterator[Clip]:
    """Each frame is cropped at once into the clips that use it, so no full frame is kept."""
    frames, resolution = recipe.clip.frames, recipe.clip.resolution
    users: dict[int, list[_Wanted]] = defaultdict(list)
    for clip in wanted:
        for frame in set(clip.pick.frames):
            users[frame].append(clip)
    order = sorted(users)
    unfinished: dict[View, tuple[Pixels, Callable[[Image.Image], Pixels]]] = {}
    for frame, image in zip(order, reader.read(order), strict=True):
        for view, gap, pick in users.pop(frame):
            if view not in unfinished:
                empty = np.empty((frames, resolution, resolution, 3), np.uint8)
                unfinished[view] = empty, _transform(view, recipe)
            pixels, transform = unfinished[view]
            pixels[np.equal(pick.frames, frame)] = transform(image)
            if frame == pick.frames[-1]:
                del unfinished[view]
                times = [reader.timeline.seconds(shown) for shown in pick.frames]
                yield Clip(view, pixels, gap / SECOND_NS, times, pick.stand_ins)


def _transform(view: View, recipe: Recipe) -> Callable[[Image.Image], Pixels]:
    if view.draw == EVALUATION:
        return partial(evaluation_pixels, resolution=recipe.clip.resolution)
    # A child stream, so that the pixels' parameters are independent of the gap.
    (rng,) = clip_rng(recipe.cache.seed, view.narration_id, view.draw).spawn(1)
    return Augmentation(rng, recipe.clip.resolution)
