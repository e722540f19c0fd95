"""Turning clips into stored records, in batches that keep the device busy; and timing that."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapjepa.core.arrays import Bytes
from tapjepa.core.data.windows import EVALUATION, SECOND_NS, ClipId, Window
from tapjepa.core.nn.codec import encode
from tapjepa.core.store.layout import PATCH_PIXELS, Layout
from tapjepa.extract.backbone.cost import batch_clips
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.video.clips import Clip


class Record(NamedTuple):
    """A clip, and the bytes that a store keeps of it."""

    clip: Clip[ClipId]
    data: Bytes
    overflowed: bool


class _Launched(NamedTuple):
    """A batch that is queued on the device. Its results may be read once `copied` has fired."""

    clips: list[Clip[ClipId]]
    gaps: list[float]
    encoded: Tensor
    finite: Tensor
    copied: torch.cuda.Event | None


@dataclass(frozen=True)
class Tokenizer:
    """The backbone, with the pooling and quantising that follow it."""

    backbone: Backbone
    layout: Layout
    window: Window

    def records(self, clips: Iterable[Clip[ClipId]], size: int = 0) -> Iterator[Record]:
        """The record of each clip, in order. `size` overrides the usual number of clips a batch.

        The device works on one batch while the host collects the previous batch.
        """
        size = size or batch_clips(self.layout, self.backbone.device.type)
        previous = None
        for batch in batched(clips, size, strict=False):
            current = self._launch(list(batch), size)
            if previous:
                yield from self._collect(previous)
            previous = current
        if previous:
            yield from self._collect(previous)

    def _launch(self, clips: list[Clip[ClipId]], size: int) -> _Launched:
        # Kernels depend on the batch's shape, and tokens on the kernels. So a short batch is
        # padded, and a clip gets the same tokens whichever clips share its batch.
        padded = clips + clips[-1:] * (size - len(clips))
        on_gpu = self.backbone.device.type == "cuda"
        frames = torch.empty((size, *clips[0].pixels.shape), dtype=torch.uint8, pin_memory=on_gpu)
        np.stack([clip.pixels for clip in padded], out=frames.numpy())
        gaps = [self.window.gap_before(c.key.action_id, c.key.view) / SECOND_NS for c in padded]
        tokens = self.backbone.launch(frames, gaps, float(self.window.fps))
        encoded = encode(tokens, self.layout).to("cpu", non_blocking=True)
        finite = tokens.sum((1, 2)).isfinite().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self.backbone.device).record_event() if on_gpu else None
        return _Launched(clips, gaps, encoded, finite, copied)

    def _collect(self, batch: _Launched) -> Iterator[Record]:
        if batch.copied:
            batch.copied.synchronize()
        rows = zip(batch.clips, batch.gaps, batch.encoded, batch.finite, strict=False)
        for clip, gap, encoded, finite in rows:
            if overflowed := not finite:
                pixels = torch.from_numpy(clip.pixels)
                tokens = self.backbone.redo_overflow(pixels, gap, float(self.window.fps))
                encoded = encode(tokens[None], self.layout)[0].cpu()
            provenance = self.layout.provenance_bytes(
                clip.key, gap, clip.frame_times, clip.stand_in_frames, overflowed
            )
            yield Record(clip, np.concatenate([encoded.numpy(), provenance]), overflowed)


def clips_per_second(tokenizer: Tokenizer, batches: int) -> float:
    """Measure a tokenizer's speed on noise, after one batch to load the weights and compile."""
    layout = tokenizer.layout
    side = layout.grid * PATCH_PIXELS
    noise = np.random.default_rng(0).integers(0, 256, (layout.frames, side, side, 3), np.uint8)
    clip = Clip(ClipId(EVALUATION, 0, "noise", "noise", 0), noise, [0.0] * layout.frames, 0)
    batch = [clip] * batch_clips(layout, tokenizer.backbone.device.type)
    list(tokenizer.records(batch))
    started = time.perf_counter()
    count = sum(1 for _ in tokenizer.records(batch * batches))
    return count / (time.perf_counter() - started)
