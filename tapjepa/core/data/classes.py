"""The classes that a run scores, and how often training saw each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Ints
from tapjepa.core.recipe import FIELDS, FieldName

Floats = NDArray[np.float32]
PAIR_BASE = 100_000


def pair_codes(verbs: Ints, nouns: Ints) -> Ints:
    """One number for each verb-noun pair. Codes sort as the pairs do."""
    return verbs * PAIR_BASE + nouns


def split_codes(codes: Ints) -> tuple[Ints, Ints]:
    return codes // PAIR_BASE, codes % PAIR_BASE


def class_name(field: FieldName, label: int, verbs: Sequence[str], nouns: Sequence[str]) -> str:
    if field == "action":
        return f"{verbs[label // PAIR_BASE]} {nouns[label % PAIR_BASE]}"
    return (verbs if field == "verb" else nouns)[label]


def class_key(field: FieldName, label: int) -> str:
    """As the challenge file spells it."""
    return f"{label // PAIR_BASE},{label % PAIR_BASE}" if field == "action" else str(label)


def field_labels(verbs: Ints, nouns: Ints) -> dict[FieldName, Ints]:
    return {"verb": verbs, "noun": nouns, "action": pair_codes(verbs, nouns)}


@dataclass(frozen=True)
class Classes:
    """For each field, the sorted labels of its score columns and their training counts."""

    labels: dict[FieldName, Ints]
    counts: dict[FieldName, Ints]

    @classmethod
    def count(cls, verbs: Ints, nouns: Ints, verb_classes: int, noun_classes: int) -> Self:
        pairs, pair_counts = np.unique(pair_codes(verbs, nouns), return_counts=True)
        return cls(
            {"verb": np.arange(verb_classes), "noun": np.arange(noun_classes), "action": pairs},
            {
                "verb": np.bincount(verbs, minlength=verb_classes),
                "noun": np.bincount(nouns, minlength=noun_classes),
                "action": pair_counts,
            },
        )

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(len(self.labels[field]) for field in FIELDS)

    @cached_property
    def offsets(self) -> dict[FieldName, int]:
        """The column at which each field starts, in scores that hold all three."""
        return {field: sum(self.sizes[:index]) for index, field in enumerate(FIELDS)}

    def by_field(self, scores: Floats) -> dict[FieldName, Floats]:
        """Views of scores [..., verbs + nouns + actions], one for each field."""
        return dict(zip(FIELDS, np.split(scores, np.cumsum(self.sizes)[:-1], -1), strict=True))

    def prior(self, field: FieldName) -> Floats:
        """Add-one training frequencies."""
        smoothed = self.counts[field] + 1
        prior: Floats = (smoothed / smoothed.sum()).astype(np.float32)
        return prior

    @cached_property
    def priors(self) -> Floats:
        """The three fields' priors side by side, as scores are."""
        return np.concatenate([self.prior(field) for field in FIELDS])

    def columns(self, field: FieldName, labels: Ints) -> Ints:
        """The score column of each label, or -1 for a label that has none."""
        known = self.labels[field]
        columns = np.minimum(np.searchsorted(known, labels), len(known) - 1)
        return np.where(known[columns] == labels, columns, -1)

    def to_json(self) -> dict[str, Any]:
        pairs = np.stack(split_codes(self.labels["action"]), axis=1)
        return {"pairs": pairs.tolist(), "counts": {f: self.counts[f].tolist() for f in FIELDS}}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        counts = {field: np.array(stored["counts"][field]) for field in FIELDS}
        labels = {field: np.arange(len(counts[field])) for field in FIELDS}
        labels["action"] = pair_codes(*np.array(stored["pairs"]).T)
        return cls(labels, counts)
