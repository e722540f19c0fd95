"""Judging rankings on held-out actions, and telling a real gain from noise."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints, Mask
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.fuse.balance import Balance, Balancer, is_pair, recall_weight

FOLDS = 5
STANDARD_ERRORS = 1.5
NO_FOLD = -1
"""As the fold to leave out, this leaves out none."""


@dataclass(frozen=True)
class HeldOutFolds:
    """Held-out actions, divided by video into folds."""

    balancer: Balancer
    columns: dict[FieldName, Ints]
    """Each row's true column within its field, or -1."""
    weights: dict[FieldName, Doubles]
    """What a hit on each row adds to MT5R."""
    videos: Ints
    of_row: Ints
    """The fold of each row."""

    @classmethod
    def of(cls, actions: Actions, classes: Classes) -> Self:
        """Deal the videos of held-out actions into folds.

        Rows are weighed as in a set of test size. In the hold-out itself most classes occur once,
        which would understate the rare classes.
        """
        columns = {field: classes.columns(field, some) for field, some in actions.labels.items()}
        weights = {
            field: recall_weight(classes.prior(field)).astype(np.float64)[column] * (column >= 0)
            for field, column in columns.items()
        }
        videos = np.unique(actions.video_ids, return_inverse=True)[1]
        largest_first = np.argsort(-np.bincount(videos), kind="stable")
        folds = np.argsort(largest_first)[videos] % FOLDS
        return cls(Balancer(classes), columns, weights, videos, folds)

    @property
    def count(self) -> int:
        """The number of folds: five, unless there are fewer videos."""
        return int(self.of_row.max()) + 1

    def hits(
        self, log_p: Floats, rows: Ints | slice, candidates: Mapping[FieldName, Sequence[Balance]]
    ) -> dict[FieldName, Mask]:
        """For each field, whether the label is in the top 5 [candidate, row]. It loses ties."""
        hits = {}
        for field, balances in candidates.items():
            has_parts = is_pair(field, self.balancer.classes)
            implied = self.balancer.implied_by_parts(log_p) if has_parts else None
            found = []
            for balance in balances:
                scores = self.balancer.field_scores(log_p, field, balance, implied)
                true = np.take_along_axis(scores, self.columns[field][rows, None], axis=1)
                found.append(np.count_nonzero(scores >= true, axis=1) <= 5)
            hits[field] = np.stack(found)
        return hits

    def sure_gains(self, gains: Doubles, rows: Mask, extra_variance: float = 0.0) -> Doubles:
        """The sum over these rows of gains [candidate, row], less a margin for its noise."""
        gains = gains[:, rows]
        videos = np.unique(self.videos[rows], return_inverse=True)[1]
        by_video = np.stack([np.bincount(videos, gain) for gain in gains])
        centred = by_video - by_video.mean(axis=1, keepdims=True)
        # Few videos understate the noise, so the variance is never taken below that of independent
        # rows.
        variance = np.maximum(np.square(centred).sum(axis=1), np.square(gains).sum(axis=1))
        return np.asarray(gains.sum(axis=1) - STANDARD_ERRORS * np.sqrt(variance + extra_variance))

    def best_challenger(self, field: FieldName, changes: Doubles, rows: Mask) -> int | None:
        """The candidate whose changes in hits [candidate, row] surely gain most, if any do."""
        if not (rows.any() and len(changes)):
            return None
        classes = self.balancer.classes
        # A small hold-out may lack the rare classes altogether, so allow for one unseen row.
        typical = recall_weight(classes.prior(field))[classes.counts[field] > 0].mean()
        gains = self.sure_gains(changes * self.weights[field], rows, float(typical) ** 2)
        return int(gains.argmax()) if gains.max() > 0 else None


class CrossValidation[Numbers]:
    """Numbers fitted without each fold, and what they gain on rows that they were not fitted on.

    To decide for one fold whether fitting pays, the other folds are cross-validated among
    themselves. So nothing that is chosen for a fold has seen that fold's labels, even indirectly.
    `measure` gives the gains [set of numbers, ..., row] of several sets on some rows.
    """

    def __init__(
        self,
        folds: HeldOutFolds,
        fit: Callable[[Mask], Numbers],
        measure: Callable[[list[Numbers], Ints], Doubles],
    ) -> None:
        @cache
        def fit_without(left_out: frozenset[int]) -> Numbers:
            return fit(~np.isin(folds.of_row, list(left_out)))

        self._folds, self._fit_without = folds, fit_without
        self._measure(measure)

    def measured_by(self, measure: Callable[[list[Numbers], Ints], Doubles]) -> Self:
        """The same fitted numbers, with their gains by another measure."""
        other = copy(self)
        other._measure(measure)
        return other

    def _measure(self, measure: Callable[[list[Numbers], Ints], Doubles]) -> None:
        folds, numbers = self._folds, range(self._folds.count)
        self._gains: dict[int, Doubles] = {}
        for fold in numbers:
            rows = np.flatnonzero(folds.of_row == fold)
            excluded = [NO_FOLD, *(other for other in numbers if other != fold)]
            gains = measure([self.fitted(fold, other) for other in excluded], rows)
            for other, some in zip(excluded, gains, strict=True):
                empty = np.zeros((*some.shape[:-1], len(folds.of_row)))
                self._gains.setdefault(other, empty)[..., rows] = some

    def fitted(self, *without: int) -> Numbers:
        """The numbers fitted on all but these folds."""
        return self._fit_without(frozenset(without) - {NO_FOLD})

    def gains(self, without: int) -> Doubles:
        """Each row's gain [..., row] from numbers fitted on neither its own fold nor `without`."""
        return self._gains.get(without, np.zeros_like(self._gains[NO_FOLD]))
