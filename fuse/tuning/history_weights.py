"""Fitting history's weights on held-out labels, and testing whether history helps."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints, Mask
from tapjepa.core.data.labels import FieldName
from tapjepa.fuse.history.recall import HALF_LIVES_NS
from tapjepa.fuse.history.reranking import History, HistoryWeights
from tapjepa.fuse.tuning.held_out_folds import CrossValidation, HeldOutFolds
from tapjepa.fuse.tuning.likelihood import Contests

RIVALS = 64
RIDGE, EVENNESS = 1.0, 10.0


def _ridge_matrix(count: int) -> Doubles:
    """The quadratic penalty on the weights.

    Above all it keeps each feature's weights alike over the half-lives.
    """
    half_lives = len(HALF_LIVES_NS)
    from_their_mean = np.eye(half_lives) - 1 / half_lives
    ridge = RIDGE * np.eye(count)
    ridge[1:, 1:] += EVENNESS * np.kron(np.eye((count - 1) // half_lives), from_their_mean)
    return ridge


def hold_contests(
    history: History,
    recollections: Iterable[tuple[Ints, Floats]],
    log_p: Floats,
    folds: HeldOutFolds,
) -> dict[FieldName, Contests]:
    """For each field, the evidence for each held-out row's true class and some rival classes.

    Which rivals a row gets depends on no other row's label.
    """
    classes, contests = history.classes, dict[FieldName, Contests]()
    rng = np.random.default_rng(0)
    for rows, recalled in recollections:
        features, has_clip = history.features(recalled), ~np.isnan(log_p[rows, 0])
        for field, span in classes.spans.items():
            own, true = np.nan_to_num(log_p[rows, span]), folds.columns[field][rows]
            picked, offsets = sample_rivals(own, true, rng)
            places = np.arange(len(rows))[:, None]
            evidence = [own[None, places, picked], features[:, places, picked + span.start]]
            joined = np.concatenate(evidence).transpose(1, 2, 0)
            if field not in contests:
                shape = (len(log_p), *joined.shape[1:])
                empty = np.zeros(shape, "f4"), np.zeros(shape[:2], "f4"), np.zeros(shape[0], bool)
                contests[field] = Contests(*empty)
            contests[field].evidence[rows] = joined - joined[:, :1]
            contests[field].offsets[rows] = offsets
            is_trained = (true >= 0) & (classes.counts[field][true] > 0)
            contests[field].is_usable[rows] = has_clip & is_trained
    return contests


def sample_rivals(log_p: Floats, true: Ints, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Each row's true column and some rivals, and the log of how many classes each represents.

    This is priority sampling: likely classes are always taken, and an unlikely class that is taken
    stands for many.
    """
    count = min(RIVALS, log_p.shape[1] - 1)
    importance = np.exp(log_p.clip(min=-60) / 2)
    priority = importance / (1 - rng.random(log_p.shape, np.float32))
    np.put_along_axis(priority, true[:, None], 0, axis=1)
    order = np.argpartition(-priority, count, axis=1)
    rivals, threshold = order[:, :count], np.take_along_axis(priority, order[:, count, None], 1)
    stands_for = np.maximum(1, threshold / np.take_along_axis(importance, rivals, 1))
    offsets = np.hstack([np.zeros((len(true), 1), np.float32), np.log(stands_for)])
    return np.hstack([true[:, None], rivals]), offsets


class _Fitted(NamedTuple):
    with_history: HistoryWeights
    without: HistoryWeights
    """Weights that only rescale the clip's own evidence, for which history gets no credit."""


class HistoryChooser:
    """Fits history's weights, and tells whether they surely make held-out labels likelier."""

    def __init__(self, contests: dict[FieldName, Contests], folds: HeldOutFolds) -> None:
        self._folds = folds

        def fit(rows: Mask) -> _Fitted:
            return _Fitted(
                {
                    f: some.fit(rows, _ridge_matrix(some.evidence.shape[2]))
                    for f, some in contests.items()
                },
                {field: some.fit(rows, _ridge_matrix(1)) for field, some in contests.items()},
            )

        def measure(choices: list[_Fitted], rows: Ints) -> Doubles:
            gains = np.zeros((len(choices), len(rows)))
            for gain, (with_history, without) in zip(gains, choices, strict=True):
                for field, some in contests.items():
                    gain += some.log_likelihoods(with_history[field], rows)
                    gain -= some.log_likelihoods(without[field], rows)
            return gains

        self._validation = CrossValidation(folds, fit, measure)

    def fitted(self, without: int) -> HistoryWeights:
        """The weights that are fitted on every fold but `without`."""
        return self._validation.fitted(without).with_history

    def wins(self, without: int) -> bool:
        """Whether history wins a cross-validation among every fold but `without`."""
        rows, gains = self._folds.of_row != without, self._validation.gains(without)
        return bool(rows.any() and self._folds.sure_gains(gains[None], rows)[0] > 0)
