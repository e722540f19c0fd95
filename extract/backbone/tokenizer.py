"""From clips to their stored records, keeping the device busy."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapjepa.core.nn.codec import encode, pool
from tapjepa.core.store.layout import Bytes, Layout
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.orders import Clip

BATCH_TOKENS = {"cuda": 32768, "cpu": 1280}
MAX_BATCH_CLIPS = 16


class Record(NamedTuple):
    clip: Clip
    data: Bytes
    redone_in_bf16: bool


class _Launched(NamedTuple):
    clips: list[Clip]
    encoded: Tensor
    finite: Tensor
    copied: torch.cuda.Event | None


def batch_clips(layout: Layout, device: torch.device) -> int:
    """Enough tokens to fill the device. It depends on nothing that could differ on resuming."""
    return min(MAX_BATCH_CLIPS, max(1, BATCH_TOKENS[device.type] // layout.unpooled_tokens))


def tokenize(clips: Iterable[Clip], backbone: Backbone, layout: Layout) -> Iterator[Record]:
    """The device works on one batch while the host collects the one before."""
    size, remaining = batch_clips(layout, backbone.device), iter(clips)
    previous = None
    while batch := list(islice(remaining, size)):
        current = _launch(batch, size, backbone, layout)
        if previous:
            yield from _collect(previous, backbone, layout)
        previous = current
    if previous:
        yield from _collect(previous, backbone, layout)


def _launch(clips: list[Clip], size: int, backbone: Backbone, layout: Layout) -> _Launched:
    # Kernels depend on the batch's shape, and tokens on the kernels. So a short batch is padded,
    # and a clip gets the same tokens in any company.
    padded = clips + clips[-1:] * (size - len(clips))
    on_gpu = backbone.device.type == "cuda"
    frames = torch.empty((size, *clips[0].pixels.shape), dtype=torch.uint8, pin_memory=on_gpu)
    np.stack([clip.pixels for clip in padded], out=frames.numpy())
    tokens = pool(backbone.launch(frames, [clip.gap_seconds for clip in padded]), layout)
    encoded = encode(tokens, layout).to("cpu", non_blocking=True)
    finite = tokens.sum((1, 2)).isfinite().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event() if on_gpu else None
    return _Launched(clips, encoded, finite, copied)


def _collect(batch: _Launched, backbone: Backbone, layout: Layout) -> Iterator[Record]:
    if batch.copied:
        batch.copied.synchronize()
    for clip, encoded, finite in zip(batch.clips, batch.encoded, batch.finite, strict=False):
        if not finite:
            tokens = backbone.redo_overflow(torch.from_numpy(clip.pixels), clip.gap_seconds)
            encoded = encode(pool(tokens[None], layout), layout)[0].cpu()
        provenance = layout.provenance_bytes(
            clip.view, clip.gap_seconds, clip.frame_times, clip.stand_in_frames, not finite
        )
        yield Record(clip, np.concatenate([encoded.numpy(), provenance]), not finite)
