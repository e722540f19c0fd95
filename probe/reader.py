"""Reading single clips from Python."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Split
from tapjepa.core.data.classes import Floats
from tapjepa.core.data.windows import EVALUATION, gap_ns, make_views, split_draws
from tapjepa.core.errors import StoreError
from tapjepa.core.nn.codec import decode
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work


@dataclass(frozen=True)
class StoredClip:
    """Tokens are [N, D]. Times are seconds from the start of the video."""

    encoder: Floats
    predictor: Floats
    frame_times: NDArray[np.float64]
    gap_seconds: float
    stand_in_frames: int
    redone_in_bf16: bool


class SplitReader:
    def __init__(self, store: TokenStore, split: Split) -> None:
        if split not in (splits := store.work.annotations.splits):
            raise StoreError(f"{store.path} has no split {split!r}, only {', '.join(splits)}.")
        self._store, self._split, self._actions = store, split, splits[split]
        self.narration_ids = self._actions.narration_ids
        self._rows = {name: row for row, name in enumerate(self.narration_ids)}

    def read(self, narration_id: str, draw: int | None = None) -> StoredClip:
        """An action's evaluation view, or one of its augmented draws, counted from 0."""
        store, cache = self._store, self._store.work.recipe.cache
        number = EVALUATION if draw is None else draw
        if narration_id not in self._rows:
            raise StoreError(f"The {self._split} split has no action {narration_id!r}.")
        if number not in (draws := split_draws(self._split, cache.draws)):
            choices = ", ".join("None" if other == EVALUATION else str(other) for other in draws)
            raise StoreError(f"The {self._split} split has no draw={draw}. Choose from {choices}.")
        (view,) = make_views(self._actions, self._split, number, [self._rows[narration_id]])
        if view.start_ns < gap_ns(cache.seed, narration_id, number):
            raise StoreError(f"{view} has no legal frame: it would end before its video begins.")
        buffer = store.layout.buffer(1)
        store.read_into(view, buffer[0])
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
