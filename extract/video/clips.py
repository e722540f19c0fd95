"""Cutting all the clips that are wanted from a video, in one forward pass."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from tapjepa.core.data.windows import ClipId, Window, clip_seed
from tapjepa.core.errors import VideoError, first_few
from tapjepa.extract.video.augment import Augmentation, Pixels, evaluation_pixels
from tapjepa.extract.video.sources.source import Source
from tapjepa.extract.video.timeline import DamageFound, FrameReader, Heartbeat, Pick

OPEN_CLIP_BYTES = 900_000_000
"""The most memory that unfinished clips may take in one pass."""


class ClipSpec[Key](NamedTuple):
    """The description of a clip to cut. `key` labels the result, and any message about it."""

    key: Key
    instants_ns: Sequence[int]
    resolution: int
    augmentation_seed: np.random.SeedSequence | None = None
    """None asks for the evaluation crop."""
    may_flip: bool = True


class Clip[Key](NamedTuple):
    """A clip's pixels [frames, resolution, resolution, 3], and when each frame was first shown."""

    key: Key
    pixels: Pixels
    frame_times: list[float]
    stand_in_frames: int
    blind_ns: int = 0
    """The age of the last frame if that is a stand-in, and otherwise 0."""


class NoFrame[Key](NamedTuple):
    """What stands for a clip whose last instant precedes the video's first picture."""

    key: Key
    first_frame_ns: int


@dataclass(frozen=True)
class Cutter:
    """The settings of a recipe that say how clips are cut. It is sent to the decoding workers."""

    window: Window
    resolution: int
    may_flip: bool
    use_decord: bool = False

    def cut(
        self, source: Source, clips: Sequence[ClipId], beat: Heartbeat
    ) -> Iterator[Clip[ClipId] | NoFrame[ClipId]]:
        """A decoding task that gives the pixels of these clips, in any order.

        Drawing a clip's gap is slow, so the specs are made here, in the worker.
        """
        return cut_clips(source, list(map(self.spec, clips)), self.use_decord, beat)

    def spec(self, clip: ClipId) -> ClipSpec[ClipId]:
        """The instants that a clip shows and, if it is a draw, the seed of its augmentation."""
        seed = None
        if clip.view.kind == "draw":
            # A child stream, so that the pixels' parameters are independent of the gap.
            (seed,) = clip_seed(self.window.seed, clip.action_id, clip.view.number).spawn(1)
        instants = self.window.instants_ns(self.window.cutoff_ns(clip))
        return ClipSpec(clip, instants, self.resolution, seed, self.may_flip)


def cut_clips[Key](
    source: Source, specs: Sequence[ClipSpec[Key]], use_decord: bool, beat: Heartbeat
) -> Iterator[Clip[Key] | NoFrame[Key]]:
    """A decoding task that cuts these clips from a source, in any order.

    A clip that cannot be cut fails the video, but only after the other clips are cut.
    """
    until_ns = max((spec.instants_ns[-1] for spec in specs), default=0)
    reader = source.open(beat, use_decord, until_ns)
    waiting, faults = {}, []
    for number, spec in enumerate(specs):
        if spec.instants_ns[-1] < reader.timeline.first_frame_ns:
            yield NoFrame(spec.key, reader.timeline.first_frame_ns)
        else:
            waiting[number] = spec
    while waiting:
        picks = {}
        for number, spec in list(waiting.items()):
            try:
                picks[number] = reader.timeline.pick(spec.instants_ns)
            except VideoError as error:
                faults.append(f"{error}, the last instant of {spec.key}")
                del waiting[number]
        try:
            for number, clip in _one_pass(reader, specs, _within_memory(specs, picks)):
                del waiting[number]
                yield clip
        except DamageFound:
            continue
    if faults:
        raise VideoError(first_few(faults, "; ", most=2))


def cut_in_order[Key](
    reader: FrameReader, specs: Sequence[ClipSpec[Key]]
) -> Iterator[Clip[Key] | NoFrame[Key]]:
    """Cut clips whose times rise, and give them in that order. Stand-ins may be of any age."""
    timeline, done = reader.timeline, 0
    while done < len(specs):
        if not timeline.usable.any():
            raise VideoError("has no decodable frame")
        first_usable_ns = timeline.frame_ns(int(timeline.usable.argmax()))
        if specs[done].instants_ns[-1] < first_usable_ns:
            yield NoFrame(specs[done].key, first_usable_ns)
            done += 1
            continue
        waiting = range(done, len(specs))
        picks = {number: timeline.pick(specs[number].instants_ns, math.inf) for number in waiting}
        fitting = _within_memory(specs, picks)
        in_turn = {number: picks[number] for number in takewhile(fitting.__contains__, waiting)}
        with suppress(DamageFound):
            for _, clip in _one_pass(reader, specs, in_turn):
                done += 1
                yield clip


def _within_memory[Key](specs: Sequence[ClipSpec[Key]], picks: dict[int, Pick]) -> dict[int, Pick]:
    """The picks that fit in memory together. Other overlapping clips wait for another pass."""
    clip_bytes = max(len(spec.instants_ns) * spec.resolution**2 * 3 for spec in specs)
    most = max(1, OPEN_CLIP_BYTES // clip_bytes)
    chosen = {}
    last_frames: list[int] = []
    for number, pick in sorted(picks.items(), key=lambda item: item[1].frames[0]):
        last_frames = [last for last in last_frames if last >= pick.frames[0]]
        if pick.frames[0] == pick.frames[-1]:
            # A clip of one still frame is finished as soon as it is begun.
            chosen[number] = pick
        elif len(last_frames) < most:
            chosen[number] = pick
            last_frames.append(pick.frames[-1])
    return chosen


def _one_pass[Key](
    reader: FrameReader, specs: Sequence[ClipSpec[Key]], picks: dict[int, Pick]
) -> Iterator[tuple[int, Clip[Key]]]:
    """Read the picked frames once, cropping each into its clips so that no full frame is kept."""
    users = defaultdict(list)
    for number, pick in picks.items():
        for frame in set(pick.frames):
            users[frame].append(number)
    frames = sorted(users)
    unfinished: dict[int, tuple[Pixels, Augmentation | None]] = {}
    for frame, image in zip(frames, reader.read(frames), strict=True):
        # Evaluation views that overlap, as in a scan of a whole video, share their crops.
        evaluation_crop = cache(partial(evaluation_pixels, image))
        for number in users.pop(frame):
            spec, pick = specs[number], picks[number]
            if number not in unfinished:
                shape = (len(pick.frames), spec.resolution, spec.resolution, 3)
                unfinished[number] = np.empty(shape, np.uint8), _augmentation(spec)
            pixels, augment = unfinished[number]
            crop = augment(image) if augment else evaluation_crop(spec.resolution)
            pixels[np.equal(pick.frames, frame)] = crop
            if frame == pick.frames[-1]:
                del unfinished[number]
                times = [reader.timeline.seconds(shown) for shown in pick.frames]
                yield number, Clip(spec.key, pixels, times, pick.stand_ins, pick.blind_ns)


def _augmentation[Key](spec: ClipSpec[Key]) -> Augmentation | None:
    if spec.augmentation_seed is None:
        return None
    rng = np.random.default_rng(spec.augmentation_seed)
    return Augmentation(rng, spec.resolution, spec.may_flip)
