"""Reading single clips from Python."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tapjepa.core.arrays import Doubles, Floats
from tapjepa.core.data.annotations import Split
from tapjepa.core.data.windows import EVALUATION, View, clip_ids
from tapjepa.core.errors import StoreError
from tapjepa.core.nn.codec import decode
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work


@dataclass(frozen=True)
class StoredClip:
    """One clip of a store. Tokens are [N, D], and times are seconds from the video's start."""

    encoder: Floats
    predictor: Floats
    frame_times: Doubles
    gap_seconds: float
    stand_in_frames: int
    redone_in_bf16: bool
    """Whether the clip overflowed fp16 and was redone: in bf16, or in fp32 on a card without."""


class SplitReader:
    """The clips of one split, by the ids of their actions."""

    def __init__(self, store: TokenStore, split: Split) -> None:
        if split not in (splits := store.work.annotations.splits):
            raise StoreError(f"{store.path} has no split {split!r}, only {', '.join(splits)}.")
        self._store, self._split, self._actions = store, split, splits[split]
        self.narration_ids = self._actions.ids
        self._rows = {name: row for row, name in enumerate(self.narration_ids)}
        self._views = [view for own, view in store.work.request.arrays() if own == split]

    def read(self, narration_id: str, draw: int | None = None) -> StoredClip:
        """An action's evaluation view, or one of its augmented draws, counted from 0."""
        store, view = self._store, EVALUATION if draw is None else View("draw", draw)
        if narration_id not in self._rows:
            raise StoreError(f"The {self._split} split has no action {narration_id!r}.")
        if view not in self._views:
            choices = ["None"] * (EVALUATION in self._views)
            choices += [str(other.number) for other in self._views if other.kind == "draw"]
            raise StoreError(
                f"The {self._split} split has no draw={draw}. Choose from {', '.join(choices)}."
            )
        one = self._actions.take(np.array([self._rows[narration_id]]))
        (clip,) = clip_ids(view, one, [0])
        if not store.work.recipe.window.has_frame(one, view, store.first_frame_ns)[0]:
            raise StoreError(f"{clip} has no legal frame: it would end before its video begins.")
        buffer = store.layout.buffer(1)
        store.read_into(clip, buffer[0])
        record = store.layout.record(buffer[0])
        tokens = decode(torch.from_numpy(buffer), store.layout)[0].numpy()
        return StoredClip(
            encoder=tokens[: store.layout.encoder_tokens],
            predictor=tokens[store.layout.encoder_tokens :],
            frame_times=record["frame_times"].copy(),
            gap_seconds=float(record["gap_seconds"]),
            stand_in_frames=int(record["stand_in_frames"]),
            redone_in_bf16=bool(record["redone_in_bf16"]),
        )


def open_tokens(work: str | Path, split: Split) -> SplitReader:
    """The clips of one split (`train`, `validation` or `test`) of a work folder."""
    return SplitReader(TokenStore(Work.open(Path(work))), split)
