"""Choosing the few numbers of fusion on held-out videos.

Weights, history and balance are each judged alone, against the same starting point.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Floats, Ints
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.core.recipe import FusionSettings
from tapjepa.fuse.balance import Balance, Balances, is_pair, starting_balances
from tapjepa.fuse.blocks import in_blocks
from tapjepa.fuse.ensemble import Ensemble
from tapjepa.fuse.history.reranking import History, HistoryWeights
from tapjepa.fuse.tuning.held_out_folds import FOLDS, NO_FOLD, HeldOutFolds
from tapjepa.fuse.tuning.history_weights import HistoryChooser, hold_contests
from tapjepa.fuse.tuning.replica_weights import WeightChooser

POWERS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
MIXES = (0.0, 0.25, 0.5, 0.75)
"""A power of 0 with a mix of 0 ranks as the paper does."""


class Remembered(NamedTuple):
    """A `History`, and a function that gives what each held-out action recalls."""

    history: History
    recollections: Callable[[], Iterable[tuple[Ints, Floats]]]


@dataclass(frozen=True)
class Fit:
    """The result of fitting: fusion settings with every number filled in."""

    settings: FusionSettings
    """The settings fitted on all the held-out videos. They are used for every other video."""
    out_of_fold: dict[str, FusionSettings]
    """For each held-out video, settings that were fitted without it."""


def fit_fusion(
    ensemble: Ensemble,
    held_out: Actions,
    settings: FusionSettings,
    fused: Floats,
    remembered: Remembered | None = None,
) -> Fit:
    """Fit whatever the settings leave open.

    `fused` are the held-out scores under the given weights.
    """
    classes = ensemble.classes
    start = starting_balances(settings, classes)
    if not len(held_out):
        return Fit(_filled(settings, {}, {}, start), {})
    folds, log_p = HeldOutFolds.of(held_out, classes), np.empty_like(fused)

    def convert(block: slice) -> None:
        log_p[block] = ensemble.objective.log_probability(fused[block])

    in_blocks(convert, *fused.shape)
    is_balanced = settings.balance == "auto"
    has_replicas = ensemble.converged.sum() > 1
    weights = history = None
    if is_balanced and settings.fit_weights and has_replicas and folds.count == FOLDS:
        weights = WeightChooser(ensemble, held_out, settings, folds, log_p)
    if remembered and settings.history != "off" and not settings.history_weights:
        contests = hold_contests(remembered.history, remembered.recollections(), log_p, folds)
        history = HistoryChooser(contests, folds)
    balance = _BalanceChooser(settings, classes, folds, log_p) if is_balanced else None

    def choose(without: int) -> FusionSettings:
        uses_history = history and (settings.history == "on" or history.wins(without))
        return _filled(
            settings,
            weights.choose(without) if weights else {},
            history.fitted(without) if history and uses_history else {},
            balance.choose(without) if balance else start,
        )

    by_fold = [choose(fold) for fold in range(folds.count)]
    videos = zip(held_out.video_ids, folds.of_row.tolist(), strict=True)
    return Fit(choose(NO_FOLD), {video: by_fold[fold] for video, fold in videos})


class _BalanceChooser:
    """Chooses each field's power and mix. The starting values stay unless others surely gain."""

    def __init__(
        self, settings: FusionSettings, classes: Classes, folds: HeldOutFolds, log_p: Floats
    ) -> None:
        self._folds = folds
        self._candidates = {
            field: _candidates(field, settings, classes) for field in classes.fields
        }
        self._hits = {f: np.zeros((len(some), len(log_p))) for f, some in self._candidates.items()}

        def judge_block(block: slice) -> None:
            for field, hits in folds.hits(log_p[block], block, self._candidates).items():
                self._hits[field][:, block] = hits

        in_blocks(judge_block, len(log_p), 4 * log_p.shape[1])

    def choose(self, without: int) -> Balances:
        chosen, rows = {}, self._folds.of_row != without
        for field, (start, *others) in self._candidates.items():
            hits = self._hits[field]
            best = self._folds.best_challenger(field, hits[1:] - hits[0], rows)
            chosen[field] = start if best is None else others[best]
        return chosen


def _candidates(field: FieldName, settings: FusionSettings, classes: Classes) -> list[Balance]:
    """The balances to try: the starting balance, then the rest, nearest first to settle ties."""
    start = starting_balances(settings, classes)[field]
    powers = (start.power,) if field in settings.prior_power else POWERS
    mixes = MIXES if is_pair(field, classes) and settings.action_mix is None else (start.mix,)
    grid = [Balance(power, mix) for power, mix in product(powers, mixes)]
    return sorted(grid, key=lambda b: abs(b.power - start.power) + abs(b.mix - start.mix))


def _filled(
    settings: FusionSettings,
    fitted: dict[FieldName, Floats],
    history: HistoryWeights,
    balances: Balances,
) -> FusionSettings:
    """The settings with the fitted numbers filled in.

    Uniform weights stay unstated, so that the settings suit a run of any size.
    """
    values = settings.model_dump()
    values["fit_weights"] = False
    values["replica_weights"] |= {field: weights.tolist() for field, weights in fitted.items()}
    values["history_weights"] |= {field: weights.tolist() for field, weights in history.items()}
    if settings.history == "off" or not values["history_weights"]:
        values |= {"history": "off", "history_weights": {}}
    if settings.balance == "auto":
        values["prior_power"] = {field: balance.power for field, balance in balances.items()}
        values["action_mix"] = balances["action"].mix
    return FusionSettings.model_validate(values)
