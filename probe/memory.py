"""How many clips fit on the device at once."""

from typing import NamedTuple

import torch

from tapjepa.core.errors import TapJepaError
from tapjepa.core.store.layout import Layout
from tapjepa.core.system.console import format_bytes
from tapjepa.core.system.processes import memory_bytes
from tapjepa.probe.model import Probe

STATE_BYTES = 16
"""For each parameter: itself, its gradient and Adam's two moments."""
BLOCK_BYTES, QUERY_BYTES, INPUT_BYTES = 40, 24, 10
"""Activations for each token and channel, in mixed precision."""
CPU_TOKENS = 5120
"""A CPU gains nothing from a micro-batch with more tokens than this, and loses its cache."""


class MicroBatch(NamedTuple):
    clips: int
    recompute: bool

    def at_most(self, clips: int) -> "MicroBatch":
        return MicroBatch(max(1, min(self.clips, clips)), self.recompute)

    def smaller(self) -> "MicroBatch":
        if self == (1, True):
            raise TapJepaError(
                "One clip does not fit on the device. Train fewer replicas at a time, as with "
                "--replicas 0-3, or set probe.max_tokens."
            )
        return MicroBatch(max(1, self.clips // 2), self.recompute or self.clips == 1)


def device_bytes(device: torch.device) -> int:
    """The total, not what is free, so that a resumed run makes the same choice."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return memory_bytes()


def fit_micro_batch(
    probe: Probe, replicas: int, stored: Layout, tokens: int, batch_clips: int, total_bytes: int
) -> MicroBatch:
    """The largest power of two that fits. Blocks are recomputed only if one clip would not."""
    parameters = sum(parameter.numel() for parameter in probe.parameters())
    fixed = parameters * (STATE_BYTES * replicas + 4) + 2 * batch_clips * stored.dtype.itemsize
    if (room := 0.92 * total_bytes - fixed) <= 0:
        raise TapJepaError(
            f"{replicas} replicas need {format_bytes(fixed)}, and the device has "
            f"{format_bytes(total_bytes)}. Train fewer at a time, as with --replicas 0-3."
        )
    clip_bytes = stored.tokens * stored.width * INPUT_BYTES
    clip_bytes += tokens * probe.width * (BLOCK_BYTES * len(probe.blocks) + QUERY_BYTES)
    clips = max(1, int(room // clip_bytes))
    return MicroBatch(1 << clips.bit_length() - 1, recompute=room < clip_bytes)
