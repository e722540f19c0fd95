"""The tokens that a clip keeps, and the bytes of its record."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tapjepa.core.arrays import Bytes
from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Pooling, Recipe

PATCH_PIXELS = 16
SLICE_FRAMES = 2
CACHE_LINE_BYTES = 64


class Group(NamedTuple):
    """Consecutive time slices, averaged into one grid of side x side tokens."""

    slices: int
    side: int


def pooling_plan(slices: int, grid: int, max_tokens: int, pooling: Pooling) -> list[Group]:
    """Groups for the observed slices, oldest first, and then one for the predicted slice."""
    if not max_tokens or (slices + 1) * grid**2 <= max_tokens:
        return [Group(1, grid)] * (slices + 1)
    spans = _doubling_spans(slices) if pooling == "time" else [1] * slices
    # The relative side of each group's grid, newest first. The last value goes on.
    detail = {"space": [8, 8, 6, 4, 3], "time": [4, 4, 4, 3], "even": [1]}[pooling]
    spans = [1, *spans]
    if max_tokens < len(spans):
        raise TapJepaError(f"max_tokens is {max_tokens}; `{pooling}` pooling needs {len(spans)}.")
    sides, spare = [1] * len(spans), max_tokens - len(spans)
    while growable := [i for i, side in enumerate(sides) if side < grid and 2 * side + 1 <= spare]:
        index = min(growable, key=lambda i: (sides[i] + 1) / detail[min(i, len(detail) - 1)])
        spare -= 2 * sides[index] + 1
        sides[index] += 1
    return list(map(Group, spans, sides))[::-1]


def _doubling_spans(slices: int) -> list[int]:
    spans = [1]
    while (covered := sum(spans)) < slices:
        spans.append(min(covered, slices - covered))
    return spans


@dataclass(frozen=True)
class Layout:
    """The shape of a store's clips. `grid` is the side of an unpooled slice, in tokens."""

    frames: int
    grid: int
    width: int
    bits: int
    max_tokens: int
    pooling: Pooling

    @classmethod
    def of(cls, recipe: Recipe, width: int) -> Self:
        """The layout that a recipe gives to tokens of this width."""
        clip, cache = recipe.clip, recipe.cache
        grid = clip.resolution // PATCH_PIXELS
        return cls(clip.frames, grid, width, cache.bits, cache.max_tokens, cache.pooling)

    @cached_property
    def groups(self) -> list[Group]:
        """How the slices are pooled."""
        return pooling_plan(self.frames // SLICE_FRAMES, self.grid, self.max_tokens, self.pooling)

    @property
    def tokens(self) -> int:
        """The tokens of a stored clip."""
        return sum(group.side**2 for group in self.groups)

    @property
    def encoder_tokens(self) -> int:
        """How many of them are the encoder's. The predictor's follow."""
        return self.tokens - self.groups[-1].side ** 2

    @property
    def unpooled_tokens(self) -> int:
        """The tokens that the backbone gives."""
        return (self.frames // SLICE_FRAMES + 1) * self.grid**2

    @property
    def pooled(self) -> bool:
        """Whether any tokens are averaged."""
        return self.tokens < self.unpooled_tokens

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        """One clip. The order keeps every field aligned, so that a device can view it in place."""
        code, columns = {16: ("<i2", 1), 8: ("i1", 1), 4: ("u1", 2)}[self.bits]
        return np.dtype(
            [
                ("mean", "<f4", (2, self.width)),
                ("deviation", "<f4", (2, self.width)),
                ("scale", "<f4", (self.tokens,)),
                ("codes", code, (self.tokens, self.width // columns)),
                *self.provenance.descr,
            ]
        )

    @cached_property
    def provenance(self) -> np.dtype[np.void]:
        """The fields that let anyone audit a clip."""
        return np.dtype(
            [
                ("narration_id", "S128"),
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
        """The end of a clip's record."""
        identity = (clip.action_id.encode(), clip.view.draw, clip.start_ns / SECOND_NS)
        fields = (*identity, gap_seconds, frame_times, stand_in_frames, overflowed)
        return np.array([fields], self.provenance).view(np.uint8)

    def is_record_of(self, record: np.void, clip: ClipId) -> bool:
        """Whether a record names this clip, and so was not put in another's place."""
        name = clip.action_id.encode()[: self.provenance["narration_id"].itemsize]
        is_other_gap = clip.view.kind == "gap" and (
            record["gap_seconds"] != clip.view.number / SECOND_NS
        )
        return (record["narration_id"], record["draw"]) == (
            name,
            clip.view.draw,
        ) and not is_other_gap

    def buffer(self, clips: int) -> Bytes:
        """Room for records [clips, bytes], each starting on a cache line."""
        cache_lines = math.ceil(self.dtype.itemsize / CACHE_LINE_BYTES)
        return np.zeros((clips, cache_lines * CACHE_LINE_BYTES), np.uint8)

    def record(self, row: Bytes) -> np.void:
        """The named fields of one row of a buffer."""
        record: np.void = row[: self.dtype.itemsize].view(self.dtype)[0]
        return record
