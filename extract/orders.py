"""Turning the clips that a store wants into orders for the video reader."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tapjepa.core.data.windows import ClipId, Window, clip_seed
from tapjepa.extract.video.clips import Clip, NoFrame, Order, cut_clips
from tapjepa.extract.video.sources import Source
from tapjepa.extract.video.timeline import Heartbeat


@dataclass(frozen=True)
class Cutter:
    """What a decoding worker needs to know of a recipe."""

    window: Window
    resolution: int
    may_flip: bool
    use_decord: bool = False

    def cut(
        self, source: Source, clips: Sequence[ClipId], beat: Heartbeat
    ) -> Iterator[Clip[ClipId] | NoFrame[ClipId]]:
        """A decoding task that gives the pixels of these clips, in any order."""
        return cut_clips(source, list(map(self.order, clips)), self.use_decord, beat)

    def order(self, clip: ClipId) -> Order[ClipId]:
        """Only draws are augmented."""
        seed = None
        if clip.view.kind == "draw":
            # A child stream, so that the pixels' parameters are independent of the gap.
            (seed,) = clip_seed(self.window.seed, clip.action_id, clip.view.number).spawn(1)
        instants = self.window.instants_ns(self.window.cutoff_ns(clip))
        return Order(clip, instants, self.resolution, seed, self.may_flip)
