"""Class balance. MT5R weighs every class alike, so rank by probability over prior."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tapjepa.core.data.classes import Classes, Floats, split_codes
from tapjepa.core.recipe import FIELDS, FieldName, FusionSettings
from tapjepa.core.scoring.objectives import log_probability
from tapjepa.fuse.ensemble import in_blocks

NEVER_TRAINED = -1000.0
TARGET_ACTIONS = 10_000
"""About the size of EK-100's validation and test sets."""


class Balance(NamedTuple):
    """The power of the prior and, for actions, the share of the verb's and noun's scores."""

    power: float
    mix: float = 0.0


Balances = Mapping[FieldName, Balance]
UNTUNED: Balances = {"verb": Balance(1.0), "noun": Balance(1.0), "action": Balance(1.0, 0.5)}


def given_balances(settings: FusionSettings) -> Balances | None:
    """The settings' values, and the untuned ones otherwise. None if balance is off."""
    if settings.balance == "off":
        return None
    mix = UNTUNED["action"].mix if settings.action_mix is None else settings.action_mix
    return {
        field: Balance(settings.prior_power.get(field, untuned.power), mix * (field == "action"))
        for field, untuned in UNTUNED.items()
    }


def hit_worth(prior: Floats) -> Floats:
    """What a hit on each class adds to MT5R: 1 / (its rows), as expected in a set of test size.

    That is 1 / prior up to a constant, except that a class that occurs has at least one row.
    """
    others = TARGET_ACTIONS * prior
    return np.asarray(-np.expm1(-others) / others, np.float32)


class Evidence:
    """What fused scores [clip, class] say of one field, ready to be balanced in many ways."""

    def __init__(self, log_p: Mapping[FieldName, Floats], classes: Classes, field: FieldName):
        self._own = self._from_parts = log_p[field]
        self._log_worth = np.log(hit_worth(classes.prior(field)))
        # A class that training never saw has a probability that means nothing, and a tiny prior.
        self._untrained = np.where(classes.counts[field], 0, NEVER_TRAINED).astype(np.float32)
        if field == "action":
            verbs, nouns = split_codes(classes.labels["action"])
            chance = classes.prior("verb")[verbs] * classes.prior("noun")[nouns]
            self._from_parts = log_p["verb"].take(verbs, axis=1) + log_p["noun"].take(nouns, axis=1)
            self._from_parts += np.log(classes.prior("action") / chance)

    def balanced(self, balance: Balance) -> Floats:
        """log(P x worth ** power). An action's P is mixed with what its verb and noun imply."""
        mix = balance.mix
        log_p = (1 - mix) * self._own + mix * self._from_parts if mix else self._own
        return np.asarray(log_p + (self._untrained + balance.power * self._log_worth), np.float32)


def evidence(fused: Floats, classes: Classes) -> dict[FieldName, Evidence]:
    log_p = classes.by_field(log_probability(fused))
    return {field: Evidence(log_p, classes, field) for field in FIELDS}


def final_scores(fused: Floats, classes: Classes, balances: Balances | None) -> Floats:
    """The scores by which to rank. An action with no clip gets the prior, which stays as it is."""
    scores = np.empty_like(fused)

    def score_block(block: slice) -> None:
        ranked = fused[block]
        if balances:
            fields = evidence(ranked, classes)
            ranked = np.hstack([fields[field].balanced(balances[field]) for field in FIELDS])
        scores[block] = np.where(np.isnan(fused[block, :1]), classes.priors, ranked)

    in_blocks(score_block, len(fused))
    return scores
