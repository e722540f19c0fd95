"""Class balance. MT5R weighs every class alike, so rank by probability over prior."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import Classes, FieldName, split_codes
from tapjepa.core.recipe import FusionSettings

NEVER_TRAINED = -1000.0
"""Added to the log score of a class that training never saw, whose probability means nothing."""
UNTUNED_POWER, UNTUNED_MIX = 1.0, 0.5
TARGET_ACTIONS = 10_000
"""About the size of EK-100's validation and test sets."""


class Balance(NamedTuple):
    """How one field is balanced: the power of the prior, and a mix that only pairs have.

    `mix` is the weight of what the verb's and the noun's scores imply for their pair.
    """

    power: float
    mix: float = 0.0


Balances = Mapping[FieldName, Balance]


def starting_balances(settings: FusionSettings, classes: Classes) -> Balances:
    """Each field's balance as the settings give it, with untuned values for what they omit."""
    mix = UNTUNED_MIX if settings.action_mix is None else settings.action_mix
    return {
        field: Balance(
            settings.prior_power.get(field, UNTUNED_POWER), mix if is_pair(field, classes) else 0.0
        )
        for field in classes.fields
    }


def is_pair(field: FieldName, classes: Classes) -> bool:
    """Whether a field's classes are pairs of a verb and a noun."""
    return field == "action" and bool(classes.pairs)


def recall_weight(prior: Floats) -> Floats:
    """What a hit on each class adds to MT5R: 1 / its expected rows in a set of test size.

    Up to a constant this is 1 / prior, except that a class that occurs at all has at least one row.
    """
    expected_rows = TARGET_ACTIONS * prior
    return np.asarray(-np.expm1(-expected_rows) / expected_rows, np.float32)


def untuned_shift(classes: Classes) -> Floats:
    """What the untuned balance adds to the log probability of each class of every field."""
    weights = [recall_weight(classes.prior(field)) for field in classes.fields]
    return np.asarray(UNTUNED_POWER * np.log(np.concatenate(weights)))


class Balancer:
    """Balances the log probabilities of a set of classes."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self._log_weight = {f: np.log(recall_weight(classes.prior(f))) for f in classes.fields}
        self._untrained = {
            field: np.where(counts > 0, 0, NEVER_TRAINED).astype(np.float32)
            for field, counts in classes.counts.items()
        }
        if classes.pairs:
            self._verbs, self._nouns = split_codes(classes.labels["action"])
            chance = classes.prior("verb")[self._verbs] * classes.prior("noun")[self._nouns]
            self._log_lift = np.log(classes.prior("action") / chance)

    def implied_by_parts(self, log_p: Floats) -> Floats:
        """For each pair, log of P(verb) x P(noun) x how much likelier than chance the pair is."""
        fields = self.classes.by_field(log_p)
        implied = fields["verb"].take(self._verbs, 1) + fields["noun"].take(self._nouns, 1)
        return np.asarray(implied + self._log_lift)

    def field_scores(
        self, log_p: Floats, field: FieldName, balance: Balance, implied: Floats | None = None
    ) -> Floats:
        """One field's log(P x weight ** power), from all log probabilities [clip, class]."""
        own = log_p[:, self.classes.spans[field]]
        if balance.mix:
            implied = self.implied_by_parts(log_p) if implied is None else implied
            own = (1 - balance.mix) * own + balance.mix * implied
        shift = self._untrained[field] + balance.power * self._log_weight[field]
        return np.asarray(own + shift, np.float32)

    def scores(self, log_p: Floats, balances: Balances) -> Floats:
        """The balanced scores [clip, class] of every field."""
        return np.hstack([self.field_scores(log_p, f, balances[f]) for f in self.classes.fields])
