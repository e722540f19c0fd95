"""Timing the backbone on random pixels, for estimates and benchmarks."""

import time

import numpy as np

from tapjepa.core.data.windows import EVALUATION, ClipId
from tapjepa.core.store.layout import PATCH_PIXELS
from tapjepa.extract.backbone.batches import batch_clips
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.extract.video.clips import Clip


def clips_per_second(tokenizer: Tokenizer, batches: int) -> float:
    """The rate after one batch that loads the weights and compiles."""
    layout = tokenizer.layout
    side = layout.grid * PATCH_PIXELS
    noise = np.random.default_rng(0).integers(0, 256, (layout.frames, side, side, 3), np.uint8)
    clip = Clip(ClipId(EVALUATION, 0, "noise", "noise", 0), noise, [0.0] * layout.frames, 0)
    batch = [clip] * batch_clips(layout, tokenizer.backbone.device.type)
    list(tokenizer.records(batch))
    started = time.perf_counter()
    count = sum(1 for _ in tokenizer.records(batch * batches))
    return count / (time.perf_counter() - started)
