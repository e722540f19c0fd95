"""Judging rankings on held-out actions, and telling a real gain from noise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Actions, Ints, Mask
from tapjepa.core.data.classes import Classes, Floats, field_labels
from tapjepa.core.recipe import FIELDS, FieldName
from tapjepa.fuse.balance import Balance, evidence, hit_worth
from tapjepa.fuse.ensemble import in_blocks

FOLDS = 5
STANDARD_ERRORS = 1.5


@dataclass(frozen=True)
class Trial:
    classes: Classes
    columns: dict[FieldName, Ints]
    """Each row's true column, or -1."""
    worth: dict[FieldName, NDArray[np.float64]]
    """What a hit on each row is worth to MT5R."""
    videos: Ints
    folds: Ints

    @classmethod
    def of(cls, actions: Actions, classes: Classes) -> Self:
        """Rows are weighed as in a set of test size.

        In the hold-out itself most classes occur once, which would understate the rare ones.
        """
        labels = field_labels(actions.verbs, actions.nouns)
        columns = {field: classes.columns(field, labels[field]) for field in FIELDS}
        worth = {
            field: hit_worth(classes.prior(field)).astype(np.float64)[column] * (column >= 0)
            for field, column in columns.items()
        }
        videos = np.unique(actions.video_ids, return_inverse=True)[1]
        largest_first = np.argsort(-np.bincount(videos), kind="stable")
        return cls(classes, columns, worth, videos, np.argsort(largest_first)[videos] % FOLDS)

    def hits(
        self, fused: Floats, candidates: Mapping[FieldName, Sequence[Balance]]
    ) -> dict[FieldName, Mask]:
        """For each field, [candidate, row]: whether the label is in the top 5, ties against it."""
        hits = {f: np.zeros((len(candidates[f]), len(fused)), bool) for f in FIELDS}

        def judge_block(block: slice) -> None:
            for field, found in evidence(fused[block], self.classes).items():
                for index, balance in enumerate(candidates[field]):
                    scores = found.balanced(balance)
                    true = np.take_along_axis(scores, self.columns[field][block, None], axis=1)
                    hits[field][index, block] = np.count_nonzero(scores >= true, axis=1) <= 5

        in_blocks(judge_block, len(fused))
        return hits

    def best(self, field: FieldName, hits: Mask, rows: Mask) -> int:
        """The candidate with the largest sure gain over the first on these rows, or else 0."""
        if not rows.any():
            return 0
        gains = ((hits.astype(np.int8) - hits[0]) * self.worth[field])[:, rows]
        videos = np.unique(self.videos[rows], return_inverse=True)[1]
        by_video = np.stack([np.bincount(videos, gain) for gain in gains])
        centred = by_video - by_video.mean(axis=1, keepdims=True)
        # Few videos understate the noise, so it is never taken below that of independent rows.
        variance = np.maximum(np.square(centred).sum(axis=1), np.square(gains).sum(axis=1))
        # A small hold-out may lack the rare classes altogether, so allow for one unseen row.
        variance[1:] += (
            hit_worth(self.classes.prior(field))[self.classes.counts[field] > 0].mean() ** 2
        )
        return int(np.argmax(gains.sum(axis=1) - STANDARD_ERRORS * np.sqrt(variance)))
