"""How many replicas and clips fit on a device at once."""

import math
from typing import NamedTuple

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import format_bytes
from tapjepa.probe.models.shape import ProbeShape

STATE_BYTES = 16
"""For each parameter of each replica: itself, its gradient and Adam's two moments."""
WORKING_BYTES = 8
"""For each parameter of the replica that is running: its 16-bit copy and its new gradient."""
HALF_COPY_BYTES = 2
"""Replicas that share their attention all run at once, each with its 16-bit copy."""
BLOCK_BYTES, QUERY_BYTES, INPUT_BYTES = 40, 24, 10
"""Activations for each token and channel, in mixed precision."""
USABLE_FRACTION = 0.9
CPU_TOKENS = 5120
"""A CPU gains nothing from working on more tokens than this at once, and loses its cache."""


class MicroBatch(NamedTuple):
    """How many clips a probe runs on together, and whether its blocks are run twice to fit."""

    clips: int
    recompute: bool = False

    def at_most(self, clips: int) -> MicroBatch:
        """This micro-batch, limited to `clips` clips but never below one."""
        return MicroBatch(max(1, min(self.clips, clips)), self.recompute)

    def smaller(self) -> MicroBatch:
        """What to try after running out of memory."""
        if self == (1, True):
            raise TapJepaError(
                "One clip does not fit on the device. Is another program using it? If not, set "
                "probe.max_tokens or train.token_dropout."
            )
        return MicroBatch(max(1, self.clips // 2), self.recompute or self.clips == 1)


class Budget(NamedTuple):
    """The memory that training takes. `batch_clips` is this process's part of a batch."""

    shape: ProbeShape
    parameters: int
    batch_clips: int
    mixed_precision: bool = True

    def fixed_bytes(self, replicas: int) -> int:
        """The replicas' state, and two batches of records."""
        state = self.parameters * (STATE_BYTES * replicas + WORKING_BYTES)
        if self.shape.shares_attention:
            state += self.parameters * HALF_COPY_BYTES * (replicas - 1)
        return state + 2 * self.batch_clips * self.shape.stored.dtype.itemsize

    def clip_bytes(self, tokens: int) -> int:
        """The activations of one clip of which the probe sees this many tokens."""
        shape = self.shape
        each = BLOCK_BYTES * (shape.recipe.probe.blocks - 1) + QUERY_BYTES
        activations = tokens * shape.width * each * (1 if self.mixed_precision else 2)
        return shape.stored.tokens * shape.stored.width * INPUT_BYTES + activations

    def least_bytes(self, replicas: int) -> int:
        """The smallest device that trains this many replicas at once, without recomputing."""
        needed = self.fixed_bytes(replicas) + self.clip_bytes(self.shape.kept_tokens)
        return math.ceil(needed / USABLE_FRACTION)

    def turns(self, replicas: list[int], device_bytes: int) -> list[list[int]]:
        """Split replicas into the fewest even groups that fit. Each group reads the store anew."""
        if self.fixed_bytes(1) > USABLE_FRACTION * device_bytes:
            raise TapJepaError(
                f"One replica needs {format_bytes(self.fixed_bytes(1))}, and the device has "
                f"{format_bytes(device_bytes)}. Lower train.batch_clips or probe.width."
            )
        fitting = [n for n in range(1, len(replicas) + 1) if self.least_bytes(n) <= device_bytes]
        count = math.ceil(len(replicas) / max(fitting, default=1))
        return [replicas[first::count] for first in range(count)]

    def micro_batch(self, replicas: int, tokens: int, device_bytes: int) -> MicroBatch:
        """The largest micro-batch that fits, as a power of two.

        Blocks are recomputed only if even one clip would not fit otherwise.
        """
        room = USABLE_FRACTION * device_bytes - self.fixed_bytes(replicas)
        clips = int(room // self.clip_bytes(tokens))
        return MicroBatch(_power_of_two_at_most(max(1, clips)), recompute=clips < 1)


def _power_of_two_at_most(number: int) -> int:
    """The largest power of two that does not exceed a positive number."""
    return 1 << (number.bit_length() - 1)
