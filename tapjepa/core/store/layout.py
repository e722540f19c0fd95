"""The tokens that a clip keeps, and the bytes of its record."""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tapjepa.core.arrays import Bytes
from tapjepa.core.data.windows import SECOND_NS, ClipId, View
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Pooling, Recipe

PATCH_PIXELS = 16
SLICE_FRAMES = 2
CACHE_LINE_BYTES = 64
ID_BYTES = 128
IDENTITY = struct.Struct(f"<{ID_BYTES}shdd")
"""The first four fields of the provenance, which NumPy is slow to read one at a time."""


class Group(NamedTuple):
    """Consecutive time slices, averaged into one grid of side x side tokens."""

    slices: int
    side: int


def pooling_plan(
    slices: int, grid: int, max_tokens: int, pooling: Pooling, predicted_slices: int = 1
) -> list[Group]:
    """Groups for the observed slices, oldest first, and then one for any predicted slice."""
    if not max_tokens or (slices + predicted_slices) * grid**2 <= max_tokens:
        return [Group(1, grid)] * (slices + predicted_slices)
    spans = _doubling_spans(slices) if pooling == "time" else [1] * slices
    # The relative side of each group's grid, newest first. The last value goes on.
    detail = {"space": [8, 6, 4, 3], "time": [4, 4, 3], "even": [1]}[pooling]
    spans, detail = [1] * predicted_slices + spans, detail[:1] * predicted_slices + detail
    if max_tokens < len(spans):
        raise TapJepaError(f"max_tokens is {max_tokens}; `{pooling}` pooling needs {len(spans)}.")
    sides, spare = [1] * len(spans), max_tokens - len(spans)
    while growable := [i for i, side in enumerate(sides) if side < grid and 2 * side + 1 <= spare]:
        index = min(growable, key=lambda i: (sides[i] + 1) / detail[min(i, len(detail) - 1)])
        spare -= 2 * sides[index] + 1
        sides[index] += 1
    return list(map(Group, spans, sides, strict=True))[::-1]


def _doubling_spans(slices: int) -> list[int]:
    spans = [1]
    while (covered := sum(spans)) < slices:
        spans.append(min(covered, slices - covered))
    return spans


@dataclass(frozen=True)
class Layout:
    """Which tokens a clip has, and how they are stored.

    `grid` is the side of an unpooled slice, in tokens. The encoder's tokens come first, and then
    the tokens of the predictor's one slice, if there is a predictor.
    """

    frames: int
    grid: int
    width: int
    bits: int
    max_tokens: int
    pooling: Pooling
    predictor: bool = True

    @classmethod
    def of(cls, recipe: Recipe, width: int) -> Self:
        """The layout that a recipe gives to tokens of this width."""
        clip, cache = recipe.clip, recipe.cache
        if width * cache.bits % 8:
            raise TapJepaError(f"cache.bits={cache.bits} cannot pack a width of {width} in bytes.")
        grid, predictor = clip.resolution // PATCH_PIXELS, recipe.backbone.predictor
        return cls(clip.frames, grid, width, cache.bits, cache.max_tokens, cache.pooling, predictor)

    @property
    def observed_tokens(self) -> int:
        """The tokens that the encoder gives."""
        return self.frames // SLICE_FRAMES * self.grid**2

    @property
    def predicted_tokens(self) -> int:
        """The tokens that the predictor gives."""
        return self.grid**2 if self.predictor else 0

    @property
    def unpooled_tokens(self) -> int:
        """The tokens that the backbone gives."""
        return self.observed_tokens + self.predicted_tokens

    @cached_property
    def groups(self) -> list[Group]:
        """How the slices are pooled."""
        slices = self.frames // SLICE_FRAMES
        return pooling_plan(slices, self.grid, self.max_tokens, self.pooling, int(self.predictor))

    @cached_property
    def parts(self) -> list[int]:
        """How many stored tokens are the encoder's; then, if there is one, the predictor's."""
        counts = [group.side**2 for group in self.groups]
        return [sum(counts[:-1]), counts[-1]] if self.predictor else [sum(counts)]

    @property
    def tokens(self) -> int:
        """The tokens of a stored clip."""
        return sum(self.parts)

    @property
    def encoder_tokens(self) -> int:
        """How many of the stored tokens are the encoder's."""
        return self.parts[0]

    @property
    def pooled(self) -> bool:
        """Whether any tokens are averaged."""
        return self.tokens < self.unpooled_tokens

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        """The type of a clip's record, aligned so that a device can view each field in place."""
        code = {16: "<i2", 8: "i1"}.get(self.bits, "u1")
        columns = self.width * min(self.bits, 8) // 8
        return np.dtype(
            [
                ("mean", "<f4", (len(self.parts), self.width)),
                ("deviation", "<f4", (len(self.parts), self.width)),
                ("scale", "<f4", (self.tokens,)),
                ("codes", code, (self.tokens, columns)),
                *self.provenance.descr,
            ]
        )

    @cached_property
    def provenance(self) -> np.dtype[np.void]:
        """The fields that let anyone audit a clip."""
        return np.dtype(
            [
                ("narration_id", f"S{ID_BYTES}"),
                ("draw", "<i2"),
                ("start_seconds", "<f8"),
                ("gap_seconds", "<f8"),
                ("frame_times", "<f8", (self.frames,)),
                ("stand_in_frames", "<u2"),
                ("redone_in_bf16", "?"),
            ]
        )

    def provenance_bytes(
        self,
        clip: ClipId,
        gap_seconds: float,
        frame_times: list[float],
        stand_in_frames: int,
        overflowed: bool,
    ) -> Bytes:
        """The provenance fields of a clip as bytes, which end its record."""
        identity = (clip.action_id.encode(), clip.view.draw, clip.start_ns / SECOND_NS)
        fields = (*identity, gap_seconds, frame_times, stand_in_frames, overflowed)
        return np.array([fields], self.provenance).view(np.uint8)

    def start_in(self, row: Bytes, action_id: str, view: View) -> float | None:
        """The start time in a buffer's row; or None if the row holds another action or view."""
        offset = self.dtype.itemsize - self.provenance.itemsize
        name, draw, start, gap = IDENTITY.unpack_from(row.data, offset)
        is_other_gap = view.kind == "gap" and gap != view.number / SECOND_NS
        is_named = name.rstrip(b"\0") == action_id.encode()[:ID_BYTES] and draw == view.draw
        return start if is_named and not is_other_gap else None

    def buffer(self, clips: int) -> Bytes:
        """Room for records [clips, bytes], each starting on a cache line."""
        cache_lines = math.ceil(self.dtype.itemsize / CACHE_LINE_BYTES)
        return np.zeros((clips, cache_lines * CACHE_LINE_BYTES), np.uint8)

    def record(self, row: Bytes) -> np.void:
        """The named fields of one row of a buffer."""
        record: np.void = row[: self.dtype.itemsize].view(self.dtype)[0]
        return record
