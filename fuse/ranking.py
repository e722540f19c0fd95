"""The last steps of fusion: from fused scores, through history and balance, to a ranking."""

from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.objectives import Objective
from tapjepa.fuse.balance import Balancer, starting_balances
from tapjepa.fuse.history.reranking import History


class Ranking(NamedTuple):
    """Three kinds of scores [clip, class]. An action that has no clip gets the prior in each."""

    plain: Floats
    """The scores for accuracy: the fused scores, or with history the reranked probabilities."""
    balanced: Floats
    """The scores for class means, such as MT5R."""
    probabilities: Floats
    """They may not quite sum to one."""


class Ranker:
    """Ranks fused scores under settings that leave nothing to fit."""

    def __init__(self, objective: Objective, history: History | None = None) -> None:
        self._objective, self._history = objective, history
        self._balancer = Balancer(objective.classes)

    def rank(
        self, fused: Floats, settings: FusionSettings, recalled: Floats | None = None
    ) -> Ranking:
        """Rank fused scores. History is used if it has weights and `recalled` is given."""
        classes = self._objective.classes
        plain, log_p = fused, self._objective.log_probability(fused)
        if self._history and settings.history_weights and recalled is not None:
            weights = {f: np.array(w, np.float32) for f, w in settings.history_weights.items()}
            log_p = self._history.rerank(log_p, recalled, weights)
            plain = np.exp(log_p)
        balanced = self._balancer.scores(log_p, starting_balances(settings, classes))
        kinds = (plain, balanced, np.exp(log_p))
        return Ranking(*(classes.or_priors(scores, fused) for scores in kinds))
