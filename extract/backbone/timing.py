"""Timing the backbone on random pixels, for estimates and benchmarks."""

import time

import numpy as np

from tapjepa.core.data.windows import View
from tapjepa.core.store.layout import PATCH_PIXELS, Layout
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.backbone.tokenizer import batch_clips, tokenize
from tapjepa.extract.orders import Clip


def clips_per_second(backbone: Backbone, layout: Layout, batches: int) -> float:
    """The rate after one batch that loads the weights and compiles."""
    side = layout.grid * PATCH_PIXELS
    noise = np.random.default_rng(0).integers(0, 256, (layout.frames, side, side, 3), np.uint8)
    clip = Clip(View("train", 0, 0, "noise", "noise", 0), noise, 1.0, [0.0] * layout.frames, 0)
    batch = [clip] * batch_clips(layout, backbone.device)
    list(tokenize(batch, backbone, layout))
    started = time.perf_counter()
    count = sum(1 for _ in tokenize(batch * batches, backbone, layout))
    return count / (time.perf_counter() - started)
